"""Makes a site's model from the measurements of its own images and the lessons that it is sent.

No image is read here, so the model can be made again without any of the defects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedrobust.data.images import Photo
from fedrobust.methods.lessons.bank import Measurements, WhitenedBank
from fedrobust.methods.lessons.discriminant import (
    BANK_WEIGHT,
    LEAST_LENGTH,
    Discriminant,
    lesson_scores,
    scale_lessons,
    weighted_out_of_fold,
)
from fedrobust.methods.lessons.layout import Layout
from fedrobust.methods.lessons.model import BankWithLessons, score_of
from fedrobust.methods.lessons.pooling import Chosen, Offer, nonzero
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.methods.lessons.standardising import Scale, stand_out_by_place
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Arrays
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.fitted_tail import fitted_threshold
from fedrobust.models.suspects import far_below_defects, find_suspects, robust_deviation

_FURTHER_WEIGHT = 0.5  # beside the main lesson, in finding suspects
_SINGLE_LESSON_MARGIN = 3  # standard deviations that one site's lesson must gain to count like the pooled one
_HEADROOM = 4.0  # standard deviations, over the number of groups


def _robustly_standardised(scores: np.ndarray, good_count: int) -> np.ndarray:
    """The scores on the scale of the first `good_count` of them."""
    good = scores[:good_count]
    return (scores - np.median(good)) / max(robust_deviation(good), LEAST_LENGTH)


class Shares(NamedTuple):
    """Shared false alarms: learned scores are lowered by `excess`, and each image's highest level sets the `cut`."""

    excess: float
    levels: np.ndarray
    cut: float


class GoodLevels(NamedTuple):
    """The good images' levels, each without its own fold: the bank's `[n, s]` and the lessons' `[n, m]`."""

    bank: np.ndarray
    lessons: np.ndarray


@dataclass(frozen=True)
class _Standardised:
    """Lessons that are ready to score. A level is a score in standard deviations above the good images'.

    Attributes:
        bank_weights: A lesson's level is its own score, plus these times the level of the patches, less `offsets`.
        cut: The level at the threshold.
    """

    lessons: np.ndarray
    bank_weights: np.ndarray
    offsets: np.ndarray
    good_levels: GoodLevels
    cut: float


class Learned(NamedTuple):
    """A site's model, the held-out scores of its good images, and the positions of the suspects among those."""

    model: BankWithLessons
    good_scores: GoodScores
    suspects: tuple[int, ...]
    good_levels: GoodLevels


@dataclass(frozen=True)
class Origins:
    """Ties a bank to the measured good images, so that a suspect can be taken out with no image at hand.

    Attributes:
        rows: For each of the bank's rows, the position of its image, or -1 if that was not measured.
        means: The same for the bank's mean patches, and `exemplars` for those of its layout.
        may_be_suspect: For each image; false where the user has confirmed it, or has switched the check off.
    """

    rows: np.ndarray
    means: np.ndarray
    exemplars: np.ndarray
    may_be_suspect: np.ndarray


@dataclass(frozen=True)
class Learner:
    """All that one site has measured.

    Attributes:
        f: The lying sites to withstand.
        good: The good images, each measured by a bank that was made without its fold. No group spans two `folds`.
        own_scores: The same images' scores with no other site's rows, which no other site can move.
        defects: The site's defective images, measured by its bank.
        directions: What each of them adds to the site's lesson.
        origins: None in a run that was stored before labels were checked.
        unchecked: The learner that this one is, less its suspects. The bank keeps the scale and the highest
            threshold that it had there, so that no lesson can move them.
        fits_tail: False in a run that was stored with no `origins`, whose stated false alarms are a quantile's.
    """

    site: int
    settings: Settings
    f: int
    bank: WhitenedBank
    good: Measurements
    folds: np.ndarray
    groups: np.ndarray
    own_scores: np.ndarray
    defects: Measurements
    directions: np.ndarray
    origins: Origins | None = None
    unchecked: "Learner | None" = None
    fits_tail: bool = True
    _by_suspects: dict[tuple[int, ...], "Learner"] = field(default_factory=dict, init=False)

    def learn(
        self,
        shared: SharedLessons,
        teaches: np.ndarray | None = None,
        unseen: Sequence[Photo] = (),
        further_suspicion: np.ndarray | None = None,
    ) -> Learned:
        """The site's model.

        Args:
            teaches: Marks the defects that may teach, or decide anything; by default all.
            unseen: Photos of any site that the model is to be tested on. `shared` and `teaches` lack them already.
            further_suspicion: Another score of the good images and then of the defects that teach, to find suspects by.
        """
        teaches = np.ones(len(self.directions), bool) if teaches is None else teaches
        suspects = self._suspects(shared, teaches, further_suspicion)
        checked = self._without(suspects) if suspects else self
        offer, standardised = checked._adopt(shared, teaches)
        levels = standardised.good_levels
        scores = GoodScores(score_of(np.hstack(levels).max(1), standardised.cut), checked.groups, fitted=1.0)
        return Learned(checked._model(offer, standardised), scores, suspects, levels)

    def _adopt(self, shared: SharedLessons, teaches: np.ndarray) -> tuple[Offer, _Standardised]:
        """Choose the lessons to score with. All others' are turned down if they hide some of the site's defects."""
        rule = self.settings.rule
        own = nonzero(self.directions[teaches].sum(0, keepdims=True))
        no_lesson = own[:0]
        if shared.noise_std:
            offer = Offer.of_noisy(shared, self.site, self.bank.axes, self._discriminant.centre, rule, self.f)
        else:
            offer = Offer.of_exact(shared, self.site, own)
        if teaches.any():
            with_others = self._standardise(offer.beside(no_lesson, rule, self.f))
            bank_alone = self._standardise(Chosen(no_lesson, no_lesson))
            if self._caught(with_others, teaches) < self._caught(bank_alone, teaches):
                return offer.turned_down(), self._standardise(Chosen(own, no_lesson))
        return offer, self._standardise(offer.beside(own, rule, self.f))

    def _standardise(self, chosen: Chosen) -> _Standardised:
        """Scale the lessons on the good images, and share the false alarms between them and the bank."""
        rate = self.settings.false_alarm_rate
        margins = [0] * len(chosen.main) + [_SINGLE_LESSON_MARGIN] * len(chosen.single)
        bank_levels = self._bank_levels(self.good.scores)
        scaled = scale_lessons(np.vstack(chosen), self._weighted_good, bank_levels[:, :1])
        offsets = scaled.good_scores.mean(0) + margins
        by_lessons = scaled.good_scores - offsets
        by_bank = bank_levels.max(1)

        # The bank keeps half of the false alarms: lessons that would raise the threshold further are turned down.
        highest_cut = min(self._quantile(by_bank, rate / 2), self.highest_cut)
        by_learned = by_lessons.max(1, initial=-np.inf)
        excess, _, cut = self.share_false_alarms(by_bank, by_learned, self.groups, highest_cut)
        good_levels = GoodLevels(bank_levels, by_lessons - excess)
        return _Standardised(scaled.lessons, scaled.bank_weights, offsets + excess, good_levels, cut)

    def share_false_alarms(
        self, by_bank: np.ndarray, by_learned: np.ndarray, groups: np.ndarray, highest_cut: float
    ) -> Shares:
        """Lower the good images' learned levels until they no longer lift their quantile above the `highest_cut`."""
        rate = self.settings.false_alarm_rate
        needed = GoodScores(np.where(by_bank > highest_cut, np.inf, by_learned), groups).quantile(rate)
        excess = max(0.0, needed - highest_cut)
        levels = GoodScores(np.maximum(by_bank, by_learned - excess), groups)
        cut = levels.quantile(rate)
        if self.fits_tail:
            cut = min(fitted_threshold(levels, rate), max(highest_cut + self.headroom, cut))
        return Shares(excess, levels.values, cut)

    def _caught(self, standardised: _Standardised, counted: np.ndarray) -> int:
        """How many of the site's `counted` defects these lessons and the bank reject."""
        by_bank = self._bank_levels(self.defects.scores[counted])
        by_lessons = lesson_scores(self._weighted_defects[counted], standardised.lessons)
        by_lessons = by_lessons + by_bank[:, :1] * standardised.bank_weights - standardised.offsets
        return int((np.hstack([by_bank, by_lessons]).max(1) > standardised.cut).sum())

    def _model(self, offer: Offer, standardised: _Standardised) -> BankWithLessons:
        return BankWithLessons(
            bank=self.bank,
            location=self._scale.location.astype(np.float32),
            spread=self._scale.spread.astype(np.float32),
            directions=(standardised.lessons @ self._discriminant.precision).astype(np.float32),
            weights=standardised.bank_weights.astype(np.float32),
            offsets=standardised.offsets.astype(np.float32),
            centre=self._discriminant.centre.astype(np.float32),
            cut=np.array([standardised.cut, self.highest_cut + self.headroom]),
            adopted=offer.adopted,
            declined=offer.declined,
        )

    def _suspects(self, shared: SharedLessons, teaches: np.ndarray, further: np.ndarray | None) -> tuple[int, ...]:
        """The positions of the good images that stand out once lessons show what a defect looks like."""
        if self.origins is None or not self.origins.may_be_suspect.any():
            return ()
        good_count = len(self.groups)
        suspicion = np.log(np.concatenate([self.own_scores[:, 0], self.defects.scores[teaches, 0]]))
        _, standardised = self._adopt(shared, teaches)
        if len(standardised.lessons):
            weighted = np.concatenate([self._weighted_good, self._weighted_defects[teaches]])
            by_main_lesson = lesson_scores(weighted, standardised.lessons[:1])[:, 0]
            by_bank = _robustly_standardised(suspicion, good_count)
            suspicion = _robustly_standardised(by_main_lesson, good_count) + BANK_WEIGHT * by_bank
            if further is not None:
                suspicion += _FURTHER_WEIGHT * _robustly_standardised(further, good_count)
        good, defects = np.split(suspicion, [good_count])
        stand_out = find_suspects(good) & ~far_below_defects(good, defects)
        stand_out |= stand_out_by_place(self._bank_levels(self.own_scores), self.bank.score_names)
        return tuple(np.flatnonzero(stand_out & self.origins.may_be_suspect).tolist())

    def _without(self, suspects: tuple[int, ...]) -> "Learner":
        """The learner whose bank and threshold hold nothing of these good images."""
        if suspects in self._by_suspects:
            return self._by_suspects[suspects]
        assert self.origins
        stays = ~np.isin(np.arange(len(self.groups)), suspects)
        rows = self.bank.rows[~np.isin(self.origins.rows, suspects)]
        means = self.bank.means[~np.isin(self.origins.means, suspects)]
        layout = self.bank.layout and self.bank.layout.take(~np.isin(self.origins.exemplars, suspects))
        self._by_suspects[suspects] = replace(
            self,
            bank=replace(self.bank, rows=rows, means=means, layout=layout) if len(rows) and len(means) else self.bank,
            good=self.good.take(stays),
            folds=self.folds[stays],
            groups=np.unique(self.groups[stays], return_inverse=True)[1],
            own_scores=self.own_scores[stays],
            origins=None,
            unchecked=self,
        )
        return self._by_suspects[suspects]

    def _quantile(self, levels: np.ndarray, rate: float) -> float:
        return GoodScores(levels, self.groups).quantile(rate)

    def _bank_levels(self, scores: np.ndarray) -> np.ndarray:
        return (np.log(scores) - self._scale.location) / self._scale.spread

    @cached_property
    def _scale(self) -> Scale:
        return self.unchecked._scale if self.unchecked else Scale.of(self.own_scores, self.bank.score_names)

    @cached_property
    def highest_cut(self) -> float:
        """The level that no lesson can lift the quantile above. Other sites' rows lower it, but for rounding."""
        if self.unchecked:
            return self.unchecked.highest_cut
        half_rate = self.settings.false_alarm_rate / 2
        both = (self.own_scores, self.good.scores)
        return max(self._quantile(self._bank_levels(scores).max(1), half_rate) for scores in both)

    @property
    def headroom(self) -> float:
        """How far above the highest cut a fitted tail may put the threshold. No other site can move it."""
        return _HEADROOM / len(set((self.unchecked or self).groups))

    @cached_property
    def _discriminant(self) -> Discriminant:
        return Discriminant.of(self.good.vectors)

    @cached_property
    def _weighted_good(self) -> np.ndarray:
        return weighted_out_of_fold(self.good, self.folds)

    @cached_property
    def _weighted_defects(self) -> np.ndarray:
        centre, precision = self._discriminant
        return (((self.defects.vectors - centre) @ precision) * self.defects.distances[:, :, None]).astype(np.float32)

    def dump(self) -> Arrays:
        """All that was measured, for a learner whose bank has no other site's rows."""
        arrays = {"folds": self.folds, "groups": self.groups, "taught": self.directions}
        arrays |= {"bank_rows": self.bank.rows, "bank_means": self.bank.means}  # its model may lack the suspects'
        arrays |= self.bank.layout.dump() if self.bank.layout else {}
        for prefix, record in (("good", self.good), ("defects", self.defects), ("origins", self.origins)):
            arrays |= {f"{prefix}_{name}": array for name, array in (vars(record) if record else {}).items()}
        return arrays

    @classmethod
    def load(cls, arrays: Arrays, site: int, settings: Settings, f: int, bank: WhitenedBank) -> Self:
        def stored(prefix: str, record: type) -> Arrays:
            return {each.name: arrays[f"{prefix}_{each.name}"] for each in fields(record)}

        origins = None
        if "origins_rows" in arrays:
            origins = Origins(**stored("origins", Origins))
            bank = replace(bank, rows=arrays["bank_rows"], means=arrays["bank_means"], layout=Layout.load(arrays))
        good = Measurements(**stored("good", Measurements))
        return cls(
            site=site,
            settings=settings,
            f=f,
            bank=bank,
            good=good,
            folds=arrays["folds"],
            groups=arrays["groups"],
            own_scores=good.scores,
            defects=Measurements(**stored("defects", Measurements)),
            directions=arrays["taught"],
            origins=origins,
            fits_tail=origins is not None,
        )
