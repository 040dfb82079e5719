"""Images that show nothing, each the size of a real one."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter

from fedrobust.audit.shifts import seeded


def _blobs(image: np.ndarray, rng: Generator) -> np.ndarray:
    field = gaussian_filter(rng.standard_normal(image.shape), max(image.shape) / 20, axes=(0, 1))
    return 255 * (field > 0.5 * field.std())


def _scrambled_phase(image: np.ndarray, rng: Generator) -> np.ndarray:
    turn = np.exp(1j * np.angle(np.fft.fft2(1 + rng.random(image.shape[:2]))))  # leaves the mean colour as it is
    return np.fft.ifft2(np.fft.fft2(image, axes=(0, 1)) * turn[..., None], axes=(0, 1)).real


_KINDS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "noise": lambda image, rng: rng.integers(0, 256, image.shape),
    "blobs": _blobs,
    "shuffled pixels": lambda image, rng: rng.permutation(image.reshape(-1, 3)).reshape(image.shape),
    "scrambled phase": _scrambled_phase,
}


def unrecognisable(images: list[np.ndarray], seed: int) -> dict[str, list[np.ndarray]]:
    return {
        name: [np.rint(make(image, seeded(image, name, seed))).clip(0, 255).astype(np.uint8) for image in images]
        for name, make in _KINDS.items()
    }
