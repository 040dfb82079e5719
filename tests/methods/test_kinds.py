"""The Gaussian with no noise, and PaDiM from docs/extending.md as a kind from another package."""

import json
import sys

import numpy as np
import pytest
from helpers import SMALL, SMALL_FLAGS, joined_sites, table
from PIL import Image

from fedrobust import FedRobustError, load_model, run_study
from fedrobust.cli import main
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.methods.registry import find_method
from fedrobust.models import Step
from fedrobust.updates.messages import Request

PADIM = {"model__detector": "padim", "model__params": {"features": 8}}
pytestmark = pytest.mark.usefixtures("docs_package")


def test_padim_is_federated_saved_loaded_and_scores_as_brute_force_does(run, docs_package, parts, tmp_path):
    assert len((docs_package / "padim.py").read_text().splitlines()) < 80
    found, folder = run(**PADIM), tmp_path / "out/plate"
    model, split = load_model(folder), json.loads((folder / "partition.json").read_text())
    assert found["detector"] == model.kind == json.loads((folder / "model.json").read_text())["kind"] == "padim"
    assert found["federated"]["auc_spro"]["0.3"] == pytest.approx(found["centralized"]["auc_spro"]["0.3"], abs=1e-5)

    used = [i for site, indices in split["partition"].items() for i in indices if i not in split["held_out"][site]]
    path, channels = next((parts / "plate/test/stain").iterdir()), np.random.default_rng(42).permutation(384)[:8]
    *good, test = np.array(model.patches([*(Image.open(split["images"][i]) for i in used), Image.open(path)]))
    good, grid = np.array(good, float)[..., channels], np.empty(test.shape[:2])
    for y, x in np.ndindex(grid.shape):
        offset = test[y, x, channels] - good[:, y, x].mean(0)
        grid[y, x] = np.sqrt(offset @ np.linalg.solve(np.cov(good[:, y, x].T, bias=True) + 0.01 * np.eye(8), offset))
    expected = heat_map(grid, (96, 96), Image.open(path).size).max()
    (recorded,) = (float(row["score"]) for row in table(folder / "test_scores.csv") if row["path"] == str(path))
    assert model.predict(path).score == pytest.approx(expected, rel=1e-4) == recorded


def test_a_gaussian_with_no_noise_is_the_pooled_one_and_repeats(run, tmp_path):
    found = run(model__detector="gaussian")
    assert found == run(model__detector="gaussian") and found["privacy"] is None
    assert found["federated"]["auc_spro"]["0.3"] == pytest.approx(found["centralized"]["auc_spro"]["0.3"], abs=1e-4)
    assert found["federated"]["image_auroc"] > 0.9 and found["local"]["bank_rows"] == 1
    model = load_model(tmp_path / "out/plate")
    assert (model.kind, model.private) == ("gaussian", False)


@pytest.mark.parametrize("kind", [PADIM, {"model__detector": "gaussian"}])
@pytest.mark.slow
def test_defences_serve_sums_and_their_threshold(run, kind):
    attack = {"type": "noise", "params": {"noise_std": 1000}}
    without, summed = run(**kind, attack__type="non_finite"), run(**kind, attack=attack)
    defended = run(**kind, attack=attack, aggregation__strategy="multi_krum")
    spro = [found["federated"]["auc_spro"]["0.3"] for found in (without, summed, defended)]
    assert spro[1] < spro[0] - 0.1 and spro[2] == pytest.approx(spro[0], abs=0.005)
    lying = kind | {"attack__type": "inflate_scores"}
    moved, held = run(**lying), run(**lying, aggregation__strategy="robust")
    assert moved["federated"]["threshold"] > 20 * held["federated"]["threshold"]
    assert held["rule"] == "trimmed_mean" and "combined by trimmed_mean" in str(held["notes"])


@pytest.mark.parametrize("noise", ["site", "shared"])
def test_privacy_serves_an_outside_kind(run, tmp_path, noise):
    found = run(**PADIM, differential_privacy={"epsilon": 50, "noise": noise})
    assert [release["statistic"] for release in found["privacy"]["releases"]] == ["moments", "scores"]
    assert "floor" in found and "with_own_bank" not in found and load_model(tmp_path / "out/plate/share").private


def test_a_private_site_clips_what_a_kind_gives_and_a_plain_one_does_not(make_config, remembered, tmp_path):
    request = Request("moments", 1)
    private = joined_sites(make_config(**PADIM, differential_privacy={"epsilon": 5}), tmp_path, "private")[0]
    plain = joined_sites(make_config(**PADIM), tmp_path)[0]
    extra = private.held_out[:1]
    assert np.linalg.norm(private.exact(request, extra) - private.exact(request)) == pytest.approx(1)
    assert np.linalg.norm(plain.compute(request, extra) - plain.compute(request)) > 10


def test_a_private_run_says_that_its_model_is_a_gaussian(run):
    found = run(differential_privacy={"epsilon": 5})
    assert found["detector"] == "gaussian" and "the baselines use patchcore" in str(found["notes"])
    assert found["local"]["bank_rows"] == 400


@pytest.mark.slow
def test_onnx_audits_and_calibration_serve_an_outside_kind(run, parts, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run(**PADIM)
    model, image = ["--model", str(tmp_path / "out/plate")], next((parts / "plate/test/stain").iterdir())
    main(["export", *model, "--output_dir", str(tmp_path), "--format", "onnx"])
    score = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["score"], {"image": np.array(Image.open(image))})
    assert score[0] == pytest.approx(load_model(model[1]).predict(image).score, rel=1e-3)

    flags = ["--parts", "adversarial", "--epsilons", "16/255", "--set", "adversarial.images=2", "adversarial.steps=5"]
    main(["audit", "detector", *model, "--output_dir", str(tmp_path / "a"), *flags, "adversarial.attacks=momentum"])
    assert [row["accuracy"] for row in table(tmp_path / "a/adversarial.csv") if "alarm" in row["aim"]][-1] == "0.0"

    flags = ["--data_root", str(parts), "--output_dir", str(tmp_path), "--runs", "1", "--trials", "300", *SMALL_FLAGS]
    main(
        ["audit", "privacy", "--config", "fedavg_dp_config", *flags, "model.detector=padim", "model.params.features=4"]
    )
    found = json.loads((tmp_path / "privacy_audit.json").read_text())["categories"]["plate"]
    assert found["membership"]["plain"]["auc"] > 0.6 and found["canary"]["tenth_of_the_noise"]["epsilon"] > 1

    main(["calibrate", *model, "--output_dir", str(tmp_path / "c"), str(parts / "plate/test/good")])
    assert load_model(tmp_path / "c").kind == "padim"
    with pytest.raises(SystemExit, match="this kind of model cannot keep an own bank"):
        main(["calibrate", *model, "--output_dir", str(tmp_path / "d"), "--add", str(parts / "plate/test/good")])


@pytest.mark.slow
def test_a_study_compares_kinds_and_its_report_needs_no_package(in_process, remembered, parts, tmp_path, monkeypatch):
    grid = {"detector": ["patchcore", "padim"], "epsilon": ["none", 50]}
    rows = run_study(SMALL | {"study": {"grids": [grid]}}, data_root=parts, output_dir=tmp_path, report=False)
    assert rows.groupby("detector").size().to_dict() == {"gaussian": 5, "padim": 10, "patchcore": 5}
    find_method.cache_clear()
    monkeypatch.setattr("fedrobust.methods.registry.entry_points", None)
    main(["report", str(tmp_path)])
    assert "| padim, ε=50 site noise |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"aggregation__strategy": "quorum"}, "quorum works on banks"),
        ({"aggregation__keep_own_bank": True}, "keep_own_bank: a padim model"),
        ({"inference__num_neighbors": 2}, "num_neighbors.*sends sums"),
        ({"federated__sample_share": 0.5}, "sample_share.*sends sums"),
        ({"differential_privacy__unit": "patch"}, "unit.*sends sums"),
        ({"model__params": {"feature": 3}}, "did you mean 'features'"),
        (
            {"model__detector": "padim:PaDiM"},
            "valid choices: patchcore, gaussian, lessons, .*padim.*entry point",
        ),
    ],
)
def test_a_pair_that_cannot_work_is_refused_with_the_reason(run, changes, reason):
    with pytest.raises(FedRobustError, match=reason):
        run(**PADIM | changes)


@pytest.mark.parametrize(
    "steps",
    [[], ["a"], [Step("a"), Step("b")], [Step("scores")], [Step("a", bound=0)], [Step("a", 0.5), Step("a", 0.5, 2)]],
)
def test_steps_that_would_overspend_or_mislead_are_refused(make_config, monkeypatch, steps):
    monkeypatch.setattr(find_method("padim").kind_class, "steps", steps)
    with pytest.raises(FedRobustError, match="padim needs steps"):
        make_config(**PADIM).method_for((2, 2, 16))


def test_opening_a_model_imports_nothing_that_its_file_names(run, tmp_path, monkeypatch):
    run(**PADIM)
    (tmp_path / "planted.py").write_text("Kind = None")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "out/plate/model.json"
    for name in ("planted", "planted:Kind"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"kind": name}))
        with pytest.raises(FedRobustError, match=rf"model\.json.*unknown kind of model '{name}'"):
            load_model(path.parent)
    assert "planted" not in sys.modules


def test_what_is_measured_is_what_comes_back_from_saving(run, monkeypatch):
    kind = find_method("padim").kind_class
    monkeypatch.setattr(
        kind, "load", staticmethod(lambda a, load=kind.load: load(a | {"whitening": 0 * a["whitening"]}))
    )
    find_method.cache_clear()
    assert {run(**PADIM)[arm]["image_auroc"] for arm in ("federated", "local")} == {0.5}


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("fit", lambda *_: {}, "PaDiM.fit must return"),
        (
            "load",
            staticmethod(lambda a: sys.modules["padim"].Gaussians(a | {"mean": a["mean"][0, 0, :3]})),
            "cannot score",
        ),
    ],
)
def test_a_mistake_in_a_kind_is_named(run, monkeypatch, member, value, message):
    monkeypatch.setattr(find_method("padim").kind_class, member, value)
    find_method.cache_clear()
    with pytest.raises(FedRobustError, match=message):
        run(**PADIM)


def test_cached_scores_do_not_outlive_an_edit_of_the_model(docs_package):
    model, source = find_method("padim").load, docs_package / "padim.py"
    text, before = source.read_text(), model({}).key
    source.write_text(text + "\n")
    assert model({}).key != before
    source.write_text(text)
