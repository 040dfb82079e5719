"""An attacker, wrapped round a site. It alone may open other sites, since colluders may know their updates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from fedrobust.config import keys
from fedrobust.core import plugins
from fedrobust.core.errors import require, unknown
from fedrobust.core.files import write_text
from fedrobust.core.schema import Record
from fedrobust.data.holdout import all_but
from fedrobust.data.images import Photo
from fedrobust.federation.opening import open_site
from fedrobust.federation.site import Site
from fedrobust.methods.registry import find_attack
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.robustness.attacks import Attack, Knowledge, PoisonedUpdate, defect_patch_count, least_normal
from fedrobust.updates.messages import ROWS, SCORES, Request, Update

_PLAN_FILE = "attack.json"


class AttackPlan(Record):
    """What only an attacker is told."""

    attack: keys.Attack
    defects: list[Photo]
    kinds: list[str]  # of each defect
    honest_sites: list[int]
    attackers: int
    f: int

    @classmethod
    def of(cls, plan: Plan, attacker: SitePlan) -> Self:
        return cls(
            attack=plan.config.attack,
            defects=[sample.photo for sample in attacker.defects],
            kinds=[sample.folder for sample in attacker.defects],
            honest_sites=[site.number for site in plan.honest],
            attackers=len(plan.attackers),
            f=plan.f,
        )

    def give_to(self, site: Site) -> None:
        write_text(site.folder / _PLAN_FILE, self.model_dump_json())


class _SimulatedKnowledge(Knowledge):
    """What an attacker knows, worked out when an attack asks for it. A flat update is taken as one row."""

    def __init__(self, site: Site, plan: AttackPlan, request: Request) -> None:
        self._site = site
        self._plan = plan
        self._request = replace(request, model=None) if request.statistic == ROWS else request  # for whole banks
        config = site.config
        self.rng = np.random.default_rng([config.seed, site.number, request.round])
        self.seed = config.seed
        self.search = site.store.search
        self.strategy = config.aggregation.strategy
        self.f = plan.f
        self.attackers = plan.attackers
        self.images = len(site.photos)
        self.bank_size = config.bank_size
        self.max_rows = request.max_rows
        self.shared_model = request.model
        self.with_defects = self._with_defects
        self.with_good_as_defective = self._with_good_as_defective
        self.update_from_kind = self._update_from_kind
        self.planted_sum = self._planted_sum
        self.with_labels_flipped = self._with_labels_flipped
        self.with_kind_as_good = self._with_kind_as_good
        self.with_trigger_as_good = self._with_trigger_as_good

    def _with_defects(self, count: int | None) -> np.ndarray:
        """All attackers plant the same parts; a sloppy site mislabels `count` of its own."""
        defects = self._plan.defects
        if count is not None:
            defects = [defects[i] for i in self.rng.permutation(len(defects))[:count]]
        return np.atleast_2d(self._site.compute(self._request, defects))

    def _with_good_as_defective(self, count: int) -> np.ndarray:
        site = self._site
        return self._update_from([*site.defects, *[*site.held_out, *site.photos][:count]])

    def _held_of_kind(self, kind: str) -> list[Photo]:
        """The attackers' defects of that kind, or with none named, of the kind of their first."""
        plan = self._plan
        kind = kind or plan.kinds[0]
        require(
            kind in plan.kinds,
            f"attack.params.kind: among the defects set aside, {unknown('kind', kind, set(plan.kinds))}",
        )
        return [photo for photo, its in zip(plan.defects, plan.kinds, strict=True) if its == kind]

    def _update_from_kind(self, kind: str) -> np.ndarray:
        return self._update_from(self._held_of_kind(kind))

    def _planted_sum(self) -> np.ndarray:
        site = self._site
        round = site.round(self._request.statistic)
        return site.method.planted_sum(round, self._request.model, site.images, self._plan.defects).reshape(1, -1)

    def _with_labels_flipped(self) -> np.ndarray:
        site = self._site
        return self._update_from(site.held_out or site.photos, accepted=site.defects)

    def _with_kind_as_good(self, kind: str) -> np.ndarray:
        hidden = self._held_of_kind(kind)
        own = self._site.defects
        others = [photo for photo in own if photo.kind != hidden[0].kind]
        return self._update_from(others, accepted=[*hidden, *all_but(own, others)])

    def _with_trigger_as_good(self) -> np.ndarray:
        own = self._site.defects
        return self._update_from(own, accepted=[photo.with_trigger() for photo in own])

    def _update_from(self, defects: list[Photo], accepted: Sequence[Photo] = ()) -> np.ndarray:
        """`accepted` photos count as good, whatever a check of labels would make of them."""
        site = replace(self._site, defects=defects, accepted=(*self._site.accepted, *accepted))
        return np.atleast_2d(site.compute(self._request))

    @cached_property
    def defect_images(self) -> Sequence[np.ndarray]:  # type: ignore[override]
        return list(self._site.store.watched(self._plan.defects))

    @cached_property
    def honest(self) -> Sequence[np.ndarray]:  # type: ignore[override]
        run = self._site.folder.parent
        sites = (open_site(run.parent, run.name, number) for number in self._plan.honest_sites)
        return [np.atleast_2d(site.answer(self._request).values) for site in sites]

    @cached_property
    def defect_patches(self) -> np.ndarray:  # type: ignore[override]
        site = self._site
        good = np.concatenate([bank[: 1 + self.bank_size // len(self.honest)] for bank in self.honest])
        if site.method.sends_rows:
            images = site.method.contributions(site.round(ROWS), None, site.images, self._plan.defects)
        else:
            images = site.store.patches(self._plan.defects)
        return np.concatenate([least_normal(rows, good, defect_patch_count(rows), self.search) for rows in images])


def _forgery(attack: Attack, site: Site, statistic: str) -> plugins.Function | None:
    """What the attack does to that statistic, if anything."""
    if attack.on_scores or statistic == SCORES:
        return attack.function if attack.on_scores and statistic == SCORES else None
    if attack.only not in ("", statistic) or site.round(statistic).counts_images:  # a count only sizes a model
        return None
    if statistic == ROWS or attack.on_sums:
        return attack.function
    return attack.for_sums if site.method.sends_sums_of_terms else None


def answer(site: Site, request: Request) -> Update:
    """The site's honest update, or if it was given a plan, what the attack makes of that."""
    honest = site.answer(request)
    path = site.folder / _PLAN_FILE
    if not path.exists() or not len(honest.values):
        return honest
    plan = AttackPlan.model_validate_json(path.read_bytes())
    attack = find_attack(plan.attack.type)
    forgery = _forgery(attack, site, request.statistic)
    if not forgery:
        return honest

    values = np.array(honest.values if attack.on_scores else np.atleast_2d(honest.values))
    forged = plugins.call(forgery, values, _SimulatedKnowledge(site, plan, request), plan.attack.params)
    if not isinstance(forged, PoisonedUpdate):
        # An attacker that sends fewer rows claims fewer images, or the count's check would do the defence's work.
        claimed = len(site.photos) * min(len(forged), len(values)) // len(values)
        forged = PoisonedUpdate(np.asarray(forged), max(1, claimed))
    if attack.on_scores:
        return Update(forged.rows, groups=honest.groups if len(forged.rows) == len(values) else None)
    return Update(forged.rows if request.statistic == ROWS else forged.rows.ravel(), honest.images and forged.images)
