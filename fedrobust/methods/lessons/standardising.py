"""Puts a bank's scores on one scale, on which the highest decides. The constants were chosen on tuning images."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from fedrobust.methods.lessons.discriminant import LEAST_SPREAD
from fedrobust.methods.lessons.scale import BANK, MISSING, OUT_OF_PLACE, SPECK, WHOLE_IMAGE
from fedrobust.models.suspects import LEAST_PHOTOS, find_suspects

# A few good images say little of how far the next batch's mean patch will lie, so that score's scale is fixed.
_WHOLE_IMAGE_RATIO = 1.5
_WHOLE_IMAGE_SPREAD = 0.1
_LAYOUT_MARGIN = 1.0  # standard deviations, which keep its share of the false alarms small
_LEAST_LAYOUT_SPREAD = 0.03
_SPECK_SPREAD = 0.08
_LEVEL_AT_SPECK_LIMIT = 1.0
_SUSPECT_LEVEL = 4.5


def _of_patches(logarithms: np.ndarray) -> tuple[float, float]:
    return logarithms.mean(), max(logarithms.std(), LEAST_SPREAD)


def _of_whole_image(logarithms: np.ndarray) -> tuple[float, float]:
    return logarithms.mean() + max(math.log(_WHOLE_IMAGE_RATIO), 2 * logarithms.std()), _WHOLE_IMAGE_SPREAD


def _of_layout(logarithms: np.ndarray) -> tuple[float, float]:
    """A misfiled photo, which the bank alone would not find, must not widen this scale."""
    usual = logarithms[~find_suspects(logarithms)]
    spread = max(usual.std(), _LEAST_LAYOUT_SPREAD)
    return usual.mean() + _LAYOUT_MARGIN * spread, spread


def _of_specks(logarithms: np.ndarray) -> tuple[float, float]:
    """Specks count from their limits on, or from higher up where more than one in twenty good photos passes those."""
    usual = np.quantile(logarithms, 0.95, method="lower")
    return max(usual, 0) - _LEVEL_AT_SPECK_LIMIT * _SPECK_SPREAD, _SPECK_SPREAD


_SCALES = {
    BANK: _of_patches,
    WHOLE_IMAGE: _of_whole_image,
    OUT_OF_PLACE: _of_layout,
    MISSING: _of_layout,
    SPECK: _of_specks,
}


class Scale(NamedTuple):
    """The location and spread of the logarithms of a bank's scores."""

    location: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, good_scores: np.ndarray, names: Sequence[str]) -> Self:
        logarithms = np.log(good_scores.astype(np.float64)).T
        return cls(*np.transpose([_SCALES[name](each) for name, each in zip(names, logarithms, strict=True)]))


def stand_out_by_place(good_levels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """True for the good images that clearly have a speck, lack something, or have it in the wrong place."""
    further = good_levels[:, [name not in (BANK, WHOLE_IMAGE) for name in names]]
    return np.asarray((further > _SUSPECT_LEVEL).any(1) & (len(good_levels) >= LEAST_PHOTOS))
