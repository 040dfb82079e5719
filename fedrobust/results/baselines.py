"""What the federated model is compared with. Baselines are of the kind that the config asks for, with no privacy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedrobust.bank.search import Search, row_distances
from fedrobust.core.progress import stage
from fedrobust.detector.detector import Detector
from fedrobust.features.store import FeatureStore
from fedrobust.federation.opening import site_of
from fedrobust.federation.site import Site
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.models.threshold import calibrate
from fedrobust.planning.plan import Plan


class Arm(NamedTuple):
    model: Model
    threshold: float | None
    left_out: Sequence[tuple[Model, list[int]]] = ()  # test images that are scored by the model made without them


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
    return Arm(floor, calibrate([site.scores(floor)], site.config.inference.false_alarm_rate).value)


def _bank_size(plan: Plan, shared: Model, store: FeatureStore) -> int:
    """That of the federated bank, or where there is none, of the same run's without privacy."""
    if plan.config.sends_rows:
        return shared.bank_rows
    offered = [plan.config.upload_rows(len(site.photos) * store.shape[0] * store.shape[1]) for site in plan.sites]
    return min(plan.config.bank_size, sum(offered) * plan.schedule.enrolled // len(offered))


def baselines(plan: Plan, installed: Mapping[int, Detector], store: FeatureStore) -> dict[int, dict[str, Arm]]:
    """By site. Their thresholds come from the same held-out images as the federated model's."""
    config, shared = plan.config, next(iter(installed.values())).shared
    size, plain = _bank_size(plan, shared, store), replace(plan, config=config.without("differential_privacy"))
    sites = [site_of(plain, site, store) for site in plan.sites if site.number in installed]
    everyone = replace(
        sites[0],
        photos=[photo for site in plan.sites for photo in site.photos],
        held_out=[photo for site in plan.sites for photo in site.held_out],
    )
    arms = {}

    def references(site: Site) -> dict[str, Arm]:
        found = {"centralized": Arm(pooled, site.threshold(pooled).value)}
        return found | ({"floor": floor_arm(site)} if config.privacy else {})

    with stage(f"{plan.category.name}: building baselines", size * (1 + len(sites))) as advance:
        pooled = everyone.alone(size, advance)
        common = references(everyone)
        for site in sites:
            own = site.own_bank(shared) if config.own_bank or (config.privacy and site.kind.has_own_bank) else None
            # A plant's verdict must not credit the federation with a larger bank of the plant's own images.
            alone = site.alone(config.bank_size if own and plan.real else size, advance)
            if config.own_bank and not site.kind.sends_rows:
                alone = WithOwnBank(alone, site.own_bank(alone))
            models = {"local": alone} | ({"with_own_bank": WithOwnBank(shared, own)} if config.privacy and own else {})
            others = references(site) if plan.own_thresholds and site.held_out else common
            arms[site.number] = others | {arm: Arm(m, site.threshold(m).value) for arm, m in models.items()}
    return arms
