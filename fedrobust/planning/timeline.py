"""A config's `timeline`: who is in the federation at each step, what each site has seen, and who lies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from fedrobust.config.files import Source, name_of, overridden, read_settings
from fedrobust.config.keys import Config, Names
from fedrobust.core.errors import require, unknown
from fedrobust.core.schema import Record, validate
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category
from fedrobust.planning.plan import Plan, Schedule, SitePlan
from fedrobust.planning.privacy import check_guarantee, within_budget

_MOST_STEPS = 100


class Step(Record):
    """What happens before one round. Only `offline` ends with the step."""

    join: Names = Field(default_factory=list)
    leave: Names = Field(default_factory=list)
    offline: Names = Field(default_factory=list)
    hostile: Names = Field(default_factory=list)
    defects: dict[str, Names] = Field(default_factory=dict)  # the kinds that appear, by site

    def __str__(self) -> str:
        events = {"joins": self.join, "leaves": self.leave, "is offline": self.offline, "turns hostile": self.hostile}
        told = [f"site {name} {event}" for event, names in events.items() for name in names]
        told += [f"site {name} finds {', '.join(kinds)}" for name, kinds in self.defects.items()]
        return "; ".join(told) or "no change"


def load_timeline(source: Source, overrides: Mapping[str, Any]) -> tuple[Config, list[Step]]:
    settings = overridden(read_settings(source), overrides)
    name = name_of(source)
    require("timeline" in settings, f"{name}: has no 'timeline' section; a single run is 'fedrobust simulate'")
    kind: Any = Annotated[list[Step], Field(min_length=1, max_length=_MOST_STEPS)]
    steps: list[Step] = validate(kind, settings.pop("timeline"), f"{name}: timeline")
    config = validate(Config, settings, name)
    hostile = any(step.hostile for step in steps)
    require(hostile == (config.attack.type != "none"), "timeline: 'hostile' sites and an attack.type need each other")
    require(config.federated.sample_share == 1, "federated.sample_share: every connected site takes part in a round")
    require(
        not config.privacy or config.privacy.unit != "patch",
        "differential_privacy.unit: 'patch' has no ledger, and a timeline needs one",
    )
    privacy = config.privacy
    require(
        not (privacy and config.method.adds_up_releases and (privacy.lifetime_epsilon or 0) >= 2 * privacy.epsilon),
        "differential_privacy.lifetime_epsilon: a timeline can test only on defects that were released at most once",
    )
    return config, steps


@dataclass(frozen=True)
class Moment:
    """The federation at one step. `sites` are its members by name, with the defects that they have found so far."""

    step: Step
    sites: dict[str, SitePlan]
    defects: dict[str, list[Photo]]  # for their gates
    hostile: frozenset[str]


def moments(whole: Plan, category: Category, steps: Sequence[Step]) -> Iterator[Moment]:
    """A site that no step's `join` names first is there from the start. So is a kind of defect that no step names."""
    everyone = {site.name: site for site in whole.sites}
    kinds = {s.photo.path: s.folder for s in category.test}
    hidden = {kind for step in steps for found in step.defects.values() for kind in found}
    first = {name: name in step.join for step in reversed(steps) for name in (*step.join, *step.leave)}
    members = {name for name in everyone if not first.get(name)}
    hostile = set[str]()
    found = set[tuple[str, str]]()

    def seen(name: str, photos: Sequence[Photo]) -> list[Photo]:
        return [p for p in photos if kinds.get(p.path) not in hidden or (name, kinds[p.path]) in found]

    for number, step in enumerate(steps, 1):
        where = f"timeline, step {number}"
        for name in (*step.join, *step.leave, *step.offline, *step.hostile, *step.defects):
            require(name in everyone, f"{where}: {unknown('site', name, everyone)}")
        require(members.isdisjoint(step.join), f"{where}: {', '.join(members.intersection(step.join))} is in already")
        require(members.issuperset(step.leave), f"{where}: {', '.join({*step.leave} - members)} is not in")
        members = members.union(step.join).difference(step.leave)
        require(members.issuperset(step.offline), f"{where}: {', '.join({*step.offline} - members)} is not in")
        hostile.update(step.hostile)
        require(members - hostile - {*step.offline}, f"{where}: no honest site is connected")
        for name, kind in ((name, kind) for name, each in step.defects.items() for kind in each):
            held = {kinds.get(photo.path, "") for photo in whole.known_defects(everyone[name])}
            how = "; data.defects_per_site and data.teaching_folders say which defects teach at a site"
            require(kind in held, f"{where}: at site {name}, {unknown('kind of defect', kind, held)}{how}")
            found.add((name, kind))
        sites = {n: replace(s, teaching=seen(n, s.teaching)) for n, s in everyone.items() if n in members}
        yield Moment(step, sites, {n: seen(n, whole.known_defects(everyone[n])) for n in sites}, frozenset(hostile))


def plan_of_round(whole: Plan, sites: Sequence[SitePlan], hostile: frozenset[str]) -> Plan:
    """The sites are numbered afresh, as a coordinator numbers those of a round. No mask is needed for counts."""
    held = [
        s for s in (whole.category.test if whole.config.attack.plant_test_defects else whole.set_aside) if s.defective
    ]
    numbered = [
        replace(
            site,
            number=number,
            test=[replace(sample, truth=None) for sample in site.test],
            defects=[
                replace(s, photo=replace(s.photo, camera=site.photos[0].camera)) for s in held if site.name in hostile
            ],
        )
        for number, site in enumerate(sites)
    ]
    schedule = Schedule.of(whole.config, list(range(len(sites))))
    plan = replace(
        whole, sites=numbered, schedule=schedule, attackers=[s.number for s in numbered if s.name in hostile]
    )
    check_guarantee(plan)
    return within_budget(plan)
