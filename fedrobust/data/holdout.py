"""Holding a site's good images out, and finding frames that leak across the split all the same.

A site's own images and the seed decide, so it draws the same in a simulation and in a deployment.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fedrobust.core.hashing import digest
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category

_SKETCH = (32, 32)
_NEAR = 0.15  # of the median distance between two of the site's images
_IMAGES_SAMPLED = 500
_FOLDS = 5
LEAST_SCORES, _ENOUGH_SCORES = 4, 150


def draw_groups(photos: Sequence[Photo], groups: Mapping[Path, str], count: int, leave: int, salt: object) -> set[Path]:
    """Whole groups that come near `count` images, leaving at least `leave` groups."""
    members: dict[str, list[Photo]] = {}
    for photo in photos:
        members.setdefault(groups[photo.path], []).append(photo)
    order = sorted(members.values(), key=lambda group: digest(salt, min(photo.sha256 for photo in group)))
    drawn: list[Photo] = []
    for left, group in zip(range(len(order) - 1, leave - 1, -1), order, strict=False):
        if len(drawn) < count and (len(drawn) + len(group) / 2 <= count or (not drawn and left == leave)):
            drawn += group
    return {photo.path for photo in drawn}


def draw(photos: Sequence[Photo], site: Category | None, needed: int, seed: int) -> tuple[list[int], int]:
    """A site's images by position, with those for its threshold in front, and how many those are: a fifth.

    `site` is None for one that was dealt its images in a random order. A plant's go by group and by content, and up
    to a third of them if the false alarm rate has `needed` more.
    """
    images, count = len(photos), (len(photos) + 2) // 5
    if not site or not site.groups:
        order = np.random.default_rng(seed).permutation(images).tolist() if site else list(range(images))
        if not any(photo.group for photo in photos):
            return order, count
        chosen = draw_groups(photos, {photo.path: photo.group for photo in photos}, count, 1, seed)
        return sorted(order, key=lambda i: photos[i].path not in chosen), len(chosen)
    chosen = set(site.calibration) or draw_groups(
        site.train, site.groups, max(count, min(needed, images // 3)), 1, seed
    )
    return sorted(range(images), key=lambda i: site.train[i].path not in chosen), len(chosen)


def folds_of(photos: Sequence[Photo], held_out: Sequence[Photo], seed: int) -> list[list[Photo]]:
    """The held-out images, and then whole groups of the others in up to five folds, until there are enough images."""
    members: dict[str, list[Photo]] = {}
    for photo in photos:
        members.setdefault(photo.group or photo.sha256, []).append(photo)
    order = sorted(members.values(), key=lambda group: digest(seed, min(photo.sha256 for photo in group)))
    folds = [list(held_out)]
    for first in range(_FOLDS if len(order) > 1 else 0):
        if sum(map(len, folds)) < _ENOUGH_SCORES:
            folds.append([photo for group in order[first::_FOLDS] for photo in group])
    return [fold for fold in folds if fold]


def can_standardise(photos: Sequence[Photo], held_out: Sequence[Photo]) -> bool:
    return sum(map(len, folds_of(photos, held_out, 0))) >= LEAST_SCORES


def sketch(image: Image.Image) -> np.ndarray:
    """A thumbnail that a flickering lamp does not change."""
    values = np.asarray(image.convert("F").resize(_SKETCH, Image.Resampling.BILINEAR)).ravel()
    return (values - values.mean()) / max(values.std(), 1e-3)


def near_duplicates(site: Category, held_out: Sequence[Photo], kept: Sequence[Photo]) -> list[tuple[Path, Path]]:
    """Held-out images with the other kept image that each nearly repeats.

    Good parts all look alike, so "nearly" is measured against how much this site's images usually differ.
    """
    from scipy.spatial.distance import cdist, pdist

    if not held_out or not kept:
        return []
    typical = np.array([site.sketches[photo.path] for photo in site.train[:_IMAGES_SAMPLED]])
    limit, pairs = _NEAR * np.median(pdist(typical)) if len(typical) > 1 else 0, []
    theirs = np.array([site.sketches[photo.path] for photo in kept])
    paths = np.array([str(photo.path) for photo in kept])
    for photo in held_out:
        distances = np.where(paths == str(photo.path), np.inf, cdist(site.sketches[photo.path][None], theirs)[0])
        pairs += [(photo.path, kept[int(distances.argmin())].path)] * bool(distances.min() <= limit)
    return pairs
