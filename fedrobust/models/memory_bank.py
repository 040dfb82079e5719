"""A memory bank, and how it scores patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import index
from typing import TYPE_CHECKING, Any

import numpy as np

from fedrobust.bank.search import Search, clip_rows
from fedrobust.bank.site_index import BatchedSiteIndex
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.models.base import NO_SITE, Arrays, Scorer
from fedrobust.models.own_bank import DistanceModel

if TYPE_CHECKING:
    from torch import nn

MISFIT = "the model does not fit its backbone's features"
# A bare quorum decides a patch only where it is clearly nearer than the median site. docs/robustness.md says why.
# Stored models are scored with this, so changing it takes a new format version.
_QUORUM_WEIGHT = 1.4
_SITES_SEARCHED_APART = 32


@dataclass(frozen=True, eq=False)
class MemoryBank(DistanceModel):
    """A patch scores its distance to the nearest row, or its mean distance to the `neighbors` nearest.

    Attributes:
        rows: `[n, d]` float32.
        sites: The site that each row came from, or -1 where a row blends several.
        quorum: If set, each site's rows are searched apart, and a patch scores its distance to the
            (quorum + 1)-th nearest site.
        consensus: With `quorum`, a higher rank among the sites, which decides unless the quorum is clearly nearer.
        matrix: A linear map applied to patches before the search; `rows` are in its output space.
        clip: A length that patches are clipped to before the search.
    """

    rows: np.ndarray
    sites: np.ndarray
    quorum: int | None = None
    neighbors: int = 1
    matrix: np.ndarray | None = None
    clip: float | None = None
    consensus: int | None = None
    _shift: int = 0

    def __post_init__(self) -> None:
        require(
            self.rows.ndim == 2 and self.rows.size and np.isfinite(self.rows).all(),
            "a bank needs at least one row, and finite values",
        )
        require(self.sites.shape == (len(self.rows),), "a bank needs one site number for each row")
        require(
            self.matrix is None or (self.matrix.shape[1:] == self.rows.shape[1:] and np.isfinite(self.matrix).all()),
            "a bank's linear map must be finite and give rows of the bank's width",
        )
        require(
            min(self.quorum or 0, self.consensus or 0, self.neighbors - 1) >= 0
            and (self.clip is None or 0 < self.clip < math.inf),
            "a bank's quorum and consensus must be 0 or more, its neighbors 1 or more, and its clip above 0",
        )
        require(
            self.quorum is None or len(np.unique(self.sites)) > self.quorum,
            f"scoring with a quorum of {self.quorum} needs the rows of more sites than that",
        )

    @classmethod
    def of(cls, rows: np.ndarray, site: int = NO_SITE, neighbors: int = 1) -> "MemoryBank":
        return cls(np.asarray(rows, np.float32), np.full(len(rows), site, np.int64), neighbors=neighbors)

    @classmethod
    def joined(cls, banks: Sequence[np.ndarray], sites: Sequence[int]) -> "MemoryBank":
        origins = np.repeat(np.array(sites, np.int64), [len(bank) for bank in banks])
        return cls(np.concatenate(banks, dtype=np.float32), origins)

    @cached_property
    def key(self) -> str:
        groups = None if self.quorum is None else self.sites
        return digest(
            self.rows, groups, self.quorum, self.neighbors, self.matrix, self.clip, self.consensus, self._shift
        )

    def dump(self) -> Arrays:
        fields = {name: getattr(self, name) for name in ("sites", "quorum", "consensus", "neighbors", "matrix", "clip")}
        return {"bank": self.rows} | {name: np.asarray(value) for name, value in fields.items() if value is not None}

    @classmethod
    def load(cls, arrays: Arrays) -> "MemoryBank":
        ranks: Any = {n: index(arrays[n].item()) for n in ("quorum", "consensus", "neighbors") if n in arrays}
        clip = float(arrays["clip"].item()) if "clip" in arrays else None
        return cls(arrays["bank"].astype(np.float32, casting="same_kind"), arrays["sites"], clip=clip, **ranks)

    def take(self, kept: np.ndarray) -> "MemoryBank":
        return replace(self, rows=self.rows[kept], sites=self.sites[kept])

    def with_rows(self, rows: np.ndarray, site: int) -> "MemoryBank":
        """The bank with these rows in place of that site's."""
        kept = self.sites != site
        sites = np.concatenate([self.sites[kept], np.full(len(rows), site)])
        return replace(self, rows=np.concatenate([self.rows[kept], rows]), sites=sites)

    def transform(self, patches: np.ndarray) -> np.ndarray:
        require(patches.shape[-1] == (self.rows.shape[1] if self.matrix is None else len(self.matrix)), MISFIT)
        patches = patches if self.clip is None else clip_rows(patches, self.clip)
        return patches if self.matrix is None else patches @ self.matrix

    def own_bank(self, rows: np.ndarray, site: int = NO_SITE) -> "MemoryBank":
        require(rows.shape[1:] == self.rows.shape[1:], "the own bank and the shared one differ in width")
        return MemoryBank(rows, np.full(len(rows), site, np.int64), None, self.neighbors, self.matrix, self.clip)

    def shifted(self, places: int) -> "MemoryBank":
        """Replacing k sites moves each order statistic by at most k places, so -k and k bound every score."""
        return replace(self, _shift=places)

    @cached_property
    def by_site(self) -> list["MemoryBank"]:
        """The banks whose distances `combine` takes."""
        if self.quorum is None:
            return [self]
        order = np.argsort(self.sites, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(self.sites[order])) + 1)
        return [MemoryBank(self.rows[i], self.sites[i], None, self.neighbors, self.matrix, self.clip) for i in groups]

    @cached_property
    def _batched(self) -> bool:
        return self.quorum is not None and self.neighbors == 1 and len(np.unique(self.sites)) > _SITES_SEARCHED_APART

    @property
    def parts(self) -> list["MemoryBank"]:
        return [self] if self._batched else self.by_site

    def from_parts(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        return scores[0] if self._batched else self.combine(np.sort(scores, 0))

    def combine(self, distances: Any) -> Any:
        """Scores from the distances to the sites, sorted along the first axis. An absent site is infinitely far.

        Takes arrays or tensors.
        """

        def ranked(rank: int) -> Any:
            if 0 <= rank + self._shift < len(distances):
                return distances[rank + self._shift]
            return distances[0] * 0 + (0 if rank + self._shift < 0 else np.inf)

        vouched = ranked(self.quorum or 0)
        return vouched if self.consensus is None else ranked(self.consensus).clip(max=_QUORUM_WEIGHT * vouched)

    def module(self) -> "nn.Module":
        from fedrobust.models.modules import Nearest

        return Nearest([part.rows for part in self.by_site], self.combine, self.neighbors, self.clip, self.matrix)

    def scorer(self, search: Search) -> Scorer:
        """A function from patches `[..., d]` to scores `[...]`."""
        indexes = (
            [] if self._batched else [(search.index(p.rows), min(self.neighbors, len(p.rows))) for p in self.by_site]
        )
        batch = BatchedSiteIndex(self.rows, self.sites) if self._batched else None

        def score(patches: np.ndarray) -> np.ndarray:
            queries = self.transform(patches.reshape(-1, patches.shape[-1]))
            if batch:
                scores = np.concatenate([self.combine(ranking) for ranking in batch.rankings(queries)])
            else:
                scores = self.combine(np.sort([each.distances(queries, k) for each, k in indexes], 0))
            return scores.reshape(patches.shape[:-1])

        return score
