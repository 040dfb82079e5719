"""What a private site releases: sums to which each image or group adds a vector of length at most 1."""

from collections.abc import Iterable

import numpy as np


def clipped(vector: np.ndarray) -> np.ndarray:
    """At length 1 or less. This alone bounds an image's influence, whatever the image, the kind or the model sent."""
    vector = vector.astype(np.float64, casting="safe")
    with np.errstate(all="ignore"):
        length = np.linalg.norm(vector)
    return vector / max(1.0, float(length)) if np.isfinite(length) else np.zeros(vector.shape)


def bounded(vectors: Iterable[np.ndarray]) -> np.ndarray:
    """What one image, or the images of one group, add to a sum."""
    return clipped(np.asarray(sum(map(clipped, vectors))))
