"""Classes for use on plain arrays. They call the functions that the strategies and clients call."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import require, unknown
from fedrobust.core.limits import MAX_FEATURE_VALUE
from fedrobust.models.merge import merge_aligned
from fedrobust.robustness import attacks
from fedrobust.robustness.updates import as_updates
from fedrobust.robustness.vector_rules import coordinate_median


def _one_of(name: str, value: str, *choices: str) -> None:
    require(value in choices, unknown(name, value, choices))


@dataclass
class RobustnessConfig:
    """Settings for `fedrobust.strategies.robust_strategy`."""

    enabled: bool = False
    aggregation_method: str = "coordinate_median"
    num_byzantine: int = 0
    trim_fraction: float = 0.1
    client_scoring_method: str = "zscore"
    zscore_threshold: float = 3.0

    def __post_init__(self) -> None:
        _one_of("aggregation_method", self.aggregation_method, "coordinate_median", "trimmed_mean")
        _one_of("client_scoring_method", self.client_scoring_method, "zscore", "none")
        require(self.num_byzantine >= 0, "num_byzantine must be 0 or more")
        require(0 < self.trim_fraction < 0.5, "trim_fraction must be between 0 and 0.5, exclusive")
        require(self.zscore_threshold > 0, "zscore_threshold must be above 0")


class CoordinateMedianAggregator:
    """The coordinate-wise median of rows that were first matched across clients by nearest neighbour."""

    def __init__(self, num_samples_per_client: int = 100, seed: int = 42) -> None:
        require(num_samples_per_client >= 1, "num_samples_per_client must be 1 or more")
        self.num_samples_per_client = num_samples_per_client
        self.seed = seed

    def aggregate(
        self, client_updates: Sequence[np.ndarray], weights: Sequence[float] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Empty and non-finite updates are skipped. `weights` is ignored, as a liar could claim any."""
        updates = as_updates(client_updates)
        size = self.num_samples_per_client
        used = [u for u in updates if u.size and np.abs(u).max() <= MAX_FEATURE_VALUE]
        require(used, "no client update is left to aggregate: all are empty or not finite")
        merged = merge_aligned(used, coordinate_median, size, self.seed, Search.best())
        bank = np.resize(merged, (size, merged.shape[1]))
        return bank, {
            "aggregation_method": "coordinate_median",
            "num_clients": len(updates),
            "num_clients_used": len(used),
            "samples_per_client": size,
            "feature_dim": bank.shape[1],
            "output_shape": bank.shape,
            "client_sizes": [len(update) for update in updates],
        }


class ModelPoisoningAttack:
    """The textbook attacks: `scaling`, `noise` and `sign_flip`."""

    def __init__(
        self,
        attack_type: str = "scaling",
        scale_factor: float = 100.0,
        noise_std: float = 10.0,
        seed: int | None = None,
    ) -> None:
        _one_of("attack_type", attack_type, "scaling", "noise", "sign_flip")
        require(math.isfinite(scale_factor), "scale_factor must be finite")
        require(0 <= noise_std < math.inf, "noise_std must be finite, and 0 or more")
        self.attack_type = attack_type
        self.scale_factor = scale_factor
        self.noise_std = noise_std
        self._rng = np.random.default_rng(seed)

    def apply(self, client_updates: Sequence[np.ndarray], malicious_indices: Iterable[int]) -> list[np.ndarray]:
        """Copies of all updates, with those of the listed clients poisoned."""
        updates = [update.copy() for update in as_updates(client_updates)]
        for i in dict.fromkeys(malicious_indices):
            require(
                isinstance(i, int | np.integer) and 0 <= i < len(updates),
                f"malicious index {i!r} is not one of the {len(updates)} clients",
            )
            if self.attack_type == "scaling":
                updates[i] = attacks.scaling(updates[i], scale_factor=self.scale_factor)
            elif self.attack_type == "noise":
                updates[i] = attacks.noise(updates[i], rng=self._rng, noise_std=self.noise_std)
            else:
                updates[i] = attacks.sign_flip(updates[i])
        return updates
