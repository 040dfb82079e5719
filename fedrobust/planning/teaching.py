"""Which defective images each site learns from, and what that means for the test."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedrobust.config.keys import Config
from fedrobust.core.errors import require, unknown
from fedrobust.core.hashing import digest
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category, Sample
from fedrobust.methods.evidence import part_marks
from fedrobust.planning.plan import Plan


def _shuffled(config: Config, category: Category) -> list[Photo]:
    """Its defective images that may teach, each file once, in an order that content and seed decide."""
    folders = config.data.teaching_folders
    allowed = set(category.teaching)
    found = {
        sample.photo.sha256: sample.photo
        for sample in category.test
        if sample.defective
        and (not folders or sample.folder in folders)
        and (not category.listed or sample.photo in allowed)
    }
    return [found[sha256] for sha256 in sorted(found, key=lambda sha256: digest(config.seed, sha256))]


def _cheapest_first(photos: list[Photo], test: Sequence[Sample]) -> list[Photo]:
    """First those whose group has no good test image, and among them those that are not tested themselves."""
    of_good_images = _marks_of([sample.photo for sample in test if not sample.defective])
    tested = {sample.photo.path for sample in test}
    return sorted(photos, key=lambda photo: (bool(part_marks(photo) & of_good_images), photo.path in tested))


def draw_teaching(
    config: Config, category: Category, sites: Sequence[int], test: Sequence[Sample]
) -> dict[int, list[Photo]]:
    """The defective images that teach, by site. Those that `data.defects_per_site` draws always leave the `test`."""
    count = config.data.defects_per_site
    kinds = {sample.folder for sample in category.test if sample.defective}
    for folder in config.data.teaching_folders:
        require(folder in kinds, f"data.teaching_folders: in {category.name}, {unknown('folder', folder, kinds)}")
    if count is None:
        return {site: category.sites[site].teaching if category.sites else [] for site in sites}
    if category.sites:
        require(
            not (count and config.privacy and config.method.learns_from_defects),
            "data.defects_per_site: one more image would change which others teach, and privacy cannot allow that; "
            "keep defects for the test with a manifest's split",
        )
        return {site: _shuffled(config, category.sites[site])[:count] for site in sites}
    photos = _shuffled(config, category)
    if not config.data.test_taught_groups:
        photos = _cheapest_first(photos, test)
    require(
        count * len(sites) <= len(photos),
        f"data.defects_per_site: {len(sites)} sites with {count} each need {count * len(sites)} defective images, "
        f"and {category.name} has {len(photos)} to draw from",
    )
    return {site: photos[at : count * len(sites) : len(sites)] for at, site in enumerate(sites)}


def _marks_of(photos: Sequence[Photo]) -> set[str]:
    return {mark for photo in photos for mark in part_marks(photo)}


def without_taught_parts(test: Sequence[Sample], teaching: Sequence[Photo]) -> list[Sample]:
    """The test images that show no part which teaches. Any other would flatter a model that has learned from it."""
    taught = _marks_of(teaching)
    return [sample for sample in test if taught.isdisjoint(part_marks(sample.photo))]


def teaching_notes(plan: Plan) -> Iterator[str]:
    method = plan.method
    if not method.learns_from_defects:
        return
    sites_by_cause = defaultdict(list)
    for site in plan.sites:
        sites_by_cause[method.too_few_photos(site.photos, site.held_out)].append(site.name)
    for cause, names in sites_by_cause.items():
        if cause:
            yield f"{len(names)} sites have {cause}: {', '.join(names[:10])}"

    taught = _marks_of([photo for site in plan.sites for photo in site.teaching])
    if not taught:
        has_folders = plan.category.sites and plan.category.sites[0].listed
        how = "put some in an NG folder" if has_folders else "set data.defects_per_site"
        yield f"no defective image here teaches a lesson; {how}"
    elif not method.is_personal:
        yield (
            "the defective images that teach, and all others of their groups, are not tested; data.defects_per_site "
            "says how many teach"
        )
    estimated = {photo.path for site in plan.sites for photo in site.test_photos if part_marks(photo) & taught}
    if estimated:
        yield (
            f"figures with {plan.config.detector} are estimates: {len(estimated)} test images taught, or share a group "
            "with one that did, so each is scored by a model that has not seen its group"
        )
