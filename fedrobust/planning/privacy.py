"""What a private run may be combined with."""

from fedrobust.core.errors import require
from fedrobust.data.images import Photo
from fedrobust.features.spec import input_size
from fedrobust.planning.backbone import asked_size
from fedrobust.planning.plan import Plan
from fedrobust.privacy.guarantee import MAX_SECURE_IMAGES
from fedrobust.privacy.ledger import LedgerEntry
from fedrobust.robustness.attacks import find_attack
from fedrobust.robustness.defences import sum_rule


def check_guarantee(plan: Plan) -> None:
    """Refuse a combination under which the guarantee would not hold, or would mean nothing."""
    config, privacy, key = plan.config, plan.config.privacy, "differential_privacy"
    if not privacy:
        return
    guarantee, attack = privacy.guarantee(plan.schedule.enrolled), config.attack.type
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
    for photo in (*plan.category.train, *(photo for site in plan.sites for photo in site.teaching)):
        twin = seen.setdefault(photo.sha256, photo)
        require(twin is photo, f"{photo.path}: is a copy of {twin.path}, and a private run would spend on it twice")
    if privacy.unit == "patch":
        require(not guarantee.shared, f"{key}.noise: a secure sum adds arrays of one shape, and cannot merge banks")
        require(
            not privacy.ledger_dir,
            f"{key}.ledger_dir: a ledger counts whole images, which unit 'patch' does not protect",
        )
    elif guarantee.shared:
        require(
            attack == "none" or not find_attack(attack).spies,
            f"attack.type: {attack} reads single sites' releases, which the guarantee of a secure sum rules out",
        )
        require(
            not sum_rule(config.aggregation.strategy) and not config.aggregation.nearest_neighbor_mixing,
            f"aggregation.strategy: {config.aggregation.strategy} must see each site's release, "
            "which a secure sum hides; use noise: site",
        )
        require(
            len(plan.attackers) <= privacy.colluders,
            f"{key}.colluders: attackers may not add their noise, so it must be {len(plan.attackers)} or more",
        )
        require(
            max(max(len(site.indices), len(site.teaching)) for site in plan.sites) <= MAX_SECURE_IMAGES,
            f"{key}.noise: a secure sum has room for {MAX_SECURE_IMAGES:,} images a site",
        )


def check_lifetime(plan: Plan) -> None:
    """Each site would refuse for itself; asking first keeps the others from spending on a run that must fail."""
    privacy = plan.config.privacy
    if privacy and privacy.ledger_dir:
        images = [photo.sha256 for site in plan.sites for photo in (*site.photos, *site.held_out, *site.teaching)]
        ledger = privacy.ledger(privacy.ledger_dir)
        epsilon, delta = ledger.spent(images)
        require(
            ledger.allows(LedgerEntry(run="", site=0, epsilon=privacy.epsilon, delta=privacy.delta, images=images)),
            f"{privacy.ledger_dir}: images of {plan.category.name} have spent epsilon {epsilon:g} and delta {delta:g}, "
            f"and this run's {privacy.epsilon:g} and {privacy.delta:g} would pass the lifetime budget",
        )
