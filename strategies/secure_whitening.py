"""The private model with shared noise: the server sees only sums, under Flower's SecAgg+."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from fedrobust import protocol
from fedrobust.errors import FedRobustError
from fedrobust.privacy.promise import SECURE_MODULUS, SECURE_RANGE
from fedrobust.strategies.private_whitening import PrivateWhitening


class _OneSum(FedAvg):
    """SecAgg+ drives a strategy of Flower's older kind. This one asks once, and keeps the sum."""

    def __init__(self, grid: Grid, nodes: list[int], request: FitIns) -> None:
        super().__init__()
        self._asked = [(GridClientProxy(node, grid, grid.run.run_id), request) for node in nodes]
        self.total: np.ndarray | None = None
        self.answered: list[int] = []

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        return self._asked

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        self.answered = [proxy.node_id for proxy, _ in results]
        self.total = len(results) * parameters_to_ndarrays(results[0][1].parameters)[0]
        return None, {}


class SecureWhitening(PrivateWhitening):
    """SecAgg+ needs four exchanges for each sum, so it has its own round loop."""

    def _sum(self, grid: Grid, server_round: int, config: ConfigRecord, timeout: float) -> MetricRecord:
        parameters = ndarrays_to_parameters([] if self.matrix is None else [self.matrix])
        # Every site is asked every time, as a site refuses a sum over fewer than the noise was sized for.
        nodes = list(self.roster.sites)
        collector = _OneSum(grid, nodes, FitIns(parameters, {**config, **self.request(server_round)}))  # type: ignore[dict-item]
        state = RecordDict(
            {MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: server_round}), MAIN_PARAMS_RECORD: ArrayRecord()}
        )
        workflow = SecAggPlusWorkflow(
            num_shares=1.0,
            reconstruction_threshold=self.promise.quorum / self.promise.sites,
            max_weight=1.0,
            clipping_range=SECURE_RANGE,
            quantization_range=self.promise.levels,
            modulus_range=SECURE_MODULUS,
            timeout=timeout,
        )
        workflow(grid, LegacyContext(Context(grid.run.run_id, 0, {}, state, {}), strategy=collector))
        if collector.total is None:
            raise FedRobustError(
                f"the secure sum of round {server_round} was abandoned, and nothing of it revealed: more than "
                f"{self.promise.dropouts} sites (differential_privacy.dropouts) failed or refused; --verbose says why"
            )
        for node in set(nodes) - set(collector.answered):
            if self.roster.sites[node] not in self.roster.dropped:
                self.roster.drop(self.roster.sites[node], f"was missing from the secure sum of round {server_round}")
        return self.absorb(server_round, collector.total, len(collector.answered), {})

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 0,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        result = Result()
        for server_round in range((num_rounds or self.rounds) + 1):
            if server_round:
                metrics = self._sum(grid, server_round, train_config or ConfigRecord(), timeout)
                assert self.bank is not None
                result.train_metrics_clientapp[server_round], result.arrays = metrics, protocol.pack_bank(self.bank)
            if evaluate_fn:
                evaluate_fn(server_round, result.arrays)
        return result
