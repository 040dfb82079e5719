"""How a lesson is made from a bank's measurements, and turned into a score."""

from typing import NamedTuple

import numpy as np

from fedrobust.bank.search import unit_rows
from fedrobust.methods.lessons.bank import Measurements
from fedrobust.methods.lessons.scale import BEST_CANDIDATES

TEACHING_PATCHES = 3  # of a defective image's candidates
LEAST_SPREAD = 0.02
LEAST_LENGTH = 1e-4  # what is left of a lesson from which all its images were subtracted
BANK_WEIGHT = 0.5  # of the patches' standardised score, in a lesson's
_RIDGE = 0.03
_FOLDS = 5


def defect_directions(defects: Measurements, good: Measurements) -> np.ndarray:
    """`[defects, d]`: how each defect's farthest patches differ from good images'. A lesson is their sum."""
    return unit_rows(defects.vectors[:, :TEACHING_PATCHES].mean(1) - good.vectors.mean((0, 1)))


class Discriminant(NamedTuple):
    """The mean of good images' candidates, and their inverse covariance, which makes a lesson Fisher's direction."""

    centre: np.ndarray
    precision: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray) -> "Discriminant":
        rows = vectors.reshape(-1, vectors.shape[2]).astype(np.float64)
        centred = rows - rows.mean(0)
        covariance = centred.T @ centred / len(rows)
        return cls(rows.mean(0), np.linalg.inv(covariance + _RIDGE * np.eye(rows.shape[1])))


def weighted_out_of_fold(good: Measurements, folds: np.ndarray, centre: np.ndarray | None = None) -> np.ndarray:
    """`[n, k, d]`: each candidate under the other folds' discriminant, times its distance.

    Its own fold's discriminant would make an image look more usual than a new one does.
    """
    weighted = np.empty(good.vectors.shape, np.float32)
    if len(set(folds)) <= 1:
        folds = np.arange(len(folds)) % _FOLDS
    for fold in set(folds):
        others = Discriminant.of(good.vectors[folds != fold])
        centred = good.vectors[folds == fold] - (others.centre if centre is None else centre)
        weighted[folds == fold] = centred @ others.precision
    return weighted * good.distances[:, :, None]


def lesson_scores(weighted: np.ndarray, lessons: np.ndarray) -> np.ndarray:
    """`[images, lessons]` scores, not yet standardised."""
    along = weighted.reshape(-1, weighted.shape[2]) @ lessons.T
    by_candidate = along.reshape(*weighted.shape[:2], len(lessons))
    return np.sort(by_candidate, 1)[:, -BEST_CANDIDATES:].mean(1)


class ScaledLessons(NamedTuple):
    """Lessons under which good images' scores have a deviation of 1.

    Attributes:
        bank_weights: For each lesson, the weight of the standardised score of an image's patches.
        good_scores: `[images, lessons]`.
    """

    lessons: np.ndarray
    bank_weights: np.ndarray
    good_scores: np.ndarray


def scale_lessons(lessons: np.ndarray, weighted_good: np.ndarray, patch_scores: np.ndarray) -> ScaledLessons:
    """Scale the lessons on good images. `patch_scores` is `[images, 1]`, and standardised."""
    lessons = unit_rows(lessons).astype(np.float32)
    scores = lesson_scores(weighted_good, lessons)
    own_spread = scores.std(0).clip(LEAST_LENGTH)
    scores = scores / own_spread + BANK_WEIGHT * patch_scores
    spread = scores.std(0).clip(LEAST_SPREAD)
    return ScaledLessons(lessons / (own_spread * spread)[:, None], BANK_WEIGHT / spread, scores / spread)
