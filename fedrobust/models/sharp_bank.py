"""A site's bank in its own whitened space, and what that bank measures of an image. docs/lessons.md has the method."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from fedrobust.bank.search import Search, unit_rows
from fedrobust.core.errors import require
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.lesson_scale import CANDIDATES, LEAST_DISTANCE, TOP_SHARE
from fedrobust.models.memory_bank import MemoryBank

if TYPE_CHECKING:
    from torch import nn

SCORE_NAMES = ("patches", "whole image")
_SHRINKAGE = 0.1

Grid = tuple[np.ndarray, np.ndarray]  # an image's patches `[h, w, d]`, and `[h, w]`: those that no mask covers


def centred_rows(patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
    """`[rows, 2 d]`: each watched patch less the image's mean patch, and beside it that mean."""
    rows = patches[watched]
    mean = rows.mean(0)
    return np.hstack([rows - mean, np.broadcast_to(mean, rows.shape)])


def zca(covariance: np.ndarray) -> np.ndarray:
    """Symmetric whitening, which keeps the features' axes, so that a direction means the same at unlike sites."""
    values, vectors = np.linalg.eigh(covariance)
    values = values.clip(0)
    return (vectors / np.sqrt(values + (_SHRINKAGE * values.mean() or 1))) @ vectors.T


def whitening(grids: Iterable[Grid]) -> np.ndarray:
    """`[2 d + images, d]`: the matrices for centred patches and for plain ones, then each image's mean patch."""
    within, means, counts = np.zeros(()), [], []
    for patches, watched in grids:
        centred, mean = np.hsplit(centred_rows(patches, watched), 2)
        within = within + (centred.T @ centred).astype(np.float64)
        means.append(mean[0])
        counts.append(len(centred))
    offsets = np.array(means, np.float64) - np.average(means, 0, counts)
    between = (offsets.T * counts) @ offsets
    return np.vstack([zca(within / sum(counts)), zca((within + between) / sum(counts)), *means]).astype(np.float32)


@dataclass(frozen=True)
class Measured:
    """Some images' `[n, 2]` scores of `SCORE_NAMES`, and their candidates: `[n, k]` distances, `[n, k, d]` vectors."""

    scores: np.ndarray
    distances: np.ndarray
    vectors: np.ndarray


@dataclass(frozen=True, eq=False)
class SharpBank(Model):
    """A part of a model: it gives not patch scores but one row of measurements for an image, which `read` parts.

    Attributes:
        rows: `[n, d]` good patches, each less its image's mean patch.
        means: `[m, d]` mean patches of good images.
        matrix: Whitens `rows` and `means`, for the search.
        origin: With `axes`, takes a plain patch to the whitened space in which lessons are directions.
        watched: `[h, w]`, false where the site's ignore mask covers a patch.
        others: Other sites' `centred_rows`. A patch is as near as the nearer of the two banks says.
    """

    rows: np.ndarray
    means: np.ndarray
    matrix: np.ndarray
    origin: np.ndarray
    axes: np.ndarray
    watched: np.ndarray
    others: MemoryBank | None = None

    def __post_init__(self) -> None:
        arrays, dim = (self.rows, self.means, self.matrix, self.origin, self.axes), len(self.origin)
        require(
            all(a.dtype == np.float32 and a.size and a.shape[-1] == dim and np.isfinite(a).all() for a in arrays)
            and self.rows.ndim == self.means.ndim == self.watched.ndim == 2
            and self.matrix.shape == self.axes.shape == (dim, dim)
            and self.watched.dtype == bool
            and self.watched.any()
            and (self.others is None or self.others.rows.shape[1] == 2 * dim),
            "a site's bank needs finite float32 arrays of one width, and a patch that is watched",
        )

    @property
    def candidates(self) -> int:
        return min(CANDIDATES, self.watched.size)

    @property
    def layout(self) -> list[int]:
        """The lengths of what it gives for an image: its scores, its patches' distances, its candidates' vectors."""
        return [len(SCORE_NAMES), self.watched.size, self.candidates * len(self.origin)]

    def read(self, packed: np.ndarray) -> Measured:
        scores, distances, vectors = np.split(packed, np.cumsum(self.layout[:2]), 1)
        farthest = -np.sort(-distances)[:, : self.candidates]
        return Measured(scores, farthest, vectors.reshape(*farthest.shape, len(self.origin)))

    def beside(self, shared: Model | None, site: int) -> Self:
        """With the rows of the shared bank that are known to be other sites', if enough of those are left to vote."""
        if not isinstance(shared, MemoryBank):
            return self
        theirs = (shared.sites != site) & (shared.sites >= 0)
        if len(np.unique(shared.sites[theirs])) <= (shared.quorum or 0):
            return self
        return replace(self, others=MemoryBank(shared.rows[theirs], shared.sites[theirs], shared.quorum))

    def dump(self) -> Arrays:
        own = {"bank": self.rows} | {n: getattr(self, n) for n in ("means", "matrix", "origin", "axes", "watched")}
        return own | {f"others_{name}": array for name, array in (self.others.dump() if self.others else {}).items()}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        theirs = {name.removeprefix("others_"): array for name, array in arrays.items() if name.startswith("others_")}
        own = (arrays[name] for name in ("bank", "means", "matrix", "origin", "axes", "watched"))
        return cls(*own, MemoryBank.load(theirs) if theirs else None)  # type: ignore[call-arg, arg-type]

    @cached_property
    def key(self) -> str:
        return super().key + (self.others.key if self.others else "")

    @property
    def bank_rows(self) -> int:
        return len(self.rows) + (len(self.others.rows) if self.others else 0)

    def _searched(self, own: np.ndarray, half: int) -> Iterator[MemoryBank]:
        yield MemoryBank.of(own @ self.matrix)
        if self.others:
            rows = np.hsplit(self.others.rows, 2)[half]
            once = {
                (site, row.tobytes()): at for at, (site, row) in enumerate(zip(self.others.sites, rows, strict=True))
            }
            kept = list(once.values())  # an image's mean stands beside each of its rows
            yield replace(self.others, rows=rows[kept] @ self.matrix, sites=self.others.sites[kept])

    @property
    def _top(self) -> int:
        return math.ceil(TOP_SHARE * self.watched.sum())

    def scorer(self, search: Search) -> Scorer:
        to_patches, to_means = (
            [b.scorer(search) for b in self._searched(own, half)] for half, own in enumerate((self.rows, self.means))
        )
        watched = self.watched.ravel()

        def nearest(banks: list[Scorer], rows: np.ndarray) -> np.ndarray:
            whitened = rows @ self.matrix
            return np.min([bank(whitened) for bank in banks], 0).clip(LEAST_DISTANCE)

        def measure(patches: np.ndarray) -> np.ndarray:
            rows = patches.reshape(len(watched), len(self.origin))
            mean = rows[watched].mean(0, keepdims=True)
            distances = nearest(to_patches, rows - mean) * watched
            farthest = np.argsort(-distances, kind="stable")
            vectors = unit_rows((rows[farthest[: self.candidates]] - self.origin) @ self.axes)
            scores = distances[farthest[: self._top]].mean(), nearest(to_means, mean)
            return np.hstack([*scores, distances, vectors.ravel()])

        return measure

    def module(self) -> "nn.Module":
        from fedrobust.models.lesson_modules import Measure

        patches, means = (
            [b.module() for b in self._searched(own, half)] for half, own in enumerate((self.rows, self.means))
        )
        return Measure(patches, means, self.matrix, self.origin, self.axes, self.watched, self._top, self.candidates)
