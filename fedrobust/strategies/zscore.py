"""Z-score detection in front of any bank strategy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedrobust.robustness import RobustnessConfig
from fedrobust.strategies.bank import BankStrategy


class ZScoreFilter(Strategy):
    """A flagged site is left out of the bank, the threshold and all later rounds.

    Results stay on the wrapped `strategy`; `strategy.roster.flagged` gives the reasons.
    """

    def __init__(self, strategy: BankStrategy, threshold: float = 2.5) -> None:
        self.strategy = strategy
        self.threshold = threshold

    @contextmanager
    def _screening(self) -> Iterator[None]:
        aggregator = self.strategy.coordinator.aggregator
        rule = aggregator.rule
        aggregator.rule = replace(rule, zscore_threshold=self.threshold)
        try:
            yield
        finally:
            aggregator.rule = rule

    def start(self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 1, *args: Any, **kwargs: Any) -> Result:
        self.strategy.expect_rounds(num_rounds)
        return super().start(grid, initial_arrays, num_rounds, *args, **kwargs)

    def summary(self) -> None:
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        with self._screening():
            return self.strategy.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        with self._screening():
            return self.strategy.aggregate_evaluate(server_round, replies)


def robust_strategy(config: RobustnessConfig, **options: Any) -> Strategy:
    """The strategy that a `RobustnessConfig` describes. `options` are those of `BankStrategy`."""
    if not config.enabled:
        return BankStrategy("federated_coreset", **options)
    params = {"trim_fraction": config.trim_fraction} if config.aggregation_method == "trimmed_mean" else {}
    strategy = BankStrategy(config.aggregation_method, params=params, num_byzantine=config.num_byzantine, **options)
    return ZScoreFilter(strategy, config.zscore_threshold) if config.client_scoring_method == "zscore" else strategy
