"""The private model: a linear map, learned from noisy sums over images."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedrobust import protocol
from fedrobust.bank.coreset import projection
from fedrobust.bank.memory import MemoryBank
from fedrobust.bank.search import Search
from fedrobust.errors import require
from fedrobust.privacy import whitening
from fedrobust.privacy.promise import Promise
from fedrobust.privacy.statistics import COUNT, MOMENTS, SCORES, release_length
from fedrobust.progress import log
from fedrobust.robustness.defences import RuleInputs, vector_rule
from fedrobust.strategies.replies import Roster, read_array
from fedrobust.threshold import Threshold


def read_release(content: RecordDict, length: int) -> np.ndarray:
    values = read_array(content, protocol.RELEASE, length)
    require(values.shape == (length,), f"sent a release of shape {list(values.shape)}, not [{length}]")
    return values


@dataclass(frozen=True)
class Seen:
    """All that the server saw in one round. `by_site` is empty under a secure sum."""

    statistic: str
    share: float
    matrix: np.ndarray | None
    total: np.ndarray
    by_site: dict[int, np.ndarray]


class PrivateWhitening(Strategy):
    """A round for a noisy count, `steps` of whitening, and one for the threshold: start it with `rounds`.

    Args:
        rule: A rule over aligned rows, to combine the sites' sums in place of adding them.
        f: The attackers that the rule is to withstand.
    """

    def __init__(
        self,
        promise: Promise,
        feature_dim: int,
        sites: Mapping[int, int],
        *,
        steps: int = whitening.STEPS,
        rule: str | None = None,
        params: Mapping[str, Any] | None = None,
        f: int = 0,
        nearest_neighbor_mixing: bool = False,
        min_sites: int | None = None,
        false_alarm_rate: float = 0.05,
        seed: int = 42,
    ) -> None:
        self.promise, self.roster = promise, Roster(sites, min_sites)
        # Held-out images are in no other release, so their histogram has the whole budget again.
        moments = (MOMENTS, (1 - whitening.COUNT_SHARE) / steps)
        self.schedule = [(COUNT, whitening.COUNT_SHARE), *[moments] * steps, (SCORES, 1.0)]
        self.rounds = len(self.schedule)
        self._dim, self._rate, self._seed = feature_dim, false_alarm_rate, seed
        self._rule, self._params, self._f, self._mixing = rule, params or {}, f, nearest_neighbor_mixing
        self.matrix: np.ndarray | None = None
        self.noisy_count = self.signal = 0.0
        self.threshold = Threshold(None)
        self.transcript: list[Seen] = []

    @property
    def bank(self) -> MemoryBank | None:
        return None if self.matrix is None else whitening.as_bank(self.matrix)

    def summary(self) -> None:
        log.debug("private whitening: %s", self.promise)

    def request(self, server_round: int) -> dict[str, Any]:
        require(server_round <= self.rounds, f"the private model takes {self.rounds} rounds, and no more")
        statistic, share = self.schedule[server_round - 1]
        return {protocol.STATISTIC: statistic, protocol.SHARE: share, protocol.ROUND: server_round}

    def _length(self, server_round: int) -> int:
        return release_length(self.schedule[server_round - 1][0], 0 if self.matrix is None else self.matrix.shape[1])

    def absorb(self, server_round: int, total: np.ndarray, sites: int, by_site: dict[int, np.ndarray]) -> MetricRecord:
        """Update the model with the sum of that many sites' releases."""
        statistic, share = self.schedule[server_round - 1]
        self.transcript.append(Seen(statistic, share, self.matrix, total, by_site))
        std = self.promise.site_std(share, len(total)) * math.sqrt(sites)
        if self.matrix is None:
            self.noisy_count = float(total[0])
            self.signal = self.noisy_count / (std * math.sqrt(share))
            self.matrix = projection(self._dim, self._seed, whitening.dimensions(self.signal))
        elif statistic == MOMENTS:
            self.matrix = whitening.whiten(self.matrix, total, std)
        else:
            self.threshold = whitening.fit_threshold(total, std, self._rate)
        return MetricRecord({"sites": sites, "share": share, "noise-std": std})

    def _combine(self, sites: Sequence[int], stack: np.ndarray) -> np.ndarray:
        if not self._rule:
            return stack.sum(0)
        inputs = RuleInputs(sites, [1] * len(sites), self._f, len(self.roster.sites), 1, self._seed, Search.best())
        return len(sites) * vector_rule(self._rule, inputs, self._params, self._mixing)(stack[:, None])[0]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.roster.ask(grid, "train", arrays, ConfigRecord({**config, **self.request(server_round)}))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        sent = self.roster.accept(replies, lambda _, content: read_release(content, self._length(server_round)))
        metrics = self.absorb(server_round, self._combine(list(sent), np.array(list(sent.values()))), len(sent), sent)
        assert self.bank is not None
        return protocol.pack_bank(self.bank), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        return None
