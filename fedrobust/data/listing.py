"""Lists a plant's images as they lie: in camera folders such as OK and NG."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedrobust.core.errors import FedRobustError, require
from fedrobust.data.beside import MASK_FOLDERS, separate
from fedrobust.data.files import files_below, images_below, list_images, subfolders, visible
from fedrobust.data.intake import Intake
from fedrobust.data.pairing import pair_labels

DEFAULT_CATEGORY = "default"
TRAIN = "train"
CALIBRATION = "calibration"
TEST = "test"


@dataclass(frozen=True)
class Labels:
    """The names of good and of defective parts, as folders or in a manifest, in any case."""

    good: Sequence[str]
    defect: Sequence[str]

    def defective(self, name: str) -> bool | None:
        for names, verdict in ((self.good, False), (self.defect, True)):
            if name.strip().casefold() in (known.casefold() for known in names):
                return verdict
        return None

    def is_good(self, name: str) -> bool:
        return self.defective(name) is False


@dataclass(frozen=True)
class Entry:
    """A listed image. A good one has a `mask` only where that marks a defect, and so contradicts its label."""

    path: Path
    site: str
    category: str
    label: str
    defective: bool
    group: str = ""
    mask: Path | None = None
    split: str = ""
    subfolders: tuple[str, ...] = ()  # from its label's folder down to it


@dataclass
class Listing:
    """`root` is what `data.group_pattern` sees paths relative to. Masks and templates are by (site, category)."""

    root: Path
    labels: Labels
    entries: list[Entry] = field(default_factory=list)
    ignore: dict[tuple[str, str], Path] = field(default_factory=dict)
    templates: dict[tuple[str, str], Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def is_category(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in (TRAIN, TEST))


def own_name(folder: Path) -> str:
    return Path(os.path.abspath(folder)).name  # noqa: PTH100 (a link keeps its own name)


def _add_entries(listing: Listing, folder: Path, site: str, category: str, intake: Intake) -> None:
    """List the photos in the folder's OK and NG, each with its label."""
    labels = listing.labels
    verdicts = {child.name: labels.defective(child.name) for child in subfolders(folder)}
    read = [name for name, verdict in verdicts.items() if verdict is not None or name.casefold() in MASK_FOLDERS]
    files = [path for name in read for path in files_below(folder / name)]
    photos, images = separate(files, folder, each_alone=intake.is_private)
    label = {photo: photo.relative_to(folder).parts[0] for photo in photos}
    defective, good = ([photo for photo in photos if verdicts[label[photo]] is kind] for kind in (True, False))
    misplaced = {photo.parent for photo in good if any(map(labels.defective, photo.parent.relative_to(folder).parts))}
    for below in sorted(misplaced):
        with intake.passing_over():
            raise FedRobustError(
                f"{below}: is named as a folder of defective parts, but lies in one of good parts; move it out"
            )
    files += filter(Path.is_file, visible(folder))
    pairing = pair_labels(files, images, good, defective, labels.is_good, intake)
    masks = pairing.masks | pairing.contradicted
    listing.notes += pairing.notes
    listing.entries += [
        Entry(p, site, category, label[p], bad, mask=masks.get(p), subfolders=p.relative_to(folder).parts[1:-1])
        for p in photos
        if (bad := verdicts[label[p]]) is not None and p.parent not in misplaced
    ]


def list_camera_folders(root: Path, labels: Labels, intake: Intake) -> Listing | None:
    """`<site>/OK` or `<site>/<category>/OK`; `root` holds the sites, or is one. None for any other layout."""

    def labelled(folder: Path) -> bool:
        return any(labels.defective(child.name) is not None for child in subfolders(folder))

    listing = Listing(root, labels)
    sites = [root] if labelled(root) else subfolders(root)
    for site in sites:
        name = own_name(site)
        nested = {child.name: child for child in subfolders(site) if labelled(child)}
        for category, folder in ({DEFAULT_CATEGORY: site} if labelled(site) else nested).items():
            for path in [*list_images(site), *list_images(folder)]:
                if path.stem.casefold() == "ignore":
                    listing.ignore[name, category] = path
                elif path.stem.casefold() == "template":
                    listing.templates[name, category] = path
            _add_entries(listing, folder, name, category, intake)
    if not listing.entries:
        return None
    found = {entry.site for entry in listing.entries}
    for site in sites if len(sites) > 1 else ():
        require(
            site.name in found or not (labelled(site) or images_below(site)),
            f"{site}: has no image in a folder named {' or '.join(labels.good)} (data.good_labels)",
        )
    return listing
