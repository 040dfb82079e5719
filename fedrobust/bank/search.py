"""Exact nearest-neighbour search behind one interface: faiss on a GPU or the CPU, or torch."""

import importlib.util
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedrobust.errors import require

_ENTRIES_AT_ONCE = 2**22


class Index(Protocol):
    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        """`[n, k]` row numbers, nearest first. `k` is at most the number of rows."""


class _FaissIndex:
    def __init__(self, rows: np.ndarray, gpu: bool) -> None:
        import faiss

        self._index: faiss.Index = faiss.IndexFlatL2(rows.shape[1])
        if gpu:
            self._index = faiss.index_cpu_to_all_gpus(self._index, ngpu=1)
        self._index.add(rows)

    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        return self._index.search(queries, k)[1]


class _TorchIndex:
    def __init__(self, rows: np.ndarray, device: str) -> None:
        import torch

        self._rows = torch.tensor(rows, device=device)
        self._norms = self._rows.square().sum(1)

    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        import torch

        chunks = torch.tensor(queries, device=self._rows.device).split(max(64, _ENTRIES_AT_ONCE // len(self._rows)))
        found = [
            torch.addmm(self._norms, chunk, self._rows.T, alpha=-2).topk(k, largest=False).indices for chunk in chunks
        ]
        return torch.cat(found).cpu().numpy()


@dataclass(frozen=True)
class Search:
    """A way to search: `faiss-gpu`, `faiss-cpu`, `torch-cuda` or `torch-cpu`."""

    backend: str

    @classmethod
    def best(cls, device: str = "cpu", use_faiss: bool = True) -> "Search":
        if use_faiss and importlib.util.find_spec("faiss"):
            import faiss

            if device == "cpu":
                return cls("faiss-cpu")
            if faiss.get_num_gpus():
                return cls("faiss-gpu")
        return cls(f"torch-{device}")

    def index(self, rows: np.ndarray) -> Index:
        # faiss ignores a NaN row while in torch it wins every query, so neither may see one.
        require(len(rows) and np.isfinite(rows).all(), "a bank needs at least one row, and finite values")
        rows = np.ascontiguousarray(rows, np.float32)
        library, device = self.backend.split("-")
        return _FaissIndex(rows, device == "gpu") if library == "faiss" else _TorchIndex(rows, device)


def row_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Distance of each row of `a` to the same row of `b`, free of the rounding in a search."""
    difference = a - b
    return np.sqrt(np.einsum("...d,...d->...", difference, difference))


def nearest_rows(queries: np.ndarray, rows: np.ndarray, search: Search) -> np.ndarray:
    """For each query, the row that is nearest to it."""
    return rows[search.index(rows).nearest(np.asarray(queries, np.float32), 1)[:, 0]]


def nearest_distances(queries: np.ndarray, rows: np.ndarray, search: Search) -> np.ndarray:
    return row_distances(queries, nearest_rows(queries, rows, search))
