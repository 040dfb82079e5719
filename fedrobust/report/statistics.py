"""Intervals over seeds and, by paired bootstrap, over test images."""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
from scipy import stats

from fedrobust.report.groups import Group
from fedrobust.report.metrics import AUROC, ESCAPES, FALSE_ALARMS, MISTAKES, Metric
from fedrobust.study.results import Result

RESAMPLES = 500
Interval = tuple[float, float]


def half_width(values: np.ndarray) -> float:
    """Of the 95% Student interval of the mean; NaN for a single value."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else np.nan


def with_interval(values: np.ndarray, spec: str = ".3f") -> str:
    """The mean over seeds. Wherever a report has `±`, half the 95% interval over seeds follows."""
    if np.isnan(values).any():
        return "-"
    return format(values.mean(), spec) + (f" ± {half_width(values):{spec}}" if len(values) > 1 else "")


@lru_cache(maxsize=8192)
def _draws(group: str) -> np.ndarray:
    """How often a group of images is in each resample. Drawn from its hash, so all methods meet the same resamples."""
    return np.random.default_rng(int(group, 16)).poisson(1, RESAMPLES)


def weighted_auroc(scores: np.ndarray, defective: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """AUROC for each row of `[resamples, images]` weights."""
    good = weights[:, ~defective]
    bad = weights[:, defective]
    wins = (np.sign(scores[defective] - scores[~defective, None]) + 1) / 2
    with np.errstate(invalid="ignore"):
        return ((good @ wins) * bad).sum(1) / (good.sum(1) * bad.sum(1))


def weighted_rate(metric: Metric, rejected: np.ndarray, defective: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The escapes, the false alarms or their sum, for each row of `[resamples, images]` weights."""
    if metric == MISTAKES:
        return np.sum([weighted_rate(rate, rejected, defective, weights) for rate in (ESCAPES, FALSE_ALARMS)], 0)
    counted = defective if metric == ESCAPES else ~defective
    with np.errstate(invalid="ignore"):
        return weights[:, counted] @ (rejected != defective)[counted] / weights[:, counted].sum(1)


def _moves(cell: Result, test: int, view: int, threshold: float | None, metric: Metric) -> np.ndarray:
    """How far each resample moves one model's figure on one test set. For AUC-sPRO, to first order."""
    assert cell.record is not None
    images = cell.record["images"]
    groups, labels = zip(*images["tests"][test], strict=True)
    weights = np.array([_draws(group) for group in groups], float).T
    influence = images["influence"][view]
    if metric.key == "auc_spro" and influence:
        return np.asarray((weights - 1) @ influence[str(metric.limit)])
    scores = np.array(images["scores"][view])
    defective = np.array(labels)
    weights = np.vstack([np.ones(len(groups)), weights])
    if metric == AUROC:
        figures = weighted_auroc(scores, defective, weights)
    elif metric in (ESCAPES, FALSE_ALARMS, MISTAKES) and threshold is not None:
        figures = weighted_rate(metric, scores > threshold, defective, weights)
    else:
        return np.full(RESAMPLES, np.nan)
    return np.asarray(figures[1:] - figures[0])


def _resampled(cell: Result, group: Group, metric: Metric) -> np.ndarray:
    """How far each resample moves the cell's mean over sites."""
    assert cell.record is not None
    views = []
    for site in group.sites:
        figures = cell.summary["clients"][site].get(group.arm)
        if not np.isnan(metric.of(figures)):
            positions = cell.record["images"]["sites"][site]
            views.append((positions["test"], positions[group.arm], figures["threshold"]))
    moves = {view: _moves(cell, *view, metric) for view in set(views)}
    return np.mean([moves[view] for view in views] or [np.full(RESAMPLES, np.nan)], 0)


@dataclass(frozen=True)
class Difference:
    """An interval is None where it cannot be had: over seeds with one seed, say."""

    value: float
    over_seeds: Interval | None
    over_images: Interval | None

    @property
    def may_be_zero(self) -> bool:
        """Whether any interval that there is reaches zero."""
        known = [interval for interval in (self.over_seeds, self.over_images) if interval]
        return not all(self.value * end > 0 for end in (self.value, *chain(*known)))

    @property
    def clear(self) -> bool:
        """There is an interval over seeds, and every interval lies on one side of zero."""
        return bool(self.over_seeds) and not self.may_be_zero

    @property
    def verdict(self) -> str:
        return "clear" if self.clear else "within the noise" if self.may_be_zero else "on one seed"

    def in_words(self, metric: Metric, other: str = "") -> str:
        against = f" against {other}" if other else ""
        return metric.change(self.value) + against + ("" if self.clear else f", {self.verdict}")

    def columns(self, metric: Metric) -> list[str]:
        spec = f"+{metric.spec}"
        intervals = (self.over_seeds, self.over_images)
        spans = [f"{span[0]:{spec}} to {span[1]:{spec}}" if span else "-" for span in intervals]
        return [format(self.value, spec), *spans, self.verdict]


def compare(a: Group, b: Group, metric: Metric) -> Difference:
    """`a` less `b`, paired by seed and by test image."""
    theirs = {cell.config.seed: (cell, value) for cell, value in zip(b.cells, b.values(metric), strict=True)}
    gaps = []
    moves = []
    for cell, value in zip(a.cells, a.values(metric), strict=True):
        if cell.config.seed in theirs:
            other, their_value = theirs[cell.config.seed]
            gaps.append(value - their_value)
            moves.append(_resampled(cell, a, metric) - _resampled(other, b, metric))
    if not gaps:
        return Difference(a.mean(metric) - b.mean(metric), None, None)
    gap = float(np.mean(gaps))
    half = half_width(np.array(gaps))
    with warnings.catch_warnings(action="ignore"):  # all NaN where there is nothing to resample
        low, high = gap + np.nanquantile(np.mean(moves, 0), [0.025, 0.975])
    return Difference(gap, None if np.isnan(half) else (gap - half, gap + half), None if np.isnan(low) else (low, high))


def pareto_front(points: np.ndarray) -> np.ndarray:
    """Which rows no other row matches in every column and beats in one. Higher is better."""
    return np.array([not ((points >= row).all(1) & (points > row).any(1)).any() for row in points])
