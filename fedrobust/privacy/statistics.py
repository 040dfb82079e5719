"""What a private site releases: sums to which each image adds a vector of length at most 1, with noise."""

import numpy as np

from fedrobust.privacy.gaussian import secret_noise


def clipped(vector: np.ndarray) -> np.ndarray:
    """At length 1 or less. This alone bounds an image's influence, whatever the image, the kind or the model sent."""
    vector = vector.astype(np.float64, casting="safe")
    with np.errstate(all="ignore"):
        length = np.linalg.norm(vector)
    return vector / max(1.0, float(length)) if np.isfinite(length) else np.zeros(vector.shape)


def with_noise(exact: np.ndarray, std: float) -> np.ndarray:
    return exact.astype(np.float64, casting="safe") + std * secret_noise(exact.shape)
