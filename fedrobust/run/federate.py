"""Runs one plan's rounds over a started federation."""

import shutil
import time
import uuid
from collections.abc import Callable, Mapping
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
from fedrobust.robustness import ClientScore
from fedrobust.run.plan import Plan
from fedrobust.strategies import BankStrategy, ZScoreFilter
from fedrobust.strategies.app import Federation
from fedrobust.threshold import Threshold


@dataclass
class Outcome:
    """All that the server knows when the rounds are over."""

    bank: MemoryBank
    threshold: Threshold
    own_threshold: Threshold | None
    dropped: dict[int, str]
    flagged: dict[int, str]
    uploads: dict[int, np.ndarray] = field(default_factory=dict)
    counts: dict[int, int] = field(default_factory=dict)
    scores: dict[int, ClientScore] = field(default_factory=dict)
    rounds: list[dict[str, Any]] = field(default_factory=list)
    traffic: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, strategy: BankStrategy, config: Config) -> "Outcome":
        assert strategy.bank is not None
        threshold, own = strategy.threshold, strategy.own_threshold
        if config.inference.anomaly_threshold is not None:
            threshold = own = Threshold(config.inference.anomaly_threshold)
        roster = strategy.roster
        return cls(strategy.bank, threshold, own, roster.dropped, roster.flagged, strategy.uploads, strategy.counts)


Checkpoint = Callable[[int, MemoryBank], None]


def bank_strategy(config: Config, sites: Mapping[int, int], search: Search, **checks: Any) -> BankStrategy:
    """The server's side of a config. It is given nothing of the `attack` section."""
    options = config.aggregation
    return BankStrategy(
        options.strategy,
        params=options.params,
        bank_size=config.bank_size,
        sites=sites,
        num_byzantine=options.num_byzantine,
        nearest_neighbor_mixing=options.nearest_neighbor_mixing,
        weighted_by_samples=options.weighted_by_samples,
        oversample_factor=options.oversample_factor,
        num_neighbors=config.inference.num_neighbors,
        min_sites=config.federated.min_clients,
        false_alarm_rate=config.inference.false_alarm_rate,
        seed=config.seed,
        search=search,
        **checks,
    )


def make_sites(plan: Plan, store: FeatureStore, job: str) -> list[Site]:
    innocent = plan.config.model_copy(update={"attack": Attack()})
    honest = [site.number for site in plan.honest]
    return [
        Site(
            site.number,
            job,
            len(plan.sites),
            site.photos,
            site.held_out,
            store,
            innocent if site.number in honest else plan.config,
            None if site.number in honest else Plot(site.defects, honest, len(plan.attackers), plan.f),
        )
        for site in plan.sites
    ]


def federate(
    plan: Plan, store: FeatureStore, federation: Federation, scratch: Path, checkpoint: Checkpoint | None = None
) -> Outcome:
    config, grid, job = plan.config, federation.grid, uuid.uuid4().hex
    height, width, dim = store.shape
    nodes = {federation.nodes[site.number]: site.number for site in plan.sites}
    rows_per_image = config.model.coreset_ratio * height * width
    inner = bank_strategy(config, nodes, store.search, feature_dim=dim, rows_per_image=rows_per_image)
    screened = config.aggregation.client_scoring == "zscore"
    screen = ZScoreFilter(inner, config.aggregation.zscore_threshold) if screened else None
    grid.label, grid.bytes_down, grid.bytes_up = f"{plan.category.name}: ", 0, 0
    times = []

    def after_round(server_round: int, _: ArrayRecord) -> None:
        times.append(time.monotonic())
        if checkpoint and inner.bank:
            checkpoint(server_round, inner.bank)

    try:
        for site in make_sites(plan, store, job):
            site.save(scratch)
        result = (screen or inner).start(
            grid,
            ArrayRecord(),
            config.federated.num_rounds,
            timeout=config.federated.round_timeout,
            train_config=ConfigRecord({protocol.JOB: job}),
            evaluate_config=ConfigRecord({protocol.JOB: job}),
            evaluate_fn=after_round,
        )
    finally:
        shutil.rmtree(scratch / job, ignore_errors=True)
    outcome = Outcome.of(inner, config)
    outcome.scores = screen.scores if screen else {}
    outcome.traffic = {"to_sites": grid.bytes_down, "to_server": grid.bytes_up}
    outcome.rounds = [
        {"round": n, "seconds": times[n] - times[n - 1]} | {key.replace("-", "_"): v for key, v in metrics.items()}
        for n, metrics in result.train_metrics_clientapp.items()
    ]
    return outcome
