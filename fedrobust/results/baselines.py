"""What the federated model is compared with. Baselines are of the kind that the config asks for, with no privacy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fedrobust.bank.search import Search, row_distances
from fedrobust.core.progress import stage
from fedrobust.detector.detector import Detector
from fedrobust.features.store import FeatureStore
from fedrobust.federation.opening import site_of
from fedrobust.federation.site import Site
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.false_alarms import FalseAlarms
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.models.threshold import Threshold, calibrate
from fedrobust.planning.plan import Plan


class Arm(NamedTuple):
    model: Model
    threshold: float | None
    false_alarms: FalseAlarms | None
    left_out: Sequence[tuple[Model, list[int]]] = ()  # test images that are scored by the model made without them

    @classmethod
    def of(cls, model: Model, threshold: Threshold) -> "Arm":
        return cls(model, threshold.value, threshold.false_alarms)

    @classmethod
    def installed(cls, detector: Detector) -> "Arm":
        return cls(detector.model, detector.threshold, detector.false_alarms)


class OwnMeanPatch(Model):
    """The floor that a model must beat: with no training data, a patch scores its distance to its image's mean."""

    def dump(self) -> Arrays:
        return {}

    def module(self) -> Any:
        raise TypeError("the floor is only measured, never exported or audited")

    def scorer(self, search: Search) -> Scorer:
        return lambda patches: row_distances(patches, patches.reshape(-1, patches.shape[2]).mean(0))


def floor_arm(site: Site) -> Arm:
    """The floor has a scale of its own, which a fixed threshold would not fit."""
    floor = OwnMeanPatch()
    return Arm.of(floor, calibrate([site.good_scores(floor)], site.config.inference.false_alarm_rate))


def _bank_size(plan: Plan, shared: Model, store: FeatureStore) -> int:
    """That of the federated bank, or where there is none, of the same run's without privacy."""
    if plan.config.sends_rows:
        return shared.bank_rows
    offered = [plan.config.upload_rows(len(site.photos) * store.shape[0] * store.shape[1]) for site in plan.sites]
    return min(plan.config.bank_size, sum(offered) * plan.schedule.enrolled // len(offered))


def baselines(plan: Plan, installed: Mapping[int, Detector], store: FeatureStore) -> dict[int, dict[str, Arm]]:
    """By site. Their thresholds come from the same good images as the federated model's."""
    config, shared = plan.config, next(iter(installed.values())).shared
    size, plain = _bank_size(plan, shared, store), replace(plan, config=config.without("differential_privacy"))
    sites = [site_of(plain, site, store) for site in plan.sites if site.number in installed]
    everyone = replace(
        sites[0],
        photos=[photo for site in plan.sites for photo in site.photos],
        held_out=[photo for site in plan.sites for photo in site.held_out],
        suspects=tuple(photo for site in plan.sites for photo in site.findings.suspects),
    )
    arms = {}

    def references(site: Site) -> dict[str, Arm]:
        found = {"centralized": Arm.of(pooled, site.threshold(pooled))}
        return found | ({"floor": floor_arm(site)} if config.privacy else {})

    with stage(f"{plan.category.name}: building baselines", size * (1 + len(sites))) as advance:
        pooled = everyone.alone(size, advance)
        common = references(everyone)
        for site in sites:
            own = site.own_bank(shared) if config.own_bank or (config.privacy and site.kind.has_own_bank) else None
            # A plant's verdict must not credit the federation with a larger bank of the plant's own images.
            rows = config.bank_size if own and plan.real else size
            alone = site.alone(rows, advance)
            if config.own_bank and not site.kind.sends_rows:
                alone = WithOwnBank(alone, site.own_bank(alone))
            folding = plan.own_thresholds and not config.privacy and site.can_fold(shared)
            threshold = site.threshold(alone, without=partial(Site.alone, bank_size=rows) if folding else None)
            arms[site.number] = (
                references(site) if plan.real and plan.own_thresholds and site.held_out else common
            ) | {"local": Arm.of(alone, threshold)}
            if config.privacy and own:
                arms[site.number]["with_own_bank"] = Arm.of(both := WithOwnBank(shared, own), site.threshold(both))
    return arms
