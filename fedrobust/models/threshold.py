"""The pass/fail threshold, from the scores of good images that no model has seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads `special` at its first use, which scoring never makes

from fedrobust.models.false_alarms import FalseAlarms, GoodScores
from fedrobust.models.fitted_tail import lowest_threshold

LOG_SCORES = np.arange(-10, 8, 0.03)
LEAST_GOOD_PHOTOS = 8  # what is left of ten, once a quarter is kept for the test
_BUMP_WIDTH = 0.06
_CLEAR_PEAK = 5
_FEW_SCORES = 3
_FAR = 3  # standard deviations of one site's scores


@dataclass(frozen=True)
class Threshold:
    """An image is defective when it scores more than `value`. `note` says what cannot be promised."""

    value: float | None
    note: str = ""
    false_alarms: FalseAlarms | None = None


NO_THRESHOLD = Threshold(None)


def too_few_photos(count: int) -> Threshold | None:
    """The absent threshold of a model that has too few good photos to decide, if that many are too few."""
    if count >= LEAST_GOOD_PHOTOS:
        return None
    return Threshold(
        None,
        f"there is no threshold, so it decides nothing: it has {count} different good photos to learn from, and "
        f"needs {LEAST_GOOD_PHOTOS}",
    )


def judged(value: float, scores: GoodScores, false_alarm_rate: float, notes: Sequence[str] = ()) -> Threshold:
    """That threshold, with the false alarms that these scores predict for it."""
    if not len(scores.values):
        return Threshold(value)
    found = scores.false_alarms(value, false_alarm_rate)
    if value == scores.fitted:
        at_the_lowest = scores.false_alarms(min(value, lowest_threshold(scores, false_alarm_rate)), false_alarm_rate)
        found = replace(found, upper_limit=at_the_lowest.upper_limit)
    if found.more_groups:
        what = "good images" if found.groups == len(scores.values) else "groups of good images"
        counted = f"{found.groups} {what} are" if found.groups > 1 else f"1 {what.replace('s', '', 1)} is"
        too_few = f"{counted} too few for a false alarm rate of {false_alarm_rate:g}"
        notes = [*notes, f"{too_few}, and {found.more_groups} more would do"]
    return Threshold(value, "; ".join([*notes, str(found)]) if notes else "", found)


def _within_reach(sites: list[GoodScores], rate: float, f: int) -> Threshold:
    """Whatever f sites send, it is near the median site's quantile, and as a rule among the honest sites'."""
    quantiles = np.array([site.quantile(rate) for site in sites])
    offsets = quantiles - np.median(quantiles)
    spreads = [s.values.std(ddof=1) for s in sites if len(s.values) > 1]
    # The larger of the two, as each is rough with few images. A majority of honest sites bounds both.
    within = np.median(spreads) if len(spreads) > 2 * f else 0
    far = np.abs(offsets) > _FAR * max(within, np.median(np.abs(offsets)) / scipy.special.ndtri(0.75))
    pooled = GoodScores.joined([site for site, out in zip(sites, far, strict=True) if not out])
    # An honest site with another camera scores high, so only those that are far too low count among the liars.
    kept = np.sort(quantiles[~far])
    possible = max(0, f - int((far & (offsets < 0)).sum()))
    liars = min(possible, (len(kept) - 1) // 2)
    value = pooled.quantile(rate)
    # The highest of a few scores falls short of the quantile, by as much as it would for normal scores (Blom's rule).
    counts = np.array([len(site.sizes) for site in sites])
    normal = scipy.special.ndtri(1 - rate)
    short = within * (normal - scipy.special.ndtri((counts - 0.375) / (counts + 0.25))).clip(0)
    bounded = float(np.clip(value, kept[liars], np.sort((quantiles + short)[~far])[-liars - 1])) if liars else value
    notes = [f"the scores of {far.sum()} sites are far from the others', and set no threshold"] if far.any() else []
    if liars < possible:
        notes.append(f"among the other {len(kept)}, the threshold withstands {liars} that lie, and not {possible}")
    usual = int(np.median(counts))
    if usual < _FEW_SCORES:
        notes.append(f"half the sites hold out {usual} images or fewer, so a threshold that withstands liars is rough")
    if bounded != value:
        notes.append(f"the threshold was moved from {value:.4g} to {bounded:.4g}, to withstand {f} lying sites")
    return judged(bounded, pooled, rate, notes)


def calibrate(scores_by_site: Sequence[GoodScores], false_alarm_rate: float, f: int = 0) -> Threshold:
    """The conformal quantile of all scores, as far as f sites that lie about theirs allow."""
    sites = [scores for scores in scores_by_site if len(scores.values)]
    if not sites:
        return Threshold(None, "there is no threshold: no site has the 3 good images needed to hold one out")
    if len(sites) <= 2 * f:
        too_few = f"{len(sites)} sites hold images out, and it takes {2 * f + 1} to withstand {f} that lie"
        return Threshold(None, f"there is no shared threshold: {too_few} (aggregation.num_byzantine)")
    if f:
        return _within_reach(sites, false_alarm_rate, f)
    pooled = GoodScores.joined(sites)
    return judged(pooled.quantile(false_alarm_rate), pooled, false_alarm_rate)


def at_site(scores: GoodScores, false_alarm_rate: float, others: Threshold, photos: int) -> Threshold:
    """A site's own threshold, or that of the other sites if its good `photos` are too few for one."""
    none = too_few_photos(photos)
    if others.value is not None and (none or not len(scores.values)):
        note = "it has too few good images for a threshold, so it has the other sites'; run 'fedrobust calibrate'"
        return Threshold(others.value, note)
    if none or scores.fitted is None:
        return none or calibrate([scores], false_alarm_rate)
    return judged(scores.fitted, scores, false_alarm_rate)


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
    if strength < _CLEAR_PEAK * noise_std:
        return Threshold(None, "there is no shared threshold, as the held-out scores are lost in the noise")
    note = "the threshold is a log-normal fit to a noisy histogram, so its false alarm rate has no upper limit"
    return Threshold(math.exp(centre - spread * scipy.special.ndtri(false_alarm_rate)), note)
