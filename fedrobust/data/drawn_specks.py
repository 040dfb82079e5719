"""A speck that is drawn on a good photo, to measure what size of defect a model finds."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from fedrobust.data.ignore import at_size

_TRIES = 200
_WHITE = 255
_SURROUNDINGS = 1 / 18  # of the picture's shorter side, each way

Point = tuple[float, float]


@dataclass(frozen=True)
class Speck:
    """A disc of that many pixels across, at a place that the `seed` chooses.

    Attributes:
        contrast: By how many grey levels it differs from the surface, which is lighter or darker as there is room.
            By default it is plain: white on a dark surface, and black on a light one.
        places: It goes to the one with the most detail among this many random places. On a plain background it would
            be easier to find than on the part.
    """

    diameter: int
    seed: int
    contrast: int = _WHITE
    places: int = 4

    def centre(self, picture: Image.Image, ignore: np.ndarray | None = None) -> Point:
        """A place where it touches no ignore mask. If there is no room for that, it is a watched pixel."""
        rng = np.random.default_rng(self.seed)
        side = self.diameter
        ignored = np.zeros(picture.size[::-1], bool) if ignore is None else at_size(ignore, picture.size)
        corners = rng.integers(0, np.subtract(picture.size, side).clip(0) + 1, (_TRIES, 2)).tolist()
        free = [(x + side / 2, y + side / 2) for x, y in corners if not ignored[y : y + side, x : x + side].any()]
        if not free:
            y, x = rng.choice(np.argwhere(~ignored)).tolist()
            return x + 0.5, y + 0.5
        return max(free[: self.places], key=lambda point: _detail_around(picture, point))

    def drawn_at(self, picture: Image.Image, centre: Point) -> Image.Image:
        left, top = (round(each - self.diameter / 2) for each in centre)
        box = (left, top, left + self.diameter, top + self.diameter)
        surface = np.asarray(picture.crop(box), int)
        change = self.contrast if surface.mean() < _WHITE / 2 else -self.contrast
        offsets = np.arange(self.diameter) - (self.diameter - 1) / 2
        disc = Image.fromarray(np.hypot(offsets, offsets[:, None]) <= self.diameter / 2)
        marked = picture.copy()
        marked.paste(Image.fromarray((surface + change).clip(0, _WHITE).astype(np.uint8)), box, disc)
        return marked

    def drawn_on(self, picture: Image.Image, ignore: np.ndarray | None = None) -> Image.Image:
        return self.drawn_at(picture, self.centre(picture, ignore))


def _detail_around(picture: Image.Image, point: Point) -> float:
    reach = max(1, _SURROUNDINGS * min(picture.size))
    x, y = point
    box = (max(0, x - reach), max(0, y - reach), min(picture.width, x + reach), min(picture.height, y + reach))
    return float(np.asarray(picture.crop(box).convert("L")).std())
