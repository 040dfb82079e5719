"""The replies of a site that has no privacy to keep."""

from pathlib import Path

import numpy as np
from flwr.app import MetricRecord, RecordDict

from fedrobust import protocol
from fedrobust.bank.memory import with_own
from fedrobust.clients.attacker import falsify
from fedrobust.clients.site import Site


def send_bank(site: Site, request: RecordDict, folder: Path) -> RecordDict:
    config, arrays = request.config_records[protocol.CONFIG], request.array_records[protocol.ARRAYS]
    max_rows, server_round = (int(str(config[key])) for key in (protocol.MAX_ROWS, protocol.ROUND))
    if protocol.BANK in arrays:
        rows = site.missing_from(arrays[protocol.BANK].numpy(), max_rows)
    else:
        rows = site.first_upload(max_rows)
    sent = falsify(rows, site, folder, lambda s, extra: s.first_upload(max_rows, extra), max_rows, server_round)
    metrics = MetricRecord({protocol.NUM_EXAMPLES: sent.images})
    return RecordDict({protocol.ARRAYS: protocol.pack(bank=sent.rows), protocol.METRICS: metrics})


def send_scores(site: Site, request: RecordDict, folder: Path) -> RecordDict:
    bank = protocol.unpack_bank(request.array_records[protocol.ARRAYS])
    grids = {protocol.SCORES: site.held_out_grids(bank)}
    if site.config.aggregation.own_bank:
        own = site.held_out_grids(site.own_bank(bank))
        grids[protocol.OWN_SCORES] = list(map(with_own, grids[protocol.SCORES], own))
    scores: dict[str, np.ndarray] = {
        name: falsify(site.image_scores(values), site, folder, lambda s, _: np.empty(0), 0, 0, scores=True).rows
        for name, values in grids.items()
    }
    # The server takes no more scores than the site has bank images, and a manifest can hold out more than that.
    return RecordDict({protocol.ARRAYS: protocol.pack(**{name: v[: len(site.photos)] for name, v in scores.items()})})
