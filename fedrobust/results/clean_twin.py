"""A run's clean twin: the same sites with no privacy and nobody lying, by which the run says what those have cost."""

from dataclasses import replace

from fedrobust.core.progress import stage
from fedrobust.features.store import FeatureStore
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.opening import site_of
from fedrobust.planning.plan import Plan
from fedrobust.results.baselines import Arm


def twin_name(plan: Plan) -> str | None:
    """The name of the twin's arm, or None for a run that is clean itself."""
    if plan.config.privacy:
        return "no_privacy"
    return "no_attack" if plan.attackers else None


def twin_arms(original: Plan, store: FeatureStore) -> dict[int, Arm]:
    """By measured site. Like every baseline it is worked out here, so that a private run sends nothing plain."""
    plan = replace(original, config=original.config.without("differential_privacy"), attackers=[])
    sites = {planned.number: site_of(plan, planned, store) for planned in plan.sites}
    coordinator = Coordinator.of(plan.config, store.shape, store.search, samples=plan.schedule.rounds)
    coordinator.admit(sites)
    rounds = len(coordinator.method.rounds)
    with stage(f"{plan.category.name}: federating with no attack and no privacy, to compare", rounds) as advance:
        for server_round in range(1, rounds + 1):
            requests = coordinator.ask(server_round)
            coordinator.combine(server_round, {site: sites[site].answer(each) for site, each in requests.items()})
            advance(1)
        coordinator.calibrate({site: sites[site].answer(each) for site, each in coordinator.ask_scores().items()})

    published = coordinator.publish()
    teachers = [site.images for site in sites.values()]
    arms = {}
    for planned in plan.measured:
        site = sites[planned.number]
        arm = Arm.installed(site.install(published))
        if site.method.is_personal:
            shared = site.receive(published).model
            tested = site.method.cross_validate(shared, site.images, teachers, planned.test_photos)
            arm = arm._replace(left_out=tested.left_out)
        arms[planned.number] = arm
    return arms
