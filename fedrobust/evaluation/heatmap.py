"""From patch scores to an anomaly map at the image's own size."""

from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from fedrobust.data.ignore import at_size, watched_patches

_SMOOTHING = 4  # PatchCore's Gaussian, in pixels of the network's input
_MOST_OPAQUE = 0.75


def _bilinear(source: int, target: int) -> np.ndarray:
    centres = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
    return (1 - np.abs(centres[:, None] - np.arange(source))).clip(0)


@lru_cache(maxsize=64)
def map_axis(patches: int, network: int, image: int) -> np.ndarray:
    """Enlarging to the network's input, smoothing there, and resizing to the image, as one matrix."""
    reach = 4 * _SMOOTHING
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / _SMOOTHING) ** 2)
    enlarged = np.pad(_bilinear(patches, network), ((reach, reach), (0, 0)), "symmetric")
    smoothed = np.apply_along_axis(np.convolve, 0, enlarged, kernel / kernel.sum(), "valid")
    return (_bilinear(network, image) @ smoothed).astype(np.float32)


def heat_map(
    grid: np.ndarray, input_size: tuple[int, int], image_size: tuple[int, int], ignore: np.ndarray | None = None
) -> np.ndarray:
    """Distances are kept as they are, so all maps of a model share one scale. Sizes are (width, height)."""
    down = map_axis(grid.shape[0], input_size[1], image_size[1])
    across = map_axis(grid.shape[1], input_size[0], image_size[0])
    if ignore is None:
        return down @ grid @ across.T
    return (down @ (grid * watched_patches(ignore, grid.shape)) @ across.T) * ~at_size(ignore, image_size)


def lifted(heat: Any, peak: Any, score: Any) -> Any:
    """The map with its `peak` raised to the image's `score`, and its background nearly as it was. Takes tensors too."""
    return heat + (score - peak) * ((heat / peak.clip(min=1e-30)) ** 2) ** 2  # much faster than a power of 4


def painted(picture: Image.Image, heat: np.ndarray, low: float, high: float) -> Image.Image:
    """The picture under its heat map: clear up to `low`, then yellow, and red at `high`."""
    resized = np.asarray(Image.fromarray(heat.astype(np.float32)).resize(picture.size, Image.Resampling.BILINEAR))
    strength = ((resized - low) / max(high - low, 1e-30)).clip(0, 1)
    colours = np.dstack([np.ones_like(strength), (2 - 2 * strength).clip(0, 1), np.zeros_like(strength)])
    opacity = _MOST_OPAQUE * (2 * strength - 0.4).clip(0, 1)
    colour_layer, opacity_layer = (Image.fromarray((255 * layer).astype(np.uint8)) for layer in (colours, opacity))
    return Image.composite(colour_layer, picture.convert("RGB"), opacity_layer)
