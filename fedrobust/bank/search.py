"""Exact nearest-neighbour search behind one interface: faiss on a GPU or the CPU, or torch."""

import importlib.util
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np

from fedrobust.compat import faiss_library
from fedrobust.core.devices import memory_for
from fedrobust.core.errors import require
from fedrobust.core.precision import full_precision

_ENTRIES_AT_ONCE = 2**22
_GPU_SCRATCH_BYTES = 2**27  # by default faiss reserves up to 1.5 GiB in every worker
_gpu_lock = threading.Lock()
_searching = memory_for("the search", "aggregation.global_bank_size")


class Index(Protocol):
    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        """`[n, k]` row numbers, nearest first. `k` is at most the number of rows."""

    def distances(self, queries: np.ndarray, k: int) -> np.ndarray:
        """`[n]` mean distances to those rows, recomputed directly and so free of the rounding in a search."""


@cache
def _gpu_resources() -> Any:
    """One set for all indexes of this process. Only one thread at a time may use it."""
    resources = faiss_library.load().StandardGpuResources()
    resources.setTempMemory(_GPU_SCRATCH_BYTES)
    return resources


class _FaissIndex:
    @_searching
    def __init__(self, rows: np.ndarray, gpu: bool) -> None:
        faiss = faiss_library.load()

        # By default faiss 1.16 searches one DINOv2 frame's patches without BLAS, which takes nine times as long.
        faiss.cvar.distance_compute_blas_threshold = 20
        self._rows = rows
        self._index = faiss.IndexFlatL2(rows.shape[1])
        self._lock = _gpu_lock if gpu else nullcontext()
        with self._lock:
            if gpu:
                self._index = faiss.index_cpu_to_gpu(_gpu_resources(), 0, self._index)
            self._index.add(rows)

    @_searching
    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        with self._lock:
            found = self._index.search(queries, k)[1]
        return found.clip(0, len(self._rows) - 1)  # for a query that is not finite, faiss finds no row

    def distances(self, queries: np.ndarray, k: int) -> np.ndarray:
        return np.mean([row_distances(queries, self._rows[found]) for found in self.nearest(queries, k).T], 0)


def nearest_in_torch(queries: Any, rows: Any, norms: Any, k: int) -> Any:
    """`Index.nearest` on tensors, with `queries` `[..., n, d]`. `norms` are the rows' squared lengths."""
    import torch

    def nearest(chunk: Any) -> Any:
        squared = torch.addmm(norms, chunk.flatten(0, -2), rows.T, alpha=-2)
        found = squared.min(1, keepdim=True) if k == 1 else squared.topk(k, largest=False)
        return found.indices.reshape(*chunk.shape[:-1], k)

    chunks = queries.detach().split(max(64, _ENTRIES_AT_ONCE // len(rows) * (16 if rows.is_cuda else 1)), -2)
    return torch.cat([nearest(chunk) for chunk in chunks], -2)


def distances_in_torch(queries: Any, rows: Any, norms: Any, k: int) -> Any:
    """`Index.distances` on tensors, differentiable in the queries."""
    nearest = nearest_in_torch(queries, rows, norms, k).unbind(-1)
    return sum((queries - rows[found]).norm(dim=-1) for found in nearest) / k


class _TorchIndex:
    @_searching
    def __init__(self, rows: np.ndarray, device: str) -> None:
        import torch

        self._rows = torch.tensor(rows, device=device)
        self._norms = self._rows.square().sum(1)

    @_searching
    def nearest(self, queries: np.ndarray, k: int) -> np.ndarray:
        with full_precision(self._rows.device.type):
            return nearest_in_torch(self._rows.new_tensor(queries), self._rows, self._norms, k).cpu().numpy()

    @_searching
    def distances(self, queries: np.ndarray, k: int) -> np.ndarray:
        with full_precision(self._rows.device.type):
            return distances_in_torch(self._rows.new_tensor(queries), self._rows, self._norms, k).cpu().numpy()


@dataclass(frozen=True)
class Search:
    """A way to search: `faiss-gpu`, `faiss-cpu`, `torch-cuda` or `torch-cpu`."""

    backend: str

    @classmethod
    def best(cls, device: str = "cpu", use_faiss: bool = True) -> "Search":
        """faiss, unless it is missing or not wanted. Where there is no torch, it is the only way."""
        if importlib.util.find_spec("faiss") and (use_faiss or not importlib.util.find_spec("torch")):
            if device == "cpu":
                return cls("faiss-cpu")
            if faiss_library.load().get_num_gpus():
                return cls("faiss-gpu")
        require(importlib.util.find_spec("torch"), "searching a bank needs faiss or torch: pip install faiss-cpu")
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
