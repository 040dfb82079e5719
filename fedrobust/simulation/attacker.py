"""An attacker, wrapped round a site. It alone may open other sites, since colluders may know their updates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedrobust.config.keys import Attack
from fedrobust.core import plugins
from fedrobust.core.errors import require, unknown
from fedrobust.core.files import write_text
from fedrobust.core.schema import Record
from fedrobust.data.images import Photo
from fedrobust.federation.messages import Request, Update
from fedrobust.federation.opening import open_site
from fedrobust.federation.site import Site
from fedrobust.models.base import ROWS, SCORES
from fedrobust.models.gaussian import COUNT, Whitening, moment_vector
from fedrobust.models.kinds import KINDS
from fedrobust.robustness.attacks import Knowledge, PoisonedUpdate, find_attack, least_normal

_PLAN_FILE = "attack.json"
_DEFECT_PATCH_SHARE = 0.03


def _defect_patches(rows: np.ndarray) -> int:
    return 1 + int(_DEFECT_PATCH_SHARE * len(rows))


class AttackPlan(Record):
    """What only an attacker is told."""

    attack: Attack
    defects: list[Photo]
    kinds: list[str]  # of each
    honest_sites: list[int]
    attackers: int
    f: int

    def give_to(self, site: Site) -> None:
        write_text(site.folder / _PLAN_FILE, self.model_dump_json())


class _SimulatedKnowledge(Knowledge):
    """A sum is taken as a bank of one row."""

    def __init__(self, site: Site, plan: AttackPlan, request: Request) -> None:
        self._site, self._plan, config = site, plan, site.config
        self._request = replace(request, model=None) if request.statistic == ROWS else request  # for whole banks
        self.rng = np.random.default_rng([config.seed, site.number, request.round])
        self.seed, self.search, self.strategy = config.seed, site.store.search, config.aggregation.strategy
        self.f, self.attackers, self.images = plan.f, plan.attackers, len(site.photos)
        self.bank_size, self.max_rows = config.bank_size, request.max_rows
        self.with_defects = lambda count: np.atleast_2d(site.compute(self._request, self._defects(count)))
        self.with_good_as_defective = lambda count: self._lesson(
            [*site.defects, *[*site.held_out, *site.photos][:count]]
        )
        self.lesson_of = lambda kind: self._lesson(self._of_kind(kind or plan.kinds[0]))

    def _of_kind(self, kind: str) -> list[Photo]:
        plan = self._plan
        require(
            kind in plan.kinds,
            f"attack.params.kind: among the defects set aside, {unknown('kind', kind, set(plan.kinds))}",
        )
        return [photo for photo, its in zip(plan.defects, plan.kinds, strict=True) if its == kind]

    def _lesson(self, defects: list[Photo]) -> np.ndarray:
        return replace(self._site, defects=defects).compute(self._request)[None]

    @cached_property
    def defect_moments(self) -> np.ndarray:  # type: ignore[override]
        model = getattr(self._request.model, "normal", self._request.model)
        assert isinstance(model, Whitening)
        images = map(model.transform, self._site.store.watched(self._plan.defects))
        longest = [rows[np.argsort(-np.linalg.norm(rows, axis=1))[: _defect_patches(rows)]] for rows in images]
        return moment_vector(np.concatenate(longest))[None]

    def _defects(self, count: int | None) -> list[Photo]:
        """All attackers plant the same parts; a sloppy site mislabels a sample of its own."""
        defects = self._plan.defects
        return defects if count is None else [defects[i] for i in self.rng.permutation(len(defects))[:count]]

    @cached_property
    def honest(self) -> Sequence[np.ndarray]:  # type: ignore[override]
        run = self._site.folder.parent
        sites = (open_site(run.parent, run.name, number) for number in self._plan.honest_sites)
        return [np.atleast_2d(site.answer(self._request).values) for site in sites]

    @cached_property
    def defect_patches(self) -> np.ndarray:  # type: ignore[override]
        good = np.concatenate([bank[: 1 + self.bank_size // len(self.honest)] for bank in self.honest])
        site = self._site
        images = (
            Site.contributions(site, site.step(ROWS), None, self._plan.defects)
            if site.config.lessons
            else site.store.patches(self._plan.defects)
        )
        return np.concatenate([least_normal(rows, good, _defect_patches(rows), self.search) for rows in images])


def answer(site: Site, request: Request) -> Update:
    """The site's honest update, or if it was given a plan, what the attack makes of that."""
    honest, path = site.answer(request), site.folder / _PLAN_FILE
    sizing = site.config.detector in KINDS and request.statistic == COUNT  # which only sets the model's width
    if not path.exists() or not len(honest.values) or sizing:
        return honest
    plan = AttackPlan.model_validate_json(path.read_bytes())
    attack, knowledge = find_attack(plan.attack.type), _SimulatedKnowledge(site, plan, request)
    wrong_round = attack.only not in ("", request.statistic) or (
        request.statistic not in (ROWS, SCORES) and not attack.on_sums
    )
    if wrong_round or attack.on_scores != (request.statistic == SCORES):
        return honest

    def poisoned(values: np.ndarray) -> PoisonedUpdate:
        found = plugins.call(attack.function, np.array(values), knowledge, plan.attack.params)
        if isinstance(found, PoisonedUpdate):
            return found
        # An attacker that sends fewer rows claims fewer images, or the count's check would do the defence's work.
        return PoisonedUpdate(np.asarray(found), max(1, len(site.photos) * min(len(found), len(values)) // len(values)))

    if attack.on_scores:
        forged = poisoned(honest.values).rows
        return Update(forged, groups=honest.groups if len(forged) == len(honest.values) else None)
    sent = poisoned(np.atleast_2d(honest.values))
    return Update(sent.rows if request.statistic == ROWS else sent.rows.ravel(), honest.images and sent.images)
