"""Things that are missing, or in the wrong place."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from fedrobust import load_model
from fedrobust.methods.lessons.layout import Layout
from fedrobust.methods.lessons.modules import LayoutMaps

PLACES = [(20, 20), (76, 20), (20, 76), (76, 76)]


def around(y, x, shape):
    return [(row, column) for row, column in np.ndindex(shape) if abs(row - y) <= 1 and abs(column - x) <= 1]


def test_both_maps_are_those_of_a_search_within_one_cell():
    rng = np.random.default_rng(0)
    layout = Layout(np.eye(4, dtype=np.float32), rng.standard_normal((3, 7, 6, 4), np.float32))
    patches = rng.standard_normal((7, 6, 4), np.float32)
    watched = np.ones((7, 6), bool)
    out_of_place = np.zeros((7, 6))
    lacking = np.zeros((3, 7, 6))
    for y, x in np.ndindex(7, 6):
        cells = around(y, x, (7, 6))
        out_of_place[y, x] = min(np.linalg.norm(each[at] - patches[y, x]) for each in layout.exemplars for at in cells)
        lacking[:, y, x] = [min(np.linalg.norm(each[y, x] - patches[at]) for at in cells) for each in layout.exemplars]
    missing = min(lacking, key=lambda each: np.sort(each.ravel())[-2:].sum())

    by_torch = LayoutMaps(layout.axes, layout.exemplars, watched)(torch.tensor(patches.reshape(1, -1, 4)))
    for found in (layout.maps(patches, watched), [each.reshape(7, 6) for each in by_torch]):
        np.testing.assert_allclose(found[0], out_of_place, atol=1e-4)
        np.testing.assert_allclose(found[1], missing, atol=1e-4)


def plate(rng, screws):
    picture = Image.new("RGB", (96, 96), (150, 150, 160))
    for x, y in screws + rng.uniform(-2, 2, 2):
        ImageDraw.Draw(picture).ellipse((x - 9, y - 9, x + 9, y + 9), (60, 50, 40), "white", 2)
    return Image.fromarray((np.asarray(picture) + rng.normal(0, 4, (96, 96, 3))).clip(0, 255).astype(np.uint8))


def fabric(rng):
    return Image.fromarray(rng.integers(60, 200, (16, 16, 3), np.uint8)).resize((96, 96), Image.Resampling.BICUBIC)


@pytest.fixture
def model_of(run, tmp_path):
    def model_of(pictures):
        (tmp_path / "plant/OK").mkdir(parents=True)
        for number, picture in enumerate(pictures):
            picture.save(tmp_path / f"plant/OK/part{number:02}.png")
        run(data__root=tmp_path / "plant", model__detector="lessons", data__group_pattern=r"part\d+")
        return load_model(tmp_path / "out/default")

    return model_of


def test_a_missing_screw_is_rejected_with_a_box_where_it_should_be(model_of):
    rng = np.random.default_rng(0)
    model = model_of(plate(rng, PLACES) for _ in range(30))
    for x, y in PLACES:
        picture = plate(rng, [place for place in PLACES if place != (x, y)])
        packed = model.model.bank.scorer(model.search)(*model.patches([picture]))
        assert model.model.levels([packed[None]]).by_name["missing"] > model.model.cut[0]
        found = model.predict(picture)
        assert any(box.left <= x < box.right and box.top <= y < box.bottom for box in found.boxes)
    assert sum(model.predict(plate(rng, PLACES)).is_defective for _ in range(20)) <= 3


def test_fabric_gets_no_layout(model_of):
    rng = np.random.default_rng(0)
    assert model_of(fabric(rng) for _ in range(16)).model.bank.score_names == ["bank", "whole image", "speck"]
