"""Where a config's images come from."""

import re
from dataclasses import replace
from pathlib import Path

from fedrobust.config.keys import Config, Data, Synthetic
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.data import elpv, synthetic
from fedrobust.data.benchmarks import categories_in, find_categories
from fedrobust.data.confirmed import Confirmed
from fedrobust.data.files import files_below, list_images, subfolders, visible
from fedrobust.data.images import Photo
from fedrobust.data.intake import Intake
from fedrobust.data.inventory import take_inventory
from fedrobust.data.layout import Category, load_category, load_site_folders
from fedrobust.data.listing import DEFAULT_CATEGORY, TRAIN, Labels, is_category, list_camera_folders
from fedrobust.data.manifest import read_manifest
from fedrobust.data.plants import group_of, load_plants


def variants(parts: Synthetic, count: int) -> list[int]:
    return [i % parts.variants for i in range(count)]


def _generated(config: Config, scratch: Path) -> Category:
    data = config.data
    parts = config.data.synthetic
    require(config.federated.partitioning != "folders", "federated.partitioning: 'folders' needs a data root")
    require(
        set(data.categories) <= {synthetic.NAME},
        f"data.categories: {', '.join(data.categories)} needs a data root (--data_root)",
    )
    folder = scratch / "synthetic" / digest(config.seed, parts.train_images, parts.test_images, parts.variants)
    synthetic.write_parts(folder, config.seed, variants(parts, parts.train_images), variants(parts, parts.test_images))
    return load_category(synthetic.NAME, folder, synthetic=True)


def _with_groups(category: Category, root: Path, pattern: re.Pattern[str] | None, intake: Intake) -> Category:
    if not pattern:
        return category
    if category.sites:
        return Category.of_sites(category.name, [_with_groups(site, root, pattern, intake) for site in category.sites])

    def grouped(photo: Photo, required: bool) -> Photo:
        return replace(photo, group=group_of(photo.path, root, pattern, required))

    train = []
    for photo in category.train:
        with intake.passing_over():
            train.append(grouped(photo, True))
    test = [replace(sample, photo=grouped(sample.photo, False)) for sample in category.test]
    return replace(category, train=train, test=test)


def _without_copies(category: Category, intake: Intake) -> Category:
    kept = intake.each_picture_once(category.train, filing=lambda _: TRAIN)
    intake.require_some(list(kept), category.name)
    return replace(category, train=[photo for photo in category.train if photo in kept])


def _with_inventory(categories: list[Category], config: Config, unused_image: str) -> list[Category]:
    """Of the data root, or of the folders that a manifest's files lie in and those beside them."""
    data = config.data
    uses = {path: use for category in categories for path, use in category.uses.items()}
    if data.manifest:
        folders = {path.parent for path in uses}
        root = data.manifest.absolute().parent
        beside = {f for above in {f.parent for f in folders} if above.is_relative_to(root) for f in subfolders(above)}
        folders |= {folder for folder in beside if list_images(folder)} - {config.output.dir.absolute()}
        files = [path for folder in sorted(folders) for path in visible(folder) if not path.is_dir()]
        uses[data.manifest.absolute()] = "table"
    else:
        assert data.root
        root = data.root
        out = config.output.dir.absolute()
        inside = root.absolute() in out.parents
        files = [path for path in files_below(root) if not (inside and path.absolute().is_relative_to(out))]
    why = unused_image + (", or of a category that was not chosen" if data.categories else "")
    inventory = take_inventory(root, files, uses, why)
    return [replace(category, inventory=inventory) for category in categories]


def _intake(config: Config, is_deployed: bool) -> Intake:
    return Intake(
        bit_depth=config.preprocessing.bit_depth,
        depth_is_chosen="bit_depth" in config.preprocessing.model_fields_set,
        is_private=bool(config.privacy),
        must_not_fail=is_deployed and bool(config.privacy),
        by_group=bool(config.privacy) and config.differential_privacy.unit == "group",
    )


def _categories(config: Config, scratch: Path, intake: Intake) -> list[Category]:
    data = config.data
    partitioning = config.federated.partitioning
    labels = Labels(data.good_labels, data.defect_labels)
    listing = None
    if data.manifest:
        listing = read_manifest(data.manifest, labels, intake=intake)
    elif data.root and not categories_in(data.root):
        listing = list_camera_folders(data.root, labels, intake)
    if listing:
        require(
            partitioning in ("iid", "folders"),
            f"federated.partitioning: {partitioning!r} deals images to simulated sites, and these are real ones",
        )
        require(not data.group_pattern_by_category, "data.group_pattern_by_category: for plants, give a group_pattern")
        unnamed = "a mask of no defective image, or in no folder that data.good_labels or data.defect_labels names"
        why = "not in the manifest" if data.manifest else unnamed
        confirmed = Confirmed(data.confirmed_good)
        plants = load_plants(
            listing,
            data.categories,
            data.test_share,
            data.group_pattern,
            data.ignore_masks,
            data.templates,
            confirmed,
            intake,
        )
        return _with_inventory(plants, config, why)
    for key in ("ignore_masks", "templates"):
        require(not getattr(data, key), f"data.{key}: is for camera folders (<site>/OK) or a data.manifest")
    if data.root is None:
        require(not data.group_pattern, "data.group_pattern: generated parts have no groups")
        return [_generated(config, scratch)]
    if partitioning == "folders":
        found = load_site_folders(data.root, data.categories, data.good_labels, intake)
    else:
        splits = find_categories(data.root, data.categories, data.good_labels, intake)
        found = [load_category(name, split, intake=intake) for name, split in splits.items()]
    found = [_with_groups(category, data.root, data.groups_of(category.name), intake) for category in found]
    if intake.must_not_fail:
        found = [_without_copies(category, intake) for category in found]
    return _with_inventory(found, config, "outside the training and test images and their masks")


def _wants_packaged_elpv(data: Data) -> bool:
    """Whether ELPV is among the categories, and the user's own data has none of that name."""
    if elpv.NAME not in data.categories or data.manifest:
        return False
    return not data.root or not any(path.name == elpv.NAME for path in (data.root.absolute(), *subfolders(data.root)))


def load_categories(config: Config, scratch: Path) -> list[Category]:
    """The config's data, checked. With neither a root nor a manifest, parts are generated in `scratch`."""
    intake = _intake(config, is_deployed=False)
    if not _wants_packaged_elpv(config.data):
        return _categories(config, scratch, intake)
    require(config.federated.partitioning != "folders", f"federated.partitioning: {elpv.NAME} has no folders of sites")
    others = config.data.model_copy(update={"categories": [n for n in config.data.categories if n != elpv.NAME]})
    found = _categories(config.model_copy(update={"data": others}), scratch, intake) if others.categories else []
    cells = load_category(elpv.NAME, elpv.as_category(), intake=intake)
    return [*found, replace(cells, notes=[elpv.CREDIT.removesuffix(".")])]


def load_site(config: Config, scratch: Path) -> list[Category]:
    """The data of one deployed site, under the names that a simulation of all the sites would give it."""
    data = config.data
    federated = config.federated
    by_folder = federated.partitioning == "folders"
    alone = config.model_copy(update={"federated": federated.model_copy(update={"partitioning": "iid"})})
    intake = _intake(config, is_deployed=True)
    found = []
    for category in _categories(alone if by_folder else config, scratch, intake):
        require(len(category.sites) <= 1, "the node's data must be that of one site")
        if data.root and not category.sites:
            unnamed = by_folder and is_category(data.root) and not data.categories
            site = replace(category, name=data.root.absolute().name)
            category = Category.of_sites(DEFAULT_CATEGORY if unnamed else category.name, [site])
            category = replace(category, inventory=site.inventory)
        found.append(replace(category, notes=[*category.notes, *intake.notes], copies=intake.copies))
    return found
