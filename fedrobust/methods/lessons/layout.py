"""What lies where on a site's good parts. The bank forgets that, and so passes a label that is missing or misplaced."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedrobust.methods.lessons.scale import LIKEST_EXEMPLARS, MISSING_SHARE, top_count
from fedrobust.models.base import Arrays

_AXES = 128
_MOST_UNLIKE = 0.75  # of the distance between any two patches


def leading_axes(whitening: np.ndarray) -> np.ndarray:
    """`[d, k]`: that symmetric whitening, along only the axes on which good patches vary most."""
    gains, axes = np.linalg.eigh(whitening.astype(np.float64))
    return np.asarray(axes[:, :_AXES] * gains[:_AXES], np.float32)


@dataclass(frozen=True, eq=False)
class Layout:
    """Whole good images, with each patch in its place. A patch may match any within one cell of its own.

    Attributes:
        axes: `[d, k]`, for patches less their image's mean patch.
        exemplars: `[m, h, w, k]`, the images on those axes.
    """

    axes: np.ndarray
    exemplars: np.ndarray

    @classmethod
    def of(cls, axes: np.ndarray, grids: Iterable[tuple[np.ndarray, np.ndarray]]) -> Self:
        return cls(axes, np.array([(patches - patches[watched].mean(0)) @ axes for patches, watched in grids]))

    def fits(self, grid: tuple[int, ...], dim: int) -> bool:
        return (
            self.axes.ndim == 2
            and len(self.axes) == dim
            and self.exemplars.shape[1:] == (*grid, self.axes.shape[1])
            and len(self.exemplars) > 0
            and all(array.dtype == np.float32 and np.isfinite(array).all() for array in (self.axes, self.exemplars))
        )

    def take(self, chosen: np.ndarray) -> Self:
        """The layout with only these exemplars, unless that is none."""
        return replace(self, exemplars=self.exemplars[chosen]) if chosen.any() else self

    def with_images(self, grids: Iterable[tuple[np.ndarray, np.ndarray]]) -> Self:
        return replace(self, exemplars=np.concatenate([self.exemplars, self.of(self.axes, grids).exemplars]))

    @cached_property
    def _by_cell(self) -> tuple[np.ndarray, np.ndarray]:
        """The exemplars `[h, w, m, k]`, and their squared lengths `[h, w, m, 1]`."""
        by_cell = np.ascontiguousarray(self.exemplars.transpose(1, 2, 0, 3))
        return by_cell, np.square(by_cell).sum(3, keepdims=True)

    def _distances(self, projected: np.ndarray) -> np.ndarray:
        """`[h, w, m, 9]`: from each exemplar's patch to the image's nine around its place."""
        exemplars, lengths = self._by_cell
        padded = np.pad(projected, ((1, 1), (1, 1), (0, 0)), "edge")
        around = sliding_window_view(padded, (3, 3), (0, 1)).reshape(*projected.shape, 9)
        squared = lengths + np.square(around).sum(2, keepdims=True) - 2 * exemplars @ around
        return np.asarray(np.sqrt(squared.clip(0)))

    def maps(self, centred: np.ndarray, watched: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two maps `[h, w]` of an image's `centred` patches `[h, w, d]`.

        The first says how far each patch lies from all good ones near its place. The second says how far the image is
        from having each patch of the exemplar that suits it best, among those that are most like it as a whole.
        """
        height, width = watched.shape
        distances = self._distances(centred @ self.axes)
        nearest = np.pad(distances.min(2), ((1, 1), (1, 1), (0, 0)), constant_values=np.inf)
        offers = [nearest[2 - y :, 2 - x :, 3 * y + x][:height, :width] for y in range(3) for x in range(3)]
        lacking = (distances.min(3) * watched[:, :, None]).reshape(watched.size, -1).T
        likest = lacking[np.argsort(lacking.sum(1), kind="stable")[:LIKEST_EXEMPLARS]]
        worst = np.sort(likest)[:, -top_count(MISSING_SHARE, watched) :].sum(1)
        return np.min(offers, 0), likest[worst.argmin()].reshape(watched.shape)

    def is_fixed(self, watched: np.ndarray, groups: np.ndarray) -> bool:
        """Whether a patch is much like that in the same place on some part of another group. On fabric it is not."""
        if len(set(groups)) < 2:
            return False
        to_the_likest = [
            self._distances(exemplar).min(3)[watched].mean(0)[groups != group].min()
            for exemplar, group in zip(self.exemplars, groups, strict=True)
        ]
        between_any = np.sqrt(2 * self._by_cell[1][watched].mean())
        return bool(np.median(to_the_likest) < _MOST_UNLIKE * between_any)

    def dump(self) -> Arrays:
        return {"layout_axes": self.axes, "exemplars": self.exemplars}

    @classmethod
    def load(cls, arrays: Arrays) -> Self | None:
        return cls(arrays["layout_axes"], arrays["exemplars"]) if "exemplars" in arrays else None
