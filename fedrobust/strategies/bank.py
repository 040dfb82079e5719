"""PatchCore's strategies, for a ServerApp of the user's own."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedrobust.bank.search import Search
from fedrobust.core import plugins
from fedrobust.core.errors import require
from fedrobust.federation.coordinator import Coordinator
from fedrobust.methods import Settings
from fedrobust.methods.registry import DEFAULT_METHOD, make_method
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.threshold import Threshold
from fedrobust.robustness.defences import Rule, RuleInputs, find_defence
from fedrobust.strategies.adapter import CoordinatorStrategy
from fedrobust.updates.aggregator import Aggregator
from fedrobust.updates.messages import ROWS
from fedrobust.updates.roster import Roster
from fedrobust.updates.scores import Calibration


class BankStrategy(CoordinatorStrategy):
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
        self.rule = rule
        self.params = dict(params or {})
        self._sets_threshold = false_alarm_rate is not None
        plugins.check_params(find_defence(rule).function, self.params, plugins.offered_by(RuleInputs))
        require(bank_size >= 1, "bank_size must be 1 or more")
        require(sites or not samples, "samples needs sites, to know which node is which")
        merging = Rule(
            strategy=rule,
            params=self.params,
            bank_size=bank_size,
            num_byzantine=num_byzantine,
            nearest_neighbor_mixing=nearest_neighbor_mixing,
            weighted_by_samples=weighted_by_samples,
            oversample_factor=oversample_factor,
            seed=seed,
        )
        self.roster = Roster(min_sites)
        method = make_method(DEFAULT_METHOD, Settings(seed=seed, rule=merging, num_neighbors=num_neighbors), {})
        coordinator = Coordinator(
            method.for_patches((0, 0, feature_dim or 0)),
            Aggregator(merging, self.roster, search or Search.best(), rows_per_image=rows_per_image or 0),
            Calibration(false_alarm_rate) if false_alarm_rate else Calibration(),
            samples,
        )
        super().__init__(coordinator, sites or {}, None)

    @property
    def bank(self) -> MemoryBank | None:
        return self.coordinator.model  # type: ignore[return-value]

    @bank.setter
    def bank(self, bank: MemoryBank | None) -> None:
        self.coordinator.model = bank
        rows: Any = self.coordinator.collectors[ROWS]
        rows.bank = bank

    @property
    def threshold(self) -> Threshold:
        return self.coordinator.threshold

    @threshold.setter
    def threshold(self, threshold: Threshold) -> None:
        self.coordinator.threshold = threshold

    def expect_rounds(self, num_rounds: int) -> None:
        samples = self.coordinator.samples
        require(not samples or len(samples) == num_rounds, "samples must name the sites of each round")
        turns = [site for sample in samples or [[0]] * num_rounds for site in sample]
        require(
            len(set(turns)) == len(turns) or not find_defence(self.rule).one_round,
            f"{self.rule} takes one round from each site, not {num_rounds}",
        )
        self._last_round = num_rounds

    def start(self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 1, *args: Any, **kwargs: Any) -> Result:
        self.expect_rounds(num_rounds)
        return super().start(grid, initial_arrays, num_rounds, *args, **kwargs)

    def _calibrates(self, server_round: int) -> bool:
        return self._sets_threshold and super()._calibrates(server_round)


class FederatedCoreset(BankStrategy):
    """Draws each site's share, then cuts the pool farthest-first. Takes the options of `BankStrategy`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("federated_coreset", **options)


class FedAvg(BankStrategy):
    """The sample-weighted mean of rows matched across sites. Takes the options of `BankStrategy`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("fedavg", **options)


class CoordinateMedian(BankStrategy):
    """The median of rows matched across sites. Takes the options of `BankStrategy`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("coordinate_median", **options)
