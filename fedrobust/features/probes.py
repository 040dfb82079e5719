"""Generated images whose scores show whether a machine computes a model as the one that made it did."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from fedrobust.core.errors import require
from fedrobust.data.specks import CHANNELS, Steps
from fedrobust.features.spec import Size

# Stored models hold these images' scores, so changing them takes a new format version.
_CELLS = (3, 9, 27, 81)

_NEGLIGIBLE = 0.02  # of the logarithm of a score
_MOST_SHIFT = 0.15
_MOST_SCATTER = 0.08


def probe_images(size: Size) -> list[Image.Image]:
    """Coloured squares from coarse to fine. They are made of whole numbers alone, so every machine gets the same."""
    width, height = size
    down, across, colour = np.indices((height, width, 3), np.uint64)
    images = []
    for cells in _CELLS:
        square = (down * cells // height * cells + across * cells // width) * 3 + colour + cells
        levels = square * square * 2654435761 >> 13
        images.append(Image.fromarray(levels.astype(np.uint8)))
    return images


def score_probes(scorer: Callable[[np.ndarray], np.ndarray], probes: np.ndarray, steps: Steps) -> list[float]:
    """Each probe image's highest patch score. Specks are counted in whole numbers, and so need no probe."""
    no_specks = np.pad(probes, [(0, 0)] * 3 + [(0, CHANNELS if steps else 0)])
    return [float(scorer(features).max()) for features in no_specks]


def score_factor(stored: Sequence[float], found: Sequence[float]) -> float:
    """By how much this machine's scores exceed those that the threshold was set on. Refuses what no factor mends."""
    require(len(stored) == len(found), "the model's probe scores are damaged")
    require(np.isfinite(found).all(), "the model gave a score that is NaN or infinite")
    changes = np.log(np.clip(found, 1e-30, None) / np.clip(stored, 1e-30, None))
    shift = float(np.median(changes))
    require(
        abs(shift) <= _MOST_SHIFT and np.abs(changes - shift).max() <= _MOST_SCATTER,
        f"this machine's scores differ by up to {np.expm1(np.abs(changes).max()):.0%} from those of the machine that "
        "made the model, so its threshold does not fit; set one here with 'fedrobust calibrate' and good images",
    )
    return float(np.exp(shift)) if abs(shift) > _NEGLIGIBLE else 1.0
