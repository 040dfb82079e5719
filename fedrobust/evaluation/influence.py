"""How much each test image moves AUC-sPRO, so that a bootstrap over images needs no second look at the maps."""

from collections.abc import Sequence

import numpy as np

from fedrobust.data.truth import GroundTruth

_PIXELS_SAMPLED = 4096


class Influence:
    """The derivative of AUC-sPRO by each image's weight, from an even sample of its pixels."""

    def __init__(self) -> None:
        self._free: list[tuple[int, np.ndarray, float]] = []  # image, scores, weight of each
        self._found: list[tuple[int, np.ndarray, float]] = []

    def add(self, image: int, scores: np.ndarray, truth: GroundTruth | None) -> None:
        step = max(1, int((scores.size / _PIXELS_SAMPLED) ** 0.5))
        free = scores[::step, ::step]
        self._free.append((image, free[~truth.union()[::step, ::step]] if truth else free.flatten(), step**2))
        for defect in truth.defects if truth else ():
            highest = np.sort(scores[defect.box][defect.mask])[-defect.saturation_area :]
            sample = highest[:: 1 + len(highest) // _PIXELS_SAMPLED].copy()
            self._found.append((image, sample, 1 / len(sample)))

    def finish(self, images: int, limits: Sequence[float]) -> dict[str, list[float]] | None:
        if not self._found or not any(len(scores) for _, scores, _ in self._free):
            return None
        free_image, free_score, free_weight = _ascending(self._free)
        found_image, found_score, found_weight = _ascending(self._found)
        rate = 1 - np.r_[0, free_weight.cumsum()][np.searchsorted(free_score, found_score)]
        outranked = np.searchsorted(found_score, free_score, "right")
        influence = {}
        for limit in limits:
            # A defect pixel earns what is left of the limit; a defect-free one delays those that it outranks.
            earned = (1 - rate / limit).clip(0)
            delayed = np.r_[0, (found_weight * (rate < limit) / limit).cumsum()][outranked]
            gain = np.bincount(found_image, found_weight * (earned - found_weight @ earned), images)
            loss = np.bincount(free_image, free_weight * (delayed - free_weight @ delayed), images)
            influence[str(limit)] = (gain - loss).round(6).tolist()
        return influence


def _ascending(parts: list[tuple[int, np.ndarray, float]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's image, score and weight, by score. The weights add up to 1."""
    images, scores, weights = zip(*parts, strict=True)
    sizes = list(map(len, scores))
    joined = np.concatenate(scores)
    order = joined.argsort()
    spread = np.repeat(weights, sizes)
    return np.repeat(images, sizes)[order], joined[order], spread[order] / spread.sum()
