"""A Gaussian of good patches: a linear map that whitens them, learned from sums over images."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fedrobust.bank.coreset import projection
from fedrobust.bank.search import Search, row_distances
from fedrobust.core.errors import require
from fedrobust.models.base import NO_SITE, Arrays, Kind, Model, Scorer, Shape, Step
from fedrobust.models.memory_bank import MISFIT, MemoryBank

if TYPE_CHECKING:
    from torch import nn

COUNT, MOMENTS = "count", "moments"
# These were chosen on training images with drawn defects, and are the same for all categories.
LEAST_SIGNAL = 30  # below this, little is learned
_COUNT_SHARE = 0.03
_LEAST_STEPS, _MOST_STEPS = 8, 100
_LEAST_WIDTH, _MOST_WIDTH = 32, 128
_LEAST_VALUE = 1e-17  # products of smaller ones are subnormal, which processors are very slow at
_NOISE_FLOOR = 0.25
_SHRINKAGE = 0.1  # of the mean eigenvalue, where there is no noise to set a floor


def signal(count: float, noise_std: float) -> float:
    """Images for each unit of noise on a sum that takes the whole budget."""
    return count / (noise_std * math.sqrt(_COUNT_SHARE)) if noise_std else math.inf


def _triangle(dim: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The upper triangle, weighted so that its length is the whole matrix's Frobenius norm."""
    rows, columns = np.triu_indices(dim)
    return (rows, columns), np.where(rows == columns, 1, np.sqrt(2))


def moment_vector(rows: np.ndarray) -> np.ndarray:
    index, weights = _triangle(rows.shape[1])
    moments = (rows.T @ rows)[index] * weights
    return moments / (np.linalg.norm(moments) or 1)


def moment_matrix(vector: np.ndarray, dim: int) -> np.ndarray:
    index, weights = _triangle(dim)
    matrix = np.empty((dim, dim))
    matrix[index] = matrix[index[::-1]] = vector / weights
    return matrix


@dataclass(frozen=True, eq=False)
class Whitening(Model):
    """A patch scores its length under `matrix`."""

    matrix: np.ndarray

    def __post_init__(self) -> None:
        matrix = self.matrix
        require(
            matrix.dtype == np.float32 and matrix.ndim == 2 and matrix.size and np.isfinite(matrix).all(),
            "a linear map must be a finite float32 matrix",
        )

    def dump(self) -> Arrays:
        """With its centre as a bank of one row, which programs that read a run's bank file expect."""
        centre = np.zeros((1, self.matrix.shape[1]), np.float32)
        return {"matrix": self.matrix, "bank": centre, "sites": np.array([NO_SITE])}

    def module(self) -> "nn.Module":
        from fedrobust.models.modules import Length

        return Length(self.matrix)

    def scorer(self, search: Search) -> Scorer:
        return lambda patches: row_distances(self.transform(patches), np.zeros(1, np.float32))

    def transform(self, patches: np.ndarray) -> np.ndarray:
        require(patches.shape[-1] == len(self.matrix), MISFIT)
        return (patches.reshape(-1, len(self.matrix)) @ self.matrix).reshape(*patches.shape[:-1], -1)

    def own_bank(self, rows: np.ndarray, site: int = NO_SITE) -> MemoryBank:
        return MemoryBank(rows, np.full(len(rows), site, np.int64), matrix=self.matrix)


class Gaussian(Kind):
    """A count, which sizes a random projection, and then rounds that whiten it."""

    has_own_bank = True

    def __init__(self, shape: Shape, *, seed: int, rounds: int) -> None:
        self._dim, self._seed, count = shape[2], seed, max(_LEAST_STEPS, min(rounds, _MOST_STEPS))
        self.steps = [Step(COUNT, _COUNT_SHARE), *[Step(MOMENTS, (1 - _COUNT_SHARE) / count)] * count]

    def could_publish(self, model: Model) -> bool:
        if not isinstance(model, Whitening) or model.matrix.shape[1] > _MOST_WIDTH:
            return False
        return bool(np.abs(model.matrix[model.matrix != 0]).min(initial=1) >= _LEAST_VALUE)

    def contribute(self, step: Step, model: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """Of the second moments only the shape is kept, not the scale, so no bound has to be learned."""
        if step.name == COUNT:
            return np.ones(1)
        return moment_vector(model.transform(patches[watched]))

    def fit(self, step: Step, model: Any, total: np.ndarray, noise_std: float) -> Whitening:
        """Shrink the directions in which good patches vary, as far as they stand out from the noise.

        One step can only bring them down to the noise level, so the next step sees what they had hidden.
        """
        if step.name == COUNT:  # more images, or less noise, pay for a larger matrix
            width = 16 * np.round(9 * math.sqrt(max(signal(total[0], noise_std), 0)) / 16)
            return Whitening(projection(self._dim, self._seed, int(np.clip(width, _LEAST_WIDTH, _MOST_WIDTH))))
        dim = model.matrix.shape[1]
        values, vectors = np.linalg.eigh(moment_matrix(total, dim))
        values = values.clip(0)
        # Noise alone gives eigenvalues up to noise_std * sqrt(2 dim).
        floor = _NOISE_FLOOR * noise_std * math.sqrt(2 * dim) or _SHRINKAGE * values.mean() or 1
        whitened = model.matrix @ (vectors / np.sqrt(values + floor))
        return Whitening((whitened / np.linalg.norm(whitened, 2)).astype(np.float32))

    @staticmethod
    def load(arrays: Arrays) -> Whitening:
        return Whitening(arrays["matrix"])
