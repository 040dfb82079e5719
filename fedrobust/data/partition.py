"""Which site gets which training images. Every function returns image indices by site number."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedrobust.data.images import CameraProfile

Partition = dict[int, list[int]]


def _dealt(indices: np.ndarray, sites: Sequence[int]) -> Partition:
    return {site: part.tolist() for site, part in zip(sites, np.array_split(indices, len(sites)), strict=True)}


def iid(images: int, sites: int, rng: np.random.Generator) -> Partition:
    return _dealt(rng.permutation(images), range(sites))


def by_group(groups: Sequence[str], sites: int, rng: np.random.Generator) -> Partition:
    """Whole groups, dealt at random."""
    owners = np.unique(groups, return_inverse=True)[1]
    dealt = iid(owners.max() + 1, sites, rng)
    return {site: rng.permutation(np.flatnonzero(np.isin(owners, own))).tolist() for site, own in dealt.items()}


def by_quantity(images: int, sites: int, alpha: float, rng: np.random.Generator) -> Partition:
    """Dirichlet sizes, after one image for each site. A smaller `alpha` is more uneven."""
    sizes = 1 + rng.multinomial(images - sites, rng.dirichlet([alpha] * sites))
    return dict(enumerate(part.tolist() for part in np.split(rng.permutation(images), sizes.cumsum()[:-1])))


def by_category(
    images: int, category: str, assignments: Mapping[int, Sequence[str]], qc_ratio: float, rng: np.random.Generator
) -> Partition:
    """Sites assigned `all` draw their sample first, and the category's own sites split the rest."""
    left = rng.permutation(images)
    partition = {}
    sample = max(1, math.floor(round(images * qc_ratio, 9)))
    for site in sorted(site for site, names in assignments.items() if "all" in names):
        partition[site] = left[:sample].tolist()
        left = left[sample:]
    owners = sorted(site for site, names in assignments.items() if category in names and "all" not in names)
    if owners:
        partition |= _dealt(left, owners)
    return {site: indices for site, indices in sorted(partition.items()) if indices}


def by_variant(variants: Sequence[int], sites: int, holders: int, rng: np.random.Generator) -> Partition:
    """Each variant's images go to `holders` of the sites, which are spaced evenly round a shuffled ring."""
    ring = rng.permutation(sites)
    kinds = max(variants) + 1
    partition: Partition = {site: [] for site in range(sites)}
    for variant in range(kinds):
        owners = np.roll(ring, -(variant * sites // kinds))[:holders].tolist()
        for site, indices in _dealt(rng.permutation(np.flatnonzero(np.equal(variants, variant))), owners).items():
            partition[site] += indices
    return {site: rng.permutation(indices).tolist() for site, indices in partition.items() if indices}


def camera_profile(site: int) -> CameraProfile:
    """In turn a brighter, a blurred, a noisy and a darker camera, each at three strengths in rotation."""
    strength = (1.0, 0.5, 1.5)[site // 4 % 3]
    return (
        CameraProfile(gamma=0.6**strength),
        CameraProfile(blur=0.005 * strength),
        CameraProfile(noise=10 * strength),
        CameraProfile(gamma=1.5**strength),
    )[site % 4]


def sampled(sites: Sequence[int], share: float, rounds: int, seed: int) -> list[list[int]]:
    """Each round's sites. They take turns in a shuffled order, so none is asked twice before all have been once."""
    order = np.random.default_rng([seed, 2]).permutation(sites)
    count = max(1, round(share * len(sites)))
    return [sorted(order.take(range(n * count, (n + 1) * count), mode="wrap").tolist()) for n in range(rounds)]
