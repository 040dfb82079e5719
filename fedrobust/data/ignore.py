"""An ignore mask: a boolean array, true where the camera sees background. It is stretched to each image."""

import numpy as np
from PIL import Image

BLANK = 118  # the grey that the background is painted, near the mean of the backbones' training images


def at_size(ignore: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(ignore).resize(size, Image.Resampling.NEAREST))


def blanked(image: Image.Image, ignore: np.ndarray | None) -> Image.Image:
    """Painted over before the backbone sees it, so that nothing there can reach a patch that counts."""
    if ignore is None:
        return image
    return Image.composite(
        Image.new("RGB", image.size, (BLANK,) * 3), image, Image.fromarray(at_size(ignore, image.size))
    )


def watched_patches(ignore: np.ndarray | None, grid: tuple[int, ...]) -> np.ndarray:
    """`[h, w]`: the patches that hold any pixel which is not ignored."""
    if ignore is None:
        return np.ones(grid[:2], bool)
    return np.asarray(Image.fromarray(~ignore).convert("F").resize((grid[1], grid[0]), Image.Resampling.BOX)) > 0
