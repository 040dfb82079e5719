"""What the table of methods against categories needs: one test set, times, and other libraries' models."""

import numpy as np
import pytest
import yaml
from helpers import SMALL, small_config, table

from fedrobust.cli import main
from fedrobust.config.files import load_config, overridden
from fedrobust.core.errors import FedRobustError
from fedrobust.data import elpv
from fedrobust.data.synthetic import write_parts
from fedrobust.features.cache import ArrayCache
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.sources import load_categories
from fedrobust.report.groups import arrange
from fedrobust.report.overview import Overview
from fedrobust.study.cells import make_cells
from fedrobust.study.grid import load_study
from fedrobust.study.results import read_results


@pytest.fixture(scope="module")
def lots(tmp_path_factory):
    """Parts named as commutators are. Lots 0 to 15 are for training, and defects lie in all twenty."""
    root = tmp_path_factory.mktemp("lots")
    write_parts(root / "commutator", 0, [0] * 48, [0] * 40)
    for kind, lots in (("train/good", range(16)), ("test/good", range(16, 20))):
        for at, path in enumerate(sorted((root / "commutator" / kind).iterdir())):
            path.rename(path.with_stem(f"kos{lots[at % len(lots)]}_{path.stem}"))
    defective = sorted(path for path in root.glob("commutator/test/*/*") if path.parent.name != "good")
    for at, path in enumerate(defective):
        mask = root / "commutator/ground_truth" / path.parent.name / f"{path.stem}_mask.png"
        for file in (path, mask):
            file.rename(file.with_stem(f"kos{at % 20}_{file.stem}"))
    return root


def test_all_methods_of_the_comparison_have_one_test_set_and_none_has_seen_its_lots(lots, tmp_path):
    _, _, points = load_study("comparison", {"data.root": lots, "study.seeds": [0], "data.defects_per_site": 1})
    plans = [cell.plan for cell in make_cells(points, tmp_path, None)]
    assert len(plans) == 21 and len({tuple(site.test_photos) for plan in plans for site in plan.sites}) == 1
    taught = {photo.group for plan in plans for site in plan.sites for photo in site.teaching}
    test = plans[0].sites[0].test
    assert taught and taught.isdisjoint(sample.photo.group for sample in test)
    assert {sample.photo.group for sample in test if not sample.defective} == {f"kos{n}" for n in range(16, 20)}


def test_groups_are_dealt_whole_unless_their_category_is_named(lots, tmp_path):
    def sites_of_a_lot(**settings):
        config = small_config(data__root=lots, data__group_pattern=r"kos\d+", **settings)
        plan = make_plan(config, load_categories(config, tmp_path)[0])
        held = [{photo.group for photo in (*site.photos, *site.held_out)} for site in plan.sites]
        return max(sum(f"kos{lot}" in each for each in held) for lot in range(16))

    assert sites_of_a_lot() == 1 < sites_of_a_lot(data__split_groups_of="commutator")


def test_elpv_as_a_category_tests_good_cells_of_other_modules_and_no_tuning_cell():
    split = elpv.as_category()
    good = {split.groups[path] for path, kind, _ in split.tests if kind == "good"}
    assert good.isdisjoint(split.groups[path] for path in split.train) and len(good) > 10
    assert {*split.train, *(path for path, _, _ in split.tests)} == {c.path for c in elpv.cells() if not c.tuning}


def test_a_centre_crop_gives_the_features_of_the_cropped_image_and_copies_them_outwards(parts, weights, tmp_path):
    def embedder(size, crop=None):
        config = small_config(data__root=parts, preprocessing__size=size, preprocessing__center_crop=crop)
        return make_plan(config, load_categories(config, tmp_path)[0]).open_store(ArrayCache(tmp_path)).embedder

    image = np.random.default_rng(0).standard_normal((96, 128, 3), np.float32)
    (whole,) = embedder([128, 96], [64, 64]).embed([image])
    (centre,) = embedder([64, 64]).embed([image[16:80, 32:96]])
    np.testing.assert_allclose(whole, np.pad(centre, ((2, 2), (4, 4), (0, 0)), "edge"), atol=1e-5)
    with pytest.raises(FedRobustError, match=r"center_crop: .* less a multiple of 32"):
        embedder([128, 96], [100, 64])
    assert load_config("patchcore_paper").preprocessing.center_crop == (224, 224)


def study(folder, parts, **keys):
    settings = overridden({"federated": {"num_clients": 2}, "study": {"seeds": [0]} | keys}, SMALL)
    (folder / "s.yaml").write_text(yaml.safe_dump(settings))
    main(["study", "--config", f"{folder}/s.yaml", "--data_root", str(parts), "--output_dir", f"{folder}/out"])
    return read_results(folder / "out")


@pytest.fixture
def no_report(in_process, monkeypatch):
    monkeypatch.setattr("fedrobust.commands.report.report_on", lambda *_: None)


def test_a_setting_is_timed_once_and_a_missing_anomalib_is_named(parts, weights, tmp_path, no_report, monkeypatch):
    for module in ("runner", "baselines"):
        monkeypatch.setattr(f"fedrobust.study.{module}.anomalib_version", lambda: None)
    keys = {"timed": True, "anomalib": {"PaDiM": {"model": "Padim"}}}
    first = study(tmp_path, parts, **keys)
    assert first.cells[0].seconds > 0 and "anomalib is not installed" in first.baselines[0].status
    assert study(tmp_path, parts, **keys).cells[0].seconds == first.cells[0].seconds
    seconds = {row[0]: row[1] for row in Overview(arrange(first)).costs().rows}
    assert seconds["federated_coreset"].isdigit() and seconds["patchcore, pooled"] == "-"


@pytest.mark.slow
def test_anomalibs_models_are_baselines_pooled_and_alone(parts, weights, tmp_path, in_process):
    pytest.importorskip("anomalib", reason="the extra anomalib is not installed")
    model = {"model": "Patchcore", "params": {"backbone": "resnet18", "coreset_sampling_ratio": 0.002}}
    baselines = {"theirs": model, "lone": model | {"trained": "alone"}, "misspelt": {"model": "Pachcore"}}
    with pytest.raises(SystemExit, match=r"misspelt: .*Pachcore"):
        study(tmp_path, parts, anomalib=baselines)
    figures = {row["method"]: row for row in table(tmp_path / "out/table.csv") if row["figure"] == "image AUROC"}
    assert float(figures["theirs, pooled"]["mean"]) > 0.8 and float(figures["lone, alone"]["mean"]) > 0.7
    alone = next(each for each in read_results(tmp_path / "out").baselines if each.name == "lone").record["clients"]
    assert alone["0"]["threshold"] != alone["1"]["threshold"]


def test_the_map_of_a_model_that_crops_stays_where_the_defect_is():
    from fedrobust.study.anomalib_models import uncropped

    heat = np.zeros((224, 112), np.float32)
    heat[10, 20] = 1
    whole = uncropped(heat, np.array([224 / 256, 112 / 128]))
    assert whole.shape == (256, 128) and np.argwhere(whole).tolist() == [[26, 28]]
