"""A site's bank in its own whitened space, and what that bank measures of an image."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from fedrobust.bank.search import Search, unit_rows
from fedrobust.core.errors import require
from fedrobust.data.specks import Steps
from fedrobust.methods.lessons.layout import Layout
from fedrobust.methods.lessons.scale import (
    BANK,
    CANDIDATES,
    LEAST_DISTANCE,
    MISSING,
    MISSING_SHARE,
    OUT_OF_PLACE,
    SPECK,
    TOP_SHARE,
    WHOLE_IMAGE,
    top_count,
)
from fedrobust.methods.lessons.specks import SpeckLimits
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.growth import NewImages
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.whitening import zca

if TYPE_CHECKING:
    from torch import nn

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
        scores: `[n, s]`, of the bank's `score_names`.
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
        mean_matrix: Takes the place of `matrix` for mean patches, and shrinks what ordinary variation does to them.
        layout: What lies where on good parts, if they have a fixed position.
        specks: What passes for a speck, at the camera's own resolution.
    """

    rows: np.ndarray
    means: np.ndarray
    matrix: np.ndarray
    origin: np.ndarray
    axes: np.ndarray
    watched: np.ndarray
    others: MemoryBank | None = None
    mean_matrix: np.ndarray | None = None
    layout: Layout | None = None
    specks: SpeckLimits | None = None

    def __post_init__(self) -> None:
        dim = len(self.origin)
        arrays = (self.rows, self.means, self.matrix, self._mean_matrix, self.origin, self.axes)
        require(
            all(a.dtype == np.float32 and a.size and a.shape[-1] == dim and np.isfinite(a).all() for a in arrays)
            and self.rows.ndim == self.means.ndim == self.watched.ndim == 2
            and self.matrix.shape == self._mean_matrix.shape == self.axes.shape == (dim, dim)
            and self.watched.dtype == bool
            and self.watched.any()
            and (self.others is None or self.others.rows.shape[1] == 2 * dim),
            "a site's bank needs finite float32 arrays of one width, and a patch that is watched",
        )
        require(not self.layout or self.layout.fits(self.watched.shape, dim), "its exemplars do not fit its bank")
        require(not self.specks or self.specks.fits(self.watched.shape), "its limits for specks do not fit its bank")

    @property
    def _mean_matrix(self) -> np.ndarray:
        return self.matrix if self.mean_matrix is None else self.mean_matrix

    @property
    def speck_steps(self) -> Steps:
        return self.specks.steps if self.specks else ()

    @property
    def candidates(self) -> int:
        return min(CANDIDATES, self.watched.size)

    @property
    def _tops(self) -> dict[str, int]:
        """For each score that has a map, the number of its highest cells whose mean is the image's."""
        tops = {BANK: top_count(TOP_SHARE, self.watched)}
        if self.layout:
            tops |= {OUT_OF_PLACE: tops[BANK], MISSING: top_count(MISSING_SHARE, self.watched)}
        return tops | ({SPECK: 1} if self.specks else {})

    @property
    def score_names(self) -> list[str]:
        """The second, of the image's mean patch, is the one that has no map."""
        first, *further = self._tops
        return [first, WHOLE_IMAGE, *further]

    @property
    def lengths(self) -> list[int]:
        """The lengths in a packed row: of the image's scores, its maps, and its candidates' vectors."""
        return [len(self.score_names), len(self._tops) * self.watched.size, self.candidates * len(self.origin)]

    def maps(self, packed: np.ndarray) -> np.ndarray:
        """`[n, maps, h w]`, from packed rows. They are 0 where a patch is ignored."""
        return packed[:, self.lengths[0] : sum(self.lengths[:2])].reshape(-1, len(self._tops), self.watched.size)

    def patch_distances(self, packed: np.ndarray) -> np.ndarray:
        """`[n, h w]`, from packed rows."""
        return self.maps(packed)[:, 0]

    def unpack(self, packed: np.ndarray) -> Measurements:
        scores, _, vectors = np.split(packed, np.cumsum(self.lengths[:2]), 1)
        farthest = -np.sort(-self.patch_distances(packed))[:, : self.candidates]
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
        positions = range(images.count)
        layout = self.layout and self.layout.with_images((images.features(at, ()), self.watched) for at in positions)
        specks = self.specks
        for position in positions:
            specks = specks and specks.accepting(images.features(position, specks.steps))
        return replace(self, rows=rows, means=np.vstack([self.means, *means]), layout=layout, specks=specks)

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
        if self.mean_matrix is not None:
            arrays["mean_matrix"] = self.mean_matrix
        for part in (self.layout, self.specks):
            arrays |= part.dump() if part else {}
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
            mean_matrix=arrays.get("mean_matrix"),
            layout=Layout.load(arrays),
            specks=SpeckLimits.load(arrays),
        )

    @cached_property
    def key(self) -> str:
        return super().key + (self.others.key if self.others else "")

    @property
    def bank_rows(self) -> int:
        return len(self.rows) + (len(self.others.rows) if self.others else 0)

    def _whitened_banks(self, of_means: bool) -> list[MemoryBank]:
        """The banks that centred patches, or mean patches, are searched in: the site's own, and the others'."""
        matrix = self._mean_matrix if of_means else self.matrix
        own = MemoryBank.of((self.means if of_means else self.rows) @ matrix)
        if not self.others:
            return [own]
        rows = np.hsplit(self.others.rows, 2)[int(of_means)]
        # An image's mean stands beside each of its rows, and is needed once.
        position_of = {(site, rows[at].tobytes()): at for at, site in enumerate(self.others.sites)}
        once = list(position_of.values())
        return [own, replace(self.others, rows=rows[once] @ matrix, sites=self.others.sites[once])]

    def scorer(self, search: Search) -> Scorer:
        to_patches = [bank.scorer(search) for bank in self._whitened_banks(of_means=False)]
        to_means = [bank.scorer(search) for bank in self._whitened_banks(of_means=True)]
        watched = self.watched.ravel()

        def nearest(banks: list[Scorer], whitened: np.ndarray) -> np.ndarray:
            return np.min([bank(whitened) for bank in banks], 0).clip(LEAST_DISTANCE)

        def measure(features: np.ndarray) -> np.ndarray:
            rows = features.reshape(len(watched), -1)[:, : len(self.origin)]
            mean = rows[watched].mean(0, keepdims=True)
            centred = rows - mean
            found = [nearest(to_patches, centred @ self.matrix).reshape(self.watched.shape)]
            if self.layout:
                found += self.layout.maps(centred.reshape(*self.watched.shape, -1), self.watched)
            if self.specks:
                found.append(self.specks.ratios(features))
            maps = np.reshape(found, (len(found), -1)).clip(LEAST_DISTANCE) * watched
            first, *further = (np.sort(each)[-top:].mean() for each, top in zip(maps, self._tops.values(), strict=True))
            whole = nearest(to_means, mean @ self._mean_matrix)
            farthest = np.argsort(-maps[0], kind="stable")[: self.candidates]
            vectors = unit_rows((rows[farthest] - self.origin) @ self.axes)
            return np.hstack([first, whole, further, maps.ravel(), vectors.ravel()], dtype=np.float32)

        return measure

    def module(self) -> "nn.Module":
        from fedrobust.methods.lessons.modules import LayoutMaps, Measure, SpeckRatios

        return Measure(
            patches=[bank.module() for bank in self._whitened_banks(of_means=False)],
            means=[bank.module() for bank in self._whitened_banks(of_means=True)],
            matrix=self.matrix,
            mean_matrix=self._mean_matrix,
            origin=self.origin,
            axes=self.axes,
            watched=self.watched,
            tops=list(self._tops.values()),
            layout=LayoutMaps(self.layout.axes, self.layout.exemplars, self.watched) if self.layout else None,
            specks=SpeckRatios(self.specks.steps, self.specks.limits) if self.specks else None,
            candidates=self.candidates,
        )
