"""Teaches a stored model one more lesson, on a line that does not have the photos that the model was made from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrobust.data.images import Photo
from fedrobust.methods.evidence import GoodSamples, Taught
from fedrobust.methods.lessons.bank_builder import measure
from fedrobust.methods.lessons.discriminant import Discriminant, defect_directions, scale_lessons, weighted_out_of_fold
from fedrobust.methods.lessons.model import BankWithLessons
from fedrobust.scoring.cached import Scoring

_FOLDS = 5
_MARGIN = 1e-3  # in standard deviations, above the good sample that must still pass


def teach(
    model: BankWithLessons, threshold: float, defects: Sequence[Photo], good: GoodSamples, scoring: Scoring
) -> Taught:
    """Add a lesson that rejects as many of the good samples as a larger bank has set free, and no more."""
    measured_defects = measure(scoring.store, model.bank, defects)
    measured_good = measure(scoring.store, model.bank, good.photos)
    are_rejected = good.scores.values > threshold
    folds = good.scores.groups % _FOLDS

    def set_up_on(used: np.ndarray) -> BankWithLessons:
        samples = measured_good.take(used)
        lesson = defect_directions(measured_defects, samples).sum(0, keepdims=True)
        weighted = weighted_out_of_fold(samples, folds[used], model.centre)
        scaled = scale_lessons(lesson, weighted, model.standardised(samples.scores)[:, :1])
        passing = np.sort(scaled.good_scores[~are_rejected[used], 0])[::-1]
        set_free = max(0, int(good.were_rejected[used].sum() - are_rejected[used].sum()))
        level = passing[min(set_free, len(passing) - 1)] if len(passing) else scaled.good_scores.max()
        direction = scaled.lessons @ Discriminant.of(samples.vectors).precision
        return model.with_lesson(direction, scaled.bank_weights, level + _MARGIN - model.level_of(threshold))

    scores = np.empty(len(good.photos))
    for fold in range(_FOLDS):
        scores[folds == fold] = scoring.image_scores(set_up_on(folds != fold), good.photos)[folds == fold]
    return Taught(set_up_on(np.ones(len(folds), bool)), replace(good.scores, values=scores))
