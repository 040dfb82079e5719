"""What the scores of good images say of the false alarms on new parts. docs/thresholds.md has the method."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # loads `special` at its first use, which scoring never makes

_CONFIDENCE = 0.95
_MOST_TRIALS = 4000
_MOST_DRAWS = 1_000_000


def images_needed(false_alarm_rate: float) -> int:
    return math.ceil(round(1 / false_alarm_rate, 9)) - 1


@dataclass(frozen=True)
class FalseAlarms:
    """The rate on new groups of good parts, and how many `more_groups` the rate that was asked for needs."""

    expected: float
    upper_limit: float
    groups: int
    more_groups: int

    def __str__(self) -> str:
        return f"expect {self.expected:.1%} false alarms, and at most {self.upper_limit:.0%} at 95% confidence"


@dataclass(frozen=True)
class GoodScores:
    """Scores of good images that the model has not seen. `groups` are numbered from 0, and each weighs the same.

    `suspect_share` of the good images were left out as suspects. They set no threshold, but they may be good after
    all, so the stated false alarms count them as rejected. `fitted` is the threshold of a model that has set its own
    from these scores.
    """

    values: np.ndarray
    groups: np.ndarray
    suspect_share: float = 0.0
    fitted: float | None = None

    @classmethod
    def of(cls, values: np.ndarray, groups: np.ndarray | None = None, suspect_share: float = 0.0) -> Self:
        numbers = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
        return cls(values, numbers, suspect_share)

    @classmethod
    def joined(cls, sites: list[Self]) -> Self:
        starts = np.cumsum([0, *(len(site.sizes) for site in sites)])
        groups = [site.groups + start for site, start in zip(sites, starts, strict=False)]
        suspect_share = sum(site.suspect_share * len(site.sizes) for site in sites) / max(1, starts[-1])
        return cls(np.concatenate([site.values for site in sites]), np.concatenate(groups), float(suspect_share))

    @property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.groups)

    def quantile(self, rate: float) -> float:
        """An image of a new group exceeds it with at most that probability; the largest score if groups are too few."""
        order = np.argsort(self.values, kind="stable")
        below = np.cumsum(1 / self.sizes[self.groups[order]])
        at = int(np.searchsorted(below, (len(self.sizes) + 1) * (1 - rate) - 1e-7))
        return float(self.values[order[min(at, len(order) - 1)]])

    def false_alarms(self, threshold: float, asked: float) -> FalseAlarms:
        above = self.values > threshold
        count = len(self.sizes)
        weight = float((1 / self.sizes[self.groups[above]]).sum())
        expected = (weight + 1) / (count + 1)
        if 1 < count < len(above) and not above.all():
            expected = self._expected_above(int(above.sum()))
        expected += self.suspect_share * (1 - expected)
        weight += self.suspect_share * (count - weight)
        limit = float(scipy.special.betaincinv(weight + 1, count - weight, _CONFIDENCE)) if not above.all() else 1.0
        return FalseAlarms(expected, max(limit, expected), count, max(0, images_needed(asked) - count))

    def _correlation(self, values: np.ndarray) -> float:
        """Within groups: the estimate of a one-way analysis of variance."""
        sizes = self.sizes
        count = len(values)
        means = np.bincount(self.groups, values) / sizes
        between = sizes @ np.square(means - values.mean()) / (len(sizes) - 1)
        within = np.square(values - means[self.groups]).sum() / (count - len(sizes))
        typical = (count - sizes @ sizes / count) / (len(sizes) - 1)
        return max(0.0, (between - within) / (between + (typical - 1) * within)) if between + within else 1.0

    def _expected_above(self, higher: int) -> float:
        """The share of new images above the score that has `higher` above it, in groups as alike as these."""
        ordered = np.sort(self.values)
        shares = (ordered.searchsorted(self.values) + ordered.searchsorted(self.values, "right")) / (2 * len(ordered))
        # Ranks hide how far apart the groups lie, and one wild score hides it in the logarithms.
        scales = scipy.special.ndtri(shares), np.log(self.values.astype(float).clip(1e-30))
        rng = np.random.default_rng(0)
        shared = max(map(self._correlation, scales))
        trials = min(_MOST_TRIALS, math.ceil(_MOST_DRAWS / len(self.values)))
        drawn = math.sqrt(shared) * rng.standard_normal((trials, len(self.sizes)))[:, self.groups]
        drawn += math.sqrt(1 - shared) * rng.standard_normal(drawn.shape)
        return float(scipy.special.ndtr(np.partition(-drawn, higher)[:, higher]).mean())
