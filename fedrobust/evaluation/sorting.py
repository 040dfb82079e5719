"""An external sort of several streams of scores at once, for test sets that do not fit in memory."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

BYTES_IN_MEMORY = 2**28


@dataclass(frozen=True)
class Part:
    """Ascending scores of one stream. Each counts `weights[i]` times, or `repeat` times if unweighted."""

    values: np.ndarray
    weights: np.ndarray | None = None
    repeat: int = 1


def _merge(values: list[np.ndarray], weights: list[np.ndarray]) -> Part:
    joined = np.concatenate(values)
    if not weights:
        joined.sort()
        return Part(joined)
    order = joined.argsort()
    return Part(joined[order], np.concatenate(weights)[order])


@dataclass(frozen=True)
class _Run:
    """A sorted part on disk."""

    stream: Hashable
    values: Path
    weights: Path | None
    dtype: np.dtype
    sample: np.ndarray

    def cuts(self, splitters: np.ndarray) -> np.ndarray:
        """Positions that divide the run into: below the first splitter, equal to it, between, equal, ..."""
        values = np.memmap(self.values, self.dtype, "r")
        sides = [np.searchsorted(values, splitters, side) for side in ("left", "right")]
        return np.concatenate([[0], np.stack(sides, 1).ravel(), [len(values)]])


def _read(path: Path, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    return np.fromfile(path, dtype, stop - start, offset=start * dtype.itemsize)


class ScoreSorter:
    """Takes scores in any order and gives them back in blocks, highest first, with ties in one block."""

    def __init__(self) -> None:
        self._values: dict[Hashable, list[np.ndarray]] = defaultdict(list)
        self._weights: dict[Hashable, list[np.ndarray]] = defaultdict(list)
        self._bytes = 0
        self._runs: list[_Run] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._block = max(2, BYTES_IN_MEMORY // 128)  # scores in a block, roughly
        self._stride = max(1, self._block // 512)

    def add(self, stream: Hashable, values: np.ndarray, weight: float | None = None) -> None:
        """A stream has a weight in every call or in none."""
        if not len(values):
            return
        self._values[stream].append(values)
        self._bytes += values.nbytes
        if weight is not None:
            self._weights[stream].append(np.broadcast_to(weight, values.shape))
            self._bytes += 32 * len(values)  # what sorting with weights will take
        if self._bytes > BYTES_IN_MEMORY:
            self._spill()

    def _drain(self) -> Iterator[tuple[Hashable, Part]]:
        self._bytes = 0
        for stream in list(self._values):
            yield stream, _merge(self._values.pop(stream), self._weights.pop(stream, []))

    def _spill(self) -> None:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="fedrobust-sort-")
        for stream, part in self._drain():
            path = Path(self._folder.name) / str(len(self._runs))
            path.write_bytes(part.values.data)
            weights = None
            if part.weights is not None:
                weights = path.with_suffix(".weights")
                weights.write_bytes(part.weights.data)
            sample = part.values[:: self._stride].copy()
            self._runs.append(_Run(stream, path, weights, part.values.dtype, sample))

    def blocks(self) -> Iterator[dict[Hashable, Part]]:
        """Can be called once."""
        if self._folder is None:
            yield dict(self._drain())
            return
        with self._folder:
            self._spill()
            samples = np.sort(np.concatenate([run.sample for run in self._runs]))
            splitters = np.unique(samples[:: max(1, self._block // self._stride)])
            spans = [list(pairwise(run.cuts(splitters).tolist())) for run in self._runs]
            for section in reversed(range(2 * len(splitters) + 1)):
                pieces = defaultdict(list)
                for run, span in zip(self._runs, spans, strict=True):
                    if span[section][0] < span[section][1]:
                        pieces[run.stream].append((run, *span[section]))
                # A splitter's own section may hold any number of equal scores, so it is counted, not read.
                tie = splitters[section // 2 :][:1] if section % 2 else None
                yield {stream: _gather(found, tie) for stream, found in pieces.items()}


def _gather(pieces: list[tuple[_Run, int, int]], tie: np.ndarray | None) -> Part:
    weights = (_read(run.weights, np.dtype(float), a, b) for run, a, b in pieces if run.weights)
    if tie is None:
        return _merge([_read(run.values, run.dtype, a, b) for run, a, b in pieces], list(weights))
    if pieces[0][0].weights:
        return Part(tie, np.array([sum(w.sum() for w in weights)]))
    return Part(tie, repeat=sum(b - a for _, a, b in pieces))
