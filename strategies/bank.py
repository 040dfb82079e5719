"""The strategy that every merging rule shares."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedrobust import plugins, protocol
from fedrobust.bank.memory import MemoryBank
from fedrobust.bank.merge import max_rows
from fedrobust.bank.search import Search
from fedrobust.errors import FedRobustError, require
from fedrobust.limits import MAX_IMAGES_PER_SITE
from fedrobust.progress import log
from fedrobust.robustness.defences import RuleInputs, check_sites, find_defence, merge_banks
from fedrobust.robustness.quorum import default_f
from fedrobust.strategies.replies import Roster, read_array
from fedrobust.threshold import Threshold, calibrate

_MAX_FEATURES = 8192
_MAX_TIMES_MEDIAN = 100


class BankStrategy(Strategy):
    """Collects a bank from each site, merges them by `rule`, and after the last round sets a threshold.

    A site answers `train` with rows `arrays["bank"]` and its image count `metrics["num-examples"]`, and
    `evaluate` with `arrays["scores"]`, those of its held-out good images. A reply that fails a check
    drops its site for the rest of the run; `roster.dropped` says why.

    Args:
        rule: Any `aggregation.strategy`, a plug-in `package.module:function` too.
        params: The rule's own parameters.
        sites: Site numbers by node id. Node ids are random, so without this the order of the sites,
            and with it the bank, changes from run to run. By default the nodes there at the first round.
        samples: With `sites`, those to ask in each round. By default all. A first turn sends a whole bank.
        num_byzantine: Attackers to withstand. By default just under a third of the sites.
        feature_dim: The width of a row. By default that of most sites.
        rows_per_image: Rows that a site should send for each image it claims, to check that claim.
        min_sites: Fewer usable replies than this end the run. By default a majority.
        false_alarm_rate: None skips the threshold, and sends no `evaluate` message.
    """

    def __init__(
        self,
        rule: str,
        *,
        params: Mapping[str, Any] | None = None,
        bank_size: int = 10_000,
        sites: Mapping[int, int] | None = None,
        samples: Sequence[Sequence[int]] | None = None,
        num_byzantine: int | None = None,
        nearest_neighbor_mixing: bool = False,
        weighted_by_samples: bool = True,
        oversample_factor: float = 2.0,
        num_neighbors: int = 1,
        feature_dim: int | None = None,
        rows_per_image: float | None = None,
        min_sites: int | None = None,
        false_alarm_rate: float | None = 0.05,
        seed: int = 42,
        search: Search | None = None,
    ) -> None:
        self.rule, self.params, self._defence = rule, dict(params or {}), find_defence(rule)
        plugins.check_params(self._defence.function, self.params, plugins.offered_by(RuleInputs))
        require(bank_size >= 1, "bank_size must be 1 or more")
        self.bank_size, self.seed, self.search = bank_size, seed, search or Search.best()
        self.max_rows = max_rows(bank_size, oversample_factor)
        require(sites or not samples, "samples needs sites, to know which node is which")
        self.roster, self._samples = Roster(sites, min_sites), samples
        self.defended = self._defence.sites_needed is not None
        self._f, self._mixing, self._neighbors = num_byzantine, nearest_neighbor_mixing, num_neighbors
        self._weighted, self._oversample = weighted_by_samples, oversample_factor
        self._dim, self._rows_per_image, self._rate = feature_dim, rows_per_image, false_alarm_rate
        self._last_round: int | None = None
        self._latest: dict[int, np.ndarray] = {}
        self.uploads: dict[int, np.ndarray] = {}  # each site's rows, over all rounds
        self.counts: dict[int, int] = {}
        self.bank: MemoryBank | None = None
        self.threshold = Threshold(None)
        self.own_threshold: Threshold | None = None  # for sites that keep their own bank as well

    @property
    def f(self) -> int:
        return default_f(self.roster.enrolled) if self._f is None else self._f

    def expect_rounds(self, num_rounds: int) -> None:
        require(not self._samples or len(self._samples) == num_rounds, "samples must name the sites of each round")
        turns = [site for sample in self._samples or [[0]] * num_rounds for site in sample]
        require(
            len(set(turns)) == len(turns) or not self._defence.one_round,
            f"{self.rule} takes one round from each site, not {num_rounds}",
        )
        self._last_round = num_rounds

    def start(self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 1, *args: Any, **kwargs: Any) -> Result:
        self.expect_rounds(num_rounds)
        return super().start(grid, initial_arrays, num_rounds, *args, **kwargs)

    def summary(self) -> None:
        log.debug("rule %s %s, bank of %d rows, seed %d", self.rule, self.params, self.bank_size, self.seed)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = ConfigRecord({**config, protocol.ROUND: server_round, protocol.MAX_ROWS: self.max_rows})
        if self._samples:
            self.roster.sample(self._samples[server_round - 1])
        messages = self.roster.ask(grid, "train", arrays, config)
        require(self.roster.sites, "no node is connected yet; wait for the nodes before starting the strategy")
        for message in messages:
            if server_round > 1 and self.roster.sites[message.metadata.dst_node_id] not in self.uploads:
                message.content[protocol.ARRAYS] = ArrayRecord()
        check_sites(self.rule, self.roster.enrolled, self.f)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self.receive(replies)
        return self.merge()

    def _read_upload(self, site: int, content: RecordDict) -> tuple[np.ndarray, int]:
        rows = read_array(content, protocol.BANK, self.max_rows * (self._dim or _MAX_FEATURES))
        require(rows.ndim == 2 and rows.shape[1], f"sent a bank of shape {list(rows.shape)}, not [rows, features]")
        require(len(rows) <= self.max_rows, f"sent an oversize bank: {len(rows)} rows, over {self.max_rows}")
        if site in self.counts:  # a later round may find nothing missing, and cannot revise the count
            return rows.astype(np.float32), self.counts[site]
        require(len(rows), "sent an empty bank")
        metrics = content.metric_records.get(protocol.METRICS)
        count = metrics.get(protocol.NUM_EXAMPLES, 1) if metrics else 1
        if not isinstance(count, int) or not 1 <= count <= MAX_IMAGES_PER_SITE:
            raise FedRobustError(f"claimed an impossible number of images: {count!r:.40}")
        require(
            len(rows) >= min(self.max_rows, math.floor((self._rows_per_image or 0) * count)),
            f"claimed {count} images, more than its {len(rows)} rows can stand for",
        )
        return rows.astype(np.float32), count

    def receive(self, replies: Iterable[Message]) -> None:
        """Check this round's replies and add them to `uploads`."""
        accepted = self.roster.accept(replies, self._read_upload)
        widths = [rows.shape[1] for rows, _ in accepted.values()]
        self._dim = self._dim or statistics.mode(widths)
        typical = np.median([count for _, count in accepted.values()] or [0])
        self._latest = {}
        for site, (rows, count) in accepted.items():
            if rows.shape[1] != self._dim:
                self.roster.drop(site, f"sent rows of {rows.shape[1]} features, not {self._dim}")
            elif count > _MAX_TIMES_MEDIAN * typical:
                self.roster.drop(site, f"claimed {count} images, over {_MAX_TIMES_MEDIAN} times the median")
            else:
                self._latest[site], self.counts[site] = rows, count
                self.uploads[site] = np.concatenate([self.uploads.get(site, rows[:0]), rows])
        self.roster.check_enough()

    def merge(self) -> tuple[ArrayRecord, MetricRecord]:
        """Apply the rule to the sites that are still in."""
        sites = list(self.roster.active().values())
        require(sites, "every site was dropped or flagged, so there is no bank to merge")
        inputs = RuleInputs(
            sites=sites,
            weights=[self.counts[site] if self._weighted else 1 for site in sites],
            f=self.f,
            enrolled=self.roster.enrolled,
            bank_size=self.bank_size,
            seed=self.seed,
            search=self.search,
            latest=[self._latest.get(site, self.uploads[site]) for site in sites],
            previous=self.bank,
            weighted_by_samples=self._weighted,
            oversample_factor=self._oversample,
        )
        bank = merge_banks(self.rule, [self.uploads[site] for site in sites], inputs, self.params, self._mixing)
        self.bank = replace(bank, neighbors=self._neighbors)
        received = sum(len(rows) for rows in self._latest.values())
        metrics = MetricRecord({"sites": len(sites), "rows-received": received, "bank-rows": len(bank.rows)})
        return protocol.pack_bank(self.bank), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._samples:
            self.roster.sample(None)
        return self.roster.ask(grid, "evaluate", arrays, config) if self._calibrates(server_round) else []

    def _calibrates(self, server_round: int) -> bool:
        return self._rate is not None and self._last_round in (None, server_round)

    def _read_scores(self, site: int, content: RecordDict) -> dict[str, np.ndarray]:
        sent = content.array_records.get(protocol.ARRAYS) or ()
        names = [protocol.SCORES, *([protocol.OWN_SCORES] if protocol.OWN_SCORES in sent else [])]
        scores = {name: read_array(content, name, MAX_IMAGES_PER_SITE) for name in names}
        for values in scores.values():
            require(values.ndim == 1 and (values >= 0).all(), "sent scores that are not a list of distances")
            require(len(values) <= self.counts[site], "sent more held-out scores than it claimed images")
        return scores

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        if not self._calibrates(server_round):
            return None
        self.calibrate(self.roster.accept(replies, self._read_scores).values())
        return None if self.threshold.value is None else MetricRecord({"threshold": self.threshold.value})

    def calibrate(self, scores: Iterable[Mapping[str, np.ndarray]]) -> None:
        """Set the thresholds from each site's held-out scores."""
        if self._rate is None:
            return
        scores, f = list(scores), self.f if self.defended else 0
        self.threshold = calibrate([sent[protocol.SCORES] for sent in scores], self._rate, f)
        own = [sent[protocol.OWN_SCORES] for sent in scores if protocol.OWN_SCORES in sent]
        self.own_threshold = calibrate(own, self._rate, f) if own else None
