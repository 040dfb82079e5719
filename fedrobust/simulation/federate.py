"""Runs one plan's sites through a round, over a started grid."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, RecordDict

from fedrobust.core.progress import stage
from fedrobust.detector.detector import Detector
from fedrobust.features.store import FeatureStore
from fedrobust.federation.coordinator import Coordinator, Release
from fedrobust.federation.opening import site_of
from fedrobust.federation.site import Site
from fedrobust.models.base import Model
from fedrobust.models.suspects import LEAST_PHOTOS
from fedrobust.planning.labels import with_labels_checked
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.privacy import check_lifetime
from fedrobust.results.assess import Outcome
from fedrobust.round import Host, RoundLog, run_round
from fedrobust.simulation.attacker import AttackPlan
from fedrobust.transport import protocol
from fedrobust.transport.grid import Answers, WatchedGrid

Checkpoint = Callable[[int, Model], None]


class SimulatedHost(Host):
    """Plays all sites of a plan. They answer from a folder in `scratch`, and install their models in this process.

    Attributes:
        installing: The sites that make their finished model, which is costly.
        checkpoint: Is given the shared model after each of the method's rounds.
    """

    def __init__(
        self,
        plan: Plan,
        store: FeatureStore,
        grid: WatchedGrid,
        scratch: Path,
        installing: Sequence[SitePlan] = (),
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.plan = plan
        self.store = store
        self.grid = grid
        self.scratch = scratch
        self.installing = [site.number for site in installing]
        self.checkpoint = checkpoint
        self.job = uuid.uuid4().hex
        self.sites = [site.number for site in plan.sites]
        self.timeout = plan.config.federated.round_timeout
        self.joined: dict[int, Site] = {}
        self.installed: dict[int, Detector] = {}
        self._leaving = ExitStack()

    def run(self) -> Outcome:
        check_lifetime(self.plan)
        self.grid.label = f"{self.plan.category.name}: "
        with self._leaving:
            result = run_round(self)
        traffic = {"to_sites": self.grid.bytes_down, "to_server": self.grid.bytes_up}
        return Outcome(self.plan, result.coordinator, result.release, self.installed, result.log, traffic)

    def calls_to_get_ready(self) -> Mapping[int, RecordDict]:
        """The sites check their labels side by side, and leave that work in the shared cache."""
        if not self.plan.config.data.check_labels:
            return {}
        large_enough = [site for site in self.plan.sites if len(site.indices) >= LEAST_PHOTOS]
        for planned in large_enough:
            self._join(planned)
        return {
            site.number: RecordDict({protocol.CONFIG: ConfigRecord({protocol.JOB: self.job})}) for site in large_enough
        }

    def coordinator(self, ready: Answers) -> Coordinator:
        self.plan = with_labels_checked(self.plan, self.store)
        for planned in self.plan.sites:
            site = self._join(planned)
            if planned.number in self.plan.attackers:
                AttackPlan.of(self.plan, planned).give_to(site)
        self.grid.bytes_down = 0
        self.grid.bytes_up = 0
        return self.make_coordinator(Coordinator)

    def make_coordinator(self, coordinator_class: type[Coordinator], **others: Any) -> Coordinator:
        config = self.plan.config
        height, width, _ = self.store.shape
        # A site's rows vouch for its image count, unless an ignore mask or privacy leaves fewer.
        rows_per_image = 0 if self.plan.real or config.privacy else config.model.coreset_ratio * height * width
        samples = self.plan.schedule.rounds
        return coordinator_class.of(
            config, self.store.shape, self.store.search, rows_per_image, samples=samples, **others
        )

    def after_round(self, server_round: int, coordinator: Coordinator) -> None:
        if self.checkpoint:
            self.checkpoint(server_round, coordinator.publish().model)

    def publish(self, coordinator: Coordinator, release: Release, log: RoundLog) -> None:
        """The run writes the model, once it has measured it."""

    def deliver(self, release: Release) -> Answers:
        with stage(f"{self.grid.label}sites are installing the model", len(self.installing)) as advance:
            for number in self.installing:
                self.install(self.joined[number], release)
                advance(1)
        return Answers({}, {})

    def install(self, site: Site, release: Release) -> None:
        """A single run has no earlier model to gate against, and measures a dropped site as well."""
        self.installed[site.number] = site.install(release.published)

    def _join(self, planned: SitePlan) -> Site:
        site = site_of(self.plan, planned, self.store).join(self.scratch / self.job)
        self._leaving.callback(site.leave)
        self.joined[site.number] = site
        return site


def federate(
    plan: Plan,
    store: FeatureStore,
    grid: WatchedGrid,
    scratch: Path,
    installing: Sequence[SitePlan] = (),
    checkpoint: Checkpoint | None = None,
) -> Outcome:
    return SimulatedHost(plan, store, grid, scratch, installing, checkpoint).run()
