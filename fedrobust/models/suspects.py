"""Which of the photos that are filed as good score too high to be believed. docs/labels.md has the method."""

import numpy as np

LEAST_PHOTOS = 8  # fewer say too little of what is usual

# These were chosen on tuning images, and are the same for all data.
_DEVIATIONS = 3.5
_WAY_TO_A_DEFECT = 0.6  # from the median
_GAP = 0.7  # deviations down to the next photo, so that the long tail of a clean folder is left alone
_MOST_SHARE = 0.2
_ENOUGH_FOR_A_DEVIATION = 16  # photos; that of fewer is uncertain, and is taken to be larger
_NORMAL_SPAN = 1.683  # from the 20th percentile of a normal distribution to its 80th
_LEAST_DEVIATION = 0.02
FOREIGN = 5  # times the median distance or score, beyond which a photo shows something else altogether


def robust_deviation(scores: np.ndarray) -> float:
    """A standard deviation that a fifth of the scores cannot move far."""
    low, high = np.quantile(scores, (_MOST_SHARE, 1 - _MOST_SHARE))
    return float(high - low) / _NORMAL_SPAN


def suspicion_limit(scores: np.ndarray, least_deviation: float = _LEAST_DEVIATION) -> float:
    """The score above which one more photo would stand out from these, which are no suspects."""
    deviation = max(robust_deviation(scores), least_deviation)
    return float(max(np.median(scores) + _DEVIATIONS * deviation, scores.max() + _GAP * deviation))


def _apart_from_all(ordered: np.ndarray, cuts: np.ndarray, least_deviation: float) -> np.ndarray:
    """For each cut in the ordered scores, whether those from there on stand out from the whole folder."""
    deviation = max(robust_deviation(ordered), least_deviation)
    height = (ordered[cuts] - np.median(ordered)) / deviation
    gap = (ordered[cuts] - ordered[cuts - 1]) / deviation
    return ((height > _DEVIATIONS) & (gap >= _GAP)) | (height > 2 * _DEVIATIONS)


def _apart_from_the_rest(ordered: np.ndarray, cuts: np.ndarray, least_deviation: float) -> np.ndarray:
    """The same, measured by the scores below the cut alone, as several suspects hide in the spread that they cause."""
    low, median, high = (
        np.interp(share * (cuts - 1), np.arange(len(ordered)), ordered) for share in (_MOST_SHARE, 0.5, 1 - _MOST_SHARE)
    )
    deviation = ((high - low) / _NORMAL_SPAN).clip(least_deviation)
    deviation *= np.sqrt(_ENOUGH_FOR_A_DEVIATION / cuts).clip(1)
    height = (ordered[cuts] - median) / deviation
    gap = (ordered[cuts] - ordered[cuts - 1]) / deviation
    return (height > _DEVIATIONS) & (gap >= _GAP)


def find_suspects(
    scores: np.ndarray, groups: np.ndarray | None = None, least_deviation: float = _LEAST_DEVIATION
) -> np.ndarray:
    """True for the highest scores, up to a fifth of all, that lie far above the median and apart from the rest.

    Args:
        scores: `[n]`, roughly normal, as the logarithms of distances are. Each is from a model that has seen neither
            the photo nor its group.
        groups: `[n]`. If they are given, photos of several groups are also measured against the rest alone.
        least_deviation: Keeps photos that are all but equal from making a suspect of any that differs.
    """
    if len(scores) < LEAST_PHOTOS:
        return np.zeros(len(scores), bool)
    order = np.argsort(scores, kind="stable")
    ordered = scores[order]
    cuts = len(scores) - np.arange(1, round(_MOST_SHARE * len(scores)) + 1)  # for one suspect, two, and so on
    stand_apart = _apart_from_all(ordered, cuts, least_deviation)
    if groups is not None:
        are_several = np.logical_or.accumulate(groups[order[cuts]] != groups[order[-1]])
        stand_apart |= are_several & _apart_from_the_rest(ordered, cuts, least_deviation)
    return scores >= ordered[cuts][stand_apart].min(initial=np.inf)


def far_below_defects(scores: np.ndarray, defects: np.ndarray) -> np.ndarray:
    """True for the scores that would do no harm in a threshold, as every known defect scores far higher.

    An extreme score never counts as that, since the next kind of defect may be fainter than the known ones.
    """
    if not len(defects):
        return np.zeros(len(scores), bool)
    median = np.median(scores)
    reach = min(_WAY_TO_A_DEFECT * (defects.min() - median), 2 * _DEVIATIONS * robust_deviation(scores))
    return scores < median + reach


def find_foreign(means: np.ndarray, parts: np.ndarray, is_confirmed: np.ndarray) -> np.ndarray:
    """True for the photos that are of something else than most, however many of them resemble each other.

    Args:
        means: `[n, d]`, each photo's mean patch.
        parts: `[n]`, equal for photos that repeat each other. Those count once, or any other part would look foreign.
        is_confirmed: `[n]`. Photos like a confirmed one are a second kind of good part.
    """
    _, once = np.unique(parts, return_index=True)
    distances = np.linalg.norm(means - np.median(means, 0), axis=1)
    limit = FOREIGN * np.median(distances[once])
    for confirmed in means[is_confirmed & (distances > limit)]:
        distances = np.minimum(distances, np.linalg.norm(means - confirmed, axis=1))
    return np.asarray(distances > limit)


def are_few(is_chosen: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the chosen are at most a fifth of the photos, or lie in at most a fifth of the groups."""
    share_of_groups = len(set(groups[is_chosen])) / len(set(groups))
    return bool(min(is_chosen.mean(), share_of_groups) <= _MOST_SHARE)
