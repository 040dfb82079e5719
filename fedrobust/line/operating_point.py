"""Choosing a threshold from what is asked of the line, and what a threshold does to good and defective samples."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedrobust.core.errors import require
from fedrobust.evaluation.intervals import interval
from fedrobust.models.false_alarms import GoodScores, images_needed
from fedrobust.models.threshold import LEAST_GOOD_PHOTOS, Threshold, calibrate, judged

PARTS = 1000
_FOLDS = 10
_MARGIN = 1e-4  # beside a sample's score, so that rounding on another machine does not pass it


@dataclass(frozen=True)
class Costs:
    escape: float
    false_alarm: float
    defect_rate: float

    def of(self, escape_rate: np.ndarray | float, false_alarm_rate: np.ndarray | float) -> np.ndarray:
        """Expected, for `PARTS` parts."""
        escapes = self.defect_rate * escape_rate
        false_alarms = (1 - self.defect_rate) * false_alarm_rate
        return PARTS * np.asarray(self.escape * escapes + self.false_alarm * false_alarms)


@dataclass(frozen=True)
class Mistakes:
    """The images that a threshold gets wrong, among those of one label. In the `rate`, each group weighs the same."""

    count: int
    images: int
    rate: float
    groups: int

    @classmethod
    def of(cls, scores: GoodScores, wrong: np.ndarray) -> Self:
        rate = float(np.mean(np.bincount(scores.groups, wrong) / scores.sizes)) if len(wrong) else math.nan
        return cls(int(wrong.sum()), len(wrong), rate, len(scores.sizes))

    @property
    def interval(self) -> tuple[float, float]:
        return interval(self.rate * self.groups, self.groups)

    def __str__(self) -> str:
        if not self.images:
            return "-"
        low, high = self.interval
        groups = f" in {self.groups} groups" if self.groups < self.images else ""
        return f"{self.count} of {self.images}{groups} ({low:.0%} to {high:.0%})"


@dataclass(frozen=True)
class Outcome:
    false_alarms: Mistakes
    escapes: Mistakes

    def cost(self, costs: Costs) -> float:
        return float(costs.of(self.escapes.rate, self.false_alarms.rate))


def _share_at_most(scores: GoodScores, thresholds: np.ndarray) -> np.ndarray:
    order = np.argsort(scores.values)
    below = np.cumsum([0, *1 / scores.sizes[scores.groups[order]]]) / len(scores.sizes)
    return below[np.searchsorted(scores.values[order], thresholds, "right")]


@dataclass(frozen=True)
class Scores:
    good: GoodScores
    defective: GoodScores

    def at(self, threshold: float) -> Outcome:
        good = self.good
        defective = self.defective
        return Outcome(
            Mistakes.of(good, good.values > threshold), Mistakes.of(defective, defective.values <= threshold)
        )

    def cheapest(self, costs: Costs) -> float:
        """Halfway between two samples' scores. Of equally cheap thresholds the lowest, which passes fewest defects."""
        values = np.unique(np.concatenate([self.good.values, self.defective.values]))
        tried = np.array([values[0] * (1 - _MARGIN), *(values[1:] + values[:-1]) / 2, values[-1] * (1 + _MARGIN)])
        cost = costs.of(_share_at_most(self.defective, tried), 1 - _share_at_most(self.good, tried))
        return float(tried[np.argmax(cost <= cost.min() + 1e-9 * cost.max())])


@dataclass(frozen=True)
class Aim:
    """The first of `threshold`, `escape_rate`, `costs` and `false_alarm_rate` that is set decides."""

    false_alarm_rate: float
    threshold: float | None = None
    escape_rate: float | None = None
    costs: Costs | None = None

    def __str__(self) -> str:
        if self.threshold is not None:
            return f"a threshold of {self.threshold:.4g}"
        if self.escape_rate:
            return f"an escape rate of {self.escape_rate:g}"
        return "the least cost" if self.costs else f"a false alarm rate of {self.false_alarm_rate:g}"

    @property
    def follows_defects(self) -> bool:
        """Whether the defective samples' scores move the threshold."""
        return self.threshold is None and bool(self.escape_rate or self.costs)

    def check_enough(self, good_photos: int, defective_photos: int) -> None:
        """Refuse to set a false alarm rate from a handful of photos, or to weigh costs without both labels."""
        require(not self.costs or (good_photos and defective_photos), "costs need good images, and --defective ones")
        if self.threshold is None and not (self.escape_rate or self.costs):
            needed = min(LEAST_GOOD_PHOTOS, images_needed(self.false_alarm_rate))
            require(
                good_photos >= needed,
                f"give good images to set the threshold by: it takes {needed} different ones that the model has not "
                f"seen, and there are {good_photos}",
            )

    def _value(self, scores: Scores) -> float:
        if self.threshold is not None:
            return self.threshold
        if self.escape_rate:  # the conformal quantile, from below
            return -replace(scores.defective, values=-scores.defective.values).quantile(self.escape_rate) * (
                1 - _MARGIN
            )
        return scores.cheapest(self.costs) if self.costs else scores.good.quantile(self.false_alarm_rate)

    def choose(self, scores: Scores) -> Threshold:
        good = scores.good
        groups = len(scores.defective.sizes)
        if self.threshold is None and not (self.escape_rate or self.costs):
            return calibrate([good], self.false_alarm_rate)
        require(groups or not self.escape_rate, "--defective: an escape rate needs defective samples")
        value = self._value(scores)
        note = ""
        more = images_needed(self.escape_rate) - groups if self.escape_rate else 0
        if more > 0:
            note = f"{groups} defective samples are too few for an escape rate of {self.escape_rate:g}"
            note += f", and {more} more would do; expect {1 / (groups + 1):.0%}"
        return Threshold(value, note, judged(value, good, 1).false_alarms)

    def left_out(self, scores: Scores) -> Outcome | None:
        """Each sample under the threshold that the other folds give, as it flatters the samples that chose it."""
        both = scores.good, scores.defective
        if min(len(each.sizes) for each in both) < 2:
            return None
        rejected = [np.zeros(len(each.values), bool) for each in both]
        for fold in range(_FOLDS):
            inside = [each.groups % _FOLDS == fold for each in both]
            rest = (GoodScores.of(each.values[~i], each.groups[~i]) for each, i in zip(both, inside, strict=True))
            value = self._value(Scores(*rest))
            for found, each, i in zip(rejected, both, inside, strict=True):
                found[i] = each.values[i] > value
        return Outcome(Mistakes.of(scores.good, rejected[0]), Mistakes.of(scores.defective, ~rejected[1]))
