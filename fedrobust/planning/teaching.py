"""Which defective images each site learns from, and what that means for the test."""

from collections.abc import Iterator, Sequence

from fedrobust.config.keys import Config
from fedrobust.core.errors import require, unknown
from fedrobust.core.hashing import digest
from fedrobust.data.holdout import LEAST_SCORES, can_standardise
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category
from fedrobust.planning.plan import Plan


def _shuffled(config: Config, category: Category) -> list[Photo]:
    """Its defective images that may teach, each file once, in an order that content and seed decide."""
    folders, allowed = config.data.teaching_folders, set(category.teaching)
    found = {
        sample.photo.sha256: sample.photo
        for sample in category.test
        if sample.defective
        and (not folders or sample.folder in folders)
        and (not category.listed or sample.photo in allowed)
    }
    return [found[sha256] for sha256 in sorted(found, key=lambda sha256: digest(config.seed, sha256))]


def draw_teaching(config: Config, category: Category, sites: Sequence[int]) -> dict[int, list[Photo]]:
    """By site. Those that `data.defects_per_site` draws leave the test set, whatever the kind of model."""
    count, kinds = config.data.defects_per_site, {sample.folder for sample in category.test if sample.defective}
    for folder in config.data.teaching_folders:
        require(folder in kinds, f"data.teaching_folders: in {category.name}, {unknown('folder', folder, kinds)}")
    if count is None:
        return {site: category.sites[site].teaching if category.sites else [] for site in sites}
    if category.sites:
        require(
            not (count and config.privacy and config.lessons),
            "data.defects_per_site: one more image would change which others teach, and privacy cannot allow that; "
            "keep defects for the test with a manifest's split",
        )
        return {site: _shuffled(config, category.sites[site])[:count] for site in sites}
    photos = _shuffled(config, category)
    require(
        count * len(sites) <= len(photos),
        f"data.defects_per_site: {len(sites)} sites with {count} each need {count * len(sites)} defective images, "
        f"and {category.name} has {len(photos)} to draw from",
    )
    return {site: photos[at : count * len(sites) : len(sites)] for at, site in enumerate(sites)}


def marks(photo: Photo) -> set[str]:
    """Two photos that share one show the same part, so neither may be scored by what the other taught."""
    return {photo.pixels or photo.sha256, photo.cluster}


def teaching_notes(plan: Plan) -> Iterator[str]:
    if not plan.config.lessons:
        return
    if small := [site.name for site in plan.sites if not can_standardise(site.photos, site.held_out)]:
        yield (
            f"{len(small)} sites have too few good images to use lessons ({LEAST_SCORES} must be scored without their "
            f"group): {', '.join(small[:10])}"
        )
    taught = {mark for site in plan.sites for photo in site.teaching for mark in marks(photo)}
    if not taught:
        how = (
            "put some in an NG folder"
            if plan.category.sites and plan.category.sites[0].listed
            else "set data.defects_per_site"
        )
        yield f"no defective image here teaches a lesson; {how}"
    if estimated := {photo.path for site in plan.sites for photo in site.test_photos if marks(photo) & taught}:
        yield (
            f"figures with lessons are estimates: {len(estimated)} test images taught, or share a group with one that "
            "did, so each is scored by the model made again without its group"
        )
