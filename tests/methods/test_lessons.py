"""The `lessons` kind: its scores, what it learns from whom, and how it is measured."""

import json
import math
import shutil

import numpy as np
import pytest
from helpers import SMALL, SMALL_FLAGS, distances, table, write_plants
from PIL import Image
from scipy import linalg

from fedrobust import FedRobustError, load_model, run_study
from fedrobust.audit.detector.inputs import open_audit
from fedrobust.audit.settings import load_audit_config
from fedrobust.cli import main
from fedrobust.data import elpv
from fedrobust.detector.detector import load_stored
from fedrobust.evaluation.metrics import escapes_at
from fedrobust.report.audit_record import Source

LESSONS = {"model__detector": "lessons", "aggregation__strategy": "robust"}


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def patches_of(model, path):
    (grid,) = model.patches([Image.open(path).convert("RGB")])
    return grid[..., :384].reshape(-1, 384).astype(float)


def by_brute_force(model, path):
    """The standardised scores of docs/lessons.md: the bank's, and each lesson's."""
    stored, patches = model.shared.dump(), patches_of(model, path)
    mean, matrix = patches.mean(0), stored["matrix"].astype(float)
    near = distances((patches - mean) @ matrix, stored["bank"] @ matrix).min(1)
    for_means = stored["mean_matrix"]
    whole = distances([mean @ for_means], stored["means"] @ for_means).min()
    if "others_bank" in stored:
        banks = [np.hsplit(stored["others_bank"][stored["others_sites"] == s], 2) for s in set(stored["others_sites"])]
        f = stored["others_quorum"]
        theirs = np.sort([distances((patches - mean) @ matrix, rows @ matrix).min(1) for rows, _ in banks], 0)[f]
        near = np.minimum(near, theirs)
        whole = min(whole, sorted(distances([mean @ for_means], means @ for_means).min() for _, means in banks)[f])
    top = np.sort(near)[-math.ceil(len(near) / 100) :].mean()
    (features,) = model.patches([Image.open(path).convert("RGB")])
    further = model.shared.bank.scorer(model.search)(features)[2 : len(stored["location"])]  # see test_layout.py
    bank = (np.log([top, whole, *further]) - stored["location"]) / stored["spread"]
    farthest = np.argsort(-near)[:16]
    along = (unit((patches[farthest] - stored["origin"]) @ stored["axes"]) - stored["centre"]) @ stored["directions"].T
    return bank, np.sort(along * near[farthest, None], 0)[-2:].mean(0) + stored["weights"] * bank[0] - stored["offsets"]


def scores(out, **having):
    rows = table(out / "default/test_scores.csv")
    return {row["path"]: float(row["score"]) for row in rows if having.items() <= row.items()}


def test_a_sites_model_scores_as_brute_force_does(lesson_run):
    model, won = load_model(lesson_run / "out/default/sites/a"), set()
    assert model.kind == "lessons" and model.threshold == 1 and model.shared.adopted.tolist() == [1, 2]
    Image.new("RGB", (96, 96), "black").save(blank := lesson_run.parent / "blank.png")
    for path in [*lesson_run.glob("plants/b/NG/*"), *lesson_run.glob("plants/a/NG/*"), blank]:
        bank, lessons = by_brute_force(model, path)
        expected = math.exp(min(20, 0.15 * (max(*bank, *lessons) - model.shared.cut[0])))
        found = model.predict(path)
        assert found.score == found.anomaly_map.max() == pytest.approx(expected, rel=2e-3)
        assert found.is_defective and found.boxes
        won.add(bank.max() > lessons.max())
    assert won == {False, True}


def test_a_site_whitens_by_its_own_images_and_sends_the_sum_of_its_defects_directions(lesson_run):
    folder = lesson_run / "out/default"
    model, split = load_model(folder / "sites/a"), json.loads((folder / "partition.json").read_text())
    used = [split["images"][i] for i in split["partition"]["0"] if i not in split["held_out"]["0"]]
    good, bank = np.array([patches_of(model, path) for path in used]), model.shared.bank
    for found, rows in ((bank.matrix, good - good.mean(1, keepdims=True)), (bank.axes, good)):
        covariance = np.cov(rows.reshape(-1, 384).T, bias=True)
        expected = linalg.fractional_matrix_power(covariance + 0.1 * np.trace(covariance) / 384 * np.eye(384), -0.5)
        np.testing.assert_allclose(found, expected.real, atol=1e-3 * np.abs(expected).max())
    lesson = np.zeros(384)
    for path in lesson_run.glob("plants/a/NG/*"):
        patches = patches_of(model, path)
        far = distances((patches - patches.mean(0)) @ bank.matrix, bank.rows @ bank.matrix).min(1)
        candidates = unit((patches[np.argsort(-far)[:3]] - good.mean((0, 1))) @ bank.axes)
        lesson += unit(candidates.mean(0) - np.load(folder / "uploads/0/learner.npz")["good_vectors"].mean((0, 1)))
    np.testing.assert_allclose(load_stored(folder).shared.lessons[0], lesson, atol=1e-3)


def test_a_box_lies_on_the_defect_whichever_score_rejects(run, parts, tmp_path):
    run(**LESSONS, data__defects_per_site=1, federated__num_clients=2)
    model = load_model(tmp_path / "out/plate/sites/0")
    for path in parts.glob("plate/test/stain/*"):
        heat = model.predict(path).anomaly_map
        mask = np.array(Image.open(next(parts.glob(f"plate/ground_truth/stain/{path.stem}*")))) > 0
        assert heat[mask].max() > 0.8 * heat.max() > 2 * np.median(heat)


@pytest.mark.parametrize(
    "strategy", ["robust", *(pytest.param(rule, marks=pytest.mark.slow) for rule in ("fedavg", "coordinate_median"))]
)
@pytest.mark.slow
def test_an_estimate_is_the_score_of_a_run_in_which_that_part_taught_nobody(run, tmp_path, strategy):
    plants = write_plants(tmp_path / "plants")
    for site, name in (("a", "n0"), ("a", "n1"), ("b", "n0")):  # one part, photographed at two plants
        (plants / site / f"NG/{name}.png").rename(plants / site / f"NG/part7_{name}.png")
    settings = LESSONS | {"data__root": plants, "aggregation__strategy": strategy, "aggregation__num_byzantine": 1}
    found = run(**settings, data__group_pattern=r"part7|OK/\d\d")
    estimates = scores(tmp_path / "out", site="a", estimate="True")
    assert len(estimates) == found["clients"]["0"]["federated"]["estimated_images"] == 4
    assert "figures with lessons are estimates" in str(found["notes"])
    installed = load_model(tmp_path / "out/default/sites/a")
    for at, path in enumerate(paths := sorted(plants.glob("*/NG/part7*"))):
        shutil.move(path, tmp_path / f"{at}.png")
    run(**settings, data__group_pattern=r"part7|OK/\d\d")
    without = load_model(tmp_path / "out/default/sites/a")
    for at, path in enumerate(paths[:2]):
        assert estimates[str(path)] == pytest.approx(without.predict(tmp_path / f"{at}.png").score, rel=1e-3)
        assert estimates[str(path)] != pytest.approx(installed.predict(tmp_path / f"{at}.png").score, rel=3e-3)


def test_going_alone_is_the_run_of_that_site_only(run, lesson_run):
    together = json.loads((lesson_run / "out/summary.json").read_text())["categories"]["default"]["clients"]["0"]
    alone = run(**LESSONS, data__root=lesson_run / "plants/a")["federated"]
    assert together["local"] == alone
    gains = together["gain_from_own_defects"]["image_auroc"] + together["gain_over_local"]["image_auroc"]
    assert gains == pytest.approx(together["federated"]["image_auroc"] - together["local_no_lessons"]["image_auroc"])


@pytest.mark.slow
def test_test_images_change_no_model_and_those_that_teach_are_not_tested(run, own_parts, tmp_path):
    settings = LESSONS | {"data__root": own_parts, "data__defects_per_site": 2, "federated__num_clients": 2}
    found, before = run(**settings), load_model(tmp_path / "out/plate/sites/1")
    tested = {row["path"] for row in table(tmp_path / "out/plate/test_scores.csv")}
    assert len(set(map(str, own_parts.glob("plate/test/*/*"))) - tested) == 4
    assert not found["federated"]["estimated_images"]
    assert (
        run(**settings | {"model__detector": "patchcore"})["clients"]["0"]["test_images"]
        == (found["clients"]["0"]["test_images"])
    )
    for path in own_parts.glob("plate/test/good/*"):
        Image.open(path).rotate(90).save(path)
    assert run(**settings)["federated"] != found["federated"]
    assert load_model(tmp_path / "out/plate/sites/1").model.key == before.model.key


def test_with_lessons_only_a_site_sends_one_vector_and_the_others_gain_from_it(run, in_process, tmp_path):
    plants = write_plants(tmp_path / "plants")
    shutil.move(plants / "a/NG", tmp_path / "unseen")
    found = run(**LESSONS, model__lessons_only=True, data__root=plants)
    sent = [
        array.shape
        for reply in in_process
        for record in reply.content.array_records.values()
        for array in record.values()
    ]
    assert sent == [(384,)] * 3
    assert found["clients"]["0"]["lessons"] == {"defects": 0, "adopted": [1, 2], "declined": []}
    model = load_model(tmp_path / "out/default/sites/a")
    assert model.shared.bank.others is None
    for path in (tmp_path / "unseen").iterdir():
        assert by_brute_force(model, path)[1].max() > model.shared.cut[0]
    with pytest.raises(FedRobustError, match=r"holds only lessons.*sites/<name>"):
        load_stored(tmp_path / "out/default").predict(path)


def test_with_no_defect_anywhere_blank_frames_and_other_products_are_rejected(run, parts, tmp_path):
    found = run(**LESSONS, federated__num_clients=2)
    assert "no defective image here teaches" in str(found["notes"]) and "no_lessons" not in found
    model, rng = load_model(tmp_path / "out/plate/sites/0"), np.random.default_rng(0)
    part = np.array(Image.open(min(parts.glob("plate/test/good/*"))))
    frames = [np.full_like(part, level) for level in (0, int(part.mean()), 255)]
    frames += [rng.integers(0, 256, part.shape, np.uint8), 255 - part, np.tile(part, (2, 2, 1))]
    assert all(found.is_defective and found.boxes for found in model.predict_batch(frames))
    assert found["federated"]["false_alarm_rate"] <= 0.25 and found["federated"]["image_auroc"] > 0.9


def test_a_site_with_too_few_images_takes_the_shared_model(run, tmp_path):
    plants = write_plants(tmp_path / "plants", "ab")
    for path in sorted(plants.glob("b/OK/*"))[3:]:
        path.unlink()
    assert "must be scored without their group): b" in str(run(**LESSONS, data__root=plants)["notes"])
    assert load_model(tmp_path / "out/default/sites/b").predict(plants / "b/NG/n0.png").score > 0
    assert "site b: there is no threshold" in str(run(**LESSONS, data__root=plants, model__lessons_only=True)["notes"])
    assert load_model(tmp_path / "out/default/sites/b").predict(plants / "b/NG/n0.png").is_defective is None


@pytest.mark.slow
def test_the_line_exports_calibrates_and_audits_it(lesson_run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder, image = lesson_run / "out/default/sites/a", lesson_run / "plants/b/NG/n0.png"
    model, expected = ["--model", str(folder)], load_model(folder).predict(image)
    main(["export", *model, "--output_dir", str(tmp_path / "onnx"), "--format", "onnx"])
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    assert session.run(["score"], {"image": np.array(Image.open(image))})[0] == pytest.approx(expected.score, rel=2e-3)
    main(["export", *model, "--output_dir", str(tmp_path / "bundle")])
    assert load_model(tmp_path / "bundle").predict(image).score == pytest.approx(expected.score, rel=1e-5)

    others = sorted(lesson_run.glob("plants/c/OK/*"))
    (tmp_path / "rejected").mkdir()
    for path in others[:6]:
        Image.open(path).rotate(90).save(tmp_path / "rejected" / path.name)
    main(["calibrate", *model, "--output_dir", str(tmp_path / "added"), "--add", str(tmp_path / "rejected")])
    for path in (tmp_path / "rejected").iterdir():
        assert load_model(tmp_path / "added").predict(path).score < load_model(folder).predict(path).score
    assert load_model(tmp_path / "added").predict(lesson_run / "plants/a/NG/n0.png").is_defective

    flags = ["--parts", "adversarial", "--epsilons", "16/255", "--set", "adversarial.images=2", "adversarial.steps=5"]
    main(["audit", "detector", *model, "--output_dir", str(tmp_path / "a"), *flags, "adversarial.attacks=momentum"])
    assert [row["accuracy"] for row in table(tmp_path / "a/adversarial.csv") if "alarm" in row["aim"]][-1] == "0.0"
    assert "every defective image here taught" in (tmp_path / "a/report.md").read_text("utf-8")


def test_an_audit_leaves_out_the_defects_that_taught_any_site(run, tmp_path):
    found = run(model__detector="lessons", federated__num_clients=2, data__defects_per_site=2)
    source = Source(name="a", model=str(tmp_path / "out/plate/sites/0"), weights=None)
    audit = open_audit([source], None, load_audit_config("detector", None, {}), "cpu", tmp_path, False)
    tested = found["clients"]["0"]["test_images"]
    assert audit.examples.labels.sum() == sum(tested.values()) - tested["good"] and not audit.warnings
    assert "4 defective images are left out, as they or their parts taught lessons" in audit.notes


@pytest.mark.slow
def test_excluding_a_site_gives_the_model_of_a_run_without_its_lesson(run, tmp_path):
    plants = write_plants(tmp_path / "plants")
    run(**LESSONS, model__lessons_only=True, data__root=plants)
    main(["exclude", "--model", str(tmp_path / "out/default"), "--sites", "2", "--output_dir", str(tmp_path / "less")])
    shutil.rmtree(plants / "c")
    run(**LESSONS, model__lessons_only=True, data__root=plants)
    ours, expected = (load_model(tmp_path / folder / "sites/a").model.dump() for folder in ("less", "out/default"))
    assert ours["adopted"].tolist() == [1]
    for name, array in expected.items():
        np.testing.assert_allclose(ours[name], array, atol=1e-5)


@pytest.mark.slow
def test_a_study_compares_it_with_patchcore_on_the_same_test_images(in_process, remembered, parts, tmp_path):
    settings = SMALL | {"data.defects_per_site": 1, "federated.num_clients": 2}
    grid = {"detector": ["patchcore", "lessons"]}
    rows = run_study(settings | {"study": {"grids": [grid], "seeds": [0]}}, data_root=parts, output_dir=tmp_path)
    assert set(rows.detector) == {"patchcore", "lessons"} and "lessons" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"federated__num_rounds": 2}, "federated.num_rounds: .* once"),
        ({"federated__sample_share": 0.5}, "every site must be asked for its lesson"),
        ({"inference__num_neighbors": 2}, "inference.num_neighbors"),
        ({"model__lessons_only": True, "model__detector": "patchcore"}, "lessons_only needs the detector lessons"),
        ({"attack__type": "reverse_lesson", "model__detector": "patchcore"}, "patchcore run never sends"),
        ({"attack__type": "poison_covariance"}, "lessons run never sends"),
        ({"data__defects_per_site": 99}, "5 sites with 99 each need 495"),
        ({"data__defects_per_site": 1, "data__teaching_folders": ["stian"]}, "teaching_folders: .*stain"),
        ({"data__teaching_folders": ["stain"]}, "defects_per_site .* is not set"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(run, changes, message):
    with pytest.raises(FedRobustError, match=message):
        run(**LESSONS | changes)


def test_escapes_at_a_false_alarm_rate_are_the_fewest_of_any_threshold_that_keeps_it():
    rng = np.random.default_rng(0)
    for _ in range(200):
        good, defective = (rng.integers(0, 9, rng.integers(1, 60)) for _ in range(2))
        rate = rng.choice([0.01, 0.05, 0.1, 0.3])
        assert escapes_at(good, defective, rate) == min(
            np.mean(defective <= t) for t in range(9) if np.mean(good > t) <= rate
        )


@pytest.mark.slow
def test_elpv_is_laid_out_as_eight_plants_of_whole_modules(monkeypatch, in_process, tmp_path, capsys):
    pytest.importorskip("elpv_dataset")
    cells = elpv.cells()
    assert [sum(cell.label == label for cell in cells) for label in ("OK", "NG")] == [1508, 715]  # as its authors count
    monkeypatch.setattr(elpv, "cells", lambda: cells[::8])
    main(["elpv", "--output_dir", str(tmp_path), *SMALL_FLAGS, "model.blocks=[]", "data.defects_per_site=1"])
    assert "CC BY-NC-SA 4.0" in capsys.readouterr().out and (tmp_path / "plants/LICENCE.txt").exists()
    modules = {(path.name.split("_")[0], path.parts[-3]) for path in tmp_path.glob("plants/*/*/*.png")}
    assert len(modules) == len(dict(modules)) and len({plant for _, plant in modules}) == 8
    assert load_model(tmp_path / "default/sites/poly4").kind == "head"
