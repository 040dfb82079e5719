"""A speck that is drawn on a good photo, to measure what size of defect a model finds."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from fedrobust.data.ignore import at_size

_TRIES = 200
_WHITE = 255


@dataclass(frozen=True)
class Speck:
    """A disc of that many pixels across, at a place that the `seed` chooses.

    Attributes:
        contrast: By how many grey levels it differs from the surface, which is lighter or darker as there is room.
            By default it is plain: white on a dark surface, and black on a light one.
    """

    diameter: int
    seed: int
    contrast: int = _WHITE

    def _box(self, size: tuple[int, int], ignore: np.ndarray | None) -> tuple[int, int, int, int]:
        """A square that no ignore mask touches. If there is no room for one, it has a watched pixel in its middle."""
        rng = np.random.default_rng(self.seed)
        side = self.diameter
        ignored = np.zeros(size[::-1], bool) if ignore is None else at_size(ignore, size)
        for left, top in rng.integers(0, np.subtract(size, side).clip(0) + 1, (_TRIES, 2)).tolist():
            if not ignored[top : top + side, left : left + side].any():
                return left, top, left + side, top + side
        top, left = (rng.choice(np.argwhere(~ignored)) - side // 2).tolist()
        return left, top, left + side, top + side

    def drawn_on(self, picture: Image.Image, ignore: np.ndarray | None = None) -> Image.Image:
        box = self._box(picture.size, ignore)
        surface = np.asarray(picture.crop(box), int)
        change = self.contrast if surface.mean() < _WHITE / 2 else -self.contrast
        offsets = np.arange(self.diameter) - (self.diameter - 1) / 2
        disc = Image.fromarray(np.hypot(offsets, offsets[:, None]) <= self.diameter / 2)
        marked = picture.copy()
        marked.paste(Image.fromarray((surface + change).clip(0, _WHITE).astype(np.uint8)), box, disc)
        return marked
