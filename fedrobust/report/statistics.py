"""Intervals over seeds and, by paired bootstrap, over test images."""

import warnings
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import stats

from fedrobust.report.groups import Group, Metric
from fedrobust.study.results import Result

RESAMPLES = 500
Interval = tuple[float, float]


def half_width(values: np.ndarray) -> float:
    """Of the 95% Student interval of the mean; NaN for a single value."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else np.nan


def with_interval(values: np.ndarray, spec: str = ".3f") -> str:
    if np.isnan(values).any():
        return "-"
    return format(values.mean(), spec) + (f" ± {half_width(values):{spec.lstrip('+')}}" if len(values) > 1 else "")


@lru_cache(maxsize=8192)
def _draws(image: str) -> np.ndarray:
    """How often an image is in each resample. Drawn from its hash, so every method meets the same resamples."""
    return np.random.default_rng(int(image, 16)).poisson(1, RESAMPLES)


def weighted_auroc(scores: np.ndarray, defective: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """AUROC for each row of `[resamples, images]` weights."""
    good = weights[:, ~defective]
    bad = weights[:, defective]
    wins = (np.sign(scores[defective] - scores[~defective, None]) + 1) / 2
    with np.errstate(invalid="ignore"):
        return ((good @ wins) * bad).sum(1) / (good.sum(1) * bad.sum(1))


def _resampled(cell: Result, sites: list[str], arm: str, metric: Metric) -> np.ndarray:
    """How far each resample moves the cell's mean over sites. For AUC-sPRO, to first order."""
    assert cell.record is not None
    images = cell.record["images"]
    moves = dict[tuple[int, int], np.ndarray]()
    measured = [site for site in sites if not np.isnan(metric.of(cell.summary["clients"][site][arm]))]
    views = [(images["sites"][site]["test"], images["sites"][site][arm]) for site in measured]
    for test, view in set(views):
        names, defective = zip(*images["tests"][test], strict=True)
        weights = np.array([_draws(name) for name in names], float).T
        influence = images["influence"][view]
        if metric.key == "auc_spro" and influence:
            moves[test, view] = (weights - 1) @ influence[str(metric.limit)]
        elif metric.key == "image_auroc":
            scored = np.array(images["scores"][view]), np.array(defective)
            moves[test, view] = weighted_auroc(*scored, weights) - weighted_auroc(*scored, np.ones((1, len(names))))
        else:
            return np.full(RESAMPLES, np.nan)
    return np.mean([moves[view] for view in views] or [np.full(RESAMPLES, np.nan)], 0)


@dataclass(frozen=True)
class Difference:
    """An interval is None where it cannot be had: over seeds with one seed, say."""

    value: float
    over_seeds: Interval | None
    over_images: Interval | None

    @property
    def clear(self) -> bool:
        """There is an interval over seeds, and every interval lies on one side of zero."""
        known = [interval for interval in (self.over_seeds, self.over_images) if interval]
        return bool(self.over_seeds) and all(low * self.value > 0 and high * self.value > 0 for low, high in known)

    def against(self, other: str = "") -> str:
        doubt = ", within the noise" if self.over_seeds else ", on one seed"
        return f"{self.value:+.3f}" + (f" against {other}" if other else "") + ("" if self.clear else doubt)

    __str__ = against

    @property
    def columns(self) -> list[str]:
        spans = [f"{span[0]:+.3f} to {span[1]:+.3f}" if span else "-" for span in (self.over_seeds, self.over_images)]
        return [f"{self.value:+.3f}", *spans, "clear" if self.clear else "within the noise"]


def compare(a: Group, b: Group, metric: Metric, arms: tuple[str, str] = ("federated", "federated")) -> Difference:
    """`a` less `b`, paired by seed and by test image."""
    theirs = {cell.config.seed: (cell, value) for cell, value in zip(b.cells, b.values(metric, arms[1]), strict=True)}
    gaps = []
    moves = []
    for cell, value in zip(a.cells, a.values(metric, arms[0]), strict=True):
        if cell.config.seed in theirs:
            other, their_value = theirs[cell.config.seed]
            gaps.append(value - their_value)
            moves.append(_resampled(cell, a.sites, arms[0], metric) - _resampled(other, b.sites, arms[1], metric))
    if not gaps:
        return Difference(a.mean(metric, arms[0]) - b.mean(metric, arms[1]), None, None)
    gap = float(np.mean(gaps))
    half = half_width(np.array(gaps))
    with warnings.catch_warnings(action="ignore"):  # all NaN where there is nothing to resample
        low, high = gap + np.nanquantile(np.mean(moves, 0), [0.025, 0.975])
    return Difference(gap, None if np.isnan(half) else (gap - half, gap + half), None if np.isnan(low) else (low, high))


def pareto_front(points: np.ndarray) -> np.ndarray:
    """Which rows no other row matches in every column and beats in one. Higher is better."""
    return np.array([not ((points >= row).all(1) & (points > row).any(1)).any() for row in points])
