"""Finding a part by its template."""

import math

import conveyor
import numpy as np
import pytest
import torch
from conveyor import CROP, FRAME, anywhere, frame, in_frame, part
from PIL import Image, ImageDraw

from fedrobust import FedRobustError
from fedrobust.data.part import Pose, Template
from fedrobust.detector.part_module import PartFinder


@pytest.fixture(scope="module", params=[False, True], ids=["whole crop", "with an ignore mask"])
def template(request):
    ignore = np.asarray(conveyor.ignore_mask()) > 0 if request.param else None
    return Template(np.asarray(conveyor.template(np.random.default_rng(0))), ignore)


def damaged(picture):
    ImageDraw.Draw(picture).ellipse((76, 62, 100, 86), "black")
    return picture


def unfit_frames():
    rng = np.random.default_rng(2)
    return [
        ("shows no part", frame(rng)),
        ("shows no part", Image.new("RGB", FRAME)),
        ("does not show the whole part", frame(rng, (part(rng), 45, 150, 0))),
        ("shows more than one part", frame(rng, (part(rng), 100, 150, 20), (part(rng), 290, 150, -70))),
        ("shows more than one part", frame(rng, (part(rng), 100, 150, 20), (damaged(part(rng)), 290, 150, -70))),
    ]


def test_a_part_is_found_to_a_fraction_of_a_pixel_at_any_place_turn_and_light(template):
    rng = np.random.default_rng(1)
    for gain in np.linspace(0.7, 1.3, 25):
        x, y, degrees = anywhere(rng)
        picture = frame(rng, (part(rng, speck=True), x, y, degrees))
        pose = template.locate(picture.point(lambda level, gain=gain: min(255, round(gain * level))))
        assert not pose.error
        assert math.hypot(pose.x - x, pose.y - y) < 0.5
        assert abs((math.degrees(pose.turn) - degrees + 180) % 360 - 180) < 0.5


def test_a_frame_without_one_whole_part_says_so(template):
    for cause, picture in unfit_frames():
        assert cause in template.locate(picture).error
    assert "far larger" in template.locate(Image.new("RGB", (60, 40))).error
    assert "less than 1/200" in template.locate(Image.new("RGB", (3000, 2000))).error


def test_the_edge_of_the_next_part_is_no_second_part(template):
    rng = np.random.default_rng(4)
    pose = template.locate(frame(rng, (part(rng), 150, 150, 10), (part(rng), 385, 150, 0)))
    assert not pose.error and pose.x == pytest.approx(150, abs=0.5)


def test_a_point_of_the_part_goes_to_its_place_in_the_frame_and_back():
    placed = (180.0, 140.0, 130.0)
    pose = Pose(*placed[:2], math.radians(placed[2]), CROP)
    heat = np.zeros(CROP[::-1], np.float32)
    heat[69:71, 99:101] = 1
    found = pose.map_in_frame(heat, FRAME)
    rows, columns = np.indices(found.shape) + 0.5
    centre = [np.average(axis, weights=found) for axis in (columns, rows)]
    assert centre == pytest.approx(in_frame((100, 70), *placed), abs=0.1)
    assert np.argwhere(pose.mask_on_part(found > 0)).mean(0) + 0.5 == pytest.approx([70, 100], abs=0.5)


def test_torch_finds_cuts_and_refuses_as_numpy_does(template):
    rng = np.random.default_rng(3)
    fit = [frame(rng, (part(rng), *anywhere(rng))) for _ in range(4)]
    pictures = [*fit, *(picture for _, picture in unfit_frames())]
    levels = torch.tensor(np.array(pictures, np.float32)).permute(0, 3, 1, 2)
    finder = PartFinder(template, FRAME)
    poses, has_part = finder(levels)
    assert has_part.tolist() == [True] * 4 + [False] * 5
    heat = rng.random(CROP[::-1], np.float32)
    for at, picture in enumerate(fit):
        pose = template.locate(picture)
        assert poses[at].tolist() == pytest.approx(pose[:3], abs=0.005)
        cut = finder.cut_out(levels[at, None], poses[at, None])[0].permute(1, 2, 0).floor()
        assert np.abs(cut.numpy() - pose.cut_out(picture)).max() <= 1
        in_the_frame = finder.map_in_frame(torch.tensor(heat)[None], poses[at, None])[0].numpy()
        assert np.abs(in_the_frame - pose.map_in_frame(heat, FRAME)).mean() < 1e-3


@pytest.mark.parametrize(("size", "cause"), [((20, 80), "at least 32 pixels"), ((80, 80), "is plain")])
def test_a_template_that_can_find_nothing_is_refused(size, cause):
    with pytest.raises(FedRobustError, match=cause):
        Template(np.asarray(Image.new("RGB", size, "grey")))
