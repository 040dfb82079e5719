"""A federation over time. Each step is one round of a lasting federation, with every site's gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import write_json
from fedrobust.core.folder import claim, publish, refuse_finished
from fedrobust.core.progress import log
from fedrobust.detector.detector import Detector
from fedrobust.detector.scoring import Scoring
from fedrobust.features.cache import ArrayCache
from fedrobust.features.store import FeatureStore
from fedrobust.federation.gate import going_alone, try_at_gate
from fedrobust.federation.lasting import LastingCoordinator, Uploads, check_attendance
from fedrobust.federation.opening import site_of
from fedrobust.federation.site import Site
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.cautions import majority_notes
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.privacy import with_lasting_ledger
from fedrobust.planning.sources import load_categories
from fedrobust.planning.timeline import Moment, Step, moments, plan_of_round
from fedrobust.results.assess import Assessment
from fedrobust.results.baselines import Arm
from fedrobust.results.figures import Figures
from fedrobust.results.left_out import lesson_arms
from fedrobust.simulation.federate import federate
from fedrobust.simulation.launch import run_federation
from fedrobust.transport.grid import WatchedGrid

FORMAT_VERSION = 1
TIMELINE_FILE = "timeline.json"


@dataclass(frozen=True)
class _BesideGoingAlone(Assessment):
    alone: dict[int, Detector]

    @cached_property
    def arms(self) -> dict[int, dict[str, Arm]]:
        if not self.plan.config.lessons:
            return {
                n: {"federated": Arm.installed(d), "local": Arm.installed(self.alone[n])}
                for n, d in self.installed.items()
            }
        found = lesson_arms(self.plan, self.installed, self.published, self.scoring.store)
        return {n: {arm: arms[arm] for arm in ("federated", "local")} for n, arms in found.items()}

    def counts(self, site: SitePlan, arm: str) -> Figures:
        """Mistakes and images, as pairs. A model with no threshold decides on no image."""
        figures, kinds = self.measured[site.number][arm], np.array([sample.folder for sample in site.test], str)
        threshold = np.inf if figures["threshold"] is None else figures["threshold"]
        defective = np.array([sample.defective for sample in site.test], bool)
        wrong = (np.array(figures["image_scores"]) > threshold) != defective

        def among(chosen: np.ndarray) -> list[int]:
            return [0, 0] if figures["threshold"] is None else [int(wrong[chosen].sum()), int(chosen.sum())]

        by_kind = {str(kind): among(kinds == kind) for kind in np.unique(kinds[defective])}
        return {"escapes": among(defective), "false_alarms": among(~defective), "escapes_by_kind": by_kind}


@dataclass(frozen=True)
class _Line:
    site: Site
    model: Detector
    version: int
    counts: Figures


@dataclass
class _Federation:
    whole: Plan
    store: FeatureStore
    scratch: Path
    lines: dict[str, _Line] = field(default_factory=dict)
    latest: dict[str, Figures] = field(default_factory=dict)  # what each site was last shown with
    uploaded: dict[str, SitePlan] = field(default_factory=dict)  # each site as it was at its last upload
    standing: tuple[float | None, Sequence[str]] = (None, ())  # the images and sites of the last version for all

    def step(self, number: int, moment: Moment, grid: WatchedGrid) -> Figures:
        kept, offline = Uploads(self.scratch / "uploads", ""), moment.step.offline
        for name in moment.step.leave:
            kept.forget(name)
        self.uploaded |= {name: site for name, site in moment.sites.items() if name not in offline}
        names = [name for name in moment.sites if name not in offline or kept.of(name)]
        check_attendance(self.whole.config, moment.sites, names)
        plan = plan_of_round(self.whole, [self.uploaded[name] for name in names], moment.hostile)
        absent = {site.number: "is offline" for site in plan.sites if site.name in offline}
        lasting = partial(
            LastingCoordinator, names=names, kept=kept, journal=self.scratch / f"journal{number}", absent=absent
        )
        installing = [site for site in plan.honest if site.number not in absent]
        outcome = federate(plan, self.store, grid, self.scratch, installing, make_coordinator=lasting)
        plan, coordinator = outcome.plan, outcome.coordinator
        assert isinstance(coordinator, LastingCoordinator)
        coordinator.keep_uploads()
        images, holds = self.standing
        if not (thin := coordinator.too_thin(images if moment.sites.keys() >= {*holds} else None)):
            self.standing = coordinator.noisy_images, coordinator.held
        present = [site for site in plan.honest if site.number in coordinator.present]
        getting = [site for site in present if not (thin and site.name in self.lines)]
        sites = {s.number: site_of(plan, s, self.store) for s in getting}
        installed, alone = {n: outcome.installed[n] for n in sites}, {n: going_alone(site) for n, site in sites.items()}
        assessment = _BesideGoingAlone(plan, installed, coordinator.publish().model, Scoring(self.store, True), alone)
        gates = {plan.sites[n].name: self._offer(number, site, assessment, moment) for n, site in sites.items()}
        shown = {name: self.latest[name] for name in moment.sites if name in self.latest and name not in moment.hostile}
        return {
            "step": number,
            "events": str(moment.step),
            "holds": coordinator.held,
            "left_out": {names[site]: why for site, why in coordinator.roster.left_out.items()},
            "notes": [
                *majority_notes(plan.config, plan.schedule),
                *coordinator.notes,
                *(f"site {site.name}: {note}" for site in getting for note in assessment.findings(site).notes()),
                *[f"step {number}: {thin}"] * bool(thin),
            ],
            "sites": {name: figures | {"gate": gates.get(name)} for name, figures in shown.items()},
        }

    def _offer(self, number: int, site: Site, assessment: _BesideGoingAlone, moment: Moment) -> Figures:
        """A model that stays on the line keeps its counts, as the test images are the same at every step."""
        planned = assessment.plan.sites[site.number]
        new, alone = assessment.installed[site.number], assessment.counts(planned, "local")
        line = self.lines.get(planned.name) or _Line(site, assessment.alone[site.number], 0, alone)
        gate = try_at_gate(site, line.model, new, moment.defects[planned.name])
        line = line if gate.objection else _Line(site, new, number, assessment.counts(planned, "federated"))
        self.lines[planned.name] = line
        self.latest[planned.name] = {"version": line.version, "federated": line.counts, "local": alone}
        return gate.model_dump()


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
    """Writes the record that it returns, and the model that each site's line ends with."""
    out = config.output.dir
    refuse_finished([out / name for name in (TIMELINE_FILE, "report.html", "sites")], overwrite)
    with claim(out) as scratch:
        whole, planned = plan_timeline(config, steps, scratch)
        federation, found = _Federation(whole, whole.open_store(ArrayCache(scratch / "cache")), scratch), []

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
        write_json((staged := scratch / "staged") / TIMELINE_FILE, record)
        for name, line in federation.lines.items():
            line.site.for_the_line(line.model).save(staged / "sites" / name)
        write_page(record, staged)
        publish(staged, out, ["sites", "figures", "tables"] if (out / TIMELINE_FILE).exists() else [])
    return record
