"""How much contrast a speck may have at each place of a site's good parts."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedrobust.data.specks import CHANNELS, STEPS, Steps, channels_of
from fedrobust.models.base import Arrays

_MARGIN = 1.05
_FLOOR = 48.0  # grey levels, for dust, noise and more light
_RARE = 0.02  # the share of photos, and at least one, whose specks do not count
_NEW_HERE = 1.2  # times the contrast of any other photo nearby
_ACCEPTED_RATIO = 0.8


def _highest_nearby(contrasts: np.ndarray) -> np.ndarray:
    """Of `[..., h, w, c]`, within one cell."""
    widths = [(0, 0)] * (contrasts.ndim - 3) + [(1, 1), (1, 1), (0, 0)]
    return np.asarray(sliding_window_view(np.pad(contrasts, widths), (3, 3), (-3, -2)).max((-2, -1)))


@dataclass(frozen=True, eq=False)
class SpeckLimits:
    """The `limits` are `[h, w, channels]`, for the channels of the `steps`."""

    steps: Steps
    limits: np.ndarray

    @classmethod
    def of(cls, contrasts: np.ndarray, steps: Steps) -> Self:
        """From good photos' `[n, h, w, CHANNELS]`.

        A glint that keeps its place raises the limit there alone. Specks that turn up anywhere raise it everywhere.
        """
        contrasts = contrasts[..., channels_of(steps)]
        passed_over = min(math.ceil(_RARE * len(contrasts)), len(contrasts) - 1)
        nearby = _highest_nearby(contrasts)
        falling = -np.sort(-nearby, 0)
        of_the_others = np.where(nearby < falling[0], falling[0], falling[min(1, passed_over)])
        roving = np.where(contrasts > _NEW_HERE * of_the_others, contrasts, 0).max((1, 2))
        anywhere = -np.sort(-roving, 0)[min(2 * passed_over, len(roving) - 1)]
        return cls(steps, _MARGIN * np.maximum(falling[passed_over], anywhere) + _FLOOR)

    def fits(self, grid: tuple[int, ...]) -> bool:
        return (
            bool(self.steps)
            and self.steps == tuple(step for step in STEPS if step in self.steps)
            and self.limits.shape == (*grid, 2 * len(self.steps))
            and bool((np.isfinite(self.limits) & (self.limits > 0)).all())
        )

    def _contrasts(self, features: np.ndarray) -> np.ndarray:
        return features[..., -CHANNELS:][..., channels_of(self.steps)]

    def ratios(self, features: np.ndarray) -> np.ndarray:
        """`[h, w]`: each cell's highest contrast over its limit. The contrasts end the `features`."""
        return np.asarray((self._contrasts(features) / self.limits).max(2))

    def accepting(self, features: np.ndarray) -> Self:
        """The limits under which this image's specks pass, where they lie."""
        needed = _highest_nearby(self._contrasts(features)) / _ACCEPTED_RATIO
        return replace(self, limits=np.maximum(self.limits, needed))

    def dump(self) -> Arrays:
        return {"speck_steps": np.array(self.steps), "speck_limits": self.limits}

    @classmethod
    def load(cls, arrays: Arrays) -> Self | None:
        return cls(tuple(arrays["speck_steps"].tolist()), arrays["speck_limits"]) if "speck_steps" in arrays else None
