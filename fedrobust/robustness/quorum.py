"""Defences made for banks: a patch is normal only if more sites vouch for it than can be lying."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrobust.bank.search import Search, nearest_distances
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.merge import simple_concatenate, thin

PANEL_SITES = 24
_PANEL_ROWS = 1024
_DISTANCES_AT_ONCE = 2**25


def liars_withstood(sites: int, asked: int | None = None) -> int:
    """f: the number asked for, or else just under a third of the sites."""
    return (sites - 1) // 3 if asked is None else asked


def support(
    queries: Sequence[np.ndarray],
    banks: Sequence[np.ndarray],
    f: int,
    seed: int,
    search: Search,
    most_sites: int | None = None,
) -> list[np.ndarray]:
    """For each row of `queries[i]`, its distance to the f-th nearest bank other than `banks[i]`.

    Past `most_sites` a seeded panel stands in for all, with f in proportion, and the result is only an estimate.
    """
    n = len(banks)
    panel = np.sort(np.random.default_rng(seed).permutation(n)[:most_sites])
    rank = min(max(1, math.ceil(f * len(panel) / n)), len(panel) - 1) - 1
    pool = MemoryBank.joined(queries, range(n))
    found = []
    thinned = [thin(banks[j], _PANEL_ROWS, seed, search.device) for j in panel]
    step = _DISTANCES_AT_ONCE // len(panel)
    for at in range(0, len(pool.rows), step):
        distances = np.array([nearest_distances(pool.rows[at : at + step], rows, search) for rows in thinned])
        distances[panel[:, None] == pool.sites[at : at + step]] = np.inf
        found.append(np.partition(distances, rank, 0)[rank].copy())
    return np.split(np.concatenate(found), np.cumsum([len(rows) for rows in queries])[:-1])


def quorum_radius(supports: Sequence[np.ndarray]) -> float:
    """The median, over sites, of each site's 90th percentile."""
    return float(np.median([np.quantile(values, 0.9) for values in supports]))


def offered_rows(banks: Sequence[np.ndarray], bank_size: int, seed: int) -> list[np.ndarray]:
    """The rows that `quorum` judges: twice an equal share of the bank from each site."""
    return [thin(bank, math.ceil(2 * bank_size / len(banks)), seed) for bank in banks]


def quorum(
    banks: Sequence[np.ndarray], *, sites: Sequence[int], f: int, bank_size: int, seed: int, search: Search
) -> MemoryBank:
    """The union of the rows that f other sites have something close to."""
    offered = offered_rows(banks, bank_size, seed)
    supports = support(offered, banks, f, seed, search)
    radius = quorum_radius(supports)
    kept = [rows[values <= radius] for rows, values in zip(offered, supports, strict=True)]
    return simple_concatenate(kept, sites=sites, bank_size=bank_size, seed=seed, device=search.device)


def quorum_scoring(
    banks: Sequence[np.ndarray],
    *,
    sites: Sequence[int],
    f: int,
    enrolled: int,
    bank_size: int,
    seed: int,
    device: str = "cpu",
) -> MemoryBank:
    """Banks are kept apart, and a patch scores its distance to the (f + 1)-th nearest.

    Each site's share follows from the number enrolled, not the number that answered: the certificate
    needs a site's rows to depend on nothing that another site does.
    """
    shares = [thin(bank, max(1, bank_size // enrolled), seed, device) for bank in banks]
    return replace(MemoryBank.joined(shares, sites), quorum=f)


def robust(
    banks: Sequence[np.ndarray],
    *,
    sites: Sequence[int],
    f: int,
    enrolled: int,
    bank_size: int,
    seed: int,
    device: str = "cpu",
) -> MemoryBank:
    """Quorum scoring in which the median site decides, unless f + 1 sites are clearly nearer.

    f planters and one honest site with a defect-like patch make a quorum, but a poor one. A good variant that
    f + 1 sites have seen is much nearer to them than to the rest.
    """
    bank = quorum_scoring(banks, sites=sites, f=f, enrolled=enrolled, bank_size=bank_size, seed=seed, device=device)
    return replace(bank, consensus=max(f, enrolled // 2))
