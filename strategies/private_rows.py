"""The baseline of `unit: patch`: any merging rule over rows that the sites have clipped and noised."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedrobust import protocol
from fedrobust.privacy.promise import Promise
from fedrobust.privacy.statistics import LOG_SCORES, ROWS, SCORES
from fedrobust.privacy.whitening import fit_threshold
from fedrobust.strategies.bank import BankStrategy
from fedrobust.strategies.private_whitening import read_release


class PrivateRows(BankStrategy):
    """Test patches are clipped as the rows were, and the threshold comes from a noisy histogram."""

    def __init__(self, rule: str, promise: Promise, clipping_norm: float, **options: Any) -> None:
        super().__init__(rule, **options)
        self.promise, self._clip = promise, clipping_norm

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = ConfigRecord({**config, protocol.STATISTIC: ROWS})
        return super().configure_train(server_round, ArrayRecord(), config, grid)

    def merge(self) -> tuple[ArrayRecord, MetricRecord]:
        _, metrics = super().merge()
        assert self.bank is not None
        self.bank = replace(self.bank, clip=self._clip)
        return protocol.pack_bank(self.bank), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = ConfigRecord({**config, protocol.STATISTIC: SCORES, protocol.SHARE: 1.0})
        return super().configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        if self._calibrates(server_round) and self._rate:
            sent = self.roster.accept(replies, lambda _, content: read_release(content, len(LOG_SCORES)))
            std = self.promise.site_std(1, len(LOG_SCORES)) * math.sqrt(2 * len(sent))
            first, *others = sent.values()
            self.threshold = fit_threshold(sum(others, first), std, self._rate)
        return None
