"""The size of defect that a site's model finds, measured by drawing specks on its own held-out photos."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from fedrobust.data.drawn_specks import Speck
from fedrobust.data.images import Photo
from fedrobust.data.specks import USUAL_SMALLEST
from fedrobust.detector.detector import Detector
from fedrobust.scoring.cached import Scoring

_MOST_SPECKS = 20
_SPECKS_ON_A_PHOTO = 3  # one after another
_AT_ONCE = 4
_MOST_MISSED = 0.1
_LARGEST = 1 / 8  # of the picture's shorter side


@dataclass(frozen=True)
class Sight:
    """How many of the plain specks of one size a model caught.

    Attributes:
        is_found: It caught at least nine in ten. If not, this is the largest size that was tried.
        asked_px: The smallest defect that matters, if the user has said.
    """

    px: int
    mm: float | None
    caught: int
    drawn: int
    is_found: bool
    asked_px: float | None


def _caught(scoring: Scoring, detector: Detector, specked: Sequence[Photo]) -> list[bool]:
    """For each photo whether it is rejected, until too many have passed."""
    caught = list[bool]()
    for start in range(0, len(specked), _AT_ONCE):
        scores = scoring.unaware_scores(detector.model, specked[start : start + _AT_ONCE])
        caught += (scores > detector.threshold).tolist()
        if caught.count(False) > _MOST_MISSED * len(specked):
            break
    return caught


def measure_sight(
    scoring: Scoring, detector: Detector, held_out: Sequence[Photo], asked_px: float | None
) -> dict[str, Any] | None:
    """The `Sight` at the first size that is found, as sizes double. Only photos that pass without a speck count."""
    if detector.threshold is None or not held_out:
        return None
    passing = list(compress(held_out, scoring.unaware_scores(detector.model, held_out) <= detector.threshold))
    if not passing:
        return None
    photos = (passing * _SPECKS_ON_A_PHOTO)[:_MOST_SPECKS]
    largest = _LARGEST * min(min(photo.view_size) for photo in photos)
    size = max(1, int(min(asked_px or USUAL_SMALLEST, largest)))
    while True:
        seeds = (int(photo.sha256[:8], 16) + number for number, photo in enumerate(photos))
        specked = [replace(photo, speck=Speck(size, seed)) for photo, seed in zip(photos, seeds, strict=True)]
        caught = _caught(Scoring(scoring.store), detector, specked)
        is_found = np.mean(caught) >= 1 - _MOST_MISSED and len(caught) == len(specked)
        if is_found or 2 * size > largest:
            in_mm = detector.mm_per_pixel and size * detector.mm_per_pixel
            return asdict(Sight(size, in_mm, sum(caught), len(caught), bool(is_found), asked_px))
        size *= 2
