"""The records that server and sites exchange. docs/architecture.md lists them message by message."""

import numpy as np

import fedrobust.offline  # noqa: F401 (must come before Flower)

# isort: split
from flwr.app import Array, ArrayRecord

from fedrobust.bank.memory import MemoryBank

ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"

BANK, SCORES, OWN_SCORES, RELEASE = "bank", "scores", "own_scores", "release"
NUM_EXAMPLES, SITE, JOB, MAX_ROWS = "num-examples", "partition-id", "job", "max-rows"
STATISTIC, SHARE, ROUND = "statistic", "share", "server-round"
_BANK_SETTINGS = ("quorum", "consensus", "neighbors", "clip")


def pack(**arrays: np.ndarray | None) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items() if array is not None})


def pack_bank(bank: MemoryBank) -> ArrayRecord:
    settings = {name: getattr(bank, name) for name in _BANK_SETTINGS}
    return pack(bank=bank.rows, sites=bank.sites, matrix=bank.matrix, **settings)


def unpack_bank(record: ArrayRecord) -> MemoryBank:
    settings = {name: record[name].numpy().item() for name in _BANK_SETTINGS if name in record}
    matrix = record["matrix"].numpy() if "matrix" in record else None
    return MemoryBank(record[BANK].numpy(), record["sites"].numpy(), matrix=matrix, **settings)
