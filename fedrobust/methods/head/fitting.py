"""Sets heads up beside a site's bank and lessons: their scale, their weight, and their share of the false alarms.

Every logit here comes from the head that never saw the photo's fold. The constants were chosen on tuning images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from fedrobust.data.images import Photo
from fedrobust.methods.head.kinds import Kinds
from fedrobust.methods.head.model import BankWithHead
from fedrobust.methods.head.network import FOLDS, Heads, fold_of
from fedrobust.methods.head.scale import DistanceScale
from fedrobust.methods.lessons.discriminant import LEAST_SPREAD
from fedrobust.methods.lessons.learner import Learned, Learner
from fedrobust.methods.lessons.model import BankWithLessons, score_of
from fedrobust.methods.lessons.scale import MISSING
from fedrobust.methods.lessons.shared import SharedLessons

_ENOUGH_DEFECTS = 15  # for one site's heads to be as good as a federation's
# These are in standard deviations of the good photos' scores.
_BANK_WEIGHT = 1.0  # in place of the lesson, where the heads have seen drawn defects alone
_CLEARLY_CAUGHT = 5.0
_CLEARLY_BETTER = 2.0  # the lead on a site's own defects at which the federation's heads need no help from its own
_MOST_OWN_WEIGHT = 2.0  # times that of the federation's
_MISSING_UNTRIED = 0.75  # the head start of the score for missing things, at a site with no defect to try it on
_MISSING_GAIN = 1.5  # times the lead of the site's defects under that score, beyond what chance gives
_CHANCE_LEAD = 0.5
_MOST_MISSING_START = 2.5


class _Standing(NamedTuple):
    """How far the heads are trusted, in standard deviations of the good photos' scores.

    Attributes:
        lesson_weight: Of the pooled lesson, within the heads' score.
        head_start: Is added to their score.
        lesson_margin: What the pooled lesson must gain to decide without them.
        highest_cut: How far they may lift the bank's threshold, where lessons could not.
    """

    lesson_weight: float
    head_start: float
    lesson_margin: float
    highest_cut: float


_LEADING = _Standing(lesson_weight=0.35, head_start=0.5, lesson_margin=1.5, highest_cut=3.0)
# Heads that have seen only a few defects are noisy, and must leave the bank and the lesson their thresholds.
_AS_A_LESSON = _Standing(lesson_weight=1.0, head_start=0.0, lesson_margin=0.0, highest_cut=-np.inf)


class Logits(NamedTuple):
    """The logits `[photos, teams]` of a site's measured good photos, and of its defects."""

    good: np.ndarray
    defects: np.ndarray

    def standardised(self, stays: np.ndarray, teaches: np.ndarray) -> tuple["Logits", np.ndarray]:
        """Those of the chosen photos on the scale of the good ones, and each team's spread."""
        good = self.good[stays]
        spread = good.std(0).clip(LEAST_SPREAD)
        return Logits((good - good.mean(0)) / spread, (self.defects[teaches] - good.mean(0)) / spread), spread


class Guests(NamedTuple):
    """A team of heads that the site has not trained, its logits of the measured good photos, and its weight.

    The weight is beside the 1 of all else that the heads' score holds.
    """

    heads: Heads
    good_logits: np.ndarray
    weight: float


def _team_weights(defect_levels: np.ndarray) -> np.ndarray:
    """The weight of the federation's team, and of the site's own if it has one beside that.

    Where the federation's finds the site's defects no better than its own does, the site is unlike the others, and
    its own counts as much or more.
    """
    if defect_levels.shape[1] == 1:
        return np.ones(1)
    if not len(defect_levels):
        return np.array([1.0, 0.0])
    shared, own = defect_levels.clip(0, _CLEARLY_CAUGHT).mean(0)
    return np.array([1, np.clip(1 - (shared - own) / _CLEARLY_BETTER, 0, _MOST_OWN_WEIGHT)])


def _missing_head_start(good_levels: np.ndarray, defect_levels: np.ndarray, at: int) -> float:
    """What is added to the level for missing things, which is the bank's level `at`.

    It is the more, the better that level finds those of the site's own defects that the bank's others could miss.
    """
    if not len(defect_levels):
        return _MISSING_UNTRIED
    are_hard = np.delete(defect_levels, at, 1).max(1) < _CLEARLY_CAUGHT
    if not are_hard.any():
        return 0
    lead = (defect_levels[are_hard, at] - good_levels[:, at].mean()).clip(-1, _CLEARLY_CAUGHT - 1).mean()
    return float(np.clip(_MISSING_GAIN * (lead - _CHANCE_LEAD), 0, _MOST_MISSING_START))


@dataclass(frozen=True)
class HeadLearner:
    """Makes a site's model from what it has measured. No image is read, so any defect can be left out.

    Attributes:
        lessons: The site's measurements by its bank.
        folds: The heads' fold of each measured good photo.
    """

    lessons: Learner
    heads: Heads
    scale: DistanceScale
    logits: Logits
    folds: np.ndarray
    kinds: Kinds
    guests: Guests | None = None

    def learn(self, shared: SharedLessons, teaches: np.ndarray | None = None, unseen: Sequence[Photo] = ()) -> Learned:
        """The site's model, which scores as if the `unseen` photos of any site had not trained its heads."""
        teaches = np.ones(len(self.logits.defects), bool) if teaches is None else teaches
        unseen_folds = {fold_of(photo) for photo in unseen}
        if len(unseen_folds) > 1:  # one picture was filed in several groups, and so every head has seen it
            return self.lessons.learn(shared, teaches)
        learned = self._with_heads(self.lessons.learn(shared, teaches, unseen, self._suspicion(teaches)), teaches)
        assert isinstance(learned.model, BankWithHead)
        return learned._replace(model=learned.model.by_fold(unseen_folds.pop())) if unseen_folds else learned

    def _suspicion(self, teaches: np.ndarray) -> np.ndarray:
        """The first team's logits, of the good photos and then of the defects that teach."""
        return np.concatenate([self.logits.good[:, 0], self.logits.defects[teaches, 0]])

    def _head_starts(self, model: BankWithLessons, good_levels: np.ndarray, teaches: np.ndarray) -> np.ndarray:
        """For each of the bank's scores."""
        names = model.bank.score_names
        head_starts = np.zeros(len(names))
        if MISSING in names:
            at = names.index(MISSING)
            defect_levels = model.standardised(self.lessons.defects.scores[teaches])
            head_starts[at] = _missing_head_start(good_levels, defect_levels, at)
        return head_starts

    def _with_heads(self, learned: Learned, teaches: np.ndarray) -> Learned:
        model = learned.model
        levels = learned.good_levels
        stays = ~np.isin(np.arange(len(self.folds)), learned.suspects)
        has_lesson = bool(len(model.offsets))
        is_well_taught = len(model.adopted) or teaches.sum() >= _ENOUGH_DEFECTS
        standing = _LEADING if has_lesson and is_well_taught else _AS_A_LESSON
        margins = standing.lesson_margin * (np.arange(len(model.offsets)) == 0)
        by_lessons = levels.lessons - margins

        standard, spread = self.logits.standardised(stays, teaches)
        team_weights = _team_weights(standard.defects)
        votes = team_weights / spread / max((standard.good @ team_weights).std(), LEAST_SPREAD)
        bank_weight, lesson_weight = (0.0, standing.lesson_weight) if has_lesson else (_BANK_WEIGHT, 0.0)
        blended = self.logits.good[stays] @ votes + bank_weight * levels.bank[:, 0]
        blended += lesson_weight * by_lessons[:, :1].sum(1)
        if self.guests:
            by_guests = self.guests.good_logits[stays]
            vote = self.guests.weight * max(blended.std(), LEAST_SPREAD) / max(by_guests.std(), LEAST_SPREAD)
            votes = np.append(votes, vote)
            blended += vote * by_guests
        unit = max(blended.std(), LEAST_SPREAD)
        constant = standing.head_start - blended.mean() / unit

        highest_cut = max(self.lessons.highest_cut, standing.highest_cut)
        head_starts = self._head_starts(model, levels.bank, teaches)
        started = (levels.bank + head_starts)[:, head_starts > 0]
        by_learned = np.column_stack([by_lessons, started, blended / unit + constant]).max(1)
        groups = learned.good_scores.groups
        shares = self.lessons.share_false_alarms(levels.bank.max(1), by_learned, groups, highest_cut)
        constant += shares.excess * (lesson_weight / unit - 1)  # the lesson within the blend is lowered with the rest
        lowered = replace(
            model,
            offsets=(model.offsets + margins + shares.excess).astype(np.float32),
            cut=np.array([shares.cut, highest_cut + self.lessons.headroom]),
        )
        with_heads = BankWithHead(
            **{field.name: getattr(lowered, field.name) for field in fields(BankWithLessons)},
            heads=self.heads.beside(self.guests.heads) if self.guests else self.heads,
            scale=self.scale,
            votes=(votes / unit).astype(np.float32),
            fold_shares=(np.bincount(self.folds[stays], minlength=FOLDS) / stays.sum()).astype(np.float32),
            blend=np.array([bank_weight / unit, lesson_weight / unit, constant], np.float32),
            head_starts=(head_starts - shares.excess).clip(0).astype(np.float32),
            kinds=self.kinds,
        )
        scores = replace(learned.good_scores, values=score_of(shares.levels, shares.cut))
        return learned._replace(model=with_heads, good_scores=scores)
