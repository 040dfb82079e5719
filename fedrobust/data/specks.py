"""The contrast of specks at the camera's own resolution, which the backbone's shrunken picture has lost.

A spot's contrast is by how many grey levels it is lighter, or darker, than all eight points of a ring around it, less
half of the range of that ring. An edge or a line has none, and a glint among others has little. Stored models rely on
this, so a change takes a new format version.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

STEPS = (1, 2, 4, 8, 16, 32, 64)  # the sides, in pixels, of the spots that a picture is averaged into
CHANNELS = 2 * len(STEPS)  # a light and a dark contrast for each
RING = 3  # its radius, in spots
USUAL_SMALLEST = 4.0  # pixels
_SPOTS_IN_A_PATCH = 8  # along its side; the backbone sees anything coarser

Steps = tuple[int, ...]


def steps_for(frame: tuple[int, int], grid: Sequence[int], smallest_defect: float | None) -> Steps:
    """The steps that find specks from that many pixels across up to those that the backbone sees."""
    finest = max(step for step in STEPS if step == 1 or 2 * step <= (smallest_defect or USUAL_SMALLEST))
    coarsest = max(frame[0] / grid[1], frame[1] / grid[0]) / _SPOTS_IN_A_PATCH
    return tuple(step for step in STEPS if finest <= step <= max(finest, coarsest))


def channels_of(steps: Steps) -> list[int]:
    return [2 * STEPS.index(step) + is_dark for step in steps for is_dark in (0, 1)]


def cell_members(spots: int, cells: int) -> np.ndarray:
    """`[cells, k]`: along one axis, the spots that lie in each cell of the patch grid. Some are repeated."""
    starts = np.arange(cells) * spots // cells
    lasts = np.maximum(starts, np.arange(1, cells + 1) * spots // cells - 1)
    return np.minimum(starts[:, None] + np.arange((lasts - starts).max() + 1), lasts[:, None])


def _on_the_ring(padded: np.ndarray, extreme: np.ufunc) -> np.ndarray:
    sides = extreme(padded[:, : -2 * RING], padded[:, 2 * RING :])
    rows = extreme(sides, padded[:, RING:-RING])
    return np.asarray(extreme(extreme(rows[: -2 * RING], rows[2 * RING :]), sides[RING:-RING]))


def _excess(values: np.ndarray, over: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(values, over) - over)


def _highest_by_cell(values: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    rows = values[cell_members(values.shape[0], grid[0])].max(1)
    return np.asarray(rows[:, cell_members(values.shape[1], grid[1])].max((2, 3)))


def _light_and_dark(spots: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    padded = np.pad(spots, ((RING, RING), (RING, RING), (0, 0)), "reflect")
    lightest = _on_the_ring(padded, np.maximum)
    darkest = _on_the_ring(padded, np.minimum)
    clutter = (lightest - darkest) >> 1
    both = _excess(spots, lightest), _excess(darkest, spots)
    return np.stack([_highest_by_cell(_excess(contrast, clutter), grid) for contrast in both], 2)


def speck_contrasts(picture: Image.Image, grid: Sequence[int], steps: Steps) -> np.ndarray:
    """`[h, w, CHANNELS]`: the highest contrasts in each cell, in any colour. They are 0 but for these `steps`."""
    contrasts = np.zeros((*grid[:2], CHANNELS), np.float32)
    for step in STEPS[: STEPS.index(steps[-1]) + 1]:
        if min(picture.size) <= 2 * RING + 1:
            break
        if step > 1:
            picture = picture.reduce(2, (0, 0, picture.width // 2 * 2, picture.height // 2 * 2))
        if step in steps:
            contrasts[..., channels_of((step,))] = _light_and_dark(np.asarray(picture), grid)
    return contrasts


def with_contrasts(patches: np.ndarray, picture: Image.Image, steps: Steps) -> np.ndarray:
    """What a model with these `speck_steps` scores: the patches `[h, w, d]`, and after their features the contrasts."""
    return np.dstack([patches, speck_contrasts(picture, patches.shape, steps)]) if steps else patches
