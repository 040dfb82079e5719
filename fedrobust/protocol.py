"""The records that server and sites exchange. docs/architecture.md lists them message by message."""

import math

import numpy as np

import fedrobust.offline  # noqa: F401 (must come before Flower)

# isort: split
from flwr.app import Array, ArrayRecord

from fedrobust.bank.memory import MemoryBank

ARRAYS, CONFIG, METRICS = "arrays", "config", "metrics"

BANK, SCORES, OWN_SCORES, RELEASE = "bank", "scores", "own_scores", "release"
NUM_EXAMPLES, SITE, JOB, MAX_ROWS = "num-examples", "partition-id", "job", "max-rows"
STATISTIC, SHARE, ROUND = "statistic", "share", "server-round"


def pack(**arrays: np.ndarray | None) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items() if array is not None})


def pack_bank(bank: MemoryBank) -> ArrayRecord:
    rule = np.array([-1 if bank.quorum is None else bank.quorum, bank.neighbors, bank.clip or 0.0])
    return pack(bank=bank.rows, sites=bank.sites, rule=rule, matrix=bank.matrix)


def unpack_bank(record: ArrayRecord) -> MemoryBank:
    quorum, neighbors, clip = record["rule"].numpy().tolist()
    return MemoryBank(
        record[BANK].numpy(),
        record["sites"].numpy(),
        None if quorum < 0 else int(quorum),
        int(neighbors),
        record["matrix"].numpy() if "matrix" in record else None,
        clip or None,
    )


def max_rows(bank_size: int, oversample_factor: float) -> int:
    """The largest upload in one round. No rule could use more from one site."""
    return math.ceil(bank_size * oversample_factor)
