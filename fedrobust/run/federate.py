"""Runs one plan's rounds over a started federation."""

import shutil
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedrobust import protocol

# isort: split
from flwr.app import ArrayRecord, ConfigRecord

from fedrobust.bank.memory import MemoryBank
from fedrobust.bank.search import Search
from fedrobust.clients.site import Plot, Site
from fedrobust.config import Attack, Config
from fedrobust.features.store import FeatureStore
from fedrobust.privacy.whitening import STEPS
from fedrobust.progress import check_cancelled, stage
from fedrobust.robustness import ClientScore
from fedrobust.run.plan import Plan
from fedrobust.run.privacy import check_lifetime, sum_rule
from fedrobust.run.schedule import Schedule
from fedrobust.strategies import BankStrategy, ZScoreFilter
from fedrobust.strategies.app import Federation, WatchedGrid
from fedrobust.strategies.private_rows import PrivateRows
from fedrobust.strategies.private_whitening import PrivateWhitening
from fedrobust.strategies.secure_whitening import SecureWhitening
from fedrobust.threshold import Threshold

Checkpoint = Callable[[int, MemoryBank], None]


@dataclass
class Outcome:
    """All that the server knows when the rounds are over."""

    bank: MemoryBank
    threshold: Threshold
    dropped: dict[int, str]
    flagged: dict[int, str]
    own_threshold: Threshold | None = None
    uploads: dict[int, np.ndarray] = field(default_factory=dict)
    counts: dict[int, int] = field(default_factory=dict)
    whitening: PrivateWhitening | None = None
    scores: dict[int, ClientScore] = field(default_factory=dict)
    rounds: list[dict[str, Any]] = field(default_factory=list)
    traffic: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, strategy: BankStrategy | PrivateWhitening, config: Config) -> "Outcome":
        assert strategy.bank is not None
        outcome = cls(strategy.bank, strategy.threshold, strategy.roster.dropped, strategy.roster.flagged)
        if isinstance(strategy, PrivateWhitening):
            outcome.whitening = strategy
        else:
            outcome.own_threshold, outcome.uploads = strategy.own_threshold, strategy.uploads
            outcome.counts = strategy.counts
        if config.inference.expect_other_sites_parts:  # which no own bank covers, so calibrate without them
            outcome.own_threshold = None
        if config.inference.anomaly_threshold is not None:
            outcome.threshold = outcome.own_threshold = Threshold(config.inference.anomaly_threshold)
        return outcome


def bank_strategy(
    config: Config,
    sites: Mapping[int, int],
    search: Search,
    shape: tuple[int, int, int] | None = None,
    samples: Sequence[Sequence[int]] | None = None,
    whole_images: bool = True,
) -> BankStrategy:
    """The server's side of a config. It is given nothing of the `attack` section.

    A site's rows vouch for its image count only with `whole_images`: an ignore mask leaves fewer.
    """
    aggregation, privacy = config.aggregation, config.privacy
    options: dict[str, Any] = {
        "params": aggregation.params,
        "bank_size": config.bank_size,
        "sites": sites,
        "samples": samples,
        "num_byzantine": aggregation.num_byzantine,
        "nearest_neighbor_mixing": aggregation.nearest_neighbor_mixing,
        "weighted_by_samples": aggregation.weighted_by_samples,
        "oversample_factor": aggregation.oversample_factor,
        "num_neighbors": config.inference.num_neighbors,
        "feature_dim": shape and shape[2],
        "min_sites": config.federated.min_clients,
        "false_alarm_rate": config.inference.false_alarm_rate,
        "seed": config.seed,
        "search": search,
    }
    if privacy:
        return PrivateRows(aggregation.strategy, privacy.promise(len(sites)), privacy.clipping_norm, **options)
    rows_per_image = config.model.coreset_ratio * shape[0] * shape[1] if shape and whole_images else None
    return BankStrategy(aggregation.strategy, rows_per_image=rows_per_image, **options)


def _private_strategy(config: Config, sites: Mapping[int, int], dim: int, f: int) -> PrivateWhitening:
    promise, aggregation = config.differential_privacy.promise(len(sites)), config.aggregation
    return (SecureWhitening if promise.shared else PrivateWhitening)(
        promise,
        dim,
        sites,
        steps=max(STEPS, min(config.federated.num_rounds, 100)),
        rule=sum_rule(aggregation.strategy),
        params=aggregation.params,
        f=f,
        nearest_neighbor_mixing=aggregation.nearest_neighbor_mixing,
        min_sites=config.federated.min_clients,
        false_alarm_rate=config.inference.false_alarm_rate,
        seed=config.seed,
    )


def make_sites(plan: Plan, store: FeatureStore, job: str) -> list[Site]:
    innocent = plan.config.model_copy(update={"attack": Attack()})
    honest, attackers = [site.number for site in plan.honest], set(plan.attackers)
    return [
        Site(
            site.number,
            job,
            plan.schedule.enrolled,
            site.photos,
            site.held_out,
            store,
            plan.config if site.number in attackers else innocent,
            Plot(site.defects, honest, len(attackers), plan.f) if site.number in attackers else None,
        )
        for site in plan.sites
    ]


def federate(
    plan: Plan, store: FeatureStore, federation: Federation, scratch: Path, checkpoint: Checkpoint | None = None
) -> Outcome:
    """Give simulated sites their files, and run the rounds."""
    check_lifetime(plan)
    job, nodes = uuid.uuid4().hex, {federation.nodes[site.number]: site.number for site in plan.sites}
    federation.grid.label = f"{plan.category.name}: "
    try:
        for site in make_sites(plan, store, job):
            site.save(scratch)
        return run_rounds(plan.config, plan.schedule, store, federation.grid, nodes, job, not plan.real, checkpoint)
    finally:
        shutil.rmtree(scratch / job, ignore_errors=True)


def run_rounds(
    config: Config,
    schedule: Schedule,
    store: FeatureStore,
    grid: WatchedGrid,
    nodes: Mapping[int, int],
    job: str,
    whole_images: bool,
    checkpoint: Checkpoint | None = None,
) -> Outcome:
    """All that the server does, in a simulation and in a deployment alike."""
    inner: BankStrategy | PrivateWhitening
    screen, rounds = None, config.federated.num_rounds
    if config.privacy and config.privacy.unit == "image":
        inner = _private_strategy(config, nodes, store.shape[2], schedule.f)
        rounds = inner.rounds
    else:
        inner = bank_strategy(config, nodes, store.search, store.shape, schedule.rounds, whole_images)
        if config.aggregation.client_scoring == "zscore":
            screen = ZScoreFilter(inner, config.aggregation.zscore_threshold)
    grid.bytes_down = grid.bytes_up = 0
    # With many rounds, one bar for all of them says more than one for each exchange.
    progress = stage(f"{grid.label}federated rounds", rounds) if rounds > 2 else nullcontext(check_cancelled)
    times = []

    def after_round(server_round: int, _: ArrayRecord) -> None:
        times.append(time.monotonic())
        advance(min(1, server_round))
        if checkpoint and inner.bank:
            checkpoint(server_round, inner.bank)

    with progress as advance:
        result = (screen or inner).start(
            grid,
            ArrayRecord(),
            rounds,
            timeout=config.federated.round_timeout,
            train_config=ConfigRecord({protocol.JOB: job}),
            evaluate_config=ConfigRecord({protocol.JOB: job}),
            evaluate_fn=after_round,
        )
    outcome = Outcome.of(inner, config)
    outcome.scores = screen.scores if screen else {}
    outcome.traffic = {"to_sites": grid.bytes_down, "to_server": grid.bytes_up}
    outcome.rounds = [
        {"round": n, "seconds": times[n] - times[n - 1]} | {key.replace("-", "_"): v for key, v in metrics.items()}
        for n, metrics in result.train_metrics_clientapp.items()
    ]
    return outcome
