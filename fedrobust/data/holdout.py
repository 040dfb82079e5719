"""Holding a site's good images out, for its threshold and its test.

A site's own images and the seed decide, so it draws the same in a simulation and in a deployment.
"""

from collections.abc import Sequence

import numpy as np

from fedrobust.core.hashing import digest
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category

_FOLDS = 5
_PRIVATE_SHARE = 0.25
LEAST_SCORES = 4
_ENOUGH_CLUSTERS = 150

Drawn = tuple[list[int], int]  # a site's images by position, with the held-out ones in front, and how many those are


def _shuffled_clusters(photos: Sequence[Photo], salt: object) -> list[list[Photo]]:
    members: dict[str, list[Photo]] = {}
    for photo in photos:
        members.setdefault(photo.cluster, []).append(photo)
    return sorted(members.values(), key=lambda cluster: digest(salt, min(photo.sha256 for photo in cluster)))


def draw_clusters(photos: Sequence[Photo], count: int, leave: int, salt: object) -> set[Photo]:
    """Whole clusters that come near `count` images, leaving at least `leave` clusters."""
    order = _shuffled_clusters(photos, salt)
    drawn = list[Photo]()
    for left, cluster in zip(range(len(order) - 1, leave - 1, -1), order, strict=False):
        if len(drawn) < count and (len(drawn) + len(cluster) / 2 <= count or (not drawn and left == leave)):
            drawn += cluster
    return set(drawn)


def drawn_by_hash(photo: Photo, share: float, salt: object) -> bool:
    """True for that share of photos. No other photo can change the answer, which privacy needs."""
    return int(digest("side", salt, photo.group or photo.pixels or photo.sha256), 16) < share * 2**256


def held_out_privately(photo: Photo, seed: int) -> bool:
    return photo.calibration or drawn_by_hash(photo, _PRIVATE_SHARE, seed)


def _in_front(photos: Sequence[Photo], order: Sequence[int], chosen: set[Photo]) -> Drawn:
    return sorted(order, key=lambda i: photos[i] not in chosen), len(chosen)


def draw_privately(photos: Sequence[Photo], seed: int) -> Drawn:
    chosen = {photo for photo in photos if held_out_privately(photo, seed)}
    # What the site keeps for itself needs a bank. `PrivateSite` still releases these as held out.
    return _in_front(photos, range(len(photos)), chosen if len(chosen) < len(photos) else set())


def draw(photos: Sequence[Photo], site: Category | None, needed: int, seed: int) -> Drawn:
    """Holds out a fifth.

    `site` is None for one that was dealt its images in a random order. A plant's go by cluster and by content, and up
    to a third of them if the false alarm rate has `needed` more.
    """
    order = list(range(len(photos)))
    count = (len(photos) + 2) // 5
    if site and site.listed:
        most = max(count, min(needed, len(photos) // 3))
        chosen = {photo for photo in photos if photo.calibration} or draw_clusters(photos, most, 1, seed)
    else:
        order = np.random.default_rng(seed).permutation(order).tolist() if site else order
        if not any(photo.group or photo.repeat_of for photo in photos):
            return order, count
        chosen = draw_clusters(photos, count, 1, seed)
    return _in_front(photos, order, chosen)


def folds_of(photos: Sequence[Photo], held_out: Sequence[Photo], seed: int) -> list[list[Photo]]:
    """The held-out images, and then the others in up to five folds, until there are enough. No cluster is parted."""
    apart = {photo.cluster for photo in held_out}
    order = _shuffled_clusters([photo for photo in photos if photo.cluster not in apart], seed)
    if not order:
        return [list(held_out)]
    folds = [[*held_out, *(photo for photo in photos if photo.cluster in apart)]]
    clusters = len(apart)
    for first in range(_FOLDS if len(order) > 1 else 0):
        if clusters < _ENOUGH_CLUSTERS:
            folds.append([photo for cluster in order[first::_FOLDS] for photo in cluster])
            clusters += len(order[first::_FOLDS])
    return [fold for fold in folds if fold]


def all_but(photos: Sequence[Photo], fold: Sequence[Photo]) -> list[Photo]:
    left_out = set(fold)
    return [photo for photo in photos if photo not in left_out]


def can_standardise(photos: Sequence[Photo], held_out: Sequence[Photo]) -> bool:
    return sum(map(len, folds_of(photos, held_out, 0))) >= LEAST_SCORES


def cluster_numbers(photos: Sequence[Photo]) -> np.ndarray:
    """From 0 up, in the order in which they first occur, so that they tell nothing of the clusters' names."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(photo.cluster, len(numbers)) for photo in photos], np.int64)


def count_different(photos: Sequence[Photo]) -> int:
    """Copies and near repeats count once."""
    return len({photo.repeat_of or photo.pixels or photo.sha256 for photo in photos})
