"""Rows to select from, in memory or on disk."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np


class Rows(Protocol):
    """An `[n, d]` array, or something that reads like one from disk."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: np.ndarray, /) -> Any: ...


class RowsOnDisk:
    """Maps its file only for the moment of a read, so that pages do not pile up in the process."""

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self._path = path
        self._shape = shape

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return np.asarray(np.memmap(self._path, np.float32, "r", shape=self._shape)[index])
