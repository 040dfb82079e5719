"""How a site makes its model from measurements of its own images and the lessons that it is sent.

No image is read here, so the model can be made again without any of the defects. docs/lessons.md has the method.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedrobust.bank.search import unit_rows
from fedrobust.config.keys import Config
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.base import Arrays
from fedrobust.models.discriminant import (
    BANK_WEIGHT,
    LEAST_LENGTH,
    LEAST_SPREAD,
    discriminant,
    scaled,
    under,
    weighted_out_of_fold,
)
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.gaussian import Whitening
from fedrobust.models.lessons import SharedLessons
from fedrobust.models.sharp_bank import Measured, SharpBank
from fedrobust.models.suspects import far_below_defects, find_suspects, robust_deviation
from fedrobust.robustness import lesson_rules

# A few good images say little of how far the next batch's mean patch will lie, so that score's scale is fixed.
_WHOLE_IMAGE_RATIO, _WHOLE_IMAGE_SPREAD = 1.5, 0.1
_SINGLE_LESSON_MARGIN = 3  # standard deviations that one site's lesson must gain to count like the pooled one
_MEASURED = ("good", "defects")
_NOISE_DEVIATIONS = 3


def _robustly_standardised(scores: np.ndarray, good: int) -> np.ndarray:
    """By the first `good` of them."""
    return (scores - np.median(scores[:good])) / max(robust_deviation(scores[:good]), LEAST_LENGTH)


@dataclass(frozen=True)
class _Adopted:
    """A lesson's standardised score is its own, plus `weights` times that of the image's patches, less `offsets`."""

    lessons: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    cut: float


@dataclass(frozen=True)
class Origins:
    """Ties a bank to the measured good images, so that a suspect can be taken out with no image at hand.

    Attributes:
        rows: For each of the bank's rows, the position of its image, or -1 if that was not measured.
        means: The same for the bank's mean patches.
        may_be_suspect: For each image; false where the user has confirmed it, or has switched the check off.
    """

    rows: np.ndarray
    means: np.ndarray
    may_be_suspect: np.ndarray


@dataclass(frozen=True)
class Learner:
    """Makes a site's model.

    Attributes:
    origins: None in a run that was stored before labels were checked.
    unchecked: The learner that this one is, less its `suspects`. The bank keeps the scale and the highest threshold
        that it had there, so no lesson can move them.
    good: Good images, each measured by a bank that was made without its fold. No group spans `folds`.
    own_scores: The same images' scores with no other site's rows, which no other site can move.
    defects: The site's defective images under `bank`. `taught` is what each adds to its lesson.
    f: The lying sites to withstand.
    """

    site: int
    config: Config
    f: int
    bank: SharpBank
    good: Measured
    folds: np.ndarray
    groups: np.ndarray
    own_scores: np.ndarray
    defects: Measured
    taught: np.ndarray
    origins: Origins | None = None
    unchecked: "Learner | None" = None
    suspects: tuple[int, ...] = ()
    _by_suspects: dict[tuple[int, ...], "Learner"] = field(default_factory=dict, init=False)

    def checked(self, shared: SharedLessons, kept: np.ndarray | None = None) -> "Learner":
        """The learner without the good images that stand out once lessons show what a defect looks like."""
        if self.origins is None or not self.origins.may_be_suspect.any():
            return self
        kept = np.ones(len(self.taught), bool) if kept is None else kept
        good, defects = np.split(self._suspicion(shared, kept), [len(self.groups)])
        stand_out = find_suspects(good) & ~far_below_defects(good, defects)
        suspects = tuple(np.flatnonzero(stand_out & self.origins.may_be_suspect).tolist())
        if suspects and suspects not in self._by_suspects:
            self._by_suspects[suspects] = self._without(suspects)
        return self._by_suspects.get(suspects, self)

    def _suspicion(self, shared: SharedLessons, kept: np.ndarray) -> np.ndarray:
        """The scores of the good images and then of the kept defects, by the bank and the pooled lesson."""
        by_bank = np.log(np.concatenate([self.own_scores[:, 0], self.defects.scores[kept, 0]]))
        pooled = self._combined(shared, kept)[0].lessons[:1]
        if not len(pooled):
            return by_bank
        taught = under(np.concatenate([self._weighted_good, self._weighted_defects[kept]]), pooled)[:, 0]
        good = len(self.groups)
        return _robustly_standardised(taught, good) + BANK_WEIGHT * _robustly_standardised(by_bank, good)

    def _without(self, suspects: tuple[int, ...]) -> "Learner":
        assert self.origins
        stays = ~np.isin(np.arange(len(self.groups)), suspects)
        rows = self.bank.rows[~np.isin(self.origins.rows, suspects)]
        means = self.bank.means[~np.isin(self.origins.means, suspects)]
        return replace(
            self,
            bank=replace(self.bank, rows=rows, means=means) if len(rows) and len(means) else self.bank,
            good=Measured(self.good.scores[stays], self.good.distances[stays], self.good.vectors[stays]),
            folds=self.folds[stays],
            groups=np.unique(self.groups[stays], return_inverse=True)[1],
            own_scores=self.own_scores[stays],
            origins=None,
            unchecked=self,
            suspects=suspects,
        )

    def _combined(self, shared: SharedLessons, kept: np.ndarray | None) -> tuple[_Adopted, np.ndarray, np.ndarray]:
        """The lessons that it scores with, the pooled one first; and the sites that it adopts and declines."""
        kept = np.ones(len(self.taught), bool) if kept is None else kept
        mine = self._nonzero(self.taught[kept].sum(0, keepdims=True))
        sites = shared.teachers[shared.teachers != self.site]
        offered, adopted, combine = (self._noisy if shared.noise_std else self._exact)(shared, mine)
        if kept.any() and self._caught(combine(mine[:0]), kept) < self._caught(self._adopt(mine[:0]), kept):
            adopted, combine = adopted & False, self._adopt
        return combine(mine), sites[offered & adopted], sites[offered & ~adopted]

    def model(self, shared: SharedLessons, kept: np.ndarray | None = None) -> BankWithLessons:
        """The site's model. `kept` marks the defects that may teach, or decide anything."""
        found, adopted, declined = self._combined(shared, kept)
        centre, precision = self._discriminant
        arrays = (*self._standard, found.lessons @ precision, found.weights, found.offsets, centre)
        return BankWithLessons(
            self.bank,
            *(array.astype(np.float32) for array in arrays),
            np.array([found.cut, self._most_cut]),  # type: ignore[call-arg]
            adopted,
            declined,
        )

    def dump(self) -> Arrays:
        """All that was measured, for a learner whose bank has no other site's rows."""
        measured = {f"{name}_{key}": array for name in _MEASURED for key, array in vars(getattr(self, name)).items()}
        measured |= {f"origins_{key}": array for key, array in (vars(self.origins) if self.origins else {}).items()}
        measured |= {"bank_rows": self.bank.rows, "bank_means": self.bank.means}  # its model may lack the suspects'
        return measured | {"folds": self.folds, "groups": self.groups, "taught": self.taught}

    @classmethod
    def load(cls, arrays: Arrays, site: int, config: Config, f: int, bank: SharpBank) -> Self:
        good, defects = (Measured(*(arrays[f"{name}_{key.name}"] for key in fields(Measured))) for name in _MEASURED)
        learner = cls(
            site, config, f, bank, good, arrays["folds"], arrays["groups"], good.scores, defects, arrays["taught"]
        )
        if "origins_rows" not in arrays:
            return learner
        whole = replace(bank, rows=arrays["bank_rows"], means=arrays["bank_means"])
        origins = Origins(*(arrays[f"origins_{key.name}"] for key in fields(Origins)))
        return replace(learner, bank=whole, origins=origins)

    def _quantile(self, scores: np.ndarray, rate: float) -> float:
        return GoodScores(scores, self.groups).quantile(rate)

    @staticmethod
    def _nonzero(lessons: np.ndarray) -> np.ndarray:
        return lessons[np.linalg.norm(lessons, axis=1) > LEAST_LENGTH]

    def _pooled(self, lessons: np.ndarray) -> np.ndarray:
        rule = self.config.aggregation
        found = lesson_rules.pooled(lessons, rule.strategy, self.f, rule.params, rule.nearest_neighbor_mixing)
        return self._nonzero(found[None])

    def _exact(
        self, shared: SharedLessons, mine: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], _Adopted]]:
        """Which other sites offer a lesson, which of them are adopted, and how they go with the site's own."""
        theirs = shared.lessons[shared.teachers != self.site].reshape(-1, mine.shape[1])
        offered = np.linalg.norm(theirs, axis=1) > LEAST_LENGTH
        adopted = offered & ~lesson_rules.opposed(unit_rows(theirs) @ unit_rows(mine.sum(0)), mine.shape[1])
        apart = lesson_rules.lesson_rule(self.config.aggregation.strategy) == lesson_rules.ROBUST

        def combine(mine: np.ndarray) -> _Adopted:
            everyones = np.vstack([mine, theirs[adopted]])
            single = (everyones if apart else mine)[: len(everyones) * (len(everyones) > 1)]
            return self._adopt(self._pooled(everyones), single)

        return offered, adopted, combine

    def _noisy(
        self, shared: SharedLessons, mine: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], _Adopted]]:
        """The same for private lessons, which are in the released Gaussian's space, and hold none of this site's."""
        assert isinstance(shared.normal, Whitening)
        others = shared.teachers != self.site
        rows = shared.lessons[others] if len(shared.lessons) == len(others) else shared.lessons
        to_released = np.linalg.solve(self.bank.axes.astype(np.float64), shared.normal.matrix)
        total, usual = self._pooled(rows).sum(0), unit_rows(self._discriminant[0] @ to_released)
        total -= (total @ usual) * usual  # what the good parts' candidates have in them too
        noise = len(rows) * shared.noise_std**2 * (len(total) + _NOISE_DEVIATIONS * np.sqrt(2 * len(total)))
        theirs = (total @ np.linalg.pinv(to_released))[None][: int(total @ total > noise)]

        def combine(mine: np.ndarray) -> _Adopted:
            return self._adopt(mine, theirs)

        return np.ones(others.sum(), bool), np.full(others.sum(), bool(len(theirs))), combine

    def _adopt(self, lessons: np.ndarray, single: np.ndarray | None = None) -> _Adopted:
        """Standardise them on the good images, and share the false alarms between them and the bank."""
        margins = [0] * len(lessons) + [_SINGLE_LESSON_MARGIN] * (0 if single is None else len(single))
        lessons = lessons if single is None else np.vstack([lessons, single])
        lessons, weights, scores = scaled(lessons, self._weighted_good, self._standardised(self.good.scores)[:, :1])
        offsets, bank = scores.mean(0) + margins, self._by_bank(self.good.scores)
        highest, rate = (scores - offsets).max(1, initial=-np.inf), self.config.inference.false_alarm_rate
        # The bank keeps half of the false alarms: lessons that would raise the threshold further are turned down.
        most = min(self._quantile(bank, rate / 2), self._most_cut)
        excess = max(0.0, self._quantile(np.where(bank > most, np.inf, highest), rate) - most)
        cut = self._quantile(np.maximum(bank, highest - excess), rate)
        return _Adopted(lessons, weights, offsets + excess, cut)

    def _caught(self, found: _Adopted, kept: np.ndarray) -> int:
        bank = self._standardised(self.defects.scores[kept])
        taught = under(self._weighted_defects[kept], found.lessons) + bank[:, :1] * found.weights - found.offsets
        return int((np.hstack([bank, taught]).max(1) > found.cut).sum())

    @cached_property
    def _standard(self) -> tuple[np.ndarray, np.ndarray]:
        """The location and spread of the logarithms of the bank's two scores."""
        if self.unchecked:
            return self.unchecked._standard
        patches, whole = np.log(self.own_scores.astype(np.float64)).T
        location = patches.mean(), whole.mean() + max(np.log(_WHOLE_IMAGE_RATIO), 2 * whole.std())
        return np.array(location), np.array([max(patches.std(), LEAST_SPREAD), _WHOLE_IMAGE_SPREAD])

    def _standardised(self, scores: np.ndarray) -> np.ndarray:
        location, spread = self._standard
        return (np.log(scores) - location) / spread

    def _by_bank(self, scores: np.ndarray) -> np.ndarray:
        return self._standardised(scores).max(1)

    @cached_property
    def _most_cut(self) -> float:
        """Other sites' rows only lower scores; the second term is for the last digit."""
        if self.unchecked:
            return self.unchecked._most_cut
        half = self.config.inference.false_alarm_rate / 2
        return max(self._quantile(self._by_bank(s), half) for s in (self.own_scores, self.good.scores))

    @cached_property
    def _discriminant(self) -> tuple[np.ndarray, np.ndarray]:
        return discriminant(self.good.vectors)

    @cached_property
    def _weighted_good(self) -> np.ndarray:
        return weighted_out_of_fold(self.good, self.folds)

    @cached_property
    def _weighted_defects(self) -> np.ndarray:
        centre, precision = self._discriminant
        return (((self.defects.vectors - centre) @ precision) * self.defects.distances[:, :, None]).astype(np.float32)
