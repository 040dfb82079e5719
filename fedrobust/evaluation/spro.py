"""The exact saturated per-region overlap curve (Bergmann et al., 2022) and pixel AUROC.

A defect with saturation area `s` is fully found once its `s` highest pixels are flagged, so sPRO is
a weighted count of those pixels, each weighing `1 / s`. If `a` defect-free pixels score above such
a pixel and `b` score at least as much, it lifts the curve along a straight ramp from `a` to `b`.
The area is the sum over these ramps: no thresholds are sampled, and ties are exact.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedrobust.data.truth import GOOD, GroundTruth
from fedrobust.evaluation.pimo import MOST_GOOD_IMAGES, Pimo
from fedrobust.evaluation.sorting import Part, ScoreSorter

MAX_FPRS = (0.01, 0.05, 0.1, 0.3, 1.0)
CURVE_FPRS = np.unique(np.r_[0, np.geomspace(1e-4, 1, 81).round(7), np.arange(1, 21) / 20, MAX_FPRS])


class Curve:
    """A sum of ramps over `free` defect-free pixels, whose weights add up to `total`."""

    def __init__(self, free: int, total: int, limits: Sequence[float]) -> None:
        self._free = free
        self._total = total
        self._areas = dict.fromkeys(limits, 0.0)
        self._heights = np.zeros(len(CURVE_FPRS))

    def add(self, a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> None:
        """Ramps in ascending order, none overlapping the next."""
        moments = weights * (a + b) / 2
        for limit in self._areas:
            end = limit * self._free
            done = int(np.searchsorted(b, int(end), "right"))
            area = weights[:done].sum() * end - moments[:done].sum()
            if done < len(b) and a[done] < end:
                area += weights[done] * (end - a[done]) ** 2 / (2 * (b[done] - a[done]))
            self._areas[limit] += float(area)
        ends = CURVE_FPRS * self._free
        whole = np.searchsorted(b, ends.astype(np.int64), "right")
        self._heights += np.concatenate([[0], weights.cumsum()])[whole]
        crossing = whole < len(b)
        i = whole[crossing]
        self._heights[crossing] += weights[i] * (ends[crossing] - a[i]).clip(0) / (b[i] - a[i]).clip(1)

    def areas(self) -> dict[str, float | None]:
        """Normalised area up to each limit; None with no defect or no defect-free pixel."""
        scale = self._free * self._total
        return {str(lim): min(1.0, a / (lim * scale)) if scale else None for lim, a in self._areas.items()}

    def points(self) -> dict[str, list[float]] | None:
        """The curve's exact height at fixed false-positive rates, for plotting."""
        if not self._free * self._total:
            return None
        return {"fpr": CURVE_FPRS.tolist(), "spro": (self._heights / self._total).clip(0, 1).tolist()}


@dataclass(frozen=True)
class Localization:
    """The curves of a test set.

    Attributes:
        by_folder: As the evaluator has them, each over the defect-free pixels of that folder and the good one.
        by_kind: Each folder's defects at the thresholds of `overall`, so that its number of images does not matter.
    """

    overall: Curve
    by_folder: dict[str, Curve]
    by_kind: dict[str, Curve]
    pixel_auroc: float | None
    aupimo: float | None


def _distinct(part: Part) -> tuple[np.ndarray, np.ndarray]:
    """Each score once, with its whole weight."""
    starts = np.flatnonzero(np.concatenate([[True], part.values[1:] != part.values[:-1]]))
    if part.weights is None:
        return part.values[starts], np.diff(starts, append=len(part.values)) * float(part.repeat)
    return part.values[starts], np.add.reduceat(part.weights, starts)


def _ranks(part: Part | None, scores: np.ndarray, above: int) -> np.ndarray:
    """`[2, n]`: how many defect-free pixels score more than, and at least, each score."""
    if part is None:
        return np.full((2, len(scores)), above)
    values = part.values
    left = np.searchsorted(values, scores)
    tied = values[left.clip(max=len(values) - 1)] == scores
    right = left.copy()
    right[tied] = np.searchsorted(values, scores[tied], "right")
    return above + (len(values) - np.stack([right, left])) * part.repeat


class PixelScores:
    """Takes maps one at a time. Memory is bounded however many there are."""

    def __init__(
        self, limits: Sequence[float] = MAX_FPRS, pixel_auroc: bool = False, most_good_images: int = MOST_GOOD_IMAGES
    ) -> None:
        self._limits = limits
        self._pixel_auroc = pixel_auroc
        self._sorter = ScoreSorter()
        self._pimo = Pimo(most_good_images)
        self._free: Counter[str] = Counter()
        self._defects: Counter[str] = Counter()
        self._defect_pixels = 0

    def add(self, scores: np.ndarray, folder: str, truth: GroundTruth | None) -> None:
        # float32 holds 8- and 16-bit values exactly, and sorts faster than they do.
        scores = scores.astype(np.result_type(scores.dtype, np.float32), copy=False)
        if truth is None:
            free = scores.flatten()
            self._pimo.add_good(free)
        else:
            union = truth.union()
            free = scores[~union]
            marked = scores[union]
            self._pimo.add_defect(marked)
            for defect in truth.defects:
                area = defect.saturation_area
                highest = np.sort(scores[defect.box][defect.mask])[-area:]
                self._sorter.add(("defect", folder), highest.copy(), 1 / area)
            if self._pixel_auroc:
                self._sorter.add(("pixel", ""), marked)
            self._defects[folder] += len(truth.defects)
            self._defect_pixels += scores.size - free.size
        self._sorter.add(("free", folder), free)
        self._free[folder] += free.size

    def finish(self) -> Localization:
        free = self._free
        limits = self._limits
        overall = Curve(free.total(), self._defects.total(), limits)
        pixels = Curve(free.total(), self._defect_pixels * self._pixel_auroc, [1.0])
        by_folder = {name: Curve(free[name] + free[GOOD], n, limits) for name, n in self._defects.items()}
        by_kind = {name: Curve(free.total(), n, limits) for name, n in self._defects.items()}
        above: Counter[str] = Counter()
        for block in self._sorter.blocks():
            for kind, folder in [("pixel", ""), *(("defect", name) for name in by_folder)]:
                if (kind, folder) not in block:
                    continue
                scores, weights = _distinct(block[kind, folder])
                own, everyone = np.zeros((2, 2, len(scores)), np.int64)
                for name in free:
                    ranks = _ranks(block.get(("free", name)), scores, above[name])[:, ::-1]
                    everyone += ranks
                    if name in (folder, GOOD):
                        own += ranks
                (pixels if kind == "pixel" else overall).add(everyone[0], everyone[1], weights[::-1])
                if kind == "defect":
                    by_folder[folder].add(own[0], own[1], weights[::-1])
                    by_kind[folder].add(everyone[0], everyone[1], weights[::-1])
            for name in free:
                part = block.get(("free", name))
                if part:
                    above[name] += len(part.values) * part.repeat
        return Localization(overall, by_folder, by_kind, pixels.areas()["1.0"], self._pimo.finish())
