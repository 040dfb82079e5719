"""PatchCore (Roth et al., 2022): each site sends a coreset of its patches, and the merged bank is the model."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedrobust.models.base import ROWS, Arrays, Kind, Shape, Step
from fedrobust.models.memory_bank import MemoryBank


class PatchCore(Kind):
    sends_rows = has_own_bank = True

    def __init__(self, shape: Shape, *, rounds: int, num_neighbors: int, clipping_norm: float | None) -> None:
        self.steps, self._neighbors, self._clip = [Step(ROWS)] * rounds, num_neighbors, clipping_norm

    def contribute(self, step: Step, model: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        return patches[watched]

    def fit(self, step: Step, model: Any, total: MemoryBank, noise_std: float) -> MemoryBank:
        """Where the rows were clipped for privacy, test patches are clipped as well."""
        return replace(total, neighbors=self._neighbors, clip=self._clip)

    @staticmethod
    def load(arrays: Arrays) -> MemoryBank:
        return MemoryBank.load(arrays)
