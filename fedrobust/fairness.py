"""How evenly a score is spread over groups: sites, categories or defect types."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from fedrobust.core.errors import require

__all__ = [
    "FairnessConfig",
    "FairnessMetrics",
    "compute_all_metrics",
    "compute_coefficient_of_variation",
    "compute_jains_index",
    "compute_performance_gap",
    "compute_performance_variance",
    "compute_worst_case",
]

_DIMENSIONS = ("client", "category", "defect_type")
_INDICES = ("jains_index", "variance", "performance_gap", "worst_case", "coefficient_of_variation")


@dataclass
class FairnessConfig:
    """Which indices a run reports, over which groups. A group's score is its AUC-sPRO at `max_fpr`."""

    enabled: bool = False
    evaluation_dimensions: list[str] = field(default_factory=lambda: ["client", "category"])
    metrics: list[str] = field(default_factory=lambda: list(_INDICES))
    min_samples_per_group: int = 1
    max_fpr: float = 0.05
    export_detailed_results: bool = True

    def __post_init__(self) -> None:
        for name, valid in (("evaluation_dimensions", _DIMENSIONS), ("metrics", (*_INDICES, "mean", "std"))):
            for value in getattr(self, name):
                require(value in valid, f"{name}: unknown {value!r}; valid choices: {', '.join(valid)}")
        require(self.min_samples_per_group >= 1, "min_samples_per_group must be 1 or more")
        require(0 < self.max_fpr <= 1, "max_fpr must be in (0, 1]")


@dataclass(frozen=True)
class FairnessMetrics:
    jains_index: float
    performance_gap: float
    worst_case: float
    coefficient_of_variation: float
    mean: float
    variance: float
    std: float
    n_groups: int
    group_performances: dict[str, float]


def _scores(performances: Iterable[float]) -> np.ndarray:
    scores = np.array(list(performances), dtype=np.float64)
    require(scores.ndim == 1 and scores.size, "need one score for each group, and at least one group")
    require(np.isfinite(scores).all(), "scores must be finite")
    return scores


def compute_jains_index(performances: Iterable[float]) -> float:
    """1 when all groups score alike, 1/n when one group has everything."""
    scores = _scores(performances)
    require(scores.any(), "Jain's index is undefined when every score is zero")
    return float(scores.sum() ** 2 / (scores.size * np.square(scores).sum()))


def compute_performance_gap(performances: Iterable[float]) -> float:
    return float(np.ptp(_scores(performances)))


def compute_worst_case(performances: Iterable[float]) -> float:
    return float(_scores(performances).min())


def compute_performance_variance(performances: Iterable[float]) -> float:
    """With divisor n."""
    return float(_scores(performances).var())


def compute_coefficient_of_variation(performances: Iterable[float]) -> float:
    """Standard deviation over mean, or 0 when the mean is 0."""
    scores = _scores(performances)
    return float(scores.std() / scores.mean()) if scores.mean() else 0.0


def compute_all_metrics(group_performances: Mapping[str, float]) -> FairnessMetrics:
    scores = _scores(group_performances.values())
    return FairnessMetrics(
        jains_index=compute_jains_index(scores),
        performance_gap=compute_performance_gap(scores),
        worst_case=compute_worst_case(scores),
        coefficient_of_variation=compute_coefficient_of_variation(scores),
        mean=float(scores.mean()),
        variance=compute_performance_variance(scores),
        std=float(scores.std()),
        n_groups=scores.size,
        group_performances=dict(group_performances),
    )
