"""The Gaussian as a model: a linear map that whitens good patches."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedrobust.bank.search import Search, row_distances
from fedrobust.core.errors import require
from fedrobust.models.base import NO_SITE, Arrays, Scorer
from fedrobust.models.memory_bank import MISFIT, MemoryBank
from fedrobust.models.own_bank import DistanceModel

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False)
class Whitening(DistanceModel):
    """A patch scores its length under `matrix`."""

    matrix: np.ndarray

    def __post_init__(self) -> None:
        matrix = self.matrix
        require(
            matrix.dtype == np.float32 and matrix.ndim == 2 and matrix.size and np.isfinite(matrix).all(),
            "a linear map must be a finite float32 matrix",
        )

    def dump(self) -> Arrays:
        """The matrix, and its centre as a bank of one row, which programs that read a run's bank file expect."""
        centre = np.zeros((1, self.matrix.shape[1]), np.float32)
        return {"matrix": self.matrix, "bank": centre, "sites": np.array([NO_SITE])}

    def module(self) -> "nn.Module":
        from fedrobust.methods.gaussian.modules import Length

        return Length(self.matrix)

    def scorer(self, search: Search) -> Scorer:
        return lambda patches: row_distances(self.transform(patches), np.zeros(1, np.float32))

    def transform(self, patches: np.ndarray) -> np.ndarray:
        require(patches.shape[-1] == len(self.matrix), MISFIT)
        whitened = patches.reshape(-1, len(self.matrix)) @ self.matrix
        return whitened.reshape(*patches.shape[:-1], -1)

    def own_bank(self, rows: np.ndarray, site: int = NO_SITE) -> MemoryBank:
        return MemoryBank(rows, np.full(len(rows), site, np.int64), matrix=self.matrix)
