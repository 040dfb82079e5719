"""A federation over time. Each step is one round of a lasting federation, with every site's gate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import write_json
from fedrobust.core.folder import claim, publish, refuse_finished
from fedrobust.core.progress import log
from fedrobust.detector.loading import load_model
from fedrobust.features.cache import ArrayCache
from fedrobust.features.store import FeatureStore
from fedrobust.federation.coordinator import Coordinator, Release
from fedrobust.federation.lasting import OFFLINE, LastingCoordinator, Standing, taking_part
from fedrobust.federation.opening import without_privacy
from fedrobust.federation.site import Site
from fedrobust.federation.stored_updates import Journal, Releases, Trained, Uploads
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.cautions import majority_notes
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.privacy import with_lasting_ledger
from fedrobust.planning.sources import load_categories
from fedrobust.planning.timeline import Moment, Step, moments, plan_of_round
from fedrobust.plant.folder import ModelFolder
from fedrobust.plant.gate import GateResult
from fedrobust.plant.source import FiledSite, Source
from fedrobust.plant.versions import offer
from fedrobust.results.assess import Assessment
from fedrobust.results.baselines import Arm
from fedrobust.results.figures import Figures
from fedrobust.results.personal_arms import personal_arms
from fedrobust.scoring.cached import Scoring
from fedrobust.simulation.federate import SimulatedHost
from fedrobust.simulation.launch import run_federation
from fedrobust.transport.grid import WatchedGrid

FORMAT_VERSION = 1
TIMELINE_FILE = "timeline.json"


class _BesideGoingAlone(Assessment):
    """Measures each site's model for a version, and its model alone."""

    @cached_property
    def arms(self) -> dict[int, dict[str, Arm]]:
        if self.plan.method.is_personal:
            found = personal_arms(self.plan, self.installed, self.published, self.scoring.store)
            return {site: {arm: arms[arm] for arm in ("federated", "local")} for site, arms in found.items()}
        alone = {number: without_privacy(site).personalize(None) for number, site in self.playing.items()}
        return {
            number: {"federated": Arm.installed(model), "local": Arm.installed(alone[number])}
            for number, model in self.installed.items()
        }

    def counts(self, site: SitePlan, arm: str) -> Figures:
        """Mistakes and images, as pairs. A model with no threshold decides on no image."""
        figures = self.measured[site.number][arm]
        threshold = figures["threshold"]
        kinds = np.array([sample.folder for sample in site.test], str)
        defective = np.array([sample.defective for sample in site.test], bool)

        def among(chosen: np.ndarray) -> list[int]:
            if threshold is None:
                return [0, 0]
            is_wrong = (np.array(figures["image_scores"]) > threshold) != defective
            return [int(is_wrong[chosen].sum()), int(chosen.sum())]

        by_kind = {str(kind): among(kinds == kind) for kind in np.unique(kinds[defective])}
        return {"escapes": among(defective), "false_alarms": among(~defective), "escapes_by_kind": by_kind}


class _StepHost(SimulatedHost):
    """One step's round, with a lasting coordinator, and sites that gate and install as real ones do."""

    def __init__(self, federation: "_Federation", number: int, moment: Moment, plan: Plan, grid: WatchedGrid) -> None:
        super().__init__(plan, federation.store, grid, federation.scratch, plan.honest)
        self._federation = federation
        self._number = number
        self._moment = moment
        self.gates: dict[int, GateResult] = {}

    @property
    def training_labels(self) -> dict[str, set[str]]:
        return {site.name: self.joined[site.number].training_labels for site in self.plan.sites}

    def make_coordinator(self, coordinator_class: type[Coordinator], **others: Any) -> Coordinator:
        return super().make_coordinator(
            LastingCoordinator,
            names=[site.name for site in self.plan.sites],
            version=self._number,
            uploads=self._federation.uploads,
            releases=self._federation.releases,
            journal=Journal(self.scratch / f"journal{self._number}"),
            standing=self._federation.standing(self._moment, self.training_labels),
            absent={site.number: OFFLINE for site in self.plan.sites if site.name in self._moment.step.offline},
        )

    def install(self, site: Site, release: Release) -> None:
        if site.number not in release.recipients:
            return
        name = self.plan.sites[site.number].name
        source = Source.of(FiledSite.of(site, self._moment.defects[name]), site.receive(release.published))
        outcome = offer(self._federation.model_folder(name), source, self.store)
        self.installed[site.number] = outcome.model
        self.gates[site.number] = outcome.gate


@dataclass
class _Federation:
    """What lasts from step to step.

    Attributes:
        latest: By site, the figures that it was last shown with.
        uploaded: Each site as it was at its last upload.
        noisy_images: With `holds`, describes the last version that went to all.
        trained: Its weights, if training may go on from them. They have learned the labels in `taught`, by site.
    """

    whole: Plan
    store: FeatureStore
    scratch: Path
    latest: dict[str, Figures] = field(default_factory=dict)
    uploaded: dict[str, SitePlan] = field(default_factory=dict)
    noisy_images: float | None = None
    holds: Sequence[str] = ()
    trained: Trained | None = None
    taught: dict[str, set[str]] = field(default_factory=dict)

    @property
    def uploads(self) -> Uploads:
        return Uploads(self.scratch / "uploads", "")

    @property
    def releases(self) -> Releases:
        return Releases(self.scratch / "releases")

    def model_folder(self, name: str) -> ModelFolder:
        return ModelFolder(self.scratch / "lines" / name)

    def standing(self, moment: Moment, labels: Mapping[str, set[str]]) -> Standing:
        if not moment.sites.keys() >= set(self.holds):
            return Standing(served=set(self.latest))
        trained = None
        if self.trained and all(taught <= labels.get(name, set()) for name, taught in self.taught.items()):
            trained = self.trained._replace(are_current=labels == self.taught and not moment.hostile)
        return Standing(self.noisy_images, set(self.latest), trained)

    def step(self, number: int, moment: Moment, grid: WatchedGrid) -> Figures:
        offline = moment.step.offline
        for name in moment.step.leave:
            self.uploads.forget(name)
            self.releases.forget(name)
        self.uploaded |= {name: site for name, site in moment.sites.items() if name not in offline}
        names = taking_part(moment.sites, offline, self.uploads, self.whole.config.federated.min_clients)
        plan = plan_of_round(self.whole, [self.uploaded[name] for name in names], moment.hostile)
        host = _StepHost(self, number, moment, plan, grid)
        outcome = host.run()

        coordinator: Any = outcome.coordinator
        release = outcome.release
        holds = coordinator.names_held(release)
        if not release.withheld:
            self.noisy_images = coordinator.noisy_images
            self.holds = holds
            since = coordinator.trained_since(number, release)
            self.trained = Trained(release.published.model.dump(), since, holds) if since else None
            self.taught = host.training_labels
        assessment = _BesideGoingAlone.of(outcome, Scoring(self.store, keep=True))
        notes = [*majority_notes(plan.config, plan.schedule), *coordinator.notes]
        for site in assessment.sites:
            self._count(number, site, assessment, host.gates[site.number])
            notes += [f"site {site.name}: {note}" for note in assessment.findings(site).notes()]
        if release.withheld:
            notes.append(f"step {number}: {release.withheld}")
        gates = {names[site]: gate.model_dump() for site, gate in host.gates.items()}
        shown = [name for name in moment.sites if name in self.latest and name not in moment.hostile]
        return {
            "step": number,
            "events": str(moment.step),
            "holds": holds,
            "left_out": {names[site]: why for site, why in coordinator.roster.left_out.items()},
            "notes": notes,
            "sites": {name: self.latest[name] | {"gate": gates.get(name)} for name in shown},
        }

    def _count(self, number: int, site: SitePlan, assessment: _BesideGoingAlone, gate: GateResult) -> None:
        """Note the mistakes on the site's line. A model that stays keeps its counts, as the test images do."""
        alone = assessment.counts(site, "local")
        line = self.latest.get(site.name, {"version": 0, "federated": alone})
        if not gate.objection:
            line = {"version": number, "federated": assessment.counts(site, "federated")}
        self.latest[site.name] = line | {"local": alone}


def plan_timeline(config: Config, steps: Sequence[Step], scratch: Path) -> tuple[Plan, list[Moment]]:
    config = with_lasting_ledger(config, scratch / "ledger")
    category, *others = load_categories(config, scratch)
    require(not others, "data.categories: a timeline follows one category; name it")
    whole = make_plan(config, category)
    return whole, list(moments(whole, category, steps))


def run_timeline(
    config: Config,
    steps: Sequence[Step],
    overwrite: bool = False,
    verbose: bool = False,
    write_page: Callable[[dict[str, Any], Path], object] = lambda record, folder: None,
) -> dict[str, Any]:
    """Play the steps. Writes the record that it returns, and the model that each site's line ends with."""
    out = config.output.dir
    refuse_finished([out / name for name in (TIMELINE_FILE, "report.html", "sites")], overwrite)
    with claim(out) as scratch:
        whole, planned = plan_timeline(config, steps, scratch)
        federation = _Federation(whole, whole.open_store(ArrayCache(scratch / "cache")), scratch)
        found = []

        def work(grid: WatchedGrid) -> None:
            for number, moment in enumerate(planned, 1):
                log.info("step %d of %d: %s", number, len(planned), moment.step)
                try:
                    found.append(federation.step(number, moment, grid))
                except FedRobustError as error:
                    raise FedRobustError(f"timeline, step {number}: {error}") from error

        run_federation(len(whole.sites), config.training, scratch, work, verbose)
        record = {
            "format_version": FORMAT_VERSION,
            "category": whole.category.name,
            "real_sites": whole.real,
            "private": bool(config.privacy),
            "notes": list(map(str, whole.notes)),
            "config": config.model_dump(mode="json", exclude_unset=True),
            "steps": found,
        }
        staged = scratch / "staged"
        write_json(staged / TIMELINE_FILE, record)
        for name in federation.latest:
            load_model(federation.model_folder(name).path).save(staged / "sites" / name)
        write_page(record, staged)
        publish(staged, out, ["sites", "figures", "tables"] if (out / TIMELINE_FILE).exists() else [])
    return record
