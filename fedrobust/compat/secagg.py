"""Both sides of Flower's SecAgg+, which speaks Flower's older record layout and drives a strategy of its older kind."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, RECORD_KEY_STATE
from flwr.compat.common.recorddict_compat import fitres_to_recorddict, recorddict_to_fitins
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

_NAMES = "array-names"


class _OneSum(FedAvg):
    """Asks once, and keeps the sum."""

    def __init__(self, grid: Grid, nodes: list[int], request: FitIns) -> None:
        super().__init__()
        self._asked = [(GridClientProxy(node, grid, grid.run.run_id), request) for node in nodes]
        self.found: tuple[np.ndarray, list[int]] | None = None

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
        return self._asked

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        mean = parameters_to_ndarrays(results[0][1].parameters)[0]
        self.found = len(results) * mean, [proxy.node_id for proxy, _ in results]
        return None, {}


def add_up(
    grid: Grid, nodes: list[int], arrays: ArrayRecord, config: ConfigRecord, terms: Mapping[str, Any], timeout: float
) -> tuple[np.ndarray, list[int]] | None:
    """The sum of the nodes' replies and who is in it, or None if too few took part."""
    settings: Any = {**config, _NAMES: json.dumps(list(arrays))}
    collector = _OneSum(grid, nodes, FitIns(ndarrays_to_parameters(arrays.to_numpy_ndarrays()), settings))
    state = RecordDict({MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: 1}), MAIN_PARAMS_RECORD: ArrayRecord()})
    workflow = SecAggPlusWorkflow(
        num_shares=1.0,
        reconstruction_threshold=terms["quorum"] / terms["sites"],
        max_weight=1.0,
        clipping_range=terms["range"],
        quantization_range=terms["levels"],
        modulus_range=terms["modulus"],
        timeout=timeout,
    )
    workflow(grid, LegacyContext(Context(grid.run.run_id, 0, {}, state, {}), strategy=collector))
    return collector.found


def is_secure(message: Message) -> bool:
    """True only for messages that `secure_sum_mod` masks the reply to."""
    return message.metadata.message_type == "train" and RECORD_KEY_CONFIGS in message.content.config_records


def secure_sum_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Flower's mod would claim every `train` message, plain runs' too."""
    return secaggplus_mod(message, context, call_next) if is_secure(message) else call_next(message, context)


def read_request(message: Message) -> tuple[ArrayRecord, ConfigRecord]:
    request = recorddict_to_fitins(message.content, keep_input=True)
    named = zip(json.loads(str(request.config[_NAMES])), parameters_to_ndarrays(request.parameters), strict=True)
    return ArrayRecord({name: Array(array) for name, array in named}), ConfigRecord(dict(request.config))


def broken_term(context: Context, terms: Mapping[str, Any]) -> str | None:
    """The server chose the running sum's terms. Says which is not as agreed."""
    agreed = {
        "sample_num": terms["sites"],
        "share_num": terms["sites"],
        "threshold": terms["quorum"],
        "clipping_range": terms["range"],
        "target_range": terms["levels"],
        "mod_range": terms["modulus"],
        "max_weight": 1.0,
    }
    chosen = context.state.config_records[RECORD_KEY_STATE]
    return next((f"{name} is not {value}" for name, value in agreed.items() if chosen[name] != value), None)


def write_reply(values: np.ndarray) -> RecordDict:
    """The weight travels unmasked, so it is 1 and not the site's number of images."""
    return fitres_to_recorddict(FitRes(Status(Code.OK, ""), ndarrays_to_parameters([values]), 1, {}), keep_input=False)
