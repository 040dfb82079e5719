"""Distances to the banks of very many sites, in one matrix product where a search of each would be slow."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedrobust.bank.search import row_distances

_ENTRIES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Ranking:
    """Reads like the sorted `[sites, patches]` distances, but works out only the ranks that are asked for."""

    patches: np.ndarray
    rows: np.ndarray  # [sites, share, d]
    squared: np.ndarray  # [patches, sites, share], less the patch's own squared length
    by_site: np.ndarray  # [patches, sites], the least of each share

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rank: int) -> np.ndarray:
        site = np.argpartition(self.by_site, rank, 1)[:, rank]
        return row_distances(self.patches, self.rows[site, self.squared[np.arange(len(site)), site].argmin(1)])


class BatchedSiteIndex:
    def __init__(self, rows: np.ndarray, sites: np.ndarray) -> None:
        """Banks are padded to one length with repeats, which changes no distance. No step loops over the sites."""
        order = np.argsort(sites, kind="stable")
        _, starts, sizes = np.unique(sites[order], return_index=True, return_counts=True)
        self._rows = rows[order.take(starts[:, None] + np.arange(int(sizes.max())) % sizes[:, None])]
        self._flat = self._rows.transpose(1, 0, 2).reshape(-1, self._rows.shape[2])
        self._norms = np.einsum("ij,ij->i", self._flat, self._flat)

    def rankings(self, patches: np.ndarray) -> Iterator[Ranking]:
        """For some patches at a time."""
        step = max(16, _ENTRIES_AT_ONCE // len(self._flat))
        for at in range(0, len(patches), step):
            some = patches[at : at + step]
            squared = (-2 * some @ self._flat.T + self._norms).reshape(len(some), -1, len(self._rows))
            yield Ranking(some, self._rows, squared.transpose(0, 2, 1), squared.min(1))
