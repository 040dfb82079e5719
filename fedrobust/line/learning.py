"""The next model of a line, from the mistakes that its operators marked, and the gate that it must pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedrobust.core.errors import require
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.probes import with_probes
from fedrobust.detector.scoring import Scoring
from fedrobust.evaluation.metrics import auroc
from fedrobust.federation.own_bank import measured
from fedrobust.line.calibration import with_good_images
from fedrobust.line.operating_point import Costs, Scores
from fedrobust.line.samples import Labelled, scores_of, scores_on
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.discriminant import discriminant, scaled, taught_by, weighted_out_of_fold
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.sharp_bank import Measured
from fedrobust.models.threshold import Threshold, judged

EQUAL_COSTS = Costs(1, 1, 0.5)  # of the two rates
_LEAST_GOOD_SAMPLES, _FOLDS = 10, 5
_MOST_NARROWING = 0.005
_MARGIN = 1e-3  # in standard deviations, above the good sample that must still pass


@dataclass(frozen=True)
class Candidate:
    """`before` and `after` are the samples' scores under the old model and under this one."""

    model: Detector
    before: Scores
    after: Scores
    narrowing: float = 0.0  # of the gap between defective and good samples' mean log-scores, by the larger bank

    def objection(self, costs: Costs) -> str:
        """Why it is worse. Few samples lie near the threshold, so their cost is not all that is tested."""
        if self.narrowing > _MOST_NARROWING:
            return "the images that were marked as good make defective samples look normal, more than good ones"
        threshold, both = self.model.threshold or 0, (self.before, self.after)
        old, new = (scores.at(threshold).cost(costs) for scores in both)
        if new > old * (1 + 1e-9):
            return "its mistakes on the samples cost more"
        old, new = (auroc(scores.good.values, scores.defective.values) or 0 for scores in both)
        return f"it parts good from defective samples less well (AUROC {new:.4f}, from {old:.4f})" * (new < old - 1e-12)


@dataclass(frozen=True)
class _Teacher:
    """Adds a lesson that rejects as many of the good samples as the larger bank has set free, and no more."""

    model: BankWithLessons
    threshold: float
    missed: Measured
    good: Measured
    groups: np.ndarray
    rejected_before: np.ndarray
    rejected: np.ndarray

    def taught(self, used: np.ndarray) -> BankWithLessons:
        model, good = self.model, Measured(*(array[used] for array in vars(self.good).values()))
        lesson, patches = taught_by(self.missed, good).sum(0, keepdims=True), model.standardised(good.scores)[:, :1]
        weighted = weighted_out_of_fold(good, self.groups[used] % _FOLDS, model.centre)
        lesson, weight, scores = scaled(lesson, weighted, patches)
        passing = np.sort(scores[~self.rejected[used], 0])[::-1]
        freed = max(0, int(self.rejected_before[used].sum() - self.rejected[used].sum()))
        level = passing[min(freed, len(passing) - 1)] if len(passing) else scores.max()
        offset = level + _MARGIN - model.level_of(self.threshold)
        return model.with_lesson(lesson @ discriminant(good.vectors)[1], weight, offset)


def _with_lesson(
    model: Detector,
    scoring: Scoring,
    missed: Sequence[Photo],
    good: Sequence[Photo],
    before: GoodScores,
    now: GoodScores,
) -> tuple[Detector, GoodScores]:
    """With the good samples' scores, each by a lesson that was set up without its fold."""
    shared, threshold = model.shared, model.threshold
    assert isinstance(shared, BankWithLessons) and threshold
    seen = (measured(scoring.store, shared.bank, photos) for photos in (missed, good))
    teacher = _Teacher(shared, threshold, *seen, now.groups, before.values > threshold, now.values > threshold)  # type: ignore[call-arg, arg-type]
    values, folds = np.empty(len(good)), now.groups % _FOLDS
    for fold in range(_FOLDS):
        values[folds == fold] = scoring.image_scores(teacher.taught(folds != fold), good)[folds == fold]
    tuned = sorted({*model.tuned_on, *(photo.sha256 for photo in good)})
    model = replace(model, shared=teacher.taught(folds >= 0), tuned_on=tuned).having_learned((), missed)
    return model, replace(now, values=values)


def _gap(scores: Scores) -> float:
    good, defective = (np.log(each.values.clip(1e-30)).mean() for each in (scores.good, scores.defective))
    return float(defective - good)


def next_model(model: Detector, scoring: Scoring, mistakes: Labelled, samples: Labelled) -> Candidate:
    """False alarms join the own bank, missed defects become one more lesson, and the threshold stays."""
    groups = len({photo.cluster for photo in samples.good})
    require(
        groups >= _LEAST_GOOD_SAMPLES and samples.defective,
        f"--samples: the gate needs {_LEAST_GOOD_SAMPLES} good parts and a defective one that the model has not seen; "
        f"there are {groups} and {len(samples.defective)}",
    )
    assert model.threshold
    larger = model.holding_site_data()
    larger = with_good_images(larger, scoring.store, mistakes.good) if mistakes.good else larger
    before, between = (scores_on(scoring, each, samples) for each in (model, larger))
    new, good = larger, between.good
    if mistakes.defective:
        new, good = _with_lesson(larger, scoring, mistakes.defective, samples.good, before.good, between.good)
    new = new.with_threshold(Threshold(model.threshold, "", judged(model.threshold, good, 1).false_alarms))
    new = replace(new, reference=new.reference and replace(new.reference, scores=np.sort(good.values)))
    after = Scores(good, scores_of(scoring, new, samples.defective))
    return Candidate(with_probes(new, scoring.store), before, after, _gap(before) - _gap(between))
