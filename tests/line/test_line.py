"""A finished model on the line: frames, boxes, calibration, bundles and ONNX."""

import csv
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import python
from PIL import Image, ImageDraw

from fedrobust import FedRobustError, Prediction, load_model
from fedrobust.cli import main
from fedrobust.data.synthetic import write_parts


def command(*words):
    main([str(word) for word in words])


@pytest.fixture(scope="module")
def model(plant_run):
    return load_model(plant_run / "out/default/sites/a")


def test_frames_in_memory_score_as_their_files_do(model, plant_run):
    paths = sorted(plant_run.glob("plants/a/NG/*"))
    frames, expected = np.stack([Image.open(path) for path in paths]), [model.predict(path).score for path in paths]
    alpha = np.full((4, 96, 96, 1), 7, np.uint8)
    for stack in (frames, frames.astype(np.uint16) * 257, frames / 255, np.concatenate([frames, alpha], 3)):
        assert [found.score for found in model.predict_batch(stack)] == expected
    grey = frames[0, ::2, :, 0]
    assert model.predict(grey).score == model.predict(Image.fromarray(grey)).score and model.predict_batch([]) == []
    for bad in (frames[0] * 1.0, frames[0].astype(int), frames[0].transpose(2, 0, 1), frames, grey * np.nan, None):
        with pytest.raises(FedRobustError, match="a frame must"):
            model.predict(bad)


def test_boxes_are_the_regions_above_the_threshold():
    scores = np.zeros((6, 8), np.float32)
    scores[0, 0], scores[1, 1], scores[3:5, 5:8], scores[5, 0] = 2, 3, 4, 1
    assert Prediction(scores, 1.0).boxes == [(5, 3, 8, 5, 4), (0, 0, 2, 2, 3)]
    assert Prediction(scores, 4.0).boxes == Prediction(scores, None).boxes == []
    assert (Prediction(scores, 4.0).is_defective, Prediction(scores, None).is_defective) == (False, None)


def test_predict_writes_boxes_and_overlays_and_never_scores_its_own(plant_run, tmp_path):
    picture = Image.open(plant_run / "plants/a/OK/00.png").copy()
    ImageDraw.Draw(picture).rectangle((60, 20, 66, 26), "blue")
    picture.save(tmp_path / "marked.png")
    for _ in range(2):
        flags = ["--model", plant_run / "out/default/sites/a", "--output_dir", tmp_path, "--overlays", "--overwrite"]
        command("predict", *flags, tmp_path)
    box = next(csv.DictReader((tmp_path / "boxes.csv").read_text().splitlines()))
    left, top, right, bottom = (int(box[key]) for key in ("left", "top", "right", "bottom"))
    (overlay,) = (tmp_path / "overlays").iterdir()
    assert left < 63 < right and top < 23 < bottom and Image.open(overlay).getpixel((left, top)) == (0, 255, 255)


def test_calibrate_sets_the_threshold_from_unseen_images_only(model, plant_run, tmp_path, capsys):
    source, good = plant_run / "out/default/sites/a", plant_run / "plants/a/OK"
    command("calibrate", "--model", source, "--output_dir", tmp_path / "new", "--false_alarm_rate", 0.2, good, good)
    split = json.loads((plant_run / "out/default/partition.json").read_text())
    in_bank = {split["images"][i] for i in split["partition"]["0"] if i not in split["held_out"]["0"]}
    scores = sorted(model.predict(path).score for path in good.iterdir() if str(path) not in in_bank)
    new = load_model(tmp_path / "new")
    assert len(scores) in range(9, 13) and f"from {len(scores)} images" in capsys.readouterr().out
    assert new.threshold == scores[-2]  # of so few, one may lie above it at a rate of 0.2
    assert "too few" in model.threshold_note and not new.threshold_note
    with pytest.raises(SystemExit, match="every one of these images is in the bank"):
        command("calibrate", "--model", source, "--output_dir", tmp_path / "no", *in_bank)
    with pytest.raises(SystemExit, match="NG: is named as a folder of defective parts"):
        command("calibrate", "--model", source, "--output_dir", tmp_path / "no", good.parent)
    with pytest.raises(SystemExit, match="--overwrite"):
        command("calibrate", "--model", source, "--output_dir", source, good)


def test_adding_a_new_good_variant_lets_it_pass_and_no_defect_with_it(model, plant_run, tmp_path):
    write_parts(tmp_path / "v", 5, [2] * 10, [2] * 6)
    flags = ["--model", plant_run / "out/default/sites/a", "--output_dir", tmp_path / "new"]
    command("calibrate", *flags, "--add", tmp_path / "v/train")
    new, unseen = load_model(tmp_path / "new"), list((tmp_path / "v/test/good").iterdir())
    defects = list(plant_run.glob("plants/a/NG/*"))

    def rejected(detector, images):
        return sum(found.is_defective for found in detector.predict_batch(images))

    assert (
        rejected(model, unseen) == 6
        and rejected(new, unseen) <= 2
        and rejected(new, defects) == rejected(model, defects)
    )
    assert np.array_equal(new.shared.rows, model.shared.rows) and new.threshold == model.threshold


def test_a_bundle_scores_with_no_network_no_cache_and_no_flower(model, plant_run, tmp_path):
    command("export", "--model", plant_run / "out/default/sites/a", "--output_dir", tmp_path / "made")
    moved, image = shutil.move(tmp_path / "made", tmp_path / "moved"), plant_run / "plants/a/NG/n0.png"
    code = "import sys, fedrobust.cli as c; c.main(sys.argv[1:]); print({'flwr', 'ray'} & set(sys.modules))"
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = python("-c", code, "predict", "--model", moved, "--output_dir", tmp_path, image, env=env)
    assert result.stdout.endswith("set()\n"), result.stderr
    (row,) = csv.DictReader((tmp_path / "predictions.csv").read_text().splitlines())
    assert float(row["score"]) == pytest.approx(model.predict(image).score, rel=1e-6)


@pytest.mark.parametrize("private", [False, True])
def test_onnx_scores_are_ours(model, plant_run, private_run, tmp_path, private):
    onnxruntime = pytest.importorskip("onnxruntime")
    ignore = np.zeros((30, 30), bool)
    ignore[:, :4] = True
    (load_model(private_run / "plate/share") if private else replace(model, ignore=ignore)).save(tmp_path / "m")
    command(
        "export",
        "--model",
        tmp_path / "m",
        "--output_dir",
        tmp_path / "o",
        "--format",
        "onnx",
        "--frame_size",
        110,
        250,
    )
    (path,), ours = (tmp_path / "o").iterdir(), load_model(tmp_path / "m")
    session = onnxruntime.InferenceSession(path)
    assert b"site-packages" not in path.read_bytes()
    for image in plant_run.glob("plants/b/*/*[01].png"):
        frame = np.asarray(Image.open(image).resize((110, 250)))
        (score, anomaly_map, is_defective), expected = session.run(None, {"image": frame}), ours.predict(frame)
        assert score == pytest.approx(expected.score, rel=1e-3) and is_defective == expected.is_defective
        np.testing.assert_allclose(anomaly_map, expected.anomaly_map, atol=2e-3 * expected.score)
