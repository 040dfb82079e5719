"""Takes one plan's sites through the life cycle, over a started grid."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from flwr.app import ConfigRecord, RecordDict

from fedrobust.core.progress import stage
from fedrobust.features.store import FeatureStore
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.opening import site_of
from fedrobust.models.base import Model
from fedrobust.models.suspects import LEAST_PHOTOS
from fedrobust.planning.labels import with_labels_checked
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.privacy import check_lifetime
from fedrobust.results.assess import Outcome
from fedrobust.simulation.attacker import AttackPlan
from fedrobust.strategies.rounds import run_rounds
from fedrobust.transport import protocol
from fedrobust.transport.grid import WatchedGrid


def _checked_by_the_sites(plan: Plan, store: FeatureStore, grid: WatchedGrid, scratch: Path) -> Plan:
    """The plan with its labels checked. The sites do that work side by side, and leave it in the shared cache."""
    job = uuid.uuid4().hex
    large_enough = [site for site in plan.sites if len(site.indices) >= LEAST_PHOTOS]
    with ExitStack() as leaving:
        contents = {}
        for planned in large_enough if plan.config.data.check_labels else ():
            leaving.callback(site_of(plan, planned, store).join(scratch / job).leave)
            contents[planned.number] = RecordDict({protocol.CONFIG: ConfigRecord({protocol.JOB: job})})
        grid.tell(protocol.PREPARE, contents, plan.config.federated.round_timeout)
    return with_labels_checked(plan, store)


def federate(
    plan: Plan,
    store: FeatureStore,
    grid: WatchedGrid,
    scratch: Path,
    installing: Sequence[SitePlan] = (),
    checkpoint: Callable[[int, Model], None] = lambda server_round, model: None,
    make_coordinator: Callable[..., Coordinator] = Coordinator,
) -> Outcome:
    """Only the `installing` sites make their finished model, since that builds an own bank for each."""
    check_lifetime(plan)
    grid.label = f"{plan.category.name}: "
    plan = _checked_by_the_sites(plan, store, grid, scratch)
    config, job, (height, width, _) = plan.config, uuid.uuid4().hex, store.shape
    # A site's rows vouch for its image count, unless an ignore mask or privacy leaves fewer.
    rows_per_image = 0 if plan.real or config.privacy else config.model.coreset_ratio * height * width
    coordinator = make_coordinator(config, store.shape, store.search, plan.schedule.rounds, rows_per_image)
    grid.bytes_down = grid.bytes_up = 0
    known = {"honest_sites": [site.number for site in plan.honest], "attackers": len(plan.attackers), "f": plan.f}
    sites, installed = {}, {}
    with ExitStack() as leaving:
        for planned in plan.sites:
            site = sites[planned.number] = site_of(plan, planned, store).join(scratch / job)
            leaving.callback(site.leave)
            if site.number in plan.attackers:
                held = {"defects": [s.photo for s in planned.defects], "kinds": [s.folder for s in planned.defects]}
                AttackPlan.model_validate({"attack": config.attack} | held | known).give_to(site)
        rounds = run_rounds(coordinator, grid, list(sites), job, lambda n: checkpoint(n, coordinator.publish().model))
        with stage(f"{grid.label}sites are installing the model", len(installing)) as advance:
            for planned in installing:
                installed[planned.number] = sites[planned.number].install(coordinator.publish())
                advance(1)
    return Outcome(plan, coordinator, installed, rounds, {"to_sites": grid.bytes_down, "to_server": grid.bytes_up})
