"""From patch scores to an anomaly map at the image's own size."""

from functools import lru_cache

import numpy as np
from scipy.ndimage import gaussian_filter1d

_SMOOTHING = 4  # PatchCore's Gaussian, in pixels of the network's input


def _bilinear(source: int, target: int) -> np.ndarray:
    centres = ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
    return (1 - np.abs(centres[:, None] - np.arange(source))).clip(0)


@lru_cache(maxsize=64)
def _axis(patches: int, network: int, image: int) -> np.ndarray:
    """Enlarging to the network's input, smoothing there, and resizing to the image, as one matrix."""
    smoothed = gaussian_filter1d(_bilinear(patches, network), _SMOOTHING, axis=0)
    return (_bilinear(network, image) @ smoothed).astype(np.float32)


def heat_map(grid: np.ndarray, input_size: tuple[int, int], image_size: tuple[int, int]) -> np.ndarray:
    """Distances are kept as they are, so all maps of a model share one scale. Sizes are (width, height)."""
    down = _axis(grid.shape[0], input_size[1], image_size[1])
    across = _axis(grid.shape[1], input_size[0], image_size[0])
    return down @ grid @ across.T
