"""Real plants: camera folders and manifests, through to a verdict and a model for each."""

import json
import shutil

import numpy as np
import pytest
from helpers import write_plants
from PIL import Image, ImageDraw

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.sources import load_categories
from fedrobust.results.terminal import print_result


@pytest.fixture
def plants(tmp_path):
    return write_plants(tmp_path / "plants")


@pytest.fixture
def plan(make_config, plants, tmp_path):
    def plan(**changes):
        config = make_config(**{"data__root": None if "data__manifest" in changes else plants} | changes)
        return make_plan(config, load_categories(config, tmp_path)[0])

    return plan


def splits(plan):
    def names(photos):
        return [photo.path.name for photo in photos]

    return {s.name: (names(s.photos), names(s.held_out), names(t.photo for t in s.test)) for s in plan.sites}


def rows_of(plants):
    return [[str(p.relative_to(plants)), *p.relative_to(plants).parts[:2]] for p in sorted(plants.rglob("*.png"))]


def manifest(plants, rows, header="path,site,label", form=lambda text: text.encode()):
    (plants / "list.csv").write_bytes(form("\n".join([header, *map(",".join, rows)]) + "\n"))
    return plants / "list.csv"


def test_a_manifest_and_folders_give_the_same_run_and_each_plant_its_model(run, plants, tmp_path, capsys):
    found = run(data__root=plants, aggregation__strategy="robust")
    listed = manifest(plants, rows_of(plants)[::-1])
    assert found == run(
        data__root=None, data__manifest=listed, aggregation__strategy="robust", output__dir=tmp_path / "m"
    )
    assert found["flagged_clients"] == [] and found["dropped_clients"] == {} and found["certificate"] is None
    assert any("withstands no lying or careless site" in note for note in found["notes"])
    split = json.loads((tmp_path / "out/default/partition.json").read_text())
    for number, site in found["clients"].items():
        model, verdict = load_model(tmp_path / "out/default/sites" / site["name"]), site["verdict"]
        own_scores = [model.predict(split["images"][i]).score for i in split["held_out"][number]]
        assert model.own and site["rows_kept"] and model.threshold >= max(own_scores) * (1 - 1e-5)
        caught = [p.is_defective for p in model.predict_batch((plants / site["name"] / "NG").iterdir())]
        assert (verdict["caught"]["federated"]["count"], verdict["caught"]["images"]) == (sum(caught), 4)
        assert verdict["verdict"] == "cannot tell" and verdict["false_alarms"]["images"] == 20 - len(
            split["partition"][number]
        )
    print_result(json.loads((tmp_path / "out/summary.json").read_text()), tmp_path / "out")
    escapes, alarms, federate, page, *rest = capsys.readouterr().out.strip().splitlines()
    assert escapes.startswith(f"How many defects pass? {1 - found['verdict']['caught']['federated']['count'] / 12:.1%}")
    assert alarms.startswith("How many good parts are rejected?") and "would settle it" in federate
    assert page.endswith(str(tmp_path / "out/report.html")) and len(rest) < 15
    assert found["verdict"]["caught"]["images"] == 12

    main(["exclude", "--model", str(tmp_path / "out/default"), "--sites", "0", "--output_dir", str(tmp_path / "less")])
    before, model = (load_model(tmp_path / folder / "sites/b") for folder in ("out/default", "less"))
    old, new = (max(m.predict(split["images"][i]).score for i in split["held_out"]["1"]) for m in (before, model))
    assert set(model.shared.sites) == {1, 2} and "only scaled" in model.threshold_note
    assert model.threshold == pytest.approx(before.threshold * new / old, rel=1e-3)


FORMS = {
    "Excel": lambda text: text.replace("\n", "\r\n").replace("/", "\\").encode("utf-8-sig"),
    "semicolons": lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "title and gaps": lambda text: ("Our images,,\n,,\n" + text.replace("\n", ",\n\n")).encode(),
    "typed": lambda text: text.replace("path,site", "Path ,SITE").replace(",OK", ", good ").encode(),
    "quoted": lambda text: ('"' + text.replace(",", '","').replace("\n", '"\n"') + '"').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_manifest_as_a_spreadsheet_saves_it(plan, plants, form):
    assert splits(plan(data__manifest=manifest(plants, rows_of(plants), form=FORMS[form]))) == splits(plan())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["a/OK/gone.png", "a", "OK"], "line 2: its path 'a/OK/gone.png' is not a file"),
        (["a/OK/00.png", "a", "1"], "line 2: unknown label '1'.*data.defect_labels"),
        (["a/OK/00.png", "", "OK"], "line 2: its site is empty"),
        (["a/OK/00.png", "../a", "OK"], "cannot name a folder"),
        (["a/OK/00.png", "A", "OK"], "'a' is spelt 'A' further up"),
        (["a/OK/00.png", "a", "OK"], "lists the image of line 2 again"),
        (["a/OK/00.png", "a", "OK", "more"], "more cells than the header"),
    ],
)
def test_a_bad_row_is_named(plan, plants, row, message):
    with pytest.raises(FedRobustError, match=message):
        plan(data__manifest=manifest(plants, [row, *rows_of(plants)]))


def test_splits_masks_and_labels_of_ones_own(plan, plants):
    Image.new("L", (96, 96), 255).save(plants / "mask.bmp")
    parts = {"00.png": "Test", "01.png": "val", "02.png": "train"}
    rows = [
        [p, site, str(int(label == "NG")), parts.get(p[-6:], ""), "mask.bmp" * (label == "NG")]
        for p, site, label in rows_of(plants)
    ]
    listed = manifest(plants, rows, "path,site,label,split,mask")
    site = plan(data__manifest=listed, data__good_labels="0", data__defect_labels="1").sites[0]
    assert [s.photo.path.name for s in site.test if not s.defective] == ["00.png"]
    assert [p.path.name for p in site.held_out] == ["01.png"] and len(site.photos) == 18
    assert [bool(s.truth) for s in site.test] == [s.defective for s in site.test]


def test_bursts_stay_together_named_or_not_and_privacy_says_that_it_parts_them(plan, plants):
    rng = np.random.default_rng(0)
    for path in plants.glob("*/OK/*.png"):  # generated plates are near-duplicates to begin with; real parts have grain
        grain = Image.fromarray(rng.integers(0, 256, (24, 24, 3), np.uint8)).resize((96, 96))
        Image.blend(Image.open(path), grain, 0.2).save(path)
    assert not any("near-duplicates" in note for note in plan().notes)
    for path in list(plants.glob("a/OK/*.png")):
        noisy = np.asarray(Image.open(path)) + rng.normal(0, 2, (96, 96, 3))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path.with_name(f"{path.stem}_again.jpg"), quality=90)
    assert "near-duplicates" in str(plan(differential_privacy={"epsilon": 1}).notes)
    for grouped in (plan(), plan(data__group_pattern=r"OK/(\d+)")):
        bank, threshold, test = ({name[:2] for name in names if name[0] != "n"} for names in splits(grouped)["a"])
        assert len(bank) + len(threshold) + len(test) == len(bank | threshold | test) == 20 and threshold and test
        assert not any("near-duplicates" in note for note in grouped.notes)
    with pytest.raises(FedRobustError, match="site a: its good images form 1 groups"):
        plan(data__group_pattern="OK")


def test_a_sites_split_depends_on_no_other_site_and_its_test_set_on_no_seed(plan, plants):
    whole, alone, reseeded = splits(plan()), splits(plan(data__root=plants / "b")), splits(plan(seed=1))
    assert alone == {"b": whole["b"]} and reseeded["b"][2] == whole["b"][2] and reseeded["b"][1] != whole["b"][1]


def test_folders_that_would_be_passed_over_are_named(plan, plants):
    (plants / "a/NG").rename(plants / "a/Ausschuss")
    assert any("Ausschuss: 4 files are not used" in note for note in plan().notes)
    assert not any("not used" in note for note in plan(data__defect_labels=["ausschuss", "NG"]).notes)
    shutil.copy(plants / "b/NG/n0.png", plants / "b/OK/filed_twice.png")
    with pytest.raises(FedRobustError, match="with the other label"):
        plan()
    (plants / "a/OK").rename(plants / "a/Gut")
    with pytest.raises(FedRobustError, match="plants/a: has no image in a folder named OK"):
        plan()


def test_an_ignore_mask_keeps_the_background_out_of_bank_and_score(run, plants, tmp_path):
    mask = Image.new("L", (48, 48))
    mask.paste(255, (0, 0, 24, 48))
    mask.save(plants / "a/ignore.png")
    found = run(data__root=plants / "a", model__coreset_ratio=1, aggregation__global_bank_size=5000)
    assert found["clients"]["0"]["rows_sent"] == found["clients"]["0"]["images"] * 12 * 6
    model, picture = load_model(tmp_path / "out/default/sites/a"), Image.open(plants / "a/OK/00.png").copy()
    before = model.predict(picture).anomaly_map
    ImageDraw.Draw(picture).rectangle((10, 10, 47, 80), "red")
    assert np.array_equal(model.predict(picture).anomaly_map, before) and not before[:, :48].any()
    ImageDraw.Draw(picture).rectangle((60, 20, 70, 30), "red")
    assert model.predict(picture).is_defective
    Image.new("L", (48, 20), 255).save(plants / "a/ignore.png")
    with pytest.raises(FedRobustError, match=r"ignore\.png: must be white where"):
        run(data__root=plants / "a")


@pytest.mark.slow
def test_tiles_keep_a_speck_that_shrinking_loses(run, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(14):
        values = np.clip(128 + rng.normal(0, 6, (576, 576)), 0, 255).astype(np.uint8)
        if number >= 10:
            values[287:289, 100 + 90 * (number - 10) :][:, :2] = 255  # on a seam
            values[289:291, 100 + 90 * (number - 10) :][:, :2] = 0
        (folder := tmp_path / "plant" / ("NG" if number >= 10 else "OK")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(folder / f"{number}.png", compress_level=1)
    shrunk = run(data__root=tmp_path / "plant", preprocessing__size=[64, 64])
    assert any("shrunk 9.0 times" in note and "preprocessing.tiles=[5, 5]" in note for note in shrunk["notes"])
    tiled = run(data__root=tmp_path / "plant", preprocessing={"size": [192, 192], "tiles": [2, 2]})
    assert shrunk["federated"]["escape_rate"] >= 0.5 and tiled["federated"]["escape_rate"] == 0
    box = load_model(tmp_path / "out/default/sites/plant").predict(folder / "13.png").boxes[0]
    assert box.left <= 370 < box.right and box.top <= 288 < box.bottom


@pytest.mark.parametrize(
    ("backbone", "stride", "size"), [("resnet18", 8, (384, 192)), ("dinov2_small", 14, (168, 112))]
)
def test_tiles_are_joined_where_they_belong(backbone, stride, size):
    import torch

    from fedrobust.features.network import Tiled, patch_shape
    from fedrobust.features.spec import FeatureSpec

    spec = FeatureSpec(backbone, "", ("layer2",) * (backbone == "resnet18"), 3, size, (0, 0, 0), (1, 1, 1), (3, 2))
    image = torch.rand(1, 3, *size[::-1])

    def pool(window):
        return torch.nn.functional.avg_pool2d(window, stride).permute(0, 2, 3, 1)

    assert torch.equal(Tiled(spec, pool)(image), pool(image))
    assert patch_shape(spec)[:2] == (size[1] // stride, size[0] // stride)


def test_repeats_do_not_pass_for_evidence(plan, plants):
    for n in range(9):
        shutil.copy(plants / "a/NG/n0.png", plants / f"a/NG/copy{n}.png")
    Image.open(plants / "b/NG/n0.png").save(plants / "b/NG/again.jpg", quality=95)
    made = plan()
    assert [sum(sample.defective for sample in site.test) for site in made.sites] == [4, 5, 4]
    assert "site a: 9 test images are copies" in str(made.notes)
    clusters = {photo.path.name: photo.cluster for photo in made.sites[1].test_photos}
    assert clusters["again.jpg"] == clusters["n0.png"]


def test_a_plant_with_little_or_oddly_split_data_stays_in_and_is_told(run, plants, tmp_path):
    rows = [row for row in rows_of(plants) if row[1] != "c" or row[0].endswith(("00.png", "01.png"))]
    rows = [[*row, "calibration" * (row[1] == "a" and row[0][-6] == "1")] for row in rows]  # and two repeats follow
    found = run(
        data__root=None, data__manifest=manifest(plants, rows, "path,site,label,split"), aggregation__strategy="robust"
    )
    assert [(site["images"], site["held_out"]) for site in found["clients"].values()] == [(3, 12), (10, 5), (2, 0)]
    assert found["clients"]["0"]["local"]["bank_rows"] == len(load_model(tmp_path / "out/default/sites/a").own.rows)
    assert (
        not found["dropped_clients"]
        and "so it has the other sites'" in load_model(tmp_path / "out/default/sites/c").threshold_note
    )


def test_categories_within_sites_and_those_that_a_site_lacks(make_config, plants, tmp_path):
    for site, category, good in (("a", "gear", "OK"), ("b", "gear", "OK"), ("a", "shaft", "OK"), ("b", "shaft", "IO")):
        shutil.copytree(plants / site / "OK", tmp_path / "nested" / site / category / good)
    config = make_config(data__root=tmp_path / "nested")
    gear, shaft = (make_plan(config, category) for category in load_categories(config, tmp_path))
    assert (len(gear.sites), len(shaft.sites)) == (
        2,
        1,
    ) and "no image of shaft was found for the sites b" in shaft.notes
    assert "b/shaft: 20 files are not used" in str(shaft.notes)
