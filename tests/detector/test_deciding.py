"""A model decides as the run measured it, knows what it has learned from, or says that it cannot decide."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from helpers import table, write_plants
from PIL import Image

from fedrobust import FedRobustError, load_model
from fedrobust.bank.search import Search
from fedrobust.cli import main
from fedrobust.features.embedder import Embedder
from fedrobust.features.probes import probe_images, score_factor
from fedrobust.models.own_bank import WithOwnBank


def command(*words):
    main([str(word) for word in words])


def scores(model, paths):
    return [found.score for found in model.predict_batch(paths)]


@pytest.fixture
def images(lesson_run):
    return {site: sorted(lesson_run.glob(f"plants/{site}/*/*[01].png")) for site in "abc"}


def test_a_runs_category_scores_each_sites_photos_as_that_site_does(lesson_run, images, tmp_path):
    """The sites' cameras are so alike that some photos could be another site's."""
    category = lesson_run / "out/default"
    command("export", "--model", category, "--output_dir", tmp_path / "bundle")
    for model in (load_model(category), load_model(tmp_path / "bundle")):
        by_own_site = []
        for site, paths in images.items():
            by_site = {name: scores(load_model(category / "sites" / name), paths) for name in images}
            agrees = {name: np.isclose(scores(model, paths), each, rtol=1e-3) for name, each in by_site.items()}
            assert np.any(list(agrees.values()), axis=0).all()
            by_own_site.extend(agrees[site])
        assert np.mean(by_own_site) > 2 / 3


@pytest.mark.slow
def test_a_runs_category_as_one_onnx_file(lesson_run, images, tmp_path):
    command("export", "--model", lesson_run / "out/default", "--output_dir", tmp_path, "--format", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for paths in images.values():
        (score,) = session.run(["score"], {"image": np.array(Image.open(paths[0]))})
        assert score == pytest.approx(load_model(lesson_run / "out/default").predict(paths[0]).score, 1e-3)


def test_a_category_without_its_sites_models_is_refused(lesson_run, tmp_path):
    copy = shutil.copytree(lesson_run / "out/default", tmp_path / "copy", ignore=shutil.ignore_patterns("sites"))
    with pytest.raises(FedRobustError, match="scores with its sites' own models"):
        load_model(copy)


@pytest.mark.parametrize("model", ["out/default", "out/default/sites/a"])
def test_a_model_knows_its_photos_though_they_are_saved_anew(plant_run, tmp_path, model, capsys):
    split = json.loads((plant_run / "out/default/partition.json").read_text())
    in_bank = [split["images"][at] for at in split["partition"]["0"] if at not in split["held_out"]["0"]]
    (tmp_path / "again").mkdir()
    for number, path in enumerate(in_bank):
        Image.open(path).save(tmp_path / f"again/{number}.bmp")
    flags = ["--model", plant_run / model, "--output_dir", tmp_path / "out", tmp_path / "again"]
    with pytest.raises(SystemExit, match="every one of these images is in the bank"):
        command("calibrate", *flags)
    command("predict", *flags, plant_run / "plants/a/NG")
    assert len(table(tmp_path / "out/learned.csv")) == len(in_bank)
    assert f"learned from {len(in_bank)} of them" in capsys.readouterr().out


def test_what_a_private_run_shares_names_no_photo(private_run):
    shared = load_model(private_run / "plate/share")
    assert not (shared.trained_on or shared.taught_by or shared.seen_pixels or shared.suspects)
    assert shared.mean_patch is None and shared.reference is None


@pytest.mark.parametrize("detector", ["patchcore", "lessons", "gaussian"])
def test_five_photos_give_no_threshold_however_many_copies_there_are(run, tmp_path, detector):
    folder = write_plants(tmp_path / "plants", "a") / "a/OK"
    for number in range(5, 20):
        shutil.copy(folder / f"{number % 5:02}.png", folder / f"{number:02}.png")
    found = run(data__root=tmp_path / "plants", data__test_share=0, model__detector=detector)
    assert load_model(tmp_path / "out/default").predict(folder / "00.png").is_defective is None
    assert any("there is no threshold" in note for note in found["notes"])


def test_calibrate_refuses_five_photos(plant_run, tmp_path):
    five = sorted(plant_run.glob("plants/b/OK/*"))[:5]
    with pytest.raises(SystemExit, match=r"it takes 8 different ones .* there are 5"):
        command("calibrate", "--model", plant_run / "out/default/sites/a", "--output_dir", tmp_path, *five)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_shallow_camera_read_as_16_bits_stops_the_run(run, tmp_path, bits):
    for path in write_plants(tmp_path / "plants", "a").rglob("*.png"):
        Image.fromarray(np.array(Image.open(path).convert("L"), np.uint16) << (bits - 8)).save(path)
    with pytest.raises(FedRobustError, match=r"preprocessing\.bit_depth"):
        run(data__root=tmp_path / "plants")


@pytest.mark.parametrize(("threshold", "cause"), [(1e6, "would pass anything"), (1e-6, "would reject every good")])
def test_a_threshold_that_decides_nothing_is_refused(run, plant_run, tmp_path, threshold, cause):
    with pytest.raises(FedRobustError, match=cause):
        run(inference__anomaly_threshold=threshold)
    flags = ["--model", plant_run / "out/default/sites/a", "--output_dir", tmp_path / "new", "--threshold", threshold]
    with pytest.raises(SystemExit, match=cause):
        command("calibrate", *flags, plant_run / "plants/a/OK")
    assert not list(tmp_path.rglob("model.json"))


def test_a_frame_of_another_size_passes_by_no_way_in(line_model, lesson_run, tmp_path):
    cropped = Image.open(lesson_run / "plants/a/OK/00.png").crop((0, 0, 96, 94))
    cropped.save(tmp_path / "cropped.png")
    found = replace(load_model(line_model), threshold=1e9, probe_scores=[]).predict(np.array(cropped))
    assert found.is_defective and "is 96 x 94" in found.error
    frames = tmp_path / "cropped.png", lesson_run / "plants/a/OK/00.png"
    with pytest.raises(SystemExit) as ended:
        command("predict", "--model", line_model, "--output_dir", tmp_path / "out", *frames)
    assert ended.value.code and "is 96 x 94" in table(tmp_path / "out/skipped.csv")[0]["why"]


def test_the_probe_images_never_change():
    """Stored models hold their scores."""
    sums = [int(np.asarray(image, np.int64).sum()) for image in probe_images((96, 64))]
    assert sums == [2673440, 2492055, 2400373, 2359259]


def test_probe_scores_are_ignored_corrected_or_refused():
    stored = np.array([2.0, 3.0, 4.0, 5.0])
    assert score_factor(stored, stored * 1.01) == 1
    assert score_factor(stored, stored * [0.93, 0.92, 0.94, 0.93]) == pytest.approx(0.93)
    for found in (stored * 1.3, stored * [1, 1, 1, 1.2], stored * [1, 1, 1, np.nan]):
        with pytest.raises(FedRobustError):
            score_factor(stored, found)


@pytest.fixture
def other_machine(monkeypatch):
    """Returns a function that makes every feature from then on larger by a factor."""
    patches = Embedder._patches
    return lambda factor: monkeypatch.setattr(Embedder, "_patches", lambda *given: patches(*given) * np.float32(factor))


def test_a_machine_that_scores_lower_is_corrected(plant_run, monkeypatch):
    folder, stain = plant_run / "out/default/sites/a", plant_run / "plants/a/NG/n0.png"
    expected = load_model(folder).predict(stain).score
    scorer = WithOwnBank.scorer
    monkeypatch.setattr(WithOwnBank, "scorer", lambda *given: lambda patches: 0.93 * scorer(*given)(patches))
    assert replace(load_model(folder), probe_scores=[]).predict(stain).score == pytest.approx(0.93 * expected)
    assert load_model(folder).predict(stain).score == pytest.approx(expected)


def test_a_machine_that_is_far_off_must_calibrate(plant_run, other_machine, tmp_path):
    folder, stain = plant_run / "out/default/sites/a", plant_run / "plants/a/NG/n0.png"
    other_machine(1.6)
    with pytest.raises(FedRobustError, match="threshold does not fit"):
        load_model(folder).predict(stain)
    command("calibrate", "--model", folder, "--output_dir", tmp_path, plant_run / "plants/b/OK")
    assert load_model(tmp_path).predict(stain).score > 0


def test_scoring_follows_use_faiss(run, tmp_path):
    run(model__use_faiss=False, federated__num_clients=1)
    assert load_model(tmp_path / "out/plate", device="cpu").search == Search("torch-cpu")
