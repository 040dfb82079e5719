"""The arms of a run with lessons. No image is scored by what it, or another photo of its part, taught."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedrobust.core.progress import check_cancelled, stage
from fedrobust.data.ignore import watched_patches
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.label_check import Findings
from fedrobust.features.store import FeatureStore
from fedrobust.federation.learner import Learner
from fedrobust.federation.lesson_site import LessonSite
from fedrobust.federation.opening import site_of
from fedrobust.models.base import Model
from fedrobust.models.lessons import SharedLessons
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.planning.teaching import marks
from fedrobust.results.baselines import Arm, floor_arm

_NOTHING = SharedLessons()


@dataclass(frozen=True)
class _Teachers:
    """A simulation knows every site's defects, so it can also leave out a part that taught at another site."""

    sites: Mapping[int, LessonSite]

    @cached_property
    def _by_mark(self) -> dict[str, set[tuple[int, int]]]:
        found = defaultdict(set)
        for number, site in self.sites.items():
            for at, photo in enumerate(site.defects):
                for mark in marks(photo):
                    found[mark].add((number, at))
        return found

    def arm(self, learner: Learner, shared: SharedLessons, test: Sequence[Photo], own: bool = True) -> Arm:
        """With `own` false, as if the site had no defective image."""
        site, tested = self.sites[learner.site], defaultdict(list)
        for at, photo in enumerate(test):
            same_part = {pair for mark in marks(photo) for pair in self._by_mark.get(mark, ())}
            used = frozenset((n, i) for n, i in same_part if (own if n == site.number else n in shared.teachers))
            tested[used].append(at)

        def without(pairs: frozenset[tuple[int, int]]) -> tuple[Learner, Model]:
            check_cancelled()
            kept, rest = np.full(len(site.defects), own), shared
            for number, at in sorted(pairs):
                if (teacher := self.sites[number]) is site:
                    kept[at] = False
                else:
                    rest = rest.less(number, teacher.sent([teacher.defects[at]], shared))
            checked = learner.checked(rest, kept)
            return checked, checked.model(rest, kept)

        checked, model = without(frozenset())
        left_out = [(without(pairs)[1], at) for pairs, at in tested.items() if pairs]
        return Arm.of(model, site.threshold_of(checked))._replace(left_out=left_out)


def _site(plan: Plan, planned: SitePlan, store: FeatureStore) -> LessonSite:
    site = site_of(plan, planned, store)
    assert isinstance(site, LessonSite)
    return site


def pooled_arms(plan: Plan, sites: Sequence[SitePlan], store: FeatureStore) -> Iterator[Arm]:
    """For each of these sites, the model of one site that has all images, with no privacy."""
    plan = replace(plan, config=plan.config.without("differential_privacy"))
    parts = {name: [p for s in plan.sites for p in getattr(s, name)] for name in ("photos", "held_out", "teaching")}
    findings = Findings(tuple(photo for site in plan.sites for photo in site.findings.suspects))
    everyone = _site(plan, replace(sites[0], findings=findings, **parts), store)  # type: ignore[arg-type]
    teachers, common = _Teachers({everyone.number: everyone}), everyone.learner(_NOTHING) if everyone.learns else None
    for planned in sites:
        if not common:
            yield Arm.of(model := everyone.alone(plan.config.bank_size), everyone.threshold(model))
            continue
        watched, learner = watched_patches(planned.photos[0].ignore, store.shape), common
        if not np.array_equal(watched, common.bank.watched):
            learner = replace(common, bank=replace(common.bank, watched=watched))
        arm = teachers.arm(learner, _NOTHING, planned.test_photos)
        if plan.real and planned.held_out:  # one threshold would not suit unlike sites
            site = _site(plan, planned, store).checked_by(arm.model)
            arm = Arm.of(arm.model, site.threshold(arm.model))._replace(left_out=arm.left_out)
        yield arm


def lesson_arms(
    plan: Plan, installed: Mapping[int, Detector], published: Model, store: FeatureStore
) -> dict[int, dict[str, Arm]]:
    """By site. Going alone uses the same recipe, with no privacy."""
    plain, arms = replace(plan, config=plan.config.without("differential_privacy")), {}
    measured = [site for site in plan.sites if site.number in installed]
    sites = {planned.number: _site(plan, planned, store) for planned in plan.sites}
    teachers, anyone_teaches = _Teachers(sites), any(site.defects for site in sites.values())
    with stage(f"{plan.category.name}: building baselines", len(measured)) as advance:
        for planned in measured:
            site, detector, test = sites[planned.number], installed[planned.number], planned.test_photos
            federated = Arm.installed(detector)
            if site.learns:
                shared = site.received(published)
                beside, alone = site.learner(shared), site.learner(_NOTHING)
                found = {
                    "federated": federated._replace(left_out=teachers.arm(beside, shared, test).left_out),
                    "local": teachers.arm(alone, _NOTHING, test),
                    "others_lessons": teachers.arm(beside, shared, test, own=False),
                    "no_lessons": teachers.arm(beside, _NOTHING, test, own=False),
                    "local_no_lessons": teachers.arm(alone, _NOTHING, test, own=False),
                }
            else:
                unaided = _site(plain, planned, store)
                local = Arm.of(model := unaided.alone(plan.config.bank_size), unaided.threshold(model))
                found = dict.fromkeys(("federated", "others_lessons", "no_lessons"), federated)
                found |= dict.fromkeys(("local", "local_no_lessons"), local)
            arms[site.number] = {arm: found[arm] for arm in (found if anyone_teaches else ("federated", "local"))}
            arms[site.number] |= {"floor": floor_arm(site)} if plan.config.privacy else {}
            advance(1)
    return arms
