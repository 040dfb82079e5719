"""How a lesson is made from a bank's measurements, and turned into a score. docs/lessons.md has the method."""

import numpy as np

from fedrobust.bank.search import unit_rows
from fedrobust.models.lesson_scale import BEST_CANDIDATES
from fedrobust.models.lessons import TEACHING_PATCHES
from fedrobust.models.sharp_bank import Measured

LEAST_SPREAD = 0.02
LEAST_LENGTH = 1e-4  # what is left of a lesson from which all its images were subtracted
BANK_WEIGHT = 0.5  # of the patches' standardised score, in a lesson's
_RIDGE = 0.03


def taught_by(defects: Measured, good: Measured) -> np.ndarray:
    """`[defects, d]`: what each image adds to its site's lesson."""
    return unit_rows(defects.vectors[:, :TEACHING_PATCHES].mean(1) - good.vectors.mean((0, 1)))


def discriminant(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of good candidates, and their inverse covariance: it turns a lesson into Fisher's direction."""
    rows = vectors.reshape(-1, vectors.shape[2]).astype(np.float64)
    centred = rows - rows.mean(0)
    return rows.mean(0), np.linalg.inv(centred.T @ centred / len(rows) + _RIDGE * np.eye(rows.shape[1]))


def weighted_out_of_fold(good: Measured, folds: np.ndarray, centre: np.ndarray | None = None) -> np.ndarray:
    """Each fold by the other folds' discriminant, as a new image would be: its own would make it look too good."""
    weighted = np.empty(good.vectors.shape, np.float32)
    folds = folds if len(set(folds)) > 1 else np.arange(len(folds)) % 5
    for fold in set(folds):
        mean, precision = discriminant(good.vectors[folds != fold])
        weighted[folds == fold] = (good.vectors[folds == fold] - (mean if centre is None else centre)) @ precision
    return weighted * good.distances[:, :, None]


def under(weighted: np.ndarray, lessons: np.ndarray) -> np.ndarray:
    """`[images, lessons]` scores, not yet standardised."""
    along = (weighted.reshape(-1, weighted.shape[2]) @ lessons.T).reshape(*weighted.shape[:2], len(lessons))
    return np.sort(along, 1)[:, -BEST_CANDIDATES:].mean(1)


def scaled(lessons: np.ndarray, weighted: np.ndarray, patches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lessons and the weights of the patches' score that give good images a deviation of 1, and those scores.

    `patches` is `[images, 1]`: the standardised score of each good image's patches.
    """
    lessons = unit_rows(lessons).astype(np.float32)
    scores = under(weighted, lessons)
    own_spread = scores.std(0).clip(LEAST_LENGTH)
    scores = scores / own_spread + BANK_WEIGHT * patches
    spread = scores.std(0).clip(LEAST_SPREAD)
    return lessons / (own_spread * spread)[:, None], BANK_WEIGHT / spread, scores / spread
