"""The arms of a method whose sites make their own models. No image is scored by what its own part taught."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fedrobust.core.progress import stage
from fedrobust.data.ignore import watched_patches
from fedrobust.detector.detector import Detector
from fedrobust.features.store import FeatureStore
from fedrobust.federation.opening import site_of, without_privacy
from fedrobust.federation.site import Site
from fedrobust.methods import HeldOut
from fedrobust.methods.evidence import LeftOut, Variant
from fedrobust.models.base import Model
from fedrobust.planning.plan import Plan, SitePlan
from fedrobust.results.baselines import Arm, floor_arm, pooled_site


def _arm(site: Site, variant: Variant) -> Arm:
    return Arm.of(variant.model, site.threshold(variant.model, variant.held_out.scores), variant.left_out)


def personal_arms(
    plan: Plan, installed: Mapping[int, Detector], published: Model, store: FeatureStore, with_ablations: bool = True
) -> dict[int, dict[str, Arm]]:
    """By site: its installed model, its model alone with no privacy, and the method's own ablations."""
    sites = {planned.number: site_of(plan, planned, store) for planned in plan.sites}
    teachers = [site.images for site in sites.values()]
    measured = [planned for planned in plan.sites if planned.number in installed]
    arms = {}
    with stage(f"{plan.category.name}: building baselines", len(measured)) as advance:
        for planned in measured:
            site = sites[planned.number]
            alone = without_privacy(site)
            test = planned.test_photos
            shared = site.method.received(published, site.images)
            federated = site.method.cross_validate(shared, site.images, teachers, test)
            found = {
                "federated": Arm.installed(installed[site.number], federated.left_out),
                "local": _arm(alone, alone.method.cross_validate(None, alone.images, [alone.images], test)),
            }
            if with_ablations and any(teacher.defective for teacher in teachers):
                ablations = site.method.ablations(shared, site.images, teachers, test)
                found |= {name: _arm(site, variant) for name, variant in ablations.items()}
            if plan.config.privacy:
                found["floor"] = floor_arm(site)
            arms[site.number] = found
            advance(1)
    return arms


def pooled_arms(plan: Plan, sites: Sequence[SitePlan], store: FeatureStore) -> Iterator[Arm]:
    """For each of these sites, the model of one site that has all images, with no privacy."""
    plain = replace(plan, config=plan.config.without("differential_privacy"))
    everyone = pooled_site(plain, site_of(plain, sites[0], store))
    for planned in sites:
        pooled = everyone.method.cross_validate(None, everyone.images, [everyone.images], planned.test_photos)
        watched = watched_patches(planned.photos[0].ignore, store.shape)
        model = pooled.model.watching(watched)
        left_out = [LeftOut(each.model.watching(watched), each.positions) for each in pooled.left_out]
        site = everyone
        held_out = pooled.held_out
        if plan.real and planned.held_out and model.is_scaled_at_site:  # one threshold would not suit unlike sites
            site = site_of(plain, planned, store)
            is_checked = plain.config.data.check_labels and not site.method.sends_rows
            held_out = (
                site.images.checked_scores(model, model) if is_checked else HeldOut(site.images.held_out_scores(model))
            )
        yield _arm(site, Variant(model, held_out, left_out))
