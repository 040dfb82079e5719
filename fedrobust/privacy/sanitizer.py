"""Noise on each row. This protects one patch, and an image gives many."""

import math
from dataclasses import dataclass

import numpy as np

from fedrobust.bank.search import clip_rows
from fedrobust.core.errors import require
from fedrobust.privacy.gaussian import GaussianMechanism, check_budget, exact_epsilon


@dataclass
class DPConfig:
    enabled: bool = True
    epsilon: float = 1.0
    delta: float = 1e-5
    clipping_norm: float = 1.0

    def __post_init__(self) -> None:
        check_budget(self.epsilon, self.delta)
        require(0 < self.clipping_norm < math.inf, f"clipping_norm must be above 0, not {self.clipping_norm}")


class EmbeddingSanitizer:
    """Clips each row to `clipping_norm` and adds noise for the replacement of one row, which can move it twice that."""

    def __init__(self, config: DPConfig) -> None:
        self.config = config
        self._mechanism = GaussianMechanism(config.epsilon, config.delta, 2 * config.clipping_norm)
        self._counts = {"num_sanitizations": 0, "total_embeddings_processed": 0, "embeddings_clipped": 0}

    def sanitize(self, embeddings: np.ndarray, seed: int | None = None) -> np.ndarray:
        """`[n, d]` in and out. `seed` is for tests only."""
        rows = np.asarray(embeddings)
        require(rows.ndim == 2 and rows.dtype.kind in "fiu", f"embeddings must be [n, d] numbers, not {rows.shape}")
        if not self.config.enabled:
            return rows.copy()
        require(np.isfinite(rows).all(), "embeddings hold NaN or infinity, which no noise would hide")
        exact = rows.astype(np.float64)
        norm = self.config.clipping_norm
        self._counts["num_sanitizations"] += 1
        self._counts["total_embeddings_processed"] += len(rows)
        self._counts["embeddings_clipped"] += int(np.sum(np.linalg.norm(exact, axis=1) > norm))
        noisy = self._mechanism.add_noise(clip_rows(exact, norm), seed)
        return noisy.astype(rows.dtype) if rows.dtype.kind == "f" else noisy

    def get_privacy_spent(self) -> tuple[float, float]:
        """(epsilon, delta) of one release, for one row."""
        return (self.config.epsilon, self.config.delta) if self.config.enabled else (0.0, 0.0)

    def get_stats(self) -> dict[str, float]:
        """`embeddings_clipped` depends on the raw rows, so it must stay at the site."""
        return self._counts | {"sigma": self._mechanism.sigma if self.config.enabled else 0.0}


def image_epsilon(epsilon: float, delta: float, rows_per_image: int) -> float:
    """What a guarantee for one row implies when all the rows of one image are replaced."""
    return exact_epsilon(GaussianMechanism(epsilon, delta, 1).sigma / math.sqrt(rows_per_image), delta)
