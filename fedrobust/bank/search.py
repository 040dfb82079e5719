"""Exact nearest-neighbour search behind one interface: faiss on a GPU or the CPU, or torch."""

import importlib.util
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fedrobust.core.devices import memory_for
from fedrobust.core.errors import require

_ENTRIES_AT_ONCE = 2**22
_searching = memory_for("the search", "aggregation.global_bank_size")


class Index(Protocol):
    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        """`[n, k]` row numbers, nearest first. `k` is at most the number of rows."""

    def distances(self, queries: np.ndarray, k: int) -> np.ndarray:
        """`[n]` mean distances to those rows, recomputed directly and so free of the rounding in a search."""


class _FaissIndex:
    @_searching
    def __init__(self, rows: np.ndarray, gpu: bool) -> None:
        import faiss

        # By default faiss 1.16 searches one DINOv2 frame's patches without BLAS, which takes nine times as long.
        faiss.cvar.distance_compute_blas_threshold = 20
        self._rows = rows
        self._index: faiss.Index = faiss.IndexFlatL2(rows.shape[1])
        if gpu:
            self._index = faiss.index_cpu_to_all_gpus(self._index, ngpu=1)
        self._index.add(rows)

    @_searching
    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        return self._index.search(queries, k)[1]

    def distances(self, queries: np.ndarray, k: int) -> np.ndarray:
        return np.mean([row_distances(queries, self._rows[found]) for found in self.nearest(queries, k).T], 0)


def nearest_in_torch(queries: Any, rows: Any, norms: Any, k: int) -> Any:
    """`Index.nearest` on tensors. `norms` are the rows' squared lengths."""
    import torch

    chunks = queries.detach().split(max(64, _ENTRIES_AT_ONCE // len(rows) * (16 if rows.is_cuda else 1)))
    products = (torch.addmm(norms, chunk, rows.T, alpha=-2) for chunk in chunks)
    return torch.cat([p.min(1, keepdim=True).indices if k == 1 else p.topk(k, largest=False).indices for p in products])


def distances_in_torch(queries: Any, rows: Any, norms: Any, k: int) -> Any:
    """`Index.distances` on tensors, differentiable in the queries."""
    return sum((queries - rows[found]).norm(dim=1) for found in nearest_in_torch(queries, rows, norms, k).unbind(1)) / k


class _TorchIndex:
    @_searching
    def __init__(self, rows: np.ndarray, device: str) -> None:
        import torch

        self._rows = torch.tensor(rows, device=device)
        self._norms = self._rows.square().sum(1)

    @_searching
    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        return nearest_in_torch(self._rows.new_tensor(queries), self._rows, self._norms, k).cpu().numpy()

    @_searching
    def distances(self, queries: np.ndarray, k: int) -> np.ndarray:
        return distances_in_torch(self._rows.new_tensor(queries), self._rows, self._norms, k).cpu().numpy()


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

    @property
    def device(self) -> str:
        return "cpu" if self.backend.endswith("cpu") else "cuda"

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


def clip_rows(rows: np.ndarray, norm: float) -> np.ndarray:
    """Each row scaled by `min(1, norm / its length)`."""
    return rows * (norm / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), norm))


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Each row at length 1, unless it is zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)


def nearest_rows(queries: np.ndarray, rows: np.ndarray, search: Search) -> np.ndarray:
    """For each query, the row that is nearest to it."""
    return rows[search.index(rows).nearest(np.asarray(queries, np.float32), 1)[:, 0]]


def nearest_distances(queries: np.ndarray, rows: np.ndarray, search: Search) -> np.ndarray:
    return row_distances(queries, nearest_rows(queries, rows, search))
