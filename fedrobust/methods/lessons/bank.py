"""A site's bank in its own whitened space, and what that bank measures of an image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fedrobust.bank.search import Search, unit_rows
from fedrobust.core.errors import require
from fedrobust.methods.lessons.scale import CANDIDATES, LEAST_DISTANCE, TOP_SHARE
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.growth import NewImages
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.whitening import zca

if TYPE_CHECKING:
    from torch import nn

SCORE_NAMES = ("bank", "whole image")  # of an image's patches, and of its mean patch
_OTHERS = "others_"  # before the names of the other sites' arrays

Grid = tuple[np.ndarray, np.ndarray]  # an image's patches `[h, w, d]`, and `[h, w]`: those that no mask covers


def centred_rows(patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
    """`[rows, 2 d]`: each watched patch less the image's mean patch, and beside it that mean."""
    rows = patches[watched]
    mean = rows.mean(0)
    return np.hstack([rows - mean, np.broadcast_to(mean, rows.shape)])


class Statistics(NamedTuple):
    """What a site's good patches give: whitening matrices for centred and for plain patches, and each image's mean."""

    centred_whitening: np.ndarray
    plain_whitening: np.ndarray
    means: np.ndarray

    @classmethod
    def of(cls, grids: Iterable[Grid]) -> Self:
        within = np.zeros(())
        means = []
        counts = []
        for patches, watched in grids:
            centred, mean = np.hsplit(centred_rows(patches, watched), 2)
            within = within + (centred.T @ centred).astype(np.float64)
            means.append(mean[0])
            counts.append(len(centred))
        offsets = np.array(means, np.float64) - np.average(means, 0, counts)
        between = (offsets.T * counts) @ offsets
        return cls(
            zca(within / sum(counts)).astype(np.float32),
            zca((within + between) / sum(counts)).astype(np.float32),
            np.array(means, np.float32),
        )


@dataclass(frozen=True)
class Measurements:
    """What a bank has measured of some images. An image's candidates are its patches farthest from the bank.

    Attributes:
        scores: `[n, 2]`, of `SCORE_NAMES`.
        distances: `[n, k]`, of the candidates.
        vectors: `[n, k, d]`: the candidates in the whitened space, at length 1.
    """

    scores: np.ndarray
    distances: np.ndarray
    vectors: np.ndarray

    def take(self, chosen: np.ndarray) -> "Measurements":
        return Measurements(self.scores[chosen], self.distances[chosen], self.vectors[chosen])


@dataclass(frozen=True, eq=False)
class WhitenedBank(Model):
    """The part of a site's model that searches. For an image it gives one packed row, which `unpack` parts.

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
        dim = len(self.origin)
        arrays = (self.rows, self.means, self.matrix, self.origin, self.axes)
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
        """The lengths in a packed row: of the image's scores, its patches' distances, and its candidates' vectors."""
        return [len(SCORE_NAMES), self.watched.size, self.candidates * len(self.origin)]

    def patch_distances(self, packed: np.ndarray) -> np.ndarray:
        """`[n, h w]`, from packed rows."""
        return packed[:, self.layout[0] : sum(self.layout[:2])]

    def unpack(self, packed: np.ndarray) -> Measurements:
        scores, distances, vectors = np.split(packed, np.cumsum(self.layout[:2]), 1)
        farthest = -np.sort(-distances)[:, : self.candidates]
        return Measurements(scores, farthest, vectors.reshape(*farthest.shape, len(self.origin)))

    def with_other_sites(self, shared: Model | None, site: int) -> Self:
        """The bank with the shared rows that are known to be other sites', if enough of those are left to vote."""
        if not isinstance(shared, MemoryBank):
            return self
        theirs = (shared.sites != site) & (shared.sites >= 0)
        if len(np.unique(shared.sites[theirs])) <= (shared.quorum or 0):
            return self
        return replace(self, others=MemoryBank(shared.rows[theirs], shared.sites[theirs], shared.quorum))

    def with_good_images(self, images: NewImages) -> Self:
        rows = images.cover(self.rows, lambda patches: patches - patches.mean(0), lambda rows: rows @ self.matrix)
        means = [images.patches(position).mean(0) for position in range(images.count)]
        return replace(self, rows=rows, means=np.vstack([self.means, *means]))

    def watching(self, watched: np.ndarray) -> Self:
        return self if np.array_equal(watched, self.watched) else replace(self, watched=watched)

    def dump(self) -> Arrays:
        arrays = {
            "bank": self.rows,
            "means": self.means,
            "matrix": self.matrix,
            "origin": self.origin,
            "axes": self.axes,
            "watched": self.watched,
        }
        if self.others:
            arrays |= {_OTHERS + name: array for name, array in self.others.dump().items()}
        return arrays

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        theirs = {name.removeprefix(_OTHERS): array for name, array in arrays.items() if name.startswith(_OTHERS)}
        return cls(
            rows=arrays["bank"],
            means=arrays["means"],
            matrix=arrays["matrix"],
            origin=arrays["origin"],
            axes=arrays["axes"],
            watched=arrays["watched"],
            others=MemoryBank.load(theirs) if theirs else None,
        )

    @cached_property
    def key(self) -> str:
        return super().key + (self.others.key if self.others else "")

    @property
    def bank_rows(self) -> int:
        return len(self.rows) + (len(self.others.rows) if self.others else 0)

    def _whitened_banks(self, of_means: bool) -> list[MemoryBank]:
        """The banks that centred patches, or mean patches, are searched in: the site's own, and the others'."""
        own = MemoryBank.of((self.means if of_means else self.rows) @ self.matrix)
        if not self.others:
            return [own]
        rows = np.hsplit(self.others.rows, 2)[int(of_means)]
        # An image's mean stands beside each of its rows, and is needed once.
        position_of = {(site, rows[at].tobytes()): at for at, site in enumerate(self.others.sites)}
        once = list(position_of.values())
        return [own, replace(self.others, rows=rows[once] @ self.matrix, sites=self.others.sites[once])]

    @property
    def _top(self) -> int:
        """The number of patches whose mean distance is the image's."""
        return math.ceil(TOP_SHARE * self.watched.sum())

    def scorer(self, search: Search) -> Scorer:
        to_patches = [bank.scorer(search) for bank in self._whitened_banks(of_means=False)]
        to_means = [bank.scorer(search) for bank in self._whitened_banks(of_means=True)]
        watched = self.watched.ravel()

        def nearest(banks: list[Scorer], rows: np.ndarray) -> np.ndarray:
            whitened = rows @ self.matrix
            return np.min([bank(whitened) for bank in banks], 0).clip(LEAST_DISTANCE)

        def measure(patches: np.ndarray) -> np.ndarray:
            rows = patches.reshape(len(watched), len(self.origin))
            mean = rows[watched].mean(0, keepdims=True)
            distances = nearest(to_patches, rows - mean) * watched
            farthest_first = np.argsort(-distances, kind="stable")
            vectors = unit_rows((rows[farthest_first[: self.candidates]] - self.origin) @ self.axes)
            patch_score = distances[farthest_first[: self._top]].mean()
            return np.hstack([patch_score, nearest(to_means, mean), distances, vectors.ravel()])

        return measure

    def module(self) -> "nn.Module":
        from fedrobust.methods.lessons.modules import Measure

        return Measure(
            patches=[bank.module() for bank in self._whitened_banks(of_means=False)],
            means=[bank.module() for bank in self._whitened_banks(of_means=True)],
            matrix=self.matrix,
            origin=self.origin,
            axes=self.axes,
            watched=self.watched,
            top=self._top,
            candidates=self.candidates,
        )
