"""Makes a plan: deals images to sites, and picks the attackers and what they plant."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.core.errors import require, unknown
from fedrobust.data import holdout, partition
from fedrobust.data.confirmed import Confirmed
from fedrobust.data.images import CameraProfile, Photo, check_depth
from fedrobust.data.layout import Category, Sample
from fedrobust.methods.registry import find_attack
from fedrobust.models.false_alarms import images_needed
from fedrobust.planning.cautions import data_notes
from fedrobust.planning.combinations import check_method
from fedrobust.planning.plan import Plan, Schedule, SitePlan
from fedrobust.planning.privacy import check_guarantee, check_lifetime, shared_between
from fedrobust.planning.sources import load_categories, variants
from fedrobust.planning.teaching import draw_teaching, without_taught_parts
from fedrobust.robustness.attacks import attacker_count


def _partition(config: Config, category: Category, rng: np.random.Generator) -> partition.Partition:
    federated = config.federated
    images = len(category.train)
    if category.sites:
        ends = np.cumsum([len(site.train) for site in category.sites])
        shares = np.split(np.arange(images), ends[:-1])
        return {site: share.tolist() for site, share in enumerate(shares) if len(share)}
    groups = [photo.group for photo in category.train if photo.group]
    if groups and category.name not in config.data.split_groups_of:
        require(
            federated.partitioning in ("iid", "appearance"),
            f"federated.partitioning: {federated.partitioning!r} cannot keep the groups of data.group_pattern whole",
        )
        require(
            len(groups) == images and federated.num_clients <= len(set(groups)),
            f"federated.num_clients: {federated.num_clients} sites cannot share the {len(set(groups))} groups of "
            f"{category.name} (data.group_pattern)",
        )
        return partition.by_group(groups, federated.num_clients, rng)
    if federated.partitioning == "category":
        assigned = federated.client_assignments
        shares_by_site = partition.by_category(images, category.name, assigned, federated.qc_sample_ratio, rng)
        require(shares_by_site, f"federated.client_assignments: no client is assigned {category.name!r}")
        return shares_by_site
    sites = federated.num_clients
    parts = config.data.synthetic
    require(
        sites <= images,
        f"federated.num_clients: {sites} sites cannot share the {images} training images of {category.name}",
    )
    if category.synthetic and parts.sites_per_variant:
        require(
            parts.sites_per_variant <= sites and federated.partitioning != "quantity",
            f"data.synthetic.sites_per_variant: must be at most the {sites} sites, and not with 'quantity'",
        )
        return partition.by_variant(variants(parts, images), sites, parts.sites_per_variant, rng)
    if federated.partitioning == "quantity":
        return partition.by_quantity(images, sites, federated.dirichlet_alpha, rng)
    clusters = [photo.cluster for photo in category.train]
    if not groups and any(photo.repeat_of for photo in category.train) and sites <= len(set(clusters)):
        return partition.by_group(clusters, sites, rng)
    return partition.iid(images, sites, rng)


def _set_aside(config: Config, category: Category, taken: set[Path]) -> list[Sample]:
    """Defective test images for attackers to plant. The choice depends on the seed alone, not on the attack."""
    attack = config.attack
    if not attack.set_aside and (attack.type == "none" or not find_attack(attack.type).plants):
        return []
    defective = [sample for sample in category.test if sample.defective and sample.photo.path not in taken]
    require(
        len(defective) >= 2,
        f"attack: {category.name} needs 2 defective test images, to plant and to test"
        + ("; those that teach cannot be used" if taken else ""),
    )
    require(not config.output.save_maps, "output.save_maps: the evaluator needs the defects that this run sets aside")
    count = min(max(1, round(attack.planted_share * len(defective))), len(defective) - 1)
    return [defective[i] for i in sorted(np.random.default_rng([config.seed, 1]).permutation(len(defective))[:count])]


def _attackers(config: Config, sites: list[int]) -> list[int]:
    if config.attack.type == "none":
        return []
    require(config.attack.malicious_fraction, "attack.malicious_fraction: 0 means no attack; set attack.type to none")
    require(len(sites) > 1, "attack: there is only one site, so none would be left honest")
    return sites[: attacker_count(len(sites), config.attack.malicious_fraction)]


def _test_part(category: Category, part: str) -> Category:
    """`tuning` is a third of each test folder and `final` the rest. Content decides which, so no seed mixes them."""
    if part == "all":
        return category
    if category.sites:  # each for itself, as a deployed site knows no other's images
        cut = Category.of_sites(category.name, [_test_part(site, part) for site in category.sites])
        return replace(category, test=cut.test, sites=cut.sites)
    ordered = sorted(category.test, key=lambda sample: (sample.folder, sample.photo.sha256))
    tuning = {sample.photo.path for sample in ordered[::3]}
    return replace(category, test=[s for s in category.test if (s.photo.path in tuning) == (part == "tuning")])


def _hold_out(config: Config, photos: list[Photo], real: Category | None) -> holdout.Drawn:
    order, count = holdout.draw(photos, real, images_needed(config.inference.false_alarm_rate), config.seed)
    privacy = config.privacy
    if not privacy or not config.method.sends_of_good_photos:
        return order, count
    # Only what a site releases has to go by hash. That can part repeats, which an own bank would know by heart.
    method = config.method
    ordered = [photos[i] for i in order]
    is_personal = method.is_personal and not method.too_few_photos(ordered[count:], ordered[:count])
    if (is_personal or method.keeps_own_bank) and privacy.unit != "patch":
        return order, count
    return holdout.draw_privately(photos, config.seed)


def _site_plan(
    config: Config, category: Category, number: int, indices: list[int], test: list[Sample], confirmed: Confirmed
) -> SitePlan:
    """A site's good images, and its test: its own if it has one, or else `test`. It has no defect yet."""
    camera = partition.camera_profile(number) if config.federated.partitioning == "appearance" else None
    real = category.sites[number] if category.sites else None
    accepted = tuple(category.train[i] for i in indices if category.train[i].accepted)
    indices = [i for i in indices if not category.train[i].accepted]
    order, held_out_count = _hold_out(config, [category.train[i] for i in indices], real)
    indices = [indices[i] for i in order]
    good = [replace(category.train[i], camera=camera, confirmed=category.train[i].path in confirmed) for i in indices]
    own_test = bool(real and (real.test or real.listed))
    if real and own_test:
        tested = {sample.photo.path for sample in test}
        test = [sample for sample in real.test if sample.photo.path in tested]
    return SitePlan(
        number=number,
        name=real.name if real else str(number),
        indices=indices,
        photos=good[held_out_count:],
        held_out=good[:held_out_count],
        test=_through(camera, test) if camera else test,
        teaching=[],
        defects=[],
        own_test=own_test,
        accepted=accepted,
    )


def _through(camera: CameraProfile | None, samples: list[Sample]) -> list[Sample]:
    return [replace(sample, photo=replace(sample.photo, camera=camera)) for sample in samples]


def _under_the_trigger(site: SitePlan) -> SitePlan:
    """The site whose defective test parts all carry a backdoor's trigger, as an attacker would have it."""
    test = [replace(sample, photo=sample.photo.with_trigger()) if sample.defective else sample for sample in site.test]
    return replace(site, test=test)


def _check_scales(config: Config, sites: list[str]) -> None:
    for name in sites:
        config.data.at_site(name)


def make_plan(config: Config, category: Category, deployed_as: int | None = None) -> Plan:
    """The plan of one category. With `deployed_as`, it holds only that site of the `federated.num_clients`."""
    check_method(config)
    for source in category.sites or [category]:
        check_depth(source.train, source.name, "bit_depth" in config.preprocessing.model_fields_set)
    shares = _partition(config, category, np.random.default_rng(config.seed))
    with_test_part = _test_part(category, config.data.test_part)
    teaching = draw_teaching(config, category, list(shares), with_test_part.test)
    if deployed_as is None:  # real sites have their kinds from the terms
        kinds = Counter(photo.kind for photos in teaching.values() for photo in photos if photo.kind)
        config = config.with_kinds([kind for kind, _ in kinds.most_common()])
    method = config.method
    teachers = {photo.path for photos in teaching.values() for photo in photos}
    untested = set(teachers) if config.data.defects_per_site else set()
    category = with_test_part
    tests_taught_groups = config.data.test_taught_groups and (method.is_personal or not method.learns_from_defects)
    attackers = _attackers(config, list(shares))
    # An attacker adds no noise, so it may hold no image that a private site teaches from.
    is_covered = config.privacy and method.learns_from_defects
    set_aside = _set_aside(config, category, teachers if is_covered else untested)
    untested |= {sample.photo.path for sample in set_aside}
    test = [sample for sample in category.test if sample.photo.path not in untested]
    if not tests_taught_groups:
        test = without_taught_parts(test, [photo for photos in teaching.values() for photo in photos])
    attackers_hold = [s for s in (category.test if config.attack.plant_test_defects else set_aside) if s.defective]

    sites = []
    confirmed = Confirmed(config.data.confirmed_good)
    for number, indices in shares.items():
        site = _site_plan(config, category, number, indices, test, confirmed)
        camera = site.photos[0].camera
        site = replace(
            site,
            number=deployed_as or number,
            teaching=[replace(photo, camera=camera) for photo in teaching[number] if method.learns_from_defects],
            defects=_through(camera, attackers_hold) if number in attackers else [],
        )
        sites.append(_under_the_trigger(site) if attackers and find_attack(config.attack.type).has_trigger else site)
    _check_scales(config, [site.name for site in sites])

    if config.output.save_maps:
        require(
            config.data.test_part == "all" and not config.data.defects_per_site,
            "output.save_maps: the evaluator needs the whole test set, and data.test_part or data.defects_per_site "
            "takes a part",
        )
        require(
            all(len({(s.folder, s.photo.path.stem) for s in site.test}) == len(site.test) for site in sites),
            "output.save_maps: two test images of a site have one name, so their maps would too",
        )
    numbers = list(shares) if deployed_as is None else list(range(config.federated.num_clients))
    plan = Plan(config, category, sites, Schedule.of(config, numbers), attackers, set_aside, [])
    check_guarantee(plan, is_deployed=deployed_as is not None)
    return replace(plan, notes=data_notes(plan))


def make_plans(config: Config, scratch: Path) -> list[Plan]:
    """One for each category, all checked before any is run."""
    plans = [make_plan(config, category) for category in load_categories(config, scratch)]
    names = sorted({site.name for plan in plans for site in plan.sites})
    for name in config.data.mm_per_pixel_by_site:
        require(name in names, f"data.mm_per_pixel_by_site: {unknown('site', name, names)}")
    for plan in plans:
        check_lifetime(plan)
    return [replace(p, notes=[*p.notes, *more]) for p, more in zip(plans, shared_between(plans), strict=True)]
