"""Runs a coordinator's rounds over a grid, in a simulation and in a deployment alike."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedrobust.core.progress import check_cancelled, stage
from fedrobust.federation.coordinator import Coordinator
from fedrobust.strategies.adapter import CoordinatorStrategy, SecureSumStrategy
from fedrobust.transport import protocol
from fedrobust.transport.grid import WatchedGrid


def run_rounds(
    coordinator: Coordinator,
    grid: WatchedGrid,
    sites: list[int],
    job: str,
    after_round: Callable[[int], None] | None = None,
) -> list[dict[str, object]]:
    """Returns each round's figures and time."""
    config, rounds, times = coordinator.config, len(coordinator.kind.steps), []
    adapter = SecureSumStrategy if config.privacy and config.privacy.noise == "shared" else CoordinatorStrategy
    strategy = adapter(coordinator, {grid.nodes[site]: site for site in sites}, rounds)
    strategy.empties_replies, named = True, ConfigRecord({protocol.JOB: job})

    def finished(server_round: int, _: ArrayRecord) -> None:
        times.append(time.monotonic())
        advance(min(1, server_round))
        if after_round and server_round:
            after_round(server_round)

    # With many rounds, one bar for all of them says more than one for each exchange.
    with stage(f"{grid.label}federated rounds", rounds) if rounds > 2 else nullcontext(check_cancelled) as advance:
        result = strategy.start(
            cast(Grid, grid), ArrayRecord(), rounds, config.federated.round_timeout, named, named, finished
        )
    return [
        {"round": n, "seconds": times[n] - times[n - 1]} | {key.replace("-", "_"): v for key, v in metrics.items()}
        for n, metrics in result.train_metrics_clientapp.items()
    ]
