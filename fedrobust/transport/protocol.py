"""The records that coordinator and sites exchange. docs/architecture.md lists them message by message."""

from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from pydantic import TypeAdapter

from fedrobust.compat.flower import error_text
from fedrobust.core.errors import FedRobustError, require
from fedrobust.federation.messages import Published, Request, Update
from fedrobust.models.base import ROWS, SCORES, Kind, Model
from fedrobust.models.threshold import Threshold

ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"
BANK, GROUPS, RELEASE = "bank", "groups", "release"
NUM_EXAMPLES, SITE, JOB, MAX_ROWS = "num-examples", "partition-id", "job", "max-rows"
PREPARE, FINISH = "prepare", "finish"  # the queries before and after the rounds
SUSPECT_SHARE = "suspect-share"
STATISTIC, SHARE, ROUND = "statistic", "share", "server-round"
_THRESHOLD, _THRESHOLD_FORMAT = "threshold", TypeAdapter(Threshold)


def pack(**arrays: np.ndarray | None) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items() if array is not None})


def _read_model(arrays: ArrayRecord, kind: Kind) -> Model:
    return kind.load({name: array.numpy() for name, array in arrays.items()})


def write_request(request: Request, config: ConfigRecord) -> ConfigRecord:
    """The model travels beside it, as `pack(**model.dump())`."""
    asked: Any = {STATISTIC: request.statistic, ROUND: request.round, SHARE: request.share, MAX_ROWS: request.max_rows}
    fixed = {key: asked[key] for key in (ROUND, MAX_ROWS) if request.statistic == ROWS}
    return ConfigRecord({**asked, **config, **fixed})  # a user's own app may mean something else by the others


def read_request(arrays: ArrayRecord, config: ConfigRecord, kind: Kind) -> Request:
    values: list[Any] = [config.get(key) for key in (STATISTIC, ROUND, SHARE, MAX_ROWS)]
    require(list(map(type, values)) == [str, int, float, int], "cannot read the request")
    statistic, server_round, share, max_rows = values
    return Request(statistic, server_round, _read_model(arrays, kind) if arrays else None, share, max_rows)


def _field(statistic: str, private: bool) -> str:
    return BANK if statistic == ROWS else SCORES if statistic == SCORES and not private else RELEASE


def write_update(update: Update, statistic: str, private: bool) -> RecordDict:
    content = RecordDict({ARRAYS: pack(**{_field(statistic, private): update.values, GROUPS: update.groups})})
    if update.images is not None:
        content[METRICS] = MetricRecord({NUM_EXAMPLES: update.images})
    elif update.suspect_share:
        content[METRICS] = MetricRecord({SUSPECT_SHARE: update.suspect_share})
    return content


def _read_array(record: ArrayRecord, name: str, most_values: int) -> np.ndarray:
    """Its size is checked before it is decoded."""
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
    """Or why the reply holds none."""
    if reply.has_error():
        return f"failed: {error_text(reply)}"
    arrays, name = reply.content.array_records.get(ARRAYS, ArrayRecord()), _field(statistic, private)
    metrics: Any = reply.content.metric_records.get(METRICS, MetricRecord())
    try:
        groups = _read_array(arrays, GROUPS, most_values) if name == SCORES and GROUPS in arrays else None
        values = _read_array(arrays, name, most_values)
        return Update(values, metrics.get(NUM_EXAMPLES), groups, metrics.get(SUSPECT_SHARE, 0.0))
    except FedRobustError as error:
        return str(error)


def write_published(published: Published) -> RecordDict:
    config = ConfigRecord({_THRESHOLD: _THRESHOLD_FORMAT.dump_json(published.threshold).decode()})
    return RecordDict({ARRAYS: pack(**published.model.dump()), CONFIG: config})


def read_published(content: RecordDict, kind: Kind) -> Published:
    threshold = _THRESHOLD_FORMAT.validate_json(str(content.config_records[CONFIG][_THRESHOLD]))
    return Published(_read_model(content.array_records[ARRAYS], kind), threshold)
