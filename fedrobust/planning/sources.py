"""Where a config's images come from."""

import re
from dataclasses import replace
from pathlib import Path

from fedrobust.config.keys import Config, Synthetic
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.data import synthetic
from fedrobust.data.images import Photo
from fedrobust.data.layout import Category, find_categories, is_category, load_category, load_site_folders
from fedrobust.data.listing import DEFAULT_CATEGORY, Labels, list_camera_folders
from fedrobust.data.manifest import read_manifest
from fedrobust.data.plants import group_of, load_plants


def variants(parts: Synthetic, count: int) -> list[int]:
    return [i % parts.variants for i in range(count)]


def _generated(config: Config, scratch: Path) -> Category:
    data, parts = config.data, config.data.synthetic
    require(config.federated.partitioning != "folders", "federated.partitioning: 'folders' needs a data root")
    require(
        set(data.categories) <= {synthetic.NAME},
        f"data.categories: {', '.join(data.categories)} needs a data root (--data_root)",
    )
    folder = scratch / "synthetic" / digest(config.seed, parts.train_images, parts.test_images, parts.variants)
    synthetic.write_parts(folder, config.seed, variants(parts, parts.train_images), variants(parts, parts.test_images))
    return load_category(synthetic.NAME, folder, synthetic=True)


def _with_groups(category: Category, root: Path, pattern: re.Pattern[str] | None) -> Category:
    if not pattern:
        return category
    if category.sites:
        return Category.of_sites(category.name, [_with_groups(site, root, pattern) for site in category.sites])

    def grouped(photo: Photo, required: bool) -> Photo:
        return replace(photo, group=group_of(photo.path, root, pattern, required))

    test = [replace(sample, photo=grouped(sample.photo, False)) for sample in category.test]
    return replace(category, train=[grouped(photo, True) for photo in category.train], test=test)


def load_categories(config: Config, scratch: Path) -> list[Category]:
    """The config's data, checked. With neither a root nor a manifest, parts are generated in `scratch`."""
    data, partitioning = config.data, config.federated.partitioning
    labels = Labels(data.good_labels, data.defect_labels)
    listing = (
        read_manifest(data.manifest, labels) if data.manifest else data.root and list_camera_folders(data.root, labels)
    )
    if listing:
        require(
            partitioning in ("iid", "folders"),
            f"federated.partitioning: {partitioning!r} deals images to simulated sites, and these are real ones",
        )
        private = bool(config.privacy)
        return load_plants(listing, data.categories, data.test_share, data.group_pattern, data.ignore_masks, private)
    require(not data.ignore_masks, "data.ignore_masks: is for camera folders (<site>/OK) or a data.manifest")
    if data.root is None:
        require(not data.group_pattern, "data.group_pattern: generated parts have no groups")
        return [_generated(config, scratch)]
    if partitioning == "folders":
        found = load_site_folders(data.root, data.categories)
    else:
        found = [load_category(name, folder) for name, folder in find_categories(data.root, data.categories).items()]
    return [_with_groups(category, data.root, data.group_pattern) for category in found]


def load_site(config: Config, scratch: Path) -> list[Category]:
    """The data of one deployed site, under the names that a simulation of all the sites would give it."""
    data, federated = config.data, config.federated
    by_folder = federated.partitioning == "folders"
    alone = config.model_copy(update={"federated": federated.model_copy(update={"partitioning": "iid"})})
    found = []
    for category in load_categories(alone if by_folder else config, scratch):
        require(len(category.sites) <= 1, "the node's data must be that of one site")
        if data.root and not category.sites:
            unnamed = by_folder and is_category(data.root) and not data.categories
            site = replace(category, name=data.root.absolute().name)
            category = Category.of_sites(DEFAULT_CATEGORY if unnamed else category.name, [site])
        found.append(category)
    return found
