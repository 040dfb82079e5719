"""The records that coordinator and sites exchange. docs/architecture.md lists them message by message."""

from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from pydantic import TypeAdapter

from fedrobust.compat.flower import error_text
from fedrobust.core.errors import FedRobustError, require
from fedrobust.methods import Method
from fedrobust.models.base import Model
from fedrobust.models.threshold import Threshold
from fedrobust.updates.messages import ROWS, SCORES, Published, Request, Update

# Records
ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
# Queries, before and after a method's rounds
PREPARE = "prepare"
FINISH = "finish"
# Fields of a request
JOB = "job"
STATISTIC = "statistic"
ROUND = "server-round"
SHARE = "share"
MAX_ROWS = "max-rows"
_THRESHOLD = "threshold"
# Fields of a reply
SITE = "partition-id"
BANK = "bank"
RELEASE = "release"
GROUPS = "groups"
NUM_EXAMPLES = "num-examples"
SUSPECT_SHARE = "suspect-share"

_THRESHOLD_FORMAT = TypeAdapter(Threshold)


def pack(**arrays: np.ndarray | None) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items() if array is not None})


def _read_model(arrays: ArrayRecord, method: Method) -> Model:
    return method.load({name: array.numpy() for name, array in arrays.items()})


def write_request(request: Request, config: ConfigRecord) -> ConfigRecord:
    """The request as a record. The model travels beside it, as `pack(**model.dump())`."""
    asked: Any = {STATISTIC: request.statistic, ROUND: request.round, SHARE: request.share, MAX_ROWS: request.max_rows}
    fixed = {key: asked[key] for key in (ROUND, MAX_ROWS) if request.statistic == ROWS}
    return ConfigRecord({**asked, **config, **fixed})  # a user's own app may mean something else by the others


def read_request(arrays: ArrayRecord, config: ConfigRecord, method: Method) -> Request:
    values: list[Any] = [config.get(key) for key in (STATISTIC, ROUND, SHARE, MAX_ROWS)]
    require(list(map(type, values)) == [str, int, float, int], "cannot read the request")
    statistic, server_round, share, max_rows = values
    return Request(statistic, server_round, _read_model(arrays, method) if arrays else None, share, max_rows)


def _field(statistic: str, private: bool) -> str:
    """The name of the array that holds an update."""
    if statistic == ROWS:
        return BANK
    return SCORES if statistic == SCORES and not private else RELEASE


def write_update(update: Update, statistic: str, private: bool) -> RecordDict:
    content = RecordDict({ARRAYS: pack(**{_field(statistic, private): update.values, GROUPS: update.groups})})
    if update.images is not None:
        content[METRICS] = MetricRecord({NUM_EXAMPLES: update.images})
    elif update.suspect_share:
        content[METRICS] = MetricRecord({SUSPECT_SHARE: update.suspect_share})
    return content


def _read_array(record: ArrayRecord, name: str, most_values: int) -> np.ndarray:
    """One array of a reply, whose size is checked before it is decoded."""
    require(name in record, f"sent no array {name!r}")
    require(len(record[name].data) <= 8 * most_values + 1024, f"sent an oversize {name!r}")
    try:
        array = record[name].numpy()
    except Exception as error:  # the bytes are a stranger's, and NumPy's reader raises many kinds
        raise FedRobustError(f"sent a {name!r} that cannot be decoded") from error
    require(isinstance(array, np.ndarray), f"sent a {name!r} that is not an array")
    require(array.size <= most_values, f"sent an oversize {name!r}")
    return array


def read_update(reply: Message, statistic: str, private: bool, most_values: int) -> Update | str:
    """The update in a reply, or why it holds none."""
    if reply.has_error():
        return f"failed: {error_text(reply)}"
    arrays = reply.content.array_records.get(ARRAYS, ArrayRecord())
    metrics: Any = reply.content.metric_records.get(METRICS, MetricRecord())
    name = _field(statistic, private)
    images = metrics.get(NUM_EXAMPLES)
    suspect_share = metrics.get(SUSPECT_SHARE, 0.0)
    try:
        require(not isinstance(images, list), "claimed an impossible number of images: a list")
        require(not isinstance(suspect_share, list), "sent a share of suspects that is not from 0 to 1")
        groups = _read_array(arrays, GROUPS, most_values) if name == SCORES and GROUPS in arrays else None
        return Update(_read_array(arrays, name, most_values), images, groups, suspect_share)
    except FedRobustError as error:
        return str(error)


def write_published(published: Published) -> RecordDict:
    config = ConfigRecord({_THRESHOLD: _THRESHOLD_FORMAT.dump_json(published.threshold).decode()})
    return RecordDict({ARRAYS: pack(**published.model.dump()), CONFIG: config})


def read_published(content: RecordDict, method: Method) -> Published:
    threshold = _THRESHOLD_FORMAT.validate_json(str(content.config_records[CONFIG][_THRESHOLD]))
    return Published(_read_model(content.array_records[ARRAYS], method), threshold)
