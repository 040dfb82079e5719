"""Which of the photos that are filed as good score too high to be believed. docs/labels.md has the method."""

import numpy as np

LEAST_PHOTOS = 8  # fewer say too little of what is usual

# These were chosen on tuning images, and are the same for all data.
_DEVIATIONS = 3.75
_GAP = 0.7  # deviations down to the next photo, so that the long tail of a clean folder is left alone
_MOST_SHARE = 0.2
_NORMAL_SPAN = 1.683  # from the 20th percentile of a normal distribution to its 80th
_LEAST_DEVIATION = 0.02


def robust_deviation(scores: np.ndarray) -> float:
    """A standard deviation that a fifth of the scores cannot move."""
    low, high = np.quantile(scores, (_MOST_SHARE, 1 - _MOST_SHARE))
    return float(high - low) / _NORMAL_SPAN


def suspicion_limit(scores: np.ndarray, least_deviation: float = _LEAST_DEVIATION) -> float:
    """The score above which a photo stands out from these."""
    return float(np.median(scores)) + _DEVIATIONS * max(robust_deviation(scores), least_deviation)


def find_suspects(scores: np.ndarray, least_deviation: float = _LEAST_DEVIATION) -> np.ndarray:
    """True for the few highest scores, if they lie far above the median and apart from the rest.

    Args:
        scores: `[n]`, roughly normal, as the logarithms of distances are. Each is from a model that has seen neither
            the photo nor its group.
        least_deviation: Keeps photos that are all but equal from making a suspect of any that differs.
    """
    if len(scores) < LEAST_PHOTOS:
        return np.zeros(len(scores), bool)
    deviation = max(robust_deviation(scores), least_deviation)
    highest = np.sort(scores)[::-1][: round(_MOST_SHARE * len(scores)) + 1]
    is_far = highest[:-1] > suspicion_limit(scores, least_deviation)
    is_apart = highest[:-1] - highest[1:] >= _GAP * deviation
    is_extreme = highest[:-1] > np.median(scores) + 2 * _DEVIATIONS * deviation
    lowest = highest[:-1][is_far & (is_apart | is_extreme)].min(initial=np.inf)
    return scores >= lowest
