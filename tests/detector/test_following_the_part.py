"""A plant whose parts shift and turn on a conveyor, from its run to every way of using its model."""

import json
import shutil

import numpy as np
import pytest
from conveyor import FRAME, SPECK_AT, anywhere, frame, in_frame, part, write_plant
from fastapi.testclient import TestClient
from helpers import HEAD, encoded, inspector, python, small_config, table
from PIL import Image

from fedrobust import FedRobustError, load_model
from fedrobust.audit.detector.subject import DetectorSubject
from fedrobust.audit.settings import load_audit_config
from fedrobust.audit.subject import as_tensor
from fedrobust.cli import main
from fedrobust.compat import onnx_runtime
from fedrobust.line.http_api import Limits, make_app
from fedrobust.line.line import Line
from fedrobust.planning.assignment import make_plans
from fedrobust.report.run_page import run_page
from fedrobust.results.headlines import headlines
from fedrobust.simulation.run import simulate

SCALE = {"data.mm_per_pixel_by_site": {"plant": 0.25}, "data.smallest_defect_mm": 1.0}


@pytest.fixture(scope="module")
def root(weights, tmp_path_factory):
    root = tmp_path_factory.mktemp("conveyor")
    folders = {"data.root": write_plant(root / "plant"), "output.dir": root / "out"}
    simulate(small_config(**folders, **HEAD, **SCALE, output__measure_sight=True))
    return root


@pytest.fixture(scope="module")
def model(root):
    return load_model(root / "out/default")


@pytest.fixture
def rng():
    return np.random.default_rng(5)


def test_good_parts_pass_wherever_they_lie_and_the_ignore_mask_follows_them(model, rng):
    found = [model.predict(frame(rng, (part(rng, sticker=True), *anywhere(rng)))) for _ in range(20)]
    assert sum(each.is_defective for each in found) <= 3 and not any(each.error for each in found)


def test_a_specks_box_is_in_the_frames_pixels_and_in_millimetres(model, rng):
    for _ in range(5):
        placed = anywhere(rng)
        found = model.predict(frame(rng, (part(rng, speck=True), *placed)))
        x, y = in_frame(SPECK_AT, *placed)
        box = found.boxes[0]
        assert found.anomaly_map.shape == FRAME[::-1] and found.anomaly_map[0, 0] == 0
        assert np.hypot(*(np.argwhere(found.anomaly_map == found.score)[0] - (y, x))) < 12
        assert box.left <= x < box.right and box.top <= y < box.bottom
        assert found.in_millimetres(box) == tuple(edge / 4 for edge in box[:4])


def test_the_run_scored_its_test_images_as_the_model_does(root, model):
    rows = [row for row in table(root / "out/default/test_scores.csv") if row["estimate"] != "True"]
    assert len(rows) >= 4
    for row in rows:
        assert model.predict(row["path"]).score == pytest.approx(float(row["score"]), rel=1e-3)


def test_the_run_says_what_size_it_finds(root):
    category = json.loads((root / "out/summary.json").read_text())["categories"]["default"]
    sight = category["clients"]["0"]["sight"]
    assert sight["is_found"] and sight["px"] in (4, 8) and sight["caught"] >= 0.9 * sight["drawn"] > 5
    assert (sight["mm"], sight["asked_px"]) == (sight["px"] / 4, 4)
    assert f"{sight['px']} pixels ({sight['px'] // 4} mm)" in run_page(root / "out")
    sight |= {"px": 16, "is_found": False}
    headline = headlines(category)[-1]
    assert headline.answer.startswith("Not even 16 pixels") and "that you named is not found" in headline.evidence


def test_a_frame_with_no_part_is_an_error_everywhere(root, model, rng, tmp_path, capsys):
    empty = frame(rng)
    specked = frame(rng, (part(rng, speck=True), *anywhere(rng)))
    found = model.predict(empty)
    assert found.is_defective and "no part" in found.error

    (tmp_path / "frames").mkdir()
    empty.save(tmp_path / "frames/empty.png")
    specked.save(tmp_path / "frames/specked.png")
    with pytest.raises(SystemExit):
        main(["predict", "--model", f"{root}/out/default", "--output_dir", f"{tmp_path}/out", f"{tmp_path}/frames"])
    assert "no part" in table(tmp_path / "out/skipped.csv")[0]["why"]
    box = table(tmp_path / "out/boxes.csv")[0]
    assert float(box["right_mm"]) == int(box["right"]) / 4

    line = inspector(root / "out/default/sites/plant", tmp_path / "line")
    client = TestClient(make_app(Line({"": line}), Limits(None, 10**7, 4)), "http://127.0.0.1")
    refused, rejected = (client.post("/predict", content=encoded(each)).json() for each in (empty, specked))
    assert refused["decision"] == "error" and "no part" in refused["error"]
    assert rejected["decision"] == "defective" and rejected["boxes_mm"][0]["right_mm"] == float(box["right_mm"])


def test_calibrate_follows_the_part_and_refuses_a_good_sample_without_one(root, rng, tmp_path, capsys):
    (tmp_path / "OK/confirmed").mkdir(parents=True)
    for number in range(10):
        frame(rng, (part(rng), *anywhere(rng))).save(tmp_path / f"OK/confirmed/{number}.png")
    command = ["calibrate", f"{tmp_path}/OK", "--model", f"{root}/out/default/sites/plant", "--output_dir"]
    main([*command, f"{tmp_path}/model"])
    calibrated = load_model(tmp_path / "model")
    assert calibrated.threshold == pytest.approx(
        max(calibrated.predict(p).score for p in tmp_path.glob("OK/*/*")), 1e-3
    )
    frame(rng).save(tmp_path / "OK/empty.png")
    with pytest.raises(SystemExit) as stopped:
        main([*command, f"{tmp_path}/other"])
    assert "empty.png: shows no part" in f"{stopped.value}{capsys.readouterr().err}"


def test_the_audit_attacks_the_scores_that_the_line_gives(model, rng):
    picture = frame(rng, (part(rng, speck=True), *anywhere(rng)))
    subject = DetectorSubject("plant", model, load_audit_config("detector", None, {}))
    images = [np.asarray(picture), np.asarray(frame(rng))]
    x = as_tensor(images[:1], "cpu").requires_grad_()
    score = subject.outputs(x).amax()
    score.backward()
    assert score.item() == pytest.approx(model.predict(picture).score, rel=0.02)
    assert x.grad.any() and not x.grad[..., :5, :5].any()
    assert subject.decide(images).labels.tolist() == [1, 1]


@pytest.mark.slow
def test_the_onnx_file_finds_the_part_and_the_speck(root, model, rng, tmp_path):
    main(["export", "--model", f"{root}/out/default", "--format", "onnx", "--output_dir", str(tmp_path), "--batch"])
    session = onnx_runtime.session(next(tmp_path.glob("*.onnx")).read_bytes(), 1)
    pictures = [*(frame(rng, (part(rng, speck=speck), *anywhere(rng))) for speck in (False, True)), frame(rng)]
    outputs = session.run(None, {"image": np.array(pictures)})
    for expected, score, heat, is_defective, has_part in zip(model.predict_batch(pictures), *outputs, strict=True):
        assert (is_defective, has_part) == (expected.is_defective, not expected.error)
        if has_part:
            assert score == pytest.approx(expected.score, rel=0.02)
            assert np.abs(heat - expected.anomaly_map).mean() < 0.01 * expected.anomaly_map.mean()


@pytest.mark.slow
def test_a_bundle_does_all_of_it_without_torch(root, model, rng, tmp_path):
    main(["export", "--model", f"{root}/out/default", "--output_dir", f"{tmp_path}/bundle"])
    frame(rng, (part(rng, speck=True), *anywhere(rng))).save(tmp_path / "frame.png")
    script = "import sys; sys.modules['torch'] = None; import fedrobust; "
    script += "print(fedrobust.load_model('bundle').predict('frame.png').score)"
    finished = python("-c", script, cwd=tmp_path)
    assert float(finished.stdout) == pytest.approx(model.predict(tmp_path / "frame.png").score, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "picture", "settings", "message"),
    [
        ("OK/empty.png", frame(np.random.default_rng(0)), {}, r"empty.png: shows no part .*template.png"),
        ("template.png", Image.new("RGB", (144, 112), "grey"), {}, "template.png: .* is plain"),
        ("ignore.png", Image.linear_gradient("L"), {}, "ignore.png: is 256 x 256, another shape than .*template.png"),
        ("", None, {"data.smallest_defect_mm": 1}, "needs data.mm_per_pixel, and site plant has none"),
        ("", None, SCALE | {"data.smallest_defect_mm": 0.1}, "less than a pixel of site plant"),
        ("", None, {"data.mm_per_pixel_by_site": {"plat": 1}}, "mm_per_pixel_by_site: .*plat"),
        ("", None, {"data.templates": {"plant": "nowhere.png"}}, "data.templates: nowhere.png is not a file"),
    ],
)
def test_bad_input_is_named_before_any_work(root, tmp_path, name, picture, settings, message):
    plant = shutil.copytree(root / "plant", tmp_path / "plant")
    if picture:
        picture.save(plant / name)
    with pytest.raises(FedRobustError, match=message):
        make_plans(small_config(data__root=plant, **settings), tmp_path)
