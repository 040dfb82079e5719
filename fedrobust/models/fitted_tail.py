"""A threshold from the whole upper half of a few good scores, whose highest alone is a noisy and wasteful guide.

The tail has the shape of Gumbel's distribution, as an image's level is the highest of several. The shape is fixed: one
that sites shared could be moved by liars, and would cost privacy. docs/thresholds.md has the method.
"""

import numpy as np

from fedrobust.models.false_alarms import GoodScores

_ENOUGH_ABOVE = 5  # groups that are expected above the threshold, from which on no fit is needed
_FLOOR = 2  # times the rate
_UPPER_HALF = np.linspace(0.5, 1, 101).clip(max=0.9)  # quantiles; a few odd photos must not widen the tail
# These two were chosen on tuning images.
_IN_FOLDS = 0.85  # narrows the tail, as a fold is scored by less of the bank and by fewer heads than a new image
_FEW_GROUPS = 2.0  # widens it by this over their number, as the next group may be unlike them all


def _gumbel(share: np.ndarray | float) -> np.ndarray:
    return np.asarray(-np.log(-np.log(share)))


def _median_and_reach(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The median, and the mean distance from it of the values above."""
    order = np.argsort(values, kind="stable")
    shares = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    quantiles = np.interp(_UPPER_HALF, shares, values[order])
    return quantiles[0], quantiles.mean() - quantiles[0]


def _is_fitted(scores: GoodScores, rate: float) -> bool:
    return len(scores.values) > 1 and len(scores.sizes) * rate < _ENOUGH_ABOVE and _FLOOR * rate < 1 / 2


def lowest_threshold(scores: GoodScores, rate: float) -> float:
    """The score that a fitted threshold is never below. Its rank is fixed, so its limit rests on no fit."""
    return scores.quantile(_FLOOR * rate if _is_fitted(scores, rate) else rate)


def fitted_threshold(levels: GoodScores, rate: float) -> float:
    """The level that about that share of new good images exceeds."""
    lowest = lowest_threshold(levels, rate)
    if not _is_fitted(levels, rate):
        return lowest
    median, reach = _median_and_reach(levels.values, 1 / levels.sizes[levels.groups])
    of_the_shape = _gumbel(_UPPER_HALF)
    reaches = (_gumbel(1 - rate) - of_the_shape[0]) / (of_the_shape.mean() - of_the_shape[0])
    width = _IN_FOLDS * (1 + _FEW_GROUPS / len(levels.sizes))
    return max(lowest, float(median + reaches * reach * width))
