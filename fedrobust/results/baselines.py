"""What the federated model is compared with. Baselines are of the method that the config asks for, with no privacy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedrobust.bank.search import Search, row_distances
from fedrobust.core.progress import Advance, stage
from fedrobust.detector.detector import Detector
from fedrobust.features.store import FeatureStore
from fedrobust.federation.opening import site_of
from fedrobust.federation.site import Site
from fedrobust.methods.evidence import LeftOut
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.false_alarms import FalseAlarms
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.models.threshold import Threshold, calibrate
from fedrobust.planning.plan import Plan


class Arm(NamedTuple):
    """One of the models that a run compares. Test images that taught it are scored by those in `left_out`."""

    model: Model
    threshold: float | None
    false_alarms: FalseAlarms | None
    left_out: Sequence[LeftOut] = ()

    @classmethod
    def of(cls, model: Model, threshold: Threshold, left_out: Sequence[LeftOut] = ()) -> "Arm":
        return cls(model, threshold.value, threshold.false_alarms, left_out)

    @classmethod
    def installed(cls, detector: Detector, left_out: Sequence[LeftOut] = ()) -> "Arm":
        return cls(detector.model, detector.threshold, detector.false_alarms, left_out)


class OwnMeanPatch(Model):
    """The floor that a model must beat: with no training data, a patch scores its distance to its image's mean."""

    def dump(self) -> Arrays:
        return {}

    def module(self) -> Any:
        raise TypeError("the floor is only measured, never exported or audited")

    def scorer(self, search: Search) -> Scorer:
        return lambda patches: row_distances(patches, patches.reshape(-1, patches.shape[2]).mean(0))


def floor_arm(site: Site) -> Arm:
    """The floor, with a threshold of its own, since a fixed one would not fit its scale."""
    floor = OwnMeanPatch()
    return Arm.of(floor, calibrate([site.images.held_out_scores(floor)], site.config.inference.false_alarm_rate))


def pooled_site(plan: Plan, like: Site) -> Site:
    """One site that has the images of all."""
    return replace(
        like,
        photos=[photo for site in plan.sites for photo in site.photos],
        held_out=[photo for site in plan.sites for photo in site.held_out],
        defects=[photo for site in plan.sites for photo in site.teaching],
        suspects=tuple(photo for site in plan.sites for photo in site.findings.suspects),
        accepted=tuple(photo for site in plan.sites for photo in site.accepted),
    )


def _bank_size(plan: Plan, shared: Model, store: FeatureStore) -> int:
    """The rows of the federated bank, or where there is none, of the same run's without privacy."""
    if plan.method.sends_rows:
        return shared.bank_rows
    patches = store.shape[0] * store.shape[1]
    offered = [plan.method.settings.upload_rows(len(site.photos) * patches) for site in plan.sites]
    return min(plan.config.bank_size, sum(offered) * plan.schedule.enrolled // len(offered))


def _local_arm(plan: Plan, site: Site, shared: Model, bank_size: int, advance: Advance) -> Arm:
    """The site's model alone. Its threshold comes from the same good images as its federated model's."""
    method = site.method
    model = method.alone(site.images, bank_size, advance)
    if not method.sends_rows:
        model = method.beside_own_bank(model, site.images)
    if plan.own_thresholds and not plan.config.privacy and method.uses_folds(shared):
        scores = site.images.fold_scores(model, lambda rest: method.alone(rest, bank_size))
        return Arm.of(model, site.threshold(model, scores))
    return Arm.of(model, site.threshold_of(model))


def baselines(plan: Plan, installed: Mapping[int, Detector], store: FeatureStore) -> dict[int, dict[str, Arm]]:
    """By site: pooling and going alone, and under privacy the floor and the model beside an own bank."""
    is_private = bool(plan.config.privacy)
    shared = next(iter(installed.values())).shared
    size = _bank_size(plan, shared, store)
    plain = replace(plan, config=plan.config.without("differential_privacy"))
    sites = [site_of(plain, site, store) for site in plan.sites if site.number in installed]
    everyone = pooled_site(plan, sites[0])
    has_own_bank = plan.method.keeps_own_bank or (is_private and everyone.method.has_own_bank)
    own_bank_leads = plan.method.settings.own_bank_leads
    # A plant's verdict must not credit the federation with a larger bank of the plant's own images.
    size_alone = plan.config.bank_size if (has_own_bank and plan.real) or own_bank_leads else size

    def references(site: Site) -> dict[str, Arm]:
        found = {"centralized": Arm.of(pooled, site.threshold_of(pooled))}
        return found | {"floor": floor_arm(site)} if is_private else found

    arms = {}
    with stage(f"{plan.category.name}: building baselines", size * (1 + len(sites))) as advance:
        pooled = everyone.method.alone(everyone.images, size, advance)
        common = references(everyone)
        for site in sites:
            has_own_references = plan.real and plan.own_thresholds and site.held_out
            found = dict(references(site) if has_own_references else common)
            found["local"] = _local_arm(plan, site, shared, size_alone, advance)
            if is_private and has_own_bank:
                both = WithOwnBank(shared, site.method.own_bank(shared, site.images))
                found["with_own_bank"] = Arm.of(both, site.threshold_of(both))
            arms[site.number] = found
    return arms
