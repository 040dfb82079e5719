"""Both sides of Flower's SecAgg+, which speaks Flower's older record layout and drives a strategy of its older kind.

Three things are mended here: its masks, its check of the lists that a server sends, and sites that drop out early.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, RECORD_KEY_STATE, Stage
from flwr.common.secure_aggregation.secaggplus_constants import Key as Field
from flwr.compat.common.recorddict_compat import fitres_to_recorddict, recorddict_to_fitins
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from fedrobust.core.errors import require

_NAMES = "array-names"


def masks(secret: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """ChaCha20's key stream under the whole secret. Each secret makes one mask, so the nonce can be fixed."""
    stream = Cipher(algorithms.ChaCha20(hashlib.sha256(secret).digest(), bytes(16)), None).encryptor()
    words = (np.frombuffer(stream.update(bytes(4 * math.prod(shape))), "<u4").reshape(shape) for shape in shapes)
    return [np.asarray(each.astype(np.int64) % modulus) for each in words]


@contextmanager
def _our_masks(user: Callable[..., Any]) -> Iterator[None]:
    """Flower's own come from a seed of 32 bits. Other apps in this process keep them, as their peers do."""
    names = user.__globals__
    theirs = names["pseudo_rand_gen"]
    names["pseudo_rand_gen"] = masks
    try:
        yield
    finally:
        names["pseudo_rand_gen"] = theirs


class _Workflow(SecAggPlusWorkflow):
    def collect_masked_vectors_stage(self, grid: Grid, context: LegacyContext, state: Any) -> bool:
        """A node that shared no keys is in no mask. Flower would ask for its keys all the same, and fail."""
        state.sampled_node_ids = shared = set(state.active_node_ids)
        state.nid_to_neighbours = {node: set(shared) for node in shared}
        return super().collect_masked_vectors_stage(grid, context, state)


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
    workflow = _Workflow(
        num_shares=1.0,
        reconstruction_threshold=terms["quorum"],
        max_weight=1.0,
        clipping_range=terms["range"],
        quantization_range=terms["levels"],
        modulus_range=terms["modulus"],
        timeout=timeout,
    )
    with _our_masks(SecAggPlusWorkflow.unmask_stage):
        workflow(grid, LegacyContext(Context(grid.run.run_id, 0, {}, state, {}), strategy=collector))
    return collector.found


def is_secure(message: Message) -> bool:
    """True only for messages that `secure_sum_mod` masks the reply to."""
    return message.metadata.message_type == "train" and RECORD_KEY_CONFIGS in message.content.config_records


def _check_lists(asked: Any, node: int) -> None:
    """Both shares of one node would unmask it, and a node named twice would pass for two."""
    named = [*asked.get(Field.ACTIVE_NODE_ID_LIST, ()), *asked.get(Field.DEAD_NODE_ID_LIST, ())]
    for nodes in (named, asked.get(Field.SOURCE_LIST, ())):
        require(
            len(set(nodes)) == len(nodes), "refuses a secure sum that names a node twice, or as both alive and dead"
        )
    if asked.get(Field.STAGE) == Stage.UNMASK:
        require(
            node in asked.get(Field.ACTIVE_NODE_ID_LIST, ()), "refuses a secure sum that does not count it as alive"
        )


def secure_sum_mod(message: Message, context: Context, call_next: Callable[[Message, Context], Message]) -> Message:
    """Flower's mod would claim every `train` message, plain runs' too."""
    if not is_secure(message):
        return call_next(message, context)
    _check_lists(message.content.config_records[RECORD_KEY_CONFIGS], message.metadata.dst_node_id)
    with _our_masks(secaggplus_mod):
        return secaggplus_mod(message, context, call_next)


def read_request(message: Message) -> tuple[ArrayRecord, ConfigRecord]:
    request = recorddict_to_fitins(message.content, keep_input=True)
    named = zip(json.loads(str(request.config[_NAMES])), parameters_to_ndarrays(request.parameters), strict=True)
    return ArrayRecord({name: Array(array) for name, array in named}), ConfigRecord(dict(request.config))


def broken_term(context: Context, terms: Mapping[str, Any]) -> str | None:
    """The server chose the running sum's terms. Says which is not as agreed."""
    agreed = {
        "threshold": terms["quorum"],
        "clipping_range": terms["range"],
        "target_range": terms["levels"],
        "mod_range": terms["modulus"],
        "max_weight": 1.0,
    }
    chosen = context.state.config_records[RECORD_KEY_STATE]
    if not terms["quorum"] <= chosen["sample_num"] == chosen["share_num"] <= terms["sites"]:
        return f"sample_num and share_num are not one number from {terms['quorum']} to {terms['sites']}"
    return next((f"{name} is not {value}" for name, value in agreed.items() if chosen[name] != value), None)


def write_reply(values: np.ndarray) -> RecordDict:
    """The weight travels unmasked, so it is 1 and not the site's number of images."""
    return fitres_to_recorddict(FitRes(Status(Code.OK, ""), ndarrays_to_parameters([values]), 1, {}), keep_input=False)
