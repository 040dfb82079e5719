"""Where an image's defects are."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.core.limits import MAX_DEFECTS_IN_AN_IMAGE

GOOD = "good"
_LARGEST_LABEL = 31
_MOST_CLASSES = 64
_COARSE_SIDE = 64


def kind_name(name: str) -> str:
    """A kind of defect in the one spelling that sites compare, and that can name a folder."""
    return " ".join(re.sub(r"[/\\\x00]", " ", unicodedata.normalize("NFC", name)).casefold().split()).strip(". ")


def solid(mask: np.ndarray) -> np.ndarray:
    """A mask as booleans. Small whole numbers are class labels; otherwise soft edges are cut at half height."""
    peak = mask.max()
    marked = mask > 0
    if mask.dtype.kind != "f" and peak <= _LARGEST_LABEL:
        return marked
    strong = mask > peak / 2
    if np.count_nonzero(strong) < np.count_nonzero(marked):
        from scipy import ndimage

        values = np.unique(mask)
        lossy = 250 <= peak <= 255 and peak - 1 in values
        if len(values) <= _MOST_CLASSES and not lossy:  # a soft edge rises everywhere, and a class is flat somewhere
            return strong | (marked & np.isin(mask, mask[ndimage.maximum_filter(mask, 3) == mask]))
        # A region of one low value is another class, not the soft edge of anything.
        labels, count = ndimage.label(marked, np.ones((3, 3)))
        low, high = (f(mask, labels, np.arange(count + 1)) for f in (ndimage.minimum, ndimage.maximum))
        strong |= ((low == high) & (low > peak / 8))[labels]
    return strong


def _any_within_cells(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.asarray(Image.fromarray(mask).convert("F").resize((width, height), Image.Resampling.BOX)) > 0


def coarse_mask(mask: np.ndarray) -> str:
    """A mask on a small square grid, as text that can be stored with its photo."""
    return np.packbits(_any_within_cells(mask, _COARSE_SIDE, _COARSE_SIDE)).tobytes().hex()


def marked_patches(coarse: str, grid: tuple[int, ...]) -> np.ndarray:
    """`[h, w]`: the patches that a `coarse_mask` touches. With no mask, there are none."""
    if not coarse:
        return np.zeros(grid[:2], bool)
    mask = np.unpackbits(np.frombuffer(bytes.fromhex(coarse), np.uint8)).reshape(_COARSE_SIDE, _COARSE_SIDE)
    return _any_within_cells(mask > 0, grid[0], grid[1])


@dataclass(frozen=True)
class Defect:
    """One channel: its pixels within its bounding box, and how many of them count as finding all of it."""

    box: tuple[slice, slice]
    mask: np.ndarray
    saturation_area: int

    @classmethod
    def of(cls, mask: np.ndarray, saturation_area: int) -> "Defect":
        rows = np.flatnonzero(mask.any(1))
        columns = np.flatnonzero(mask.any(0))
        box = (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1))
        return cls(box, mask[box].copy(), saturation_area)


@dataclass(frozen=True)
class GroundTruth:
    shape: tuple[int, ...]
    defects: list[Defect]

    @classmethod
    def of_regions(cls, mask: np.ndarray, source: object = "a mask") -> "GroundTruth":
        """Each 8-connected region is a defect that saturates at its full area."""
        from scipy import ndimage

        labels, count = ndimage.label(mask, np.ones((3, 3)))
        require(
            count <= MAX_DEFECTS_IN_AN_IMAGE,
            f"{source}: its {count:,} separate regions are over the limit of {MAX_DEFECTS_IN_AN_IMAGE:,}",
        )
        regions = [(box, labels[box] == n) for n, box in enumerate(ndimage.find_objects(labels), 1)]
        return cls(mask.shape, [Defect(box, region, int(region.sum())) for box, region in regions])

    def union(self) -> np.ndarray:
        mask = np.zeros(self.shape, bool)
        for defect in self.defects:
            mask[defect.box] |= defect.mask
        return mask

    @cached_property
    def key(self) -> str:
        return digest(self.shape, *(x for d in self.defects for x in (d.box, d.mask, d.saturation_area)))
