"""The pass/fail threshold, from the scores of good images that no bank has seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Threshold:
    """An image is defective when it scores more than `value`. `note` says what cannot be promised."""

    value: float | None
    note: str = ""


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
