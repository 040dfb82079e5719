"""Updates that are rows of a memory bank."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from fedrobust.core.errors import require
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.privacy import DPConfig, EmbeddingSanitizer
from fedrobust.robustness.defences import lowered_f, merge_banks, traceable_rule
from fedrobust.updates.aggregator import Aggregator
from fedrobust.updates.base import Collector, Round, UpdateShape
from fedrobust.updates.checks import claimed_images, finite_floats
from fedrobust.updates.messages import ROWS, Replies, Request, SecureSum, Update

_MAX_FEATURES = 8192


@dataclass(frozen=True)
class Rows(Round):
    """A round in which each site sends rows `[n, width]`. `aggregate` is given them merged, as a `MemoryBank`.

    Attributes:
        traceable: Each merged row must be known to be one site's, so no rule may blend them.
    """

    traceable: bool = False
    name = ROWS
    share = 1.0

    def collector(self, aggregator: Aggregator) -> "RowCollector":
        return RowCollector(aggregator, self.traceable)

    @property
    def stands_alone(self) -> bool:
        return True


class RowCollector(Collector):
    """Keeps each site's rows over all rounds. Where no width is known beforehand, most sites decide it."""

    def __init__(self, aggregator: Aggregator, traceable: bool) -> None:
        super().__init__(aggregator)
        self.bank: MemoryBank | None = None
        self._traceable = traceable
        self._previous_bank: MemoryBank | None = None
        self._latest: dict[int, np.ndarray] = {}
        self._width = 0

    def needs_shared(self, site: int) -> bool:
        """A site's first turn, and every private one, starts from no shared bank."""
        return site in self.uploads and not self.aggregator.guarantee

    def most_values(self, shape: UpdateShape) -> int:
        return self.aggregator.rule.max_rows * (self._width or shape[-1] or _MAX_FEATURES)

    def receive(self, request: Request, shape: UpdateShape, asked: list[int], replies: Replies) -> None:
        assert not isinstance(replies, SecureSum)
        roster = self.aggregator.roster
        accepted = roster.accept(asked, replies, self._checked)
        self._width = self._width or shape[-1] or statistics.mode(rows.shape[1] for rows in accepted.values())
        self._previous_bank = self.bank
        self._latest = {}
        for site, rows in accepted.items():
            if rows.shape[1] != self._width:
                roster.drop(site, f"sent rows of {rows.shape[1]} features, not {self._width}")
                continue
            self._latest[site] = rows
            self.uploads[site] = np.concatenate([self.uploads[site], rows]) if site in self.uploads else rows
        roster.check_enough()
        self.aggregator.flag_outliers({site: self.uploads[site] for site in roster.active})

    def combine(self) -> MemoryBank:
        rule = self.aggregator.rule
        sites = self.aggregator.active_sites()
        banks = [self.uploads[site] for site in sites]
        latest = [self._latest.get(site, self.uploads[site]) for site in sites]
        inputs = replace(self.aggregator.inputs(sites), latest=latest, previous=self._previous_bank)
        name = traceable_rule(rule.strategy) if self._traceable else rule.strategy
        self.aggregator.note(lowered_f(name, inputs))
        if name == rule.strategy:
            self.bank = merge_banks(name, banks, inputs, rule.params, rule.nearest_neighbor_mixing)
        else:
            self.bank = merge_banks(name, banks, inputs, {})
        received = sum(map(len, self._latest.values()))
        self.figures = {"sites": len(sites), "rows-received": received, "bank-rows": len(self.bank.rows)}
        return self.bank

    def _checked(self, site: int, update: Update) -> np.ndarray:
        max_rows = self.aggregator.rule.max_rows
        rows = finite_floats(update.values, "a bank")
        require(rows.ndim == 2 and rows.shape[1], f"sent a bank of shape {list(rows.shape)}, not [rows, features]")
        require(len(rows) <= max_rows, f"sent an oversize bank: {len(rows)} rows, over {max_rows}")
        counts = self.aggregator.roster.counts
        if site not in counts:  # a later round may find nothing missing, and cannot revise the count
            require(len(rows), "sent an empty bank")
            count = claimed_images(update)
            least_rows = min(max_rows, math.floor(self.aggregator.rows_per_image * count))
            require(len(rows) >= least_rows, f"claimed {count} images, more than its {len(rows)} rows can stand for")
            counts[site] = count
        return rows.astype(np.float32, copy=False)


def private_rows_per_image(coreset_ratio: float, max_rows: int, patches: int, images: int) -> int:
    """How many of an image's patches go out in each round under `unit: patch`."""
    return max(1, min(math.ceil(coreset_ratio * patches), max_rows // images))


def release_rows(
    images: Iterable[np.ndarray], count: int, server_round: int, rng: np.random.Generator, privacy: DPConfig
) -> np.ndarray:
    """`count` of each image's rows, with noise that protects one row.

    They are chosen without looking at them, and are others in each round, so that all rounds share one budget.
    """
    turn = slice((server_round - 1) * count, server_round * count)
    chosen = [rows[rng.permutation(len(rows))[turn]] for rows in images]
    return EmbeddingSanitizer(privacy).sanitize(np.concatenate(chosen))
