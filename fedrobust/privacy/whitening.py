"""What the server makes of the noisy sums. It is post-processing, and costs no privacy."""

import math

import numpy as np
from scipy.special import ndtri

from fedrobust.bank.memory import NO_SITE, MemoryBank
from fedrobust.privacy.statistics import BUMP_WIDTH, LOG_SCORES, moment_matrix
from fedrobust.threshold import Threshold

COUNT_SHARE = 0.03
STEPS = 8
# Images for each unit of noise on a whole-budget sum, below which little is learned.
LEAST_SIGNAL = 30
_EIGENVALUE_FLOOR = 0.25
_CLEAR_PEAK = 5


def dimensions(signal: float) -> int:
    """More images, or less noise, pay for a larger matrix."""
    return int(np.clip(16 * round(9 * math.sqrt(max(signal, 0)) / 16), 32, 128))


def whiten(matrix: np.ndarray, moments: np.ndarray, std: float) -> np.ndarray:
    """Shrink the directions in which good patches vary, as far as they stand out from the noise.

    One step can only bring them down to the noise level, so the next step sees what they had hidden.
    """
    dim = matrix.shape[1]
    values, vectors = np.linalg.eigh(moment_matrix(moments, dim))
    floor = _EIGENVALUE_FLOOR * std * math.sqrt(2 * dim)  # noise alone gives eigenvalues up to std * sqrt(2 dim)
    whitened = matrix @ (vectors / np.sqrt(values.clip(0) + floor))
    return (whitened / np.linalg.norm(whitened, 2)).astype(np.float32)


def as_bank(matrix: np.ndarray) -> MemoryBank:
    """One row, at the origin: a patch scores its whitened length."""
    return MemoryBank(np.zeros((1, matrix.shape[1]), np.float32), np.array([NO_SITE]), matrix=matrix)


def fit_threshold(histogram: np.ndarray, std: float, false_alarm_rate: float) -> Threshold:
    """The quantile of the log-normal distribution that best fits the noisy histogram of held-out scores."""
    best = (-math.inf, 0.0, 0.0)
    centres = np.arange(LOG_SCORES[0], LOG_SCORES[-1], 0.01)
    for spread in np.geomspace(0.01, 0.6, 25):
        shapes = np.exp(-0.5 * (LOG_SCORES - centres[:, None]) ** 2 / (BUMP_WIDTH**2 + spread**2))
        match = shapes @ histogram / np.linalg.norm(shapes, axis=1)
        best = max(best, (match.max(), centres[match.argmax()], spread))
    strength, centre, spread = best
    note = "the threshold is a log-normal fit to a noisy histogram, so the false alarm rate is approximate"
    if strength < _CLEAR_PEAK * std:
        note = "the held-out scores are lost in the noise, so the threshold is a guess: set one at each site"
    return Threshold(math.exp(centre + spread * float(ndtri(1 - false_alarm_rate))), note)
