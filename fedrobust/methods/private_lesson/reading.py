"""How a site reads a release: as Fisher's discriminant between the defects and its own good patches, with a weight.

Nothing here leaves the site, so all of it is exact. The constants were chosen on tuning images.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedrobust.bank.search import unit_rows
from fedrobust.methods.lessons.bank import Grid
from fedrobust.methods.private_lesson.term import count_in, direction_in, odd_direction

_RIDGE = 10.0  # times the mean variance; a sharper discriminant would magnify the noise
_BETWEEN_PHOTOS = 10.0  # how much more a direction is shunned when whole photos vary along it
_USUAL_SHARE = 0.4  # of what the odd patches of good photos have too, which is taken from a release
_MOST_WEIGHT = 1.6  # times that of the site's own heads
_CLEAR_CONTRAST = 0.4  # of a release's part along good photos' direction: a contrast this large counts half
_OWN_WORTH = 2.0  # of a site's own defect, in released ones


class Moments(NamedTuple):
    """Sums over good photos: of each one's covariance, mean patch, that patch's outer square, and odd direction."""

    photos: int
    within: np.ndarray
    means: np.ndarray
    mean_squares: np.ndarray
    directions: np.ndarray

    @classmethod
    def of(cls, grids: Iterable[Grid], dim: int) -> Self:
        within = np.zeros((dim, dim))
        means = np.empty((0, dim))
        directions = np.zeros(dim)
        for patches, watched in grids:
            mean = patches[watched].mean(0)
            centred = patches[watched] - mean
            within += centred.T @ centred / len(centred)
            means = np.vstack([means, mean])
            directions += odd_direction(patches, watched)
        return cls(len(means), within, means.sum(0), means.T @ means, directions)

    @classmethod
    def added_up(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Reader:
    """What some good photos make of any release."""

    moments: Moments

    @cached_property
    def _within(self) -> np.ndarray:
        return self.moments.within / self.moments.photos

    @cached_property
    def _usual(self) -> np.ndarray:
        return self.moments.directions / self.moments.photos

    @cached_property
    def _precision(self) -> np.ndarray:
        mean = self.moments.means / self.moments.photos
        between = self.moments.mean_squares / self.moments.photos - np.outer(mean, mean)
        ridge = _RIDGE * np.diag(self._within).mean() or 1
        return np.linalg.inv(self._within + _BETWEEN_PHOTOS * between + ridge * np.eye(len(mean)))

    @cached_property
    def _axes(self) -> np.ndarray:
        """`[d, d]`: the columns run from the direction in which good patches vary least, to that in which most."""
        return np.linalg.eigh(self._within).eigenvectors

    def discriminant(self, total: np.ndarray) -> np.ndarray:
        """`[d]`. Along it, the patches of a good photo have a deviation of about 1."""
        contrast = direction_in(total) - _USUAL_SHARE * max(0.0, float(count_in(total))) * self._usual
        direction = self._precision @ unit_rows(contrast)
        return np.asarray(direction / max(math.sqrt(abs(direction @ self._within @ direction)), 1e-12))

    def weight(self, total: np.ndarray, own_defects: int) -> float:
        """The weight that a release deserves, beside the 1 of the site's own heads.

        It grows as the release stands out from its noise and from good photos, and as it holds more defects than the
        site's own. Defects lie mostly where good patches vary too, and noise lies everywhere alike. So the other half
        of the directions measures the noise, whatever the rule or a liar has made of it.
        """
        defects = max(1.0, float(count_in(total)))
        usual = unit_rows(self._usual)
        along_usual = direction_in(total) @ usual
        contrast = direction_in(total) - along_usual * usual
        quiet, lively = np.array_split(np.square(contrast @ self._axes), 2)
        noise = quiet.mean() * len(contrast)
        by_chance = noise * math.sqrt(2 / len(contrast))  # a standard deviation of the signal's estimate
        signal = max(0.0, lively.sum() - quiet.mean() * len(lively) - by_chance)
        if not signal:
            return 0.0
        over_noise = math.sqrt(signal / (signal + noise))
        over_good_photos = signal / (signal + (_CLEAR_CONTRAST * along_usual) ** 2)
        others = max(0.0, defects - own_defects)
        return float(_MOST_WEIGHT * over_noise * over_good_photos * others / (others + _OWN_WORTH * own_defects))
