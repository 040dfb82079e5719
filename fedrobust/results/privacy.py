"""What a private run reports about its guarantee."""

from collections.abc import Mapping
from typing import Any

from fedrobust.core.notes import Note, NoteType
from fedrobust.federation.coordinator import Coordinator
from fedrobust.planning.outlook import can_pay, privacy_outlook
from fedrobust.planning.plan import Plan
from fedrobust.privacy import PrivacyAccountant
from fedrobust.privacy.sanitizer import image_epsilon
from fedrobust.results.figures import Figures
from fedrobust.updates.rows import private_rows_per_image


def _secure_sum_condition(plan: Plan) -> str:
    sized = plan.config.guarantee(plan.schedule.enrolled)
    assert sized
    return (
        "the guarantee is conditional on the secure sum: a server that swaps its keys or asks twice can read single "
        f"sites' releases, which have epsilon {sized.epsilon_of_one_site:.3g}"
    )


def guarantee(plan: Plan) -> dict[str, Any]:
    """Its public settings."""
    privacy = plan.config.differential_privacy
    found = privacy.model_dump(include={"epsilon", "delta", "unit", "noise"})
    if privacy.noise == "shared":
        found |= {
            "dropouts": privacy.dropouts,
            "colluders": privacy.colluders,
            "condition": _secure_sum_condition(plan),
        }
    if not plan.real:
        found["covers"] = "the images of each simulated site, as they were dealt"
    if plan.attackers:
        found["not_covered"] = "the attackers' images" + (
            ", and the defects set aside for them" if plan.set_aside else ""
        )
    return found


def accountant_report(plan: Plan) -> dict[str, Any]:
    """A whole run is one release. Sites hold different images, so their budgets do not add up."""
    privacy = plan.config.differential_privacy
    accountant = PrivacyAccountant(privacy.epsilon, privacy.delta)
    accountant.step()
    return accountant.get_report()


def entry(plan: Plan, coordinator: Coordinator) -> dict[str, Any]:
    """The `privacy` entry of summary.json."""
    method = coordinator.method
    privacy = plan.config.differential_privacy
    if method.sends_rows:
        settings = method.settings
        patches = method.shape[0] * method.shape[1]
        fewest_photos = min(len(site.photos) for site in plan.sites)
        each_round = private_rows_per_image(settings.coreset_ratio, settings.rule.max_rows, patches, fewest_photos)
        rows = min(patches, each_round * len(method.rounds))
        implied = image_epsilon(privacy.epsilon, privacy.delta, rows)
        return guarantee(plan) | {"rows_per_image": rows, "image_epsilon": implied}
    transcript = coordinator.aggregator.transcript
    releases = [{"statistic": seen.request.statistic, "share": seen.request.share} for seen in transcript]
    return guarantee(plan) | {"releases": releases} | method.privacy_facts(coordinator.model, transcript)


def notes(plan: Plan, coordinator: Coordinator, means: Mapping[str, Figures]) -> list[Note]:
    privacy = plan.config.privacy
    if not privacy:
        return []
    facts = entry(plan, coordinator)
    found = []
    if "image_epsilon" in facts:
        implied = facts["image_epsilon"]
        found.append(f"epsilon {privacy.epsilon:g} protects one patch; for a whole image it implies {implied:,.0f}")
    if coordinator.method.privacy_is_too_strict(coordinator.aggregator.transcript):
        found.append(
            f"epsilon {privacy.epsilon:g} is probably too small for this many images to beat the floor; "
            "use more images, a larger epsilon" + (" or noise: shared" if privacy.noise == "site" else "")
        )
    elif not can_pay(plan, coordinator.method):
        found.append(privacy_outlook(plan, coordinator.method).removeprefix("privacy: ").removesuffix("."))
    pairs = ((means[arm]["image_auroc"], means[arm]["auc_spro"]["0.3"]) for arm in ("federated", "floor"))
    for name, ours, floor in zip(("image AUROC", "AUC-sPRO@0.3"), *pairs, strict=True):
        if ours is not None and floor is not None and ours <= floor:
            found.append(f"on {name} the private model does no better than a detector with no training data")
    return Note.of(NoteType.SECURE_SUM, [facts.get("condition", "")]) + Note.of(NoteType.PRIVACY, found)
