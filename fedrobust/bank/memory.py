"""A memory bank, and how it scores patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedrobust.bank.crowd import Crowd
from fedrobust.bank.search import Search, row_distances
from fedrobust.errors import require
from fedrobust.hashing import digest

NO_SITE = -1
# A narrower witness decides a patch only where it is clearly nearer than a broader one: a site's own bank
# against the shared one, and a bare quorum against the median site. docs/robustness.md says how these were
# chosen. Stored models are scored with them, so changing either takes a new format version.
_OWN_WEIGHT = 1.2
_QUORUM_WEIGHT = 1.4
_SITES_SEARCHED_APART = 32
Scorer = Callable[[np.ndarray], np.ndarray]


def clip_rows(rows: np.ndarray, norm: float) -> np.ndarray:
    """Each row scaled by `min(1, norm / its length)`."""
    return rows * (norm / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), norm))


class OwnMeanPatch:
    """The floor that a model must beat: with no training data, a patch scores its distance to its image's mean."""

    key, quorum, rows = "own mean patch", None, ()

    def from_parts(self, distances: np.ndarray) -> np.ndarray:
        return distances[0]

    @property
    def parts(self) -> list["OwnMeanPatch"]:
        return [self]

    def scorer(self, search: Search) -> Scorer:
        """Takes `[..., patches of one image, d]`."""
        return lambda patches: row_distances(patches, patches.mean(-2, keepdims=True))


def with_own(shared: Any, own: Any) -> Any:
    """A site's patch scores when it keeps its own bank beside the shared one. Takes arrays or tensors."""
    return shared.clip(max=_OWN_WEIGHT * own)


@dataclass(frozen=True, eq=False)
class MemoryBank:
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
        """Equal for banks that give equal scores."""
        groups = None if self.quorum is None else self.sites
        return digest(
            self.rows, groups, self.quorum, self.neighbors, self.matrix, self.clip, self.consensus, self._shift
        )

    @property
    def input_dim(self) -> int:
        return self.rows.shape[1] if self.matrix is None else len(self.matrix)

    @property
    def private(self) -> bool:
        """Only a private run gives a bank a linear map or a clip."""
        return self.matrix is not None or self.clip is not None

    def take(self, index: np.ndarray) -> "MemoryBank":
        return replace(self, rows=self.rows[index], sites=self.sites[index])

    def transform(self, patches: np.ndarray) -> np.ndarray:
        patches = patches if self.clip is None else clip_rows(patches, self.clip)
        return patches if self.matrix is None else patches @ self.matrix

    def beside(self, rows: np.ndarray, site: int) -> "MemoryBank":
        """A site's own rows as a bank whose distances are on this bank's scale."""
        sites = np.full(len(rows), site, np.int64)
        return replace(self, rows=self.transform(rows), sites=sites, quorum=None, consensus=None)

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
    def _crowded(self) -> bool:
        return self.quorum is not None and self.neighbors == 1 and len(np.unique(self.sites)) > _SITES_SEARCHED_APART

    @property
    def parts(self) -> list["MemoryBank"]:
        """The banks whose scores are worth keeping apart, since other merges of the same sites share them."""
        return [self] if self._crowded else self.by_site

    def from_parts(self, distances: np.ndarray) -> np.ndarray:
        return distances[0] if self._crowded else self.combine(distances)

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

    def scorer(self, search: Search) -> Scorer:
        """A function from patches `[..., d]` to scores `[...]`."""
        indexes = (
            [] if self._crowded else [(search.index(p.rows), min(self.neighbors, len(p.rows))) for p in self.by_site]
        )
        crowd = Crowd(self.rows, self.sites) if self._crowded else None

        def score(patches: np.ndarray) -> np.ndarray:
            queries = self.transform(patches.reshape(-1, patches.shape[-1]))
            if crowd:
                scores = np.concatenate([self.combine(ranking) for ranking in crowd.rankings(queries)])
            else:
                scores = self.combine(np.sort([index.distances(queries, k) for index, k in indexes], 0))
            return scores.reshape(patches.shape[:-1])

        return score
