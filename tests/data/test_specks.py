"""The pass over a picture at the camera's own resolution, and the specks that are drawn to measure it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from fedrobust.config.keys import Data
from fedrobust.data.drawn_specks import Speck
from fedrobust.data.specks import channels_of, speck_contrasts, steps_for
from fedrobust.data.variation import moved, varied
from fedrobust.detector.speck_module import SpeckContrasts
from fedrobust.methods.lessons.specks import SpeckLimits


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def grey(*discs):
    picture = Image.new("RGB", (128, 128), (100,) * 3)
    for x, y, level in discs:
        ImageDraw.Draw(picture).ellipse((x, y, x + 4, y + 4), (level,) * 3)
    return picture


def test_contrasts_are_those_of_each_pixel_against_its_ring():
    picture = noise(0, 24, 16)
    pixels = np.pad(np.asarray(picture, int), ((3, 3), (3, 3), (0, 0)), "reflect")
    expected = np.zeros((2, 3, 2))
    for y, x, colour in np.ndindex(16, 24, 3):
        ring = [pixels[y + down, x + across, colour] for down in (0, 3, 6) for across in (0, 3, 6)]
        spot = ring.pop(4)
        both = np.array([spot - max(ring), min(ring) - spot]) - (max(ring) - min(ring)) // 2
        expected[y // 8, x // 8] = np.maximum(expected[y // 8, x // 8], both)
    assert expected.any()
    np.testing.assert_array_equal(speck_contrasts(picture, (2, 3), (1,))[..., :2], expected)


@given(st.integers(5, 90), st.integers(5, 90), st.sampled_from([(1,), (2,), (2, 4, 8), (4, 16)]))
def test_torch_gives_the_same_contrasts_to_the_grey_level(width, height, steps):
    picture = noise(width, width, height)
    levels = torch.tensor(np.asarray(picture, np.float32)).permute(2, 0, 1)[None]
    found = SpeckContrasts(picture.size, (4, 5), steps)(levels, rounding=True)
    np.testing.assert_array_equal(found[0], speck_contrasts(picture, (4, 5), steps))


def test_a_speck_has_its_contrast_in_its_own_cell_and_an_edge_has_none():
    picture = grey((20, 70, 180), (100, 10, 30))
    ImageDraw.Draw(picture).rectangle((0, 100, 127, 127), "white")
    light, dark = speck_contrasts(picture, (4, 4), (2,))[..., channels_of((2,))].transpose(2, 0, 1)
    assert (light[2, 0], dark[0, 3]) == (80, 70)
    assert (light.sum(), dark.sum()) == (80, 70)


@pytest.mark.parametrize(
    ("side", "smallest", "steps"),
    [(1000, None, (2, 4)), (2400, None, (2, 4, 8, 16)), (2400, 16, (8, 16)), (250, 2, (1,))],
)
def test_the_steps_run_from_the_smallest_defect_to_what_the_backbone_sees(side, smallest, steps):
    assert steps_for((side, side), (18, 18), smallest) == steps


def test_a_glint_is_allowed_where_good_parts_have_it_and_one_misfiled_speck_allows_nothing():
    def contrasts(*discs):
        return speck_contrasts(grey(*discs), (8, 8), (2,))

    glint = (20, 20, 250)
    misfiled = (100, 100, 250)
    limits = SpeckLimits.of(np.array([contrasts(glint)] * 20 + [contrasts(glint, misfiled)]), (2,))
    assert limits.ratios(contrasts(glint)).max() < 1
    assert limits.ratios(contrasts(glint, misfiled)).max() > 2
    assert limits.accepting(contrasts(misfiled)).ratios(contrasts(glint, misfiled)).max() < 1


@given(st.integers(1, 12), st.integers(0, 1000))
def test_a_drawn_speck_has_its_size_and_contrast_and_avoids_the_ignore_mask(diameter, seed):
    ignore = np.zeros((128, 128), bool)
    ignore[:, :90] = True
    change = np.asarray(Speck(diameter, seed, 60).drawn_on(grey(), ignore), int)[..., 0] - 100
    assert set(change.ravel()) == {0, 60} and not change[ignore].any()
    assert change.any(0).sum() == change.any(1).sum() == diameter


def test_a_picture_is_moved_as_rolling_it_would():
    pixels = np.asarray(noise(0, 40, 20))
    np.testing.assert_array_equal(moved(pixels, 0.1, -0.05, "wrap"), np.roll(pixels, (-1, 4), (0, 1)))


def test_varied_copies_differ_from_each_other_and_never_from_run_to_run():
    picture = noise(0, 40, 20)
    copies = [varied(picture, number).tobytes() for number in range(24)]
    assert len({picture.tobytes(), *copies}) == 25 and varied(picture, 7).tobytes() == copies[7]


def test_drawn_specks_mostly_miss_a_plain_background():
    pixels = np.full((180, 180, 3), 100, np.uint8)
    pixels[:, 90:] += np.random.default_rng(0).integers(0, 30, (180, 90, 1), np.uint8)
    on_the_part = [Speck(4, seed).centre(Image.fromarray(pixels))[0] > 90 for seed in range(200)]
    assert 0.85 < np.mean(on_the_part) < 1  # of four places, all miss it once in 16 times


@pytest.mark.parametrize(("millimetres", "pixels"), [(0.3, 3), (0.6, 6), (0.7, 7), (1.2, 12)])
def test_millimetres_give_whole_pixels_where_they_should(millimetres, pixels):
    assert Data(mm_per_pixel=0.1, smallest_defect_mm=millimetres).at_site("north").smallest_defect_px == pixels
