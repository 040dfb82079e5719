"""What a private run may be combined with, and what it reports."""

from typing import TYPE_CHECKING, Any

from fedrobust.data.images import Photo
from fedrobust.errors import require
from fedrobust.features.spec import input_size
from fedrobust.privacy import PrivacyAccountant
from fedrobust.privacy.ledger import Page
from fedrobust.privacy.promise import MAX_SECURE_IMAGES
from fedrobust.robustness.attacks import find_attack
from fedrobust.robustness.defences import find_defence
from fedrobust.run.backbone import asked_size

if TYPE_CHECKING:
    from fedrobust.run.plan import Plan

SECURE_SUM_CONDITION = (
    "the guarantee is conditional on the secure sum: Flower's SecAgg+ draws its masks from a 32-bit seed, "
    "which a determined server could search"
)


def sum_rule(strategy: str) -> str | None:
    """The rule that combines sites' sums in a private run; None where they are simply added."""
    if strategy == "robust":
        return "trimmed_mean"
    defence = find_defence(strategy)
    require(
        defence.aligned or not defence.sites_needed,
        f"aggregation.strategy: {strategy} works on banks, and a private site sends sums; "
        "use robust, or a rule over aligned rows such as trimmed_mean",
    )
    return strategy if defence.sites_needed else None


def check_promise(plan: "Plan") -> None:
    """Refuse a combination under which the guarantee would not hold, or would mean nothing."""
    config, privacy, key = plan.config, plan.config.privacy, "differential_privacy"
    if not privacy:
        return
    promise, attack = privacy.promise(plan.schedule.enrolled), config.attack.type
    shapes = {
        input_size(config.model.backbone, None, [size], config.preprocessing.tiles)
        for size in {p.size for p in plan.category.train}
    }
    require(
        asked_size(config, plan.category.name) or len(shapes) == 1,
        "preprocessing.size: a private run on images of mixed shapes needs one, or the images would decide it",
    )
    require(
        attack == "none" or not find_attack(attack).on_scores,
        f"attack.type: {attack} falsifies calibration scores, which a private site does not send",
    )
    seen: dict[str, Photo] = {}
    for photo in plan.category.train:
        twin = seen.setdefault(photo.sha256, photo)
        require(twin is photo, f"{photo.path}: is a copy of {twin.path}, and a private run would spend on it twice")
    if privacy.unit == "patch":
        require(not promise.shared, f"{key}.noise: a secure sum adds arrays of one shape, and cannot merge banks")
        require(
            not privacy.ledger_dir,
            f"{key}.ledger_dir: a ledger counts whole images, which unit 'patch' does not protect",
        )
        return
    rule = sum_rule(config.aggregation.strategy)
    require(
        config.aggregation.client_scoring == "none",
        "aggregation.client_scoring: z-scores describe banks, and a private site sends sums; use a robust rule",
    )
    require(
        attack == "none" or find_attack(attack).on_sums,
        f"attack.type: {attack} needs a bank, and a private site sends sums",
    )
    require(config.inference.num_neighbors == 1, "inference.num_neighbors: the private model has a single row")
    if promise.shared:
        require(
            attack == "none" or not find_attack(attack).spies,
            f"attack.type: {attack} reads single sites' releases, which the promise of a secure sum rules out",
        )
        require(
            not rule and not config.aggregation.nearest_neighbor_mixing,
            f"aggregation.strategy: {config.aggregation.strategy} must see each site's release, "
            "which a secure sum hides; use noise: site",
        )
        require(
            len(plan.attackers) <= privacy.colluders,
            f"{key}.colluders: attackers may not add their noise, so it must be {len(plan.attackers)} or more",
        )
        require(
            max(len(site.indices) for site in plan.sites) <= MAX_SECURE_IMAGES,
            f"{key}.noise: a secure sum has room for {MAX_SECURE_IMAGES:,} images a site",
        )


def check_lifetime(plan: "Plan") -> None:
    """Each site would refuse for itself; asking first keeps the others from spending on a run that must fail."""
    privacy = plan.config.privacy
    if privacy and privacy.ledger_dir:
        images = [photo.sha256 for site in plan.sites for photo in (*site.photos, *site.held_out)]
        ledger = privacy.ledger(privacy.ledger_dir)
        epsilon, delta = ledger.spent(images)
        require(
            ledger.allows(Page(run="", site=0, epsilon=privacy.epsilon, delta=privacy.delta, images=images)),
            f"{privacy.ledger_dir}: images of {plan.category.name} have spent epsilon {epsilon:g} and delta {delta:g}, "
            f"and this run's {privacy.epsilon:g} and {privacy.delta:g} would pass the lifetime budget",
        )


def guarantee(plan: "Plan") -> dict[str, Any]:
    """The `privacy` entry of summary.json. It holds public settings only."""
    privacy = plan.config.differential_privacy
    entry = privacy.model_dump(include={"epsilon", "delta", "unit", "noise"})
    if privacy.noise == "shared":
        entry |= {"dropouts": privacy.dropouts, "colluders": privacy.colluders, "condition": SECURE_SUM_CONDITION}
    return entry


def accountant_report(plan: "Plan") -> dict[str, Any]:
    """A whole run is one entry. Sites hold different images, so their budgets do not add up."""
    privacy = plan.config.differential_privacy
    accountant = PrivacyAccountant(privacy.epsilon, privacy.delta)
    accountant.step()
    return accountant.get_report()
