import json
import shutil

import numpy as np
import pytest
from helpers import SCRIPTS, python
from PIL import Image

from fedrobust.cli import run_command
from fedrobust.evaluation.folders import evaluate_folder

TYPES = [
    {"defect_name": "a", "pixel_value": 255, "relative_saturation": True, "saturation_threshold": 1},
    {"defect_name": "b", "pixel_value": 9, "relative_saturation": False, "saturation_threshold": 4.0},
    {"defect_name": "c", "pixel_value": 7, "relative_saturation": True, "saturation_threshold": 0.001},
]


def save(path, array, mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(array)
    (image.convert(mode) if mode else image).save(path)


def channel(value=255, shape=(12, 16)):
    mask = np.zeros(shape, np.uint8)
    mask[2:5, 3:8] = value
    return mask


@pytest.fixture
def case(tmp_path):
    """data/part and maps/part/test, with the folders crack and crack_large."""
    rng = np.random.default_rng(0)
    for folder, value in (("good", 0), ("crack", 255), ("crack_large", 9)):
        for name in ("0", "x.1"):
            save(
                tmp_path / f"maps/part/test/{folder}/{name}.png",
                rng.integers(0, 99, (12, 16), np.uint8) + channel(value) // 4,
            )
            if value:
                save(tmp_path / f"data/part/ground_truth/{folder}/{name}/000.png", channel(value))
    (tmp_path / "data/part/defects_config.json").write_text(json.dumps(TYPES))
    return tmp_path


def evaluate(case, maps="maps"):
    return evaluate_folder(case / "data", "part", case / maps)


def command(case, *extra):
    flags = ["--dataset_base_dir", case / "data", "--anomaly_maps_dir", case / "maps", "--output_dir", case / "out"]
    run_command("evaluate", ["--object_name", "part", "--niceness", "0", *map(str, flags), *extra])


def leaves(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: leaf for name, branch in tree.items() for key, leaf in leaves(branch, (*path, name)).items()}


@pytest.mark.parametrize(("name", "item"), [("case_a", "engine_wiring"), ("case_b", "tank_screw")])
def test_golden_cases_through_the_script(shared, tmp_path, name, item):
    folder = shared / "golden" / name
    flags = ["--dataset_base_dir", folder / "dataset", "--anomaly_maps_dir", folder / "anomaly_maps"]
    flags += ["--object_name", item, "--output_dir", tmp_path, "--num_parallel_workers", "None", "--niceness", "0"]
    result = python("-X", "importtime", SCRIPTS / "evaluate_experiment.py", *flags)
    assert result.returncode == 0, result.stderr
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "flwr", "ray"}
    ours, exact, official = (
        leaves(json.loads(path.read_text()))
        for path in (tmp_path / "metrics.json", folder / "exact.json", folder / "official.json")
    )
    assert {key: ours[key] for key in exact} == pytest.approx(exact, abs=1e-9)
    official = {key: value for key, value in official.items() if key[0] == "localization"}
    assert {key: ours[key] for key in official} == pytest.approx(official, abs=5e-4)


def test_all_three_layouts_and_any_number_of_threads_agree(case):
    expected = evaluate(case)
    shutil.copytree(case / "maps/part/test", case / "second/part")
    assert evaluate(case, "second") == evaluate(case, "second/part") == expected
    assert evaluate_folder(case / "data", "part", case / "maps", threads=3) == expected
    assert (expected["num_images"], expected["num_defects"]) == (6, 4)


@pytest.mark.parametrize(
    ("suffix", "dtype", "mode"), [(".PNG", "u2", None), (".tif", "f4", None), (".TIFF", "u1", "RGB")]
)
def test_map_and_channel_formats_agree(case, suffix, dtype, mode):
    expected = evaluate(case)
    for path in list((case / "maps").rglob("*.png")):
        values = np.asarray(Image.open(path)).astype(dtype)
        path.unlink()
        save(path.with_suffix(suffix), values, mode)
    for path in (case / "data").rglob("*.png"):
        Image.open(path).convert("RGBA" if mode else "RGB").save(path)
    for junk in (
        "maps/part/test/good/notes.txt",
        "maps/part/test/good/._0.png",
        "data/part/ground_truth/crack/.DS_Store",
    ):
        (case / junk).write_text("junk")
    assert evaluate(case) == expected


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_maps_of_another_size_are_resized_bicubically_with_one_warning(case, caplog, dtype):
    for path in list((case / "maps").rglob("*.png")):
        small = np.asarray(Image.open(path))[::2, ::2].astype(dtype)
        relative = path.relative_to(case / "maps").with_suffix(".tif")
        save(case / "small" / relative, small)
        save(
            case / "enlarged" / relative, np.asarray(Image.fromarray(small).resize((16, 12), Image.Resampling.BICUBIC))
        )
    assert evaluate(case, "small") == evaluate(case, "enlarged")
    assert caplog.text.count("resized") == 1


def test_a_relative_saturation_that_rounds_to_zero_is_one_pixel(case):
    for path in (case / "data").rglob("*.png"):
        save(path, channel(7))
    for path in (case / "maps").rglob("crack*/*.png"):
        scores = np.zeros((12, 16), np.uint8)
        scores[2, 3] = 255
        save(path, scores)
    assert evaluate(case)["localization"]["auc_spro"]["0.01"] == pytest.approx(1)


def test_plain_masks_need_no_config(case):
    for path in (case / "data").rglob("*.png"):
        save(path, channel())
    expected = evaluate(case)
    (case / "data/part/defects_config.json").unlink()
    for path in list((case / "data").rglob("*.png")):
        shutil.rmtree(path.parent)
        save(path.parent.with_name(f"{path.parent.name}_mask.png"), channel())
    assert evaluate(case) == expected


MAPS, TRUTH = "maps/part/test/crack", "data/part/ground_truth/crack"
FAULTS = {
    "has no map": (lambda c: (c / MAPS / "0.png").unlink(), f"{TRUTH}/0"),
    "has no ground truth": (lambda c: save(c / MAPS / "new.png", channel()), "new.png"),
    "same id": (lambda c: save(c / MAPS / "0.tif", channel()), "0.tif"),
    "no PNG": (lambda c: (c / TRUTH / "0/000.png").unlink(), f"{TRUTH}/0"),
    "all zero": (lambda c: save(c / TRUTH / "0/001.png", channel(0)), "001.png"),
    "more than one non-zero": (
        lambda c: save(c / TRUTH / "0/001.png", channel() | np.eye(12, 16, dtype="u1")),
        "001.png",
    ),
    "not in defects_config": (lambda c: save(c / TRUTH / "0/001.png", channel(3)), "001.png"),
    "size differs": (lambda c: save(c / TRUTH / "0/001.png", channel(shape=(9, 9))), "001.png"),
    "NaN or infinity": (lambda c: save(c / "maps/part/test/good/n.tif", np.full((12, 16), np.inf, "f4")), "n.tif"),
    "planes differ": (lambda c: save(c / MAPS / "0.png", np.dstack([channel(), channel(1), channel()])), "0.png"),
    "cannot be read": (lambda c: (c / MAPS / "0.png").write_bytes(b"\x89PNG"), "0.png"),
    "given twice": (
        lambda c: (c / "data/part/defects_config.json").write_text(json.dumps(TYPES * 2)),
        "defects_config",
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_names_its_file_and_writes_nothing(case, cause):
    spoil, name = FAULTS[cause]
    spoil(case)
    with pytest.raises(SystemExit) as stop:
        command(case)
    assert cause in stop.value.code and name in stop.value.code
    assert not (case / "out").exists()


def test_several_experiments_and_their_tables(case, capsys):
    shutil.copytree(case / "data/part", case / "data/other")
    shutil.copytree(case / "maps", case / "second")
    shutil.copytree(case / "maps/part", case / "second/other")
    listing = {"exp_base_dir": str(case), "anomaly_maps_dirs": {"central": "maps", "<b>x": "second"}}
    (case / "list.json").write_text(json.dumps(listing, indent=1), "utf-8-sig", newline="\r\n")
    flags = [
        "--dataset_base_dir",
        case / "data",
        "--experiment_configs",
        case / "list.json",
        "--output_dir",
        case / "out",
    ]
    run_command("evaluate_multiple", [*map(str, flags), "--dry_run", "True"])
    assert not (case / "out").exists()
    result = python(SCRIPTS / "evaluate_multiple_experiments.py", *flags)
    assert "central: skipping other" in result.stderr
    expected = evaluate(case)
    assert json.loads((case / "out/central/part/metrics.json").read_text()) == expected

    printed = python(SCRIPTS / "print_metrics.py", "--metrics_folder", case / "out", "--integration_limit", "1").stdout
    titles = [line.split(": ")[1] for line in printed.splitlines() if line.startswith("AUC-sPRO up to FPR 1.0")]
    assert titles == ["crack", "crack_large", "mean over folders", "all images"]
    value = f"{expected['localization']['auc_spro']['1.0']:.4f}"
    rows = [line.split() for line in printed.split("all images")[1].splitlines()]
    assert ["central", "-", value, value] in rows and ["<b>x", value, value, value] in rows


@pytest.mark.parametrize("kind", ["localization", "classification"])
def test_loco_folders_give_three_tables(case, capsys, kind):
    for parent in (case / "maps/part/test", case / "data/part/ground_truth"):
        (parent / "crack").rename(parent / "logical_anomalies")
        (parent / "crack_large").rename(parent / "structural_anomalies")
    command(case)
    capsys.readouterr()
    run_command("print_metrics", ["--metrics_folder", str(case / "out"), "--metric_type", kind])
    lines = capsys.readouterr().out.splitlines()
    titles = [line.split(": ")[1] for line in lines if line.startswith("AUC")]
    assert titles == ["structural_anomalies", "logical_anomalies", "mean over folders"]
    first, second, mean = (float(line.split()[1]) for line in lines if line.startswith("out "))
    assert mean == pytest.approx((first + second) / 2, abs=1e-4)
