"""Finds sites whose banks are unlike the others', by median and MAD."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_FEATURE_VALUE
from fedrobust.models.merge import thin
from fedrobust.robustness.quorum import PANEL_SITES, liars_withstood, support
from fedrobust.robustness.updates import as_updates

_MEANINGS = {
    "mean_norm": "the mean length of its rows",
    "std_norm": "the spread of its rows' lengths",
    "max_norm": "the length of its longest row",
    "direction": "the distance of its mean direction from the sites' median",
    "support": "the distance of its rarest rows from other sites' banks",
}
_ONE_SIDED = ("direction", "support")
_MAD_TO_STD = 1.4826
_FLOOR = 0.1
_SUPPORT_ROWS = 256


@dataclass(frozen=True)
class ClientScore:
    """Fields read as `score.is_outlier` and as `score["is_outlier"]`."""

    client_id: int
    score: float
    is_outlier: bool
    details: dict[str, float]
    reason: str = ""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def _statistics(banks: list[np.ndarray], f: int, seed: int, search: Search) -> dict[str, np.ndarray]:
    norms = [np.linalg.norm(bank.astype(np.float64), axis=1) for bank in banks]
    directions = np.array([(1 / n.clip(1e-30)) @ bank / len(n) for bank, n in zip(banks, norms, strict=True)])
    rare = np.zeros(len(banks))
    if len(banks) > 2:
        rows = [thin(bank, _SUPPORT_ROWS, seed) for bank in banks]
        rare = np.array([np.quantile(values, 0.9) for values in support(rows, banks, f, seed, search, PANEL_SITES)])
    return {
        "mean_norm": np.array([n.mean() for n in norms]),
        "std_norm": np.array([n.std() for n in norms]),
        "max_norm": np.array([n.max() for n in norms]),
        "direction": np.linalg.norm(directions - np.median(directions, 0), axis=1),
        "support": rare,
    }


def _z_scores(statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Among a few sites the MAD is often tiny by chance, so each spread has a floor."""
    typical = {name: float(np.median(values)) for name, values in statistics.items()}
    length = _FLOOR * typical["mean_norm"]
    floors = {
        "mean_norm": length,
        "std_norm": length,
        "max_norm": max(length, typical["std_norm"]),
        "direction": _FLOOR,
        "support": max(_FLOOR * typical["support"], length / 10),
    }
    scores = {}
    for name, values in statistics.items():
        offsets = values - typical[name]
        z = offsets / max(_MAD_TO_STD * np.median(np.abs(offsets)), floors[name], 1e-12)
        scores[name] = z.clip(0) if name in _ONE_SIDED else z
    return scores


class ZScoreDetector:
    """Flags a client when any of its statistics has a robust z-score of `threshold` or more."""

    def __init__(
        self, threshold: float = 3.0, *, num_byzantine: int | None = None, seed: int = 0, search: Search | None = None
    ) -> None:
        require(threshold > 0, f"threshold must be above 0, not {threshold}")
        self.threshold = threshold
        self._f = num_byzantine
        self._seed = seed
        self._search = search or Search.best()

    def score_clients(self, client_updates: Sequence[np.ndarray]) -> list[ClientScore]:
        updates = as_updates(client_updates)
        usable = [i for i, u in enumerate(updates) if u.size and np.abs(u).max() <= MAX_FEATURE_VALUE]
        blank = {prefix + name: np.nan for name in _MEANINGS for prefix in ("", "z_")}
        results = [
            ClientScore(i, np.inf, True, dict(blank), "its rows hold NaN, infinity or enormous values")
            if update.size
            else ClientScore(i, 0.0, False, dict(blank))
            for i, update in enumerate(updates)
        ]
        if not usable:
            return results
        f = liars_withstood(len(updates), self._f)
        statistics = _statistics([updates[i] for i in usable], f, self._seed, self._search)
        z = _z_scores(statistics)
        for at, client in enumerate(usable):
            details = {name: float(values[at]) for name, values in statistics.items()}
            details |= {f"z_{name}": float(values[at]) for name, values in z.items()}
            worst = max((abs(details[f"z_{name}"]), name) for name in z)[1]
            score = abs(details[f"z_{worst}"])
            reason = (
                f"{_MEANINGS[worst]} is {details[worst]:.3g}, against a median of "
                f"{np.median(statistics[worst]):.3g} (z = {score:.1f})"
            )
            flagged = bool(score >= self.threshold)
            results[client] = ClientScore(client, score, flagged, details, reason if flagged else "")
        return results
