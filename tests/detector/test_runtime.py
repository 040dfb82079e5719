"""The backbone in ONNX Runtime: int8, bundles with no torch, and stacks of frames."""

import csv
import importlib.metadata
import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, python, small_config
from packaging.requirements import Requirement
from PIL import Image

from fedrobust import FedRobustError, load_model
from fedrobust.bank.search import Search
from fedrobust.cli import main
from fedrobust.compat import onnx_runtime
from fedrobust.features.conversion import to_onnx
from fedrobust.features.embedder import Embedder
from fedrobust.features.int8 import Int8Linear
from fedrobust.simulation.run import simulate

# Runs a command where only the standard library and the packages in argv[1] can be imported.
ONLY = """
import importlib.machinery, importlib.metadata, json, sys
allowed = {*json.loads(sys.argv[1]), "fedrobust"}
absent = {
    module
    for module, packages in importlib.metadata.packages_distributions().items()
    if not allowed & {name.lower().replace("_", "-") for name in packages}
}
finder = importlib.machinery.PathFinder
find_spec = finder.find_spec
finder.find_spec = lambda name, *rest: None if name in absent else find_spec(name, *rest)
import fedrobust.cli, fedrobust.line.http_api
fedrobust.cli.main(sys.argv[2:])
"""


def line_packages():
    lines = (REPOSITORY / "requirements-line.txt").read_text().splitlines()
    waiting, found = [Requirement(line) for line in lines if not line.startswith("#")], set()
    while waiting:
        if (name := waiting.pop().name.lower().replace("_", "-")) not in found:
            found.add(name)
            needs = map(Requirement, importlib.metadata.requires(name) or [])
            waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def on_the_line(*words):
    return python("-c", ONLY, json.dumps(sorted(line_packages())), *words)


def scores_in(folder):
    return [float(row["score"]) for row in csv.DictReader((folder / "predictions.csv").read_text().splitlines())]


@pytest.fixture(scope="module")
def tuned(lesson_run, tmp_path_factory):
    """A plant's model with lessons, on two blocks of DINOv2 in int8."""
    out = tmp_path_factory.mktemp("tuned")
    model = {"detector": "lessons", "backbone": "dinov2_small", "blocks": [2], "precision": "int8"}
    simulate(small_config(data__root=lesson_run / "plants", output__dir=out, model=model, training__ray_workers=0))
    return out / "default/sites/a"


def test_int8_products_are_those_of_whole_numbers_in_both_runtimes():
    torch.manual_seed(0)
    linear, tokens = torch.nn.Linear(64, 8), torch.randn(1, 5, 64)
    linear.weight.data[0], tokens[0, 0], tokens[0, 1] = 1, 9, 0  # the largest products, and none
    weights, x = linear.weight.detach().double().numpy(), tokens[0].double().numpy()
    steps, token_steps = np.abs(weights).max(1) / 63, np.abs(x).max(1, keepdims=True).clip(1e-12) / 127
    exact = np.rint(x / token_steps).astype(int) @ np.rint(weights.T / steps).astype(int) * steps * token_steps
    expected, layer = exact + linear.bias.detach().numpy(), Int8Linear(linear)
    session = onnx_runtime.session(to_onnx(layer, tokens, ["x", "y"], {}), 1)
    for found in (layer(tokens).detach().numpy(), session.run(None, {"x": tokens.numpy()})[0]):
        np.testing.assert_allclose(found[0], expected, atol=1e-5, rtol=1e-6)
    assert 2 * 255 * int(layer.weight.abs().max()) < 2**15


@pytest.mark.slow
def test_an_int8_model_records_it_stays_near_float32_and_is_converted_once(tuned, lesson_run, monkeypatch):
    model, pictures = load_model(tuned), [Image.open(path) for path in sorted(lesson_run.glob("plants/a/NG/*"))]
    assert json.loads((tuned / "model.json").read_text())["features"]["precision"] == "int8"
    plain = replace(model, features=replace(model.features, precision="float32"))
    ours, theirs = (np.array(each.patches(pictures))[..., :384] for each in (model, plain))
    assert 1e-3 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 0.08
    inputs = torch.tensor(np.array([model.embedder.prepare(p) for p in pictures])).permute(0, 3, 1, 2)
    as_on_a_gpu = model.embedder.network(inputs).numpy()
    assert np.linalg.norm(ours - as_on_a_gpu) < 0.5 * np.linalg.norm(ours - theirs)
    monkeypatch.setattr(Embedder, "_converted", None)
    assert np.array_equal(np.array(load_model(tuned).patches(pictures))[..., :384], ours)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "bank", "private"])
def test_a_bundle_scores_watches_and_is_calibrated_with_only_the_lines_packages(
    kind, tuned, plant_run, private_run, tmp_path
):
    assert not line_packages() & {"torch", "timm", "flwr", "ray"}
    folder = {"int8": tuned, "bank": plant_run / "out/default/sites/a", "private": private_run / "plate/share"}[kind]
    main(["export", "--model", str(folder), "--output_dir", str(tmp_path / "bundle")])
    images, flags = plant_run / "plants/b/NG", ["--model", tmp_path / "again", "--output_dir"]
    calibrate = ["calibrate", "--model", tmp_path / "bundle", "--output_dir", tmp_path / "again"]
    for words in ([*calibrate, plant_run / "plants/b/OK"], ["predict", *flags, tmp_path / "scored", images]):
        assert (result := on_the_line(*words)).returncode == 0, result.stderr
    expected = [each.score for each in load_model(folder).predict_batch(sorted(images.iterdir()))]
    assert scores_in(tmp_path / "scored") == pytest.approx(expected, rel=1e-5)
    refused = on_the_line("predict", "--model", folder, "--output_dir", tmp_path / "no", "--device", "cuda", images)
    assert refused.stderr.splitlines()[-1].startswith("error: ") and "needs torch" in refused.stderr


def test_a_bundle_with_a_damaged_backbone_is_refused_and_one_without_it_is_scored_by_torch(plant_run, tmp_path):
    model, image = load_model(plant_run / "out/default/sites/a"), plant_run / "plants/a/NG/n0.png"
    model.save(tmp_path, bundle=True)
    (tmp_path / "backbone.onnx").write_bytes((tmp_path / "backbone.onnx").read_bytes()[:-1])
    with pytest.raises(FedRobustError, match=r"backbone\.onnx: is damaged"):
        load_model(tmp_path).warm_up()
    (tmp_path / "backbone.onnx").unlink()
    assert load_model(tmp_path).predict(image).score == model.predict(image).score


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "quorum", "private"])
def test_a_batch_graph_takes_a_stack_of_any_length(kind, tuned, plant_run, private_run, tmp_path):
    folder = {"int8": tuned, "quorum": plant_run / "out/default/sites/a", "private": private_run / "plate/share"}[kind]
    flags = ["--format", "onnx", "--batch", "--frame_size", "256", "192"]
    main(["export", "--model", str(folder), "--output_dir", str(tmp_path), *flags])
    model, session = load_model(folder), onnx_runtime.session((tmp_path / "model.onnx").read_bytes(), 1)
    frames = np.array([Image.open(p).resize((256, 192)) for p in plant_run.glob("plants/b/*/*[01].png")])
    for stack in (frames[:1], frames[:5]):
        (scores, maps, defective), expected = session.run(None, {"image": stack}), model.predict_batch(stack)
        assert scores == pytest.approx([each.score for each in expected], rel=1e-3)
        assert maps.shape == stack.shape[:3] and list(defective) == [each.score > model.threshold for each in expected]


@pytest.mark.parametrize("masked", [False, True])
def test_lessons_score_alike_in_numpy_and_in_torch(lesson_run, masked):
    detector = load_model(lesson_run / "out/default/sites/a")
    model, pictures = detector.shared, [Image.open(path) for path in lesson_run.glob("plants/b/*/*[01].png")]
    assert len(model.directions) and model.bank.others
    if masked:
        watched = np.random.default_rng(0).random(model.bank.watched.shape) < 0.7
        model = replace(model, bank=replace(model.bank, watched=watched))
    patches, score = np.array(detector.patches(pictures)), model.scorer(Search.best())
    np.testing.assert_allclose([score(each) for each in patches], model.module()(torch.tensor(patches)), rtol=2e-4)


def test_onnx_runtime_starts_with_its_telemetry_off(tmp_path):
    (tmp_path / "graph").write_bytes(to_onnx(torch.nn.ReLU(), torch.ones(1), ["x", "y"], {}))
    code = """
import os, sys
from fedrobust.compat import onnx_runtime
def check(event, arguments):
    assert event != "import" or arguments[0] != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.addaudithook(check)
assert "onnxruntime" not in sys.modules
onnx_runtime.session(open(sys.argv[1], "rb").read(), 1)"""
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert (result := python("-c", code, tmp_path / "graph", env=env)).returncode == 0, result.stderr
