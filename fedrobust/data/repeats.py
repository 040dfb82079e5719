"""Finds photos that nearly repeat each other, as several frames of one part do.

Good parts all look alike, so "nearly" is measured against how much the site's good images usually differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fedrobust.data.images import Photo

_SKETCH = (32, 32)
_NEAR = 0.15  # of the median distance between two of the site's images
_IMAGES_SAMPLED = 500
_AT_ONCE = 256

Sketches = Mapping[Path, np.ndarray]


def sketch(image: Image.Image) -> np.ndarray:
    """A thumbnail that a flickering lamp does not change."""
    values = np.asarray(image.convert("F").resize(_SKETCH, Image.Resampling.BILINEAR)).ravel()
    return (values - values.mean()) / max(values.std(), 1e-3)


def _stack(photos: Sequence[Photo], sketches: Sketches) -> np.ndarray:
    return np.array([sketches[photo.path] for photo in photos], np.float64)


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sqrt((np.square(a).sum(1)[:, None] + np.square(b).sum(1) - 2 * a @ b.T).clip(0))


def _limit(good: Sequence[Photo], sketches: Sketches) -> float:
    if len(good) < 2:
        return 0.0
    typical = _stack(sorted(good, key=lambda photo: photo.sha256)[:_IMAGES_SAMPLED], sketches)
    return _NEAR * float(np.median(_distances(typical, typical)[np.triu_indices(len(typical), 1)]))


def with_repeats(photos: Sequence[Photo], good: Sequence[Photo], sketches: Sketches) -> list[Photo]:
    """With `repeat_of` set. Each joins the first photo that it is near, so that no chain of them forms."""
    unnamed = sorted((photo for photo in photos if not photo.group), key=lambda photo: photo.sha256)
    limit, stack, firsts = _limit(good, sketches), _stack(unnamed, sketches), np.full(len(unnamed), -1)
    for start in range(0, len(unnamed), _AT_ONCE):
        for at, near in enumerate(_distances(stack[start : start + _AT_ONCE], stack) <= limit, start):
            if firsts[at] < 0:
                firsts[near & (firsts < 0)] = firsts[at] = at
    repeats = {unnamed[at]: unnamed[firsts[at]].sha256 for at in np.flatnonzero(np.bincount(firsts)[firsts] > 1)}
    return [replace(photo, repeat_of=repeats.get(photo, "")) for photo in photos]


def near_duplicates(
    photos: Sequence[Photo], others: Sequence[Photo], good: Sequence[Photo], sketches: Sketches
) -> list[tuple[Path, Path]]:
    """Those of `photos` that nearly repeat one of `others`, each with the nearest."""
    if not photos or not others:
        return []
    limit, theirs, pairs = _limit(good, sketches), _stack(others, sketches), []
    for start in range(0, len(photos), _AT_ONCE):
        block = photos[start : start + _AT_ONCE]
        for photo, distances in zip(block, _distances(_stack(block, sketches), theirs), strict=True):
            pairs += [(photo.path, others[distances.argmin()].path)] * bool(distances.min() <= limit)
    return pairs
