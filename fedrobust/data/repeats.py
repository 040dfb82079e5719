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
_AXES = 16
_ROUNDING = 1e-6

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


class _Neighbours:
    """Finds the sketches within a distance, in a time that grows little faster than their number.

    A tree on their main axes gives the candidates, since no two are nearer in full than along those axes.
    """

    def __init__(self, stack: np.ndarray, limit: float) -> None:
        from scipy.spatial import KDTree

        sample = stack[:_IMAGES_SAMPLED]
        self._axes = np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][:_AXES].T
        self._stack = stack
        self._limit = limit
        self._tree = KDTree(stack @ self._axes)

    def of(self, sketch: np.ndarray) -> np.ndarray:
        """Their positions, the nearest first."""
        candidates = np.array(self._tree.query_ball_point(sketch @ self._axes, self._limit + _ROUNDING), int)
        distances = np.linalg.norm(self._stack[candidates] - sketch, axis=1)
        order = np.argsort(distances, kind="stable")
        return candidates[order][distances[order] <= self._limit]


def with_repeats(photos: Sequence[Photo], good: Sequence[Photo], sketches: Sketches) -> list[Photo]:
    """The photos with `repeat_of` set. Each joins the first photo that it is near, so that no chain of them forms."""
    unnamed = sorted((photo for photo in photos if not photo.group), key=lambda photo: photo.sha256)
    if not unnamed:
        return list(photos)
    stack = _stack(unnamed, sketches)
    neighbours = _Neighbours(stack, _limit(good, sketches))
    firsts = np.full(len(unnamed), -1)
    for at in range(len(unnamed)):
        if firsts[at] < 0:
            near = neighbours.of(stack[at])
            firsts[near[firsts[near] < 0]] = at
    repeats = {unnamed[at]: unnamed[firsts[at]].sha256 for at in np.flatnonzero(np.bincount(firsts)[firsts] > 1)}
    return [replace(photo, repeat_of=repeats.get(photo, "")) for photo in photos]


def near_duplicates(
    photos: Sequence[Photo], others: Sequence[Photo], good: Sequence[Photo], sketches: Sketches
) -> list[tuple[Path, Path]]:
    """Those of `photos` that nearly repeat one of `others`, each with the nearest."""
    if not photos or not others:
        return []
    neighbours = _Neighbours(_stack(others, sketches), _limit(good, sketches))
    near = {photo.path: neighbours.of(sketches[photo.path]) for photo in photos}
    return [(path, others[found[0]].path) for path, found in near.items() if len(found)]
