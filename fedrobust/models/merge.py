"""Merging sites' banks with no defence: a union cut to size, or a rule over matched rows."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedrobust.bank.coreset import farthest_first, projection
from fedrobust.bank.search import Search
from fedrobust.models.memory_bank import MemoryBank

_VALUES_AT_ONCE = 2**22
_MOST_LLOYD_STEPS = 20


def spread(rows: np.ndarray, k: int, seed: int, device: str = "cpu") -> np.ndarray:
    """Indices of the `k` rows that cover the rest best, or of all rows if there are no more than that."""
    if len(rows) <= k:
        return np.arange(len(rows))
    return farthest_first(rows @ projection(rows.shape[1], seed), k, device=device)


def thin(rows: np.ndarray, k: int, seed: int, device: str = "cpu") -> np.ndarray:
    return rows[spread(rows, k, seed, device)]


def share_out(total: int, weights: Sequence[float], room: Sequence[int]) -> list[int]:
    """Whole shares of `total` in proportion to `weights`. What a site has no room for goes to the others."""
    shares = np.zeros(len(room), np.int64)
    limits = np.array(room)
    while (left := min(total, int(limits.sum())) - int(shares.sum())) > 0:
        live = np.where(shares < limits, weights, 0.0)
        exact = left * live / live.sum()
        extra = exact.astype(np.int64)
        extra[np.argsort(extra - exact, kind="stable")[: left - extra.sum()]] += 1
        shares = np.minimum(shares + extra, limits)
    return shares.tolist()


def _with_earlier(new: Sequence[np.ndarray], sites: Sequence[int], previous: MemoryBank | None) -> list[np.ndarray]:
    if previous is None:
        return list(new)
    return [np.concatenate([previous.rows[previous.sites == s], rows]) for s, rows in zip(sites, new, strict=True)]


def simple_concatenate(
    banks: Sequence[np.ndarray], *, sites: Sequence[int], bank_size: int, seed: int, device: str = "cpu"
) -> MemoryBank:
    """Pool all rows, then cut them to size farthest-first."""
    pool = MemoryBank.joined(banks, sites)
    return pool.take(spread(pool.rows, bank_size, seed, device))


def federated_coreset(
    banks: Sequence[np.ndarray],
    *,
    sites: Sequence[int],
    latest: Sequence[np.ndarray],
    previous: MemoryBank | None,
    bank_size: int,
    seed: int,
    weighted_by_samples: bool,
    oversample_factor: float,
    device: str = "cpu",
) -> MemoryBank:
    """Draw each site's share of this round's rows, add the last round's bank, and cut to size."""
    weights = np.array([len(bank) if weighted_by_samples else 1 for bank in banks])
    quotas = np.ceil(bank_size * oversample_factor * weights / weights.sum()).astype(int)
    drawn = [thin(rows, quota, seed, device) for rows, quota in zip(latest, quotas, strict=True)]
    return simple_concatenate(
        _with_earlier(drawn, sites, previous), sites=sites, bank_size=bank_size, seed=seed, device=device
    )


def diversity_preserving(
    banks: Sequence[np.ndarray], *, sites: Sequence[int], bank_size: int, seed: int, device: str = "cpu"
) -> MemoryBank:
    """Every site keeps at least `min(100, bank_size // sites)` rows; the rest is shared by size."""
    sizes = [len(bank) for bank in banks]
    least = [min(100, bank_size // len(banks), size) for size in sizes]
    rest = share_out(bank_size - sum(least), sizes, [s - k for s, k in zip(sizes, least, strict=True)])
    return MemoryBank.joined([thin(b, k + r, seed, device) for b, k, r in zip(banks, least, rest, strict=True)], sites)


def kmeans(banks: Sequence[np.ndarray], *, bank_size: int, seed: int, search: Search) -> MemoryBank:
    """The centres of a k-means of all rows, which is how FedDyMem (Chen et al., 2025) merges its sites' banks."""
    rows = np.concatenate(banks, dtype=np.float32)
    centres = rows[np.random.default_rng(seed).permutation(len(rows))[:bank_size]]
    clusters = np.empty(0, np.int64)
    for _ in range(_MOST_LLOYD_STEPS):
        nearest = search.index(centres).nearest(rows, 1)[:, 0]
        if np.array_equal(nearest, clusters):
            break
        clusters = nearest
        sums = np.zeros_like(centres)
        np.add.at(sums, clusters, rows)
        sizes = np.bincount(clusters, minlength=len(centres))[:, None]
        centres = np.where(sizes, sums / sizes.clip(1), centres).astype(np.float32)
    return MemoryBank.of(centres)


def choose_anchors(banks: Sequence[np.ndarray], count: int, seed: int, device: str = "cpu") -> np.ndarray:
    """An equal share from each site: farthest-first over the pool would hand them all to an attacker."""
    shares = share_out(count, [1] * len(banks), [len(bank) for bank in banks])
    return np.concatenate([thin(bank, k, seed, device) for bank, k in zip(banks, shares, strict=True)])


def matched_rows(banks: Sequence[np.ndarray], anchors: np.ndarray, search: Search) -> Iterator[np.ndarray]:
    """`[sites, anchors, d]` stacks of each site's nearest row to each anchor, some anchors at a time."""
    nearest = [search.index(bank).nearest(anchors.astype(np.float32), 1)[:, 0] for bank in banks]
    step = max(1, _VALUES_AT_ONCE // (len(banks) * max(len(banks), anchors.shape[1])))
    for at in range(0, len(anchors), step):
        yield np.stack([bank[rows[at : at + step]] for bank, rows in zip(banks, nearest, strict=True)])


def merge_aligned(
    banks: Sequence[np.ndarray], rule: Callable[[np.ndarray], np.ndarray], size: int, seed: int, search: Search
) -> np.ndarray:
    """Rows have no order, so a vector rule is applied to rows that were first matched across sites."""
    stacks = matched_rows(banks, choose_anchors(banks, size, seed, search.device), search)
    return np.concatenate([rule(stack) for stack in stacks])
