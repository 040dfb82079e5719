"""What a private run may be combined with."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.notes import Note, NoteType
from fedrobust.data.holdout import held_out_privately
from fedrobust.data.images import Photo
from fedrobust.features.spec import input_size
from fedrobust.methods.registry import find_attack
from fedrobust.planning.backbone import asked_size
from fedrobust.planning.plan import Plan
from fedrobust.privacy.guarantee import MAX_SECURE_IMAGES
from fedrobust.privacy.ledger import LedgerEntry, booked
from fedrobust.robustness.defences import ROBUST, sum_rule

_UNIT = "differential_privacy.unit"


def _check_spent_once(plan: Plan) -> None:
    """Each site and each side of the hold-out has the whole budget, so no file or protected group may lie in two."""
    seen = dict[str, Photo]()
    sites = dict[str, str]()
    sides = dict[str, bool]()
    sends_of_good = plan.method.sends_of_good_photos
    for photo in (
        *(plan.category.train if sends_of_good else ()),
        *(photo for site in plan.sites for photo in site.teaching),
    ):
        twin = seen.setdefault(photo.pixels, photo)
        require(twin is photo, f"{photo.path}: is a copy of {twin.path}, and a private run would spend on it twice")
    for site in plan.sites if plan.config.differential_privacy.unit == "group" else ():
        good = (*site.photos, *site.held_out) if sends_of_good else ()
        for photo in (*good, *site.teaching):
            require(photo.group, f"{_UNIT}: {photo.path} is in no group; give a group column or data.group_pattern")
            first = sites.setdefault(photo.group, site.name)
            require(first == site.name, f"{_UNIT}: the group {photo.group!r} lies at the sites {first} and {site.name}")
        for photo in good:
            side = held_out_privately(photo, plan.config.seed)
            require(sides.setdefault(photo.group, side) == side, f"{_UNIT}: the group {photo.group!r} has two splits")


def _photos(plan: Plan) -> list[Photo]:
    return [photo for site in plan.sites for photo in plan.spending(site)]


def every_photo(plan: Plan) -> list[Photo]:
    """With those that no release uses, since an earlier run may have spent on their files."""
    category = plan.category
    return [*category.train, *(sample.photo for sample in category.test), *category.copies, *_photos(plan)]


def _booked(plan: Plan) -> list[str]:
    return booked(_photos(plan), plan.config.differential_privacy.unit == "group")


def shared_between(plans: Sequence[Plan]) -> list[list[Note]]:
    """Each plan's note, if another category spends on its files or groups too."""
    listed = [set(_booked(plan)) if plan.config.privacy else set() for plan in plans]
    times = Counter(name for names in listed for name in names)
    most = [max((times[name] for name in names), default=0) for names in listed]
    note = "some of its images or groups are in {0} categories, whose models together spend {0} times this epsilon"
    return [Note.of(NoteType.PRIVACY, [note.format(count)] if count > 1 else []) for count in most]


def check_secure_sum(config: Config) -> None:
    """Refuse a defence that would have nothing to see. Under `robust`, some methods' sites defend themselves."""
    if not config.privacy or config.privacy.noise != "shared":
        return
    rule = config.aggregation
    hidden = "must see each site's release, which a secure sum hides; use noise: site"
    require(rule.client_scoring == "none", f"aggregation.client_scoring: {rule.client_scoring} {hidden}")
    if not (config.method.adds_up_releases and rule.strategy == ROBUST):
        is_plain = not (sum_rule(rule.strategy) or rule.nearest_neighbor_mixing)
        require(is_plain, f"aggregation.strategy: {rule.strategy} {hidden}")


def check_guarantee(plan: Plan, is_deployed: bool = False) -> None:
    """Refuse a combination under which the guarantee would not hold, or would mean nothing."""
    config = plan.config
    privacy = plan.config.privacy
    key = "differential_privacy"
    if not privacy:
        return
    guarantee = config.guarantee(plan.schedule.enrolled)
    attack = config.attack.type
    assert guarantee
    shapes = {
        input_size(config.model.backbone, None, [size], config.preprocessing.tiles)
        for size in {p.view_size for p in plan.category.train}
    }
    require(
        asked_size(config, plan.category.name) or len(shapes) == 1,
        "preprocessing.size: a private run on images of mixed shapes needs one, or the images would decide it",
    )
    require(
        attack == "none" or not find_attack(attack).on_scores,
        f"attack.type: {attack} falsifies calibration scores, which a private site does not send",
    )
    if is_deployed:  # its `Intake` has left out whatever it would spend on twice
        is_grouped = privacy.unit != "group" or all(photo.group for photo in _photos(plan))
        require(is_grouped, f"{_UNIT}: the site's images have no groups; give a group column or data.group_pattern")
    else:
        _check_spent_once(plan)
    taught = {photo.sha256 for site in plan.honest for photo in site.teaching}
    require(
        not any(sample.photo.sha256 in taught for site in plan.sites for sample in site.defects),
        "attack.plant_test_defects: attackers would send, with no noise, images that private sites teach from",
    )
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
        check_secure_sum(config)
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
        images = _booked(plan)
        ledger = privacy.ledger(privacy.ledger_dir)
        ledger.recognise(every_photo(plan))
        require(
            privacy.unit == "group" or not ledger.protected(_photos(plan)),
            f"{_UNIT}: a run in {privacy.ledger_dir} protected groups of {plan.category.name} whole; use 'group'",
        )
        epsilon, delta = ledger.spent(images)
        require(
            ledger.allows(LedgerEntry(run="", site=0, epsilon=privacy.epsilon, delta=privacy.delta, images=images)),
            f"{privacy.ledger_dir}: images of {plan.category.name} have spent epsilon {epsilon:g} and delta {delta:g}, "
            f"and this run's {privacy.epsilon:g} and {privacy.delta:g} would pass the lifetime budget",
        )


def with_lasting_ledger(config: Config, folder: Path) -> Config:
    """Where any number of runs can follow, there is always a ledger, and by default an image serves one run."""
    privacy = config.privacy
    if not privacy:
        return config
    lasting = {
        "ledger_dir": privacy.ledger_dir or folder,
        "lifetime_epsilon": privacy.lifetime_epsilon or privacy.epsilon,
    }
    return config.model_copy(update={"differential_privacy": privacy.model_copy(update=lasting)})


def spent_photos(config: Config, photos: Sequence[Photo], others: Sequence[Photo] = ()) -> frozenset[str]:
    """The SHA-256 of those photos that cannot afford one more run. Only each photo's own past decides.

    A ledger may know a photo by one of the site's `others`, which no release uses.
    """
    privacy = config.privacy
    if not privacy or not privacy.ledger_dir:
        return frozenset()
    ledger = privacy.ledger(privacy.ledger_dir)
    ledger.recognise([*others, *photos])
    used_up = ledger.used_up(privacy.epsilon, privacy.delta)
    by_group = privacy.unit == "group"
    spent = [photo for photo in photos if used_up.intersection(booked([photo], by_group))]
    if by_group:  # a group is protected whole, so it is left out whole, and so is a photo that is in none
        groups = {"", *(photo.group for photo in spent)}
        spent = [photo for photo in photos if photo.group in groups]
    else:
        spent += ledger.protected(photos)
    return frozenset(photo.sha256 for photo in spent)


def within_budget(plan: Plan) -> Plan:
    """The plan in which sites release nothing of the photos that cannot afford this run."""
    spent = spent_photos(plan.config, _photos(plan), every_photo(plan))
    return replace(plan, sites=[replace(site, spent=spent) for site in plan.sites])
