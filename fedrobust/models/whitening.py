"""Whitening of patch features."""

import numpy as np

_SHRINKAGE = 0.1  # of the mean eigenvalue


def zca(covariance: np.ndarray) -> np.ndarray:
    """Symmetric whitening, which keeps the features' axes, so that a direction means the same at unlike sites."""
    values, vectors = np.linalg.eigh(covariance)
    values = values.clip(0)
    floor = _SHRINKAGE * values.mean() or 1
    return (vectors / np.sqrt(values + floor)) @ vectors.T
