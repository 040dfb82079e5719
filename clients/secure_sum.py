"""A site's side of Flower's SecAgg+, which speaks Flower's older record layout."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, RECORD_KEY_STATE
from flwr.compat.common.recorddict_compat import fitres_to_recorddict, recorddict_to_fitins

from fedrobust import protocol
from fedrobust.privacy.ledger import Refusal
from fedrobust.privacy.promise import SECURE_MODULUS, SECURE_RANGE, Promise
from fedrobust.privacy.whitening import as_bank


def is_secure(message: Message) -> bool:
    """True only for messages that `secure_sum_mod` masks the reply to."""
    return message.metadata.message_type == "train" and RECORD_KEY_CONFIGS in message.content.config_records


def secure_sum_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Flower's mod would claim every `train` message, plain runs' too."""
    return secaggplus_mod(message, context, call_next) if is_secure(message) else call_next(message, context)


def read_request(message: Message) -> RecordDict:
    """The request in our own layout."""
    request = recorddict_to_fitins(message.content, keep_input=True)
    matrices = parameters_to_ndarrays(request.parameters)
    arrays = protocol.pack_bank(as_bank(matrices[0])) if matrices else ArrayRecord()
    return RecordDict({protocol.ARRAYS: arrays, protocol.CONFIG: ConfigRecord(dict(request.config))})


def check_terms(context: Context, promise: Promise) -> None:
    """The server chose the sum's terms. A share of the noise is enough only under the ones agreed."""
    terms = context.state.config_records[RECORD_KEY_STATE]
    agreed = {
        "sample_num": promise.sites,
        "share_num": promise.sites,
        "threshold": promise.quorum,
        "clipping_range": SECURE_RANGE,
        "target_range": promise.levels,
        "mod_range": SECURE_MODULUS,
        "max_weight": 1.0,
    }
    for name, value in agreed.items():
        if terms[name] != value:
            raise Refusal(f"refuses a secure sum whose {name} is not {value}")


def write_reply(values: np.ndarray) -> RecordDict:
    """The weight travels unmasked, so it is 1 and not the site's number of images."""
    return fitres_to_recorddict(FitRes(Status(Code.OK, ""), ndarrays_to_parameters([values]), 1, {}), keep_input=False)
