"""The pass/fail threshold, from the scores of good images that no model has seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

LOG_SCORES = np.arange(-10, 8, 0.03)
_BUMP_WIDTH = 0.06
_CLEAR_PEAK = 5


@dataclass(frozen=True)
class Threshold:
    """An image is defective when it scores more than `value`. `note` says what cannot be promised."""

    value: float | None
    note: str = ""


NO_THRESHOLD = Threshold(None)


def images_needed(false_alarm_rate: float) -> int:
    return math.ceil(round(1 / false_alarm_rate, 9)) - 1


def too_few(images: int, false_alarm_rate: float) -> str:
    return (
        f"{images} held-out images are too few for a false alarm rate of {false_alarm_rate:g}, which "
        f"needs {images_needed(false_alarm_rate)}" + f"; expect about {1 / (images + 1):.2f}" * bool(images)
    )


def conformal_quantile(scores: np.ndarray, false_alarm_rate: float) -> float:
    """A new good image exceeds it with at most that probability; the largest score if there are too few."""
    rank = math.ceil(round((len(scores) + 1) * (1 - false_alarm_rate), 9))
    return float(np.sort(scores)[min(rank, len(scores)) - 1])


def calibrate(scores_by_site: Sequence[np.ndarray], false_alarm_rate: float, f: int = 0) -> Threshold:
    """The conformal quantile of all scores, kept between the (f + 1)-th lowest and highest site's own.

    Whatever f sites send, it then lies between two honest sites' own quantiles.
    """
    sites = [scores for scores in scores_by_site if len(scores)]
    if not sites:
        return Threshold(None, "there is no threshold: no site has the 3 good images needed to hold one out")
    pooled = np.concatenate(sites)
    value, notes = conformal_quantile(pooled, false_alarm_rate), []
    if len(pooled) < images_needed(false_alarm_rate):
        notes.append(too_few(len(pooled), false_alarm_rate))
    if f := min(f, (len(sites) - 1) // 2):
        quantiles = np.sort([conformal_quantile(scores, false_alarm_rate) for scores in sites])
        bounded = float(np.clip(value, quantiles[f], quantiles[-f - 1]))
        if bounded != value:
            notes.append(
                f"the threshold was moved from {value:.4g} to {bounded:.4g}, where {f} lying sites cannot have put it; "
                f"{np.mean(pooled > bounded):.0%} of the held-out scores sent lie above it"
            )
        value = bounded
    return Threshold(value, "; ".join(notes))


def at_site(scores: np.ndarray, false_alarm_rate: float, others: Threshold) -> Threshold:
    """A site's own threshold, or that of the other sites if it has no held-out image."""
    if len(scores) or others.value is None:
        return calibrate([scores], false_alarm_rate)
    note = "it could hold no image out, so its threshold is the other sites'; run 'fedrobust calibrate'"
    return Threshold(others.value, note)


def at_one(images: int, false_alarm_rate: float) -> Threshold:
    """For a model that was scaled by that many good images' scores."""
    return Threshold(1.0, too_few(images, false_alarm_rate) * (images < images_needed(false_alarm_rate)))


def bump(score: float) -> np.ndarray:
    """One image's part of a smooth histogram of log-scores, at length 1."""
    centre = np.clip(np.log(max(score, 1e-30)), LOG_SCORES[0], LOG_SCORES[-1])
    values = np.exp(-0.5 * ((LOG_SCORES - centre) / _BUMP_WIDTH) ** 2)
    return values / np.linalg.norm(values)


def from_histogram(histogram: np.ndarray, noise_std: float, false_alarm_rate: float) -> Threshold:
    """The quantile of the log-normal distribution that best fits a noisy sum of bumps."""
    best = (-math.inf, 0.0, 0.0)
    centres = np.arange(LOG_SCORES[0], LOG_SCORES[-1], 0.01)
    for spread in np.geomspace(0.01, 0.6, 25):
        shapes = np.exp(-0.5 * (LOG_SCORES - centres[:, None]) ** 2 / (_BUMP_WIDTH**2 + spread**2))
        match = shapes @ histogram / np.linalg.norm(shapes, axis=1)
        best = max(best, (match.max(), centres[match.argmax()], spread))
    strength, centre, spread = best
    note = "the threshold is a log-normal fit to a noisy histogram, so the false alarm rate is approximate"
    if strength < _CLEAR_PEAK * noise_std:
        note = "the held-out scores are lost in the noise, so the threshold is a guess: set one at each site"
    return Threshold(math.exp(centre - spread * NormalDist().inv_cdf(false_alarm_rate)), note)
