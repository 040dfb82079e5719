"""The model that the coordinator publishes: all sites' releases, of this round and of earlier ones, as one sum."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedrobust.bank.search import clip_rows
from fedrobust.core.errors import require
from fedrobust.methods.lessons.pooling import SUM, are_outvoted, lesson_rule, pooled
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.methods.private_lesson.term import COUNT_SCALE, count_in
from fedrobust.models.base import Arrays
from fedrobust.robustness.defences import ROBUST, Rule
from fedrobust.updates import Sums

INFLUENCES = "influences"
_SCATTER = 0.6  # the squared distance of a defect's term from the mean of all


def _at_most_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.max() if weights.max() > 0 else np.ones(len(weights))


def _site_weights(rows: np.ndarray, noise_std: float) -> np.ndarray:
    """The more defects a site has, the more of its release is signal.

    Counts are drawn towards their mean as far as noise explains their spread (James and Stein, 1961).
    """
    counts = count_in(rows)
    if not noise_std or len(rows) == 1:
        return np.ones(len(rows))
    trusted = max(0, 1 - (noise_std / COUNT_SCALE) ** 2 / max(counts.var(), 1e-12))
    likely = (counts.mean() + trusted * (counts - counts.mean())).clip(0)
    return _at_most_one(likely / (_SCATTER * likely + rows.shape[1] * noise_std**2))


def _screened(rows: np.ndarray, f: int) -> np.ndarray:
    """The releases that do not point against most others, each cut to the longest that must be honest."""
    lengths = np.sort(np.linalg.norm(rows, axis=1))
    is_kept = ~are_outvoted(rows[:, :-1])
    return clip_rows(rows, float(lengths[-1 - min(f, len(rows) - 1)]))[is_kept if is_kept.any() else ~is_kept]


def _total(sums: Sums, rule: Rule) -> np.ndarray:
    f = rule.f(len(sums.rows))
    name = lesson_rule(rule.strategy)
    if name not in (SUM, ROBUST):
        return pooled(sums.rows, rule, f)
    rows = _screened(sums.rows, f) if name == ROBUST else sums.rows
    return np.asarray(_site_weights(rows, sums.noise_std) @ rows)


@dataclass(frozen=True, eq=False)
class SharedRelease(SharedLessons):
    """Its `lessons` are one row, the sum. Like any lesson, that scores nothing without a site's own good photos.

    Attributes:
        influences: For each of the `teachers`, the most that a photo of that site weighs in the sum.
    """

    influences: np.ndarray = field(default_factory=lambda: np.empty(0))

    is_used_by_its_teachers = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            len(self.lessons) == 1 and self.lessons.shape[1] > 1 and self.influences.shape == self.teachers.shape,
            "a private lesson must be one row, with the influence of each site",
        )

    @classmethod
    def of(cls, sums: Sums, rule: Rule) -> Self:
        """One round's. Whatever the rule, a site's influence is its share in the least-squares fit of the total."""
        total = _total(sums, rule)
        influences = np.linalg.lstsq(sums.rows.T, total)[0].clip(0)
        return cls(
            lessons=total[None],
            teachers=np.array(sums.sites, np.int64),
            noise_std=sums.noise_std * math.sqrt(len(sums.rows)),
            influences=np.broadcast_to(influences, len(sums.sites)),
        )

    @classmethod
    def added_up(cls, rounds: Sequence[Self]) -> Self:
        """Several rounds', each by the defects that it clearly holds. So rounds without new ones add little noise."""
        totals = np.vstack([each.lessons for each in rounds])
        noise = np.array([each.noise_std for each in rounds])
        weights = _at_most_one((count_in(totals) - noise / COUNT_SCALE).clip(0) / noise**2)
        influences = defaultdict[int, float](float)
        for weight, each in zip(weights, rounds, strict=True):
            for site, influence in zip(each.teachers.tolist(), each.influences, strict=True):
                influences[site] = max(influences[site], weight * influence)
        return cls(
            lessons=(weights @ totals)[None],
            teachers=np.array(list(influences), np.int64),
            noise_std=float(np.linalg.norm(weights * noise)),
            influences=np.array(list(influences.values())),
        )

    @property
    def total(self) -> np.ndarray:
        return np.asarray(self.lessons[0], np.float64)

    @property
    def defects(self) -> float:
        """How many it holds, with noise."""
        return max(0.0, float(count_in(self.total)))

    def without(self, site: int, part: np.ndarray) -> Self:
        return replace(self, lessons=self.lessons - self.influences[self.teachers == site].sum() * part)

    def dump(self) -> Arrays:
        return super().dump() | {INFLUENCES: self.influences}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        plain = SharedLessons.load(arrays)
        return cls(plain.normal, plain.lessons, plain.teachers, plain.noise_std, arrays[INFLUENCES])
