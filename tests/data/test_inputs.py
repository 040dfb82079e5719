"""Files as users bring them."""

import json
import os
import re
import shutil
import struct
import zlib

import numpy as np
import pytest
from helpers import SMALL, local_federation, python
from PIL import Image, ImageDraw, ImageFilter

from fedrobust import FedRobustError, load_model
from fedrobust.cli import main
from fedrobust.config.files import overridden
from fedrobust.config.keys import Config
from fedrobust.data.benchmarks import find_categories
from fedrobust.data.layout import load_category
from fedrobust.features.spec import FeatureSpec, input_size
from fedrobust.features.weights import find_weights
from fedrobust.simulation import run as simulation


@pytest.fixture(scope="module")
def model_folder(parts, weights, tmp_path_factory):
    """One site that keeps every patch, so that its bank holds whole images."""
    out = tmp_path_factory.mktemp("model")
    keys = SMALL | {"data.root": parts, "output.dir": out, "federated.num_clients": 1, "model.coreset_ratio": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "run_federation", local_federation)
        simulation.simulate(Config.model_validate(overridden({}, keys | {"aggregation.global_bank_size": 6000})))
    return out / "plate"


@pytest.fixture(scope="module")
def model(model_folder):
    return load_model(model_folder)


@pytest.fixture
def picture(parts):
    return Image.open(next((parts / "plate/test/good").iterdir())).convert("RGB")


def predict(model_folder, out, *inputs):
    main(["predict", "--model", str(model_folder), "--output_dir", str(out), "--overwrite", *map(str, inputs)])
    return [line.rsplit(",", 2) for line in (out / "predictions.csv").read_text().splitlines()[1:]]


def test_one_picture_in_every_format_scores_the_same(model, picture, tmp_path):
    grey = picture.convert("L")
    forms = {f"{mode}.png": grey.convert(mode) for mode in ("L", "LA", "RGB", "RGBA", "P")}
    forms |= dict.fromkeys(["a.bmp", "a.tiff", "a.webp"], grey)
    forms |= dict.fromkeys(["16.png", "16.tif"], Image.fromarray(np.asarray(grey, np.uint16) * 257))
    forms["float.tif"] = Image.fromarray(np.asarray(grey, np.float32) / 255)
    for name, image in forms.items():
        image.save(tmp_path / name, lossless=True)
    assert {model.predict(tmp_path / name).score for name in forms} == {model.predict(grey).score}


def test_exif_orientation_is_honoured(model, picture, tmp_path):
    wide = picture.resize((240, 160))
    ImageDraw.Draw(wide).ellipse((60, 40, 80, 60), "red")
    exif = Image.Exif()
    exif[0x0112] = 6
    wide.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif, quality=98)
    found = model.predict(tmp_path / "turned.jpg").anomaly_map
    assert (
        found.shape == (160, 240)
        and np.hypot(*np.subtract(np.unravel_index(found.argmax(), found.shape), (50, 70))) < 20
    )


@pytest.mark.parametrize("size", [(192, 192), (400, 150), (130, 333)])
@pytest.mark.parametrize("spot", [(0.04, 0.04), (0.96, 0.96), (0.3, 0.7)])
def test_peaks_lie_on_defects_at_any_size_corners_included(model, picture, size, spot):
    x, y = np.multiply(spot, 192)
    ImageDraw.Draw(picture).ellipse((x - 7, y - 7, x + 7, y + 7), "red")
    found = model.predict(picture.resize(size))
    row, column = np.unravel_index(found.anomaly_map.argmax(), found.anomaly_map.shape)
    assert found.anomaly_map.shape == size[::-1] and found.is_defective is True
    assert (column / size[0], row / size[1]) == pytest.approx(spot, abs=0.09)


def test_mixed_sizes_train_and_the_default_size_keeps_the_shape(run, own_parts):
    for path in own_parts.rglob("*.png"):
        number = int(path.stem[:4])
        Image.open(path).resize([(300, 120), (120, 300), (192, 192)][number % 3], Image.Resampling.NEAREST).save(path)
    assert run(data__root=own_parts)["federated"]["auc_spro"]["0.3"] > 0.7
    assert input_size("resnet18", None, [(192, 480)]) == (160, 400)
    assert input_size("dinov2_small", None, [(320, 320)]) == (252, 252)


def test_odd_names_links_and_clutter(own_parts, tmp_path):
    folder = own_parts.rename(tmp_path / ".dotted v1.2") / "plate"
    good = folder / "train/good"
    for path, name in zip(sorted(good.iterdir()), ["a b.PNG", "é.1.JPG", "c.jpeg"], strict=False):
        Image.open(path).save(good / name)
        path.unlink()
    (good / "link.png").symlink_to((good / "0010.png").rename(tmp_path / "elsewhere.png"))
    for parent in (good, folder / "test", folder / "test/stain", folder / "ground_truth/stain", folder.parent):
        for junk in ("Thumbs.db", ".DS_Store", "._a.png", "README.md"):
            (parent / junk).write_text("junk")
        (parent / ".ipynb_checkpoints").mkdir()
        (parent / ".ipynb_checkpoints/a.png").write_text("junk")
    (tmp_path / "alias").symlink_to(folder)
    assert list(find_categories(folder.parent)) == ["plate"] and list(find_categories(tmp_path / "alias")) == ["alias"]
    category = load_category("plate", folder)
    assert (len(category.train), len(category.test)) == (50, 24)


def truths(folder):
    return {sample.photo.path.name: sample.truth for sample in load_category("plate", folder).test if sample.defective}


MASK_FORMS = {
    "0/1": lambda mask, path: mask.point(lambda v: v // 255).save(path),
    "0/3": lambda mask, path: mask.point(lambda v: v // 85).save(path),
    "1-bit": lambda mask, path: mask.convert("1").save(path),
    "red": lambda mask, path: Image.merge("RGB", [mask, *[mask.point(lambda v: 0)] * 2]).convert("P").save(path),
    "soft": lambda mask, path: Image.blend(mask, mask.filter(ImageFilter.GaussianBlur(2)), 0.3).save(path),
    "<id>.png": lambda mask, path: mask.save(f"{str(path)[:-9]}.png"),
    "<id>/": lambda mask, path: (os.mkdir(str(path)[:-9]), mask.save(f"{str(path)[:-9]}/0.png")),  # noqa: PTH102
}


@pytest.mark.parametrize("form", MASK_FORMS)
def test_masks_in_any_form_are_the_same_truth(own_parts, form):
    expected = {name: truth.key for name, truth in truths(own_parts / "plate").items()}
    for path in list(own_parts.rglob("*_mask.png")):
        mask = Image.open(path).copy()
        path.unlink()
        MASK_FORMS[form](mask, path)
    Image.new("L", (9, 9), 255).save(own_parts / "plate/ground_truth/stain/0000_mask.png")  # would shift positions
    assert {name: truth.key for name, truth in truths(own_parts / "plate").items()} == expected


def test_a_mask_with_several_grey_classes_keeps_them_all():
    from fedrobust.data.truth import solid

    mask = np.array([[85, 85, 0, 127, 0, 40, 255, 255, 0, 3]], np.uint8)
    assert solid(mask).tolist() == [[1, 1, 0, 1, 0, 0, 1, 1, 0, 1]]


def test_an_empty_mask_warns_and_counts_for_image_metrics_only(run, own_parts, caplog):
    mask = next(own_parts.rglob("*_mask.png"))
    Image.new("L", (192, 192)).save(mask)
    emptied = run(data__root=own_parts)
    assert f"{mask.name[:4]}.png: its mask" in caplog.text
    (own_parts / "plate/test" / mask.parent.name / f"{mask.name[:4]}.png").unlink()
    without = run(data__root=own_parts)
    assert emptied["federated"]["auc_spro"] == pytest.approx(without["federated"]["auc_spro"], abs=1e-6)
    assert sum(emptied["clients"]["0"]["test_images"].values()) == 24


def enormous_png(path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 10001, 10000, 8, 0, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))


IMAGE, MASK = "train/good/0007.png", "ground_truth/stain/0070_mask.png"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: (c / MASK).unlink(), r"0070\.png: has no ground truth"),
        (lambda c: Image.new("L", (9, 8), 255).save(c / MASK), r"0070\.png: is 192 x 192, but its mask .* is 9 x 8"),
        (lambda c: (c / IMAGE).write_bytes((c / IMAGE).read_bytes()[:3000]), r"0007\.png: .*[Tt]runcated"),
        (lambda c: (c / IMAGE).write_text("text"), r"0007\.png: cannot be read"),
        (lambda c: enormous_png(c / IMAGE), r"0007\.png: .*over the limit"),
        (lambda c: (c / "train/good/gone.png").symlink_to("nowhere"), r"gone\.png: .*No such file"),
        (
            lambda c: [p.unlink() for p in sorted((c / "train/good").iterdir())[3:]],
            "5 sites cannot share the 3 training",
        ),
        (lambda c: [p.unlink() for p in (c / "train/good").iterdir()], "0 training images"),
    ],
)
def test_bad_data_is_named_before_the_long_work(make_config, own_parts, monkeypatch, spoil, message):
    monkeypatch.setattr(simulation, "run_federation", None)
    spoil(own_parts / "plate")
    with pytest.raises(FedRobustError, match=message):
        simulation.simulate(make_config(data__root=own_parts))


def test_a_score_is_the_same_alone_in_a_batch_and_in_a_new_process(model, model_folder, parts, tmp_path):
    first, *_, last = paths = sorted((parts / "plate/test/stain").iterdir())
    batch = {path: float(score) for path, score, _ in predict(model_folder, tmp_path, *paths)}
    assert (batch[str(first)], batch[str(last)]) == (model.predict(first).score, model.predict(last).score)
    code = f"import fedrobust, sys; print(fedrobust.load_model({str(model_folder)!r}).predict({str(last)!r}).score)"
    score, loaded = python("-c", code + "; print({'flwr', 'ray'} & set(sys.modules))").stdout.split()
    assert float(score) == pytest.approx(batch[str(last)], rel=1e-6) and loaded == "set()"


def test_an_image_that_is_in_the_bank_scores_zero(model, model_folder):
    split = json.loads((model_folder / "partition.json").read_text())
    assert model.predict(split["images"][split["partition"]["0"][-1]]).score < 1e-3 * model.threshold


def test_predict_scores_the_rest_when_one_image_is_bad_and_keeps_names_as_text(
    model_folder, picture, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    picture.save("=1+1.png")
    (tmp_path / "bad.png").write_text("junk")
    with pytest.raises(SystemExit, match="1 of 2 images"):
        predict(model_folder, tmp_path, "bad.png", "=1+1.png")
    assert (tmp_path / "predictions.csv").read_text().splitlines()[1].startswith("'=1+1.png,")


def test_no_network_and_no_cache_never_gives_random_weights(parts, weights, tmp_path):
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = python("-m", "fedrobust.simulate", "--config", "demo", "--output_dir", tmp_path / "out", env=env)
    assert result.returncode == 1 and "model.weights" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("backbone", ["dinov2_small", "resnet18", "wide_resnet50_2", "wide_resnet50_2.tv_in1k"])
def test_the_shipped_backbones_are_fetched_at_one_commit(backbone, monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, revision: revision)
    assert re.fullmatch("[0-9a-f]{40}", find_weights(backbone, None).name)


def test_local_weights_are_used_and_checked(run, weights, picture, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    changed = load_file(weights) | {"conv1.weight": 2 * load_file(weights)["conv1.weight"]}
    save_file(changed, tmp_path / "mine.safetensors")
    run(model__weights=tmp_path / "mine.safetensors")
    score = load_model(tmp_path / "out/plate").predict(picture).score
    moved = (tmp_path / "mine.safetensors").rename(tmp_path / "moved.safetensors")
    assert load_model(tmp_path / "out/plate", weights=moved).predict(picture).score == score
    with pytest.raises(FedRobustError, match="not the resnet18 weights that this model was built with"):
        load_model(tmp_path / "out/plate").predict(picture)
    torch.save(changed, tmp_path / "pickle.pth")
    save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    for name, message in (("pickle.pth", "not a safetensors file"), ("other.safetensors", "not weights of resnet18")):
        with pytest.raises(FedRobustError, match=message):
            run(model__weights=tmp_path / name)


def test_a_damaged_or_newer_model_is_refused_by_name(model_folder, tmp_path):
    from fedrobust.core.hashing import file_digest

    folder = shutil.copytree(model_folder, tmp_path / "m", ignore=shutil.ignore_patterns("uploads", "checkpoints"))
    stored, bank = json.loads((folder / "model.json").read_text()), folder / "global_memory_bank.npz"
    np.savez(bank, features=np.array([print], object))
    for change, message in (
        ({}, "npz: is damaged"),
        ({"bank_sha256": file_digest(bank)}, "npz: cannot be loaded.*pickle"),
        ({"format_version": 99}, "format version 99"),
    ):
        (folder / "model.json").write_text(json.dumps(stored | change))
        with pytest.raises(FedRobustError, match=message):
            load_model(folder)


def test_dinov2_loads_and_gives_unit_patches_that_find_a_defect(picture):
    from fedrobust.features.embedder import Embedder
    from fedrobust.features.weights import find_weights

    settings = {"weights_sha256": "", "layers": (), "neighborhood_size": 1, "mean": (0.45,) * 3, "std": (0.225,) * 3}
    embedder = Embedder(
        FeatureSpec(backbone="dinov2_small", size=(168, 140), **settings), find_weights("dinov2_small", None)
    )
    marked = picture.copy()
    ImageDraw.Draw(marked).rectangle((48, 116, 63, 134), "red")
    clean, spoiled = embedder.embed(map(embedder.prepare, (picture, marked)))
    np.testing.assert_allclose(np.linalg.norm(clean, axis=2), np.ones((10, 12)), rtol=1e-5)
    assert np.unravel_index(np.linalg.norm(clean - spoiled, axis=2).argmax(), (10, 12)) == (6, 3)


@pytest.mark.parametrize("backbone", ["wide_resnet50_2", "efficientnet_b0", "convnext_atto"])
def test_other_timm_cnns_load_from_a_file(backbone, tmp_path):
    import timm
    import torch
    from safetensors.torch import save_file

    from fedrobust.features.network import load_network

    save_file(timm.create_model(backbone).state_dict(), tmp_path / "w.safetensors")
    settings = {"weights_sha256": "", "neighborhood_size": 3, "size": (96, 64), "mean": (0,) * 3, "std": (1,) * 3}
    network = load_network(
        FeatureSpec(backbone=backbone, layers=("layer2", "layer3"), **settings), tmp_path / "w.safetensors", "cpu"
    )
    widths = {"wide_resnet50_2": 512 + 1024, "efficientnet_b0": 40 + 112, "convnext_atto": 80 + 160}
    assert network(torch.zeros(1, 3, 64, 96)).shape == (1, 8, 12, widths[backbone])
