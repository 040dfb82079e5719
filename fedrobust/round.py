"""The one round that the simulation, the timeline, the service and the Flower app all run.

It gets the sites ready, takes a method through its own rounds, publishes the model, and delivers it. The four differ
only in their `Host`. Each site then makes its own model of the shared one: with `Site.install` in a simulation or a
Flower app, and with its marks, its choices and a gate in `plant/versions.py` where rounds follow each other.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from flwr.serverapp import Grid

from fedrobust.core.progress import check_cancelled, stage
from fedrobust.federation.coordinator import Coordinator, Release
from fedrobust.strategies.adapter import CoordinatorStrategy, SecureSumStrategy
from fedrobust.transport import protocol
from fedrobust.transport.grid import Answers, WatchedGrid

RoundLog = list[dict[str, object]]  # the figures and the time of each of a method's rounds


class Host(ABC):
    """Where a round takes place: how it reaches its sites, and where its state is kept.

    Attributes:
        job: The name under which the sites know this round.
        sites: The numbers of the sites that take part.
        timeout: The seconds to wait for the sites' replies to one request.
    """

    grid: WatchedGrid
    job: str
    sites: list[int]
    timeout: float

    @abstractmethod
    def calls_to_get_ready(self) -> Mapping[int, RecordDict]:
        """What each site is sent first. It then checks its labels, and embeds its photos."""

    @abstractmethod
    def coordinator(self, ready: Answers) -> Coordinator:
        """The round's coordinator. Raises if too few sites are ready, before any has sent or spent anything."""

    def after_round(self, server_round: int, coordinator: Coordinator) -> None:
        """Is called after each of the method's rounds."""
        return

    @abstractmethod
    def publish(self, coordinator: Coordinator, release: Release, log: RoundLog) -> None:
        """Keep the shared model."""

    def deliver(self, release: Release) -> Answers:
        """Hand the model to its recipients, each of which makes its own of it."""
        model = protocol.write_published(release.published)
        contents = {site: self.delivery(site, model, release) for site in release.recipients}
        return self.grid.tell(protocol.FINISH, contents, self.timeout)

    def delivery(self, site: int, model: RecordDict, release: Release) -> RecordDict:
        """What one site is sent last."""
        return model


@dataclass(frozen=True)
class RoundResult:
    coordinator: Coordinator
    release: Release
    log: RoundLog
    receipts: Answers


def run_round(host: Host) -> RoundResult:
    ready = host.grid.tell(protocol.PREPARE, host.calls_to_get_ready(), host.timeout)
    coordinator = host.coordinator(ready)
    log = _ask_check_and_combine(host, coordinator)
    release = coordinator.release()
    host.publish(coordinator, release, log)
    return RoundResult(coordinator, release, log, host.deliver(release))


def _ask_check_and_combine(host: Host, coordinator: Coordinator) -> RoundLog:
    """Run the method's rounds, and then the exchange of held-out scores, as a Flower strategy."""
    grid = host.grid
    rounds = len(coordinator.method.rounds)
    guarantee = coordinator.aggregator.guarantee_for(len(host.sites))
    strategy_class = SecureSumStrategy if guarantee and guarantee.shared else CoordinatorStrategy
    strategy = strategy_class(coordinator, {grid.nodes[site]: site for site in host.sites}, rounds, host.timeout)
    strategy.empties_replies = True
    job = ConfigRecord({protocol.JOB: host.job})
    times = []

    def after_round(server_round: int, _: ArrayRecord) -> None:
        times.append(time.monotonic())
        advance(min(1, server_round))  # Flower also calls this before the first round
        if server_round:
            host.after_round(server_round, coordinator)

    # With many rounds, one bar for all of them says more than one for each exchange.
    with stage(f"{grid.label}federated rounds", rounds) if rounds > 2 else nullcontext(check_cancelled) as advance:
        result = strategy.start(
            cast(Grid, grid),
            initial_arrays=ArrayRecord(),
            num_rounds=rounds,
            timeout=host.timeout,
            train_config=job,
            evaluate_config=job,
            evaluate_fn=after_round,
        )
    log: RoundLog = []
    for number, metrics in result.train_metrics_clientapp.items():
        figures = {name.replace("-", "_"): value for name, value in metrics.items()}
        log.append({"round": number, "seconds": times[number] - times[number - 1], **figures})
    return log
