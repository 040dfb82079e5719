"""Plain measures of a picture, which a lamp, a lens or a sensor changes and a small defect does not."""

import numpy as np
from PIL import Image

from fedrobust.data.ignore import at_size

# Stored models hold these measures of their training images, so changing one takes a new format version.
MEASURES = ("brightness", "contrast", "sharpness across", "sharpness down", "noise", "structure")
BRIGHTNESS, CONTRAST, ACROSS, DOWN, NOISE, STRUCTURE = range(len(MEASURES))
_LINES = 128
_BLOCKS = 32
_EDGES = 0.01  # of the pixels
_SMOOTH = 0.75  # of the pixels, whose second differences are taken for noise
_NOISE_SCALE = 1.26  # the mean of those, for white noise of one grey level
_LEAST = 0.05  # grey levels, so that every measure has a logarithm


def _lines(pixels: np.ndarray, ignored: np.ndarray | None) -> np.ndarray:
    """Evenly spaced rows at full resolution, each of one colour in turn. Ignored pixels are NaN."""
    rows = np.arange(0, len(pixels), max(1, len(pixels) // _LINES))
    lines = pixels[rows, :, np.arange(len(rows)) % 3].astype(np.float32)
    return lines if ignored is None else np.where(ignored[rows], np.float32("nan"), lines)


def _sizes(*values: np.ndarray) -> np.ndarray:
    """In rising order."""
    found = np.sort(np.abs(np.concatenate([each[np.isfinite(each)] for each in values])))
    return found if len(found) else np.zeros(1)


def _lowest(ordered: np.ndarray, share: float) -> float:
    return max(float(ordered[: max(1, int(share * len(ordered)))].mean()), _LEAST)


def _curvature(lines: np.ndarray, step: int) -> np.ndarray:
    return lines[:, 2 * step :] - 2 * lines[:, step:-step] + lines[:, : -2 * step]


def _structure(picture: Image.Image, ignore: np.ndarray | None) -> float:
    """The deviation between blocks, in grey levels. Noise averages out within them."""
    size = min(_BLOCKS, picture.width), min(_BLOCKS, picture.height)
    blocks = np.asarray(picture.resize(size, Image.Resampling.BOX), np.float32)
    if ignore is not None:
        clear = np.asarray(Image.fromarray(ignore).convert("F").resize(size, Image.Resampling.BOX)) == 0
        blocks = blocks[clear][None] if clear.sum() > 1 else blocks
    return max(float(blocks.std((0, 1)).max()), _LEAST)


def measure(picture: Image.Image, ignore: np.ndarray | None) -> np.ndarray:
    """The logarithms of `MEASURES`, for an RGB picture.

    Brightness is the mean of the brightest quarter of the pixels, and contrast its lead over the darkest quarter.
    Sharpness is the second difference over one pixel against that over two, at the strongest edges. Noise is the mean
    of the smaller second differences, in grey levels.
    """
    pixels = np.asarray(picture)
    ignored = None if ignore is None else at_size(ignore, picture.size)
    both = _lines(pixels, ignored), _lines(pixels.swapaxes(0, 1), None if ignored is None else ignored.T)
    levels = _sizes(*both)
    fine = [_sizes(_curvature(lines, 1)) for lines in both]
    bright = _lowest(levels[::-1], 0.25)
    dark = _lowest(levels, 0.25)
    sharpness = [
        _lowest(near[::-1], _EDGES) / _lowest(_sizes(_curvature(lines, 2))[::-1], _EDGES)
        for near, lines in zip(fine, both, strict=True)
    ]
    noise = np.mean([_lowest(near, _SMOOTH) for near in fine]) / _NOISE_SCALE
    return np.log([bright, max(bright - dark, _LEAST) / bright, *sharpness, noise, _structure(picture, ignore)])
