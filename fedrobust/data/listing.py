"""Lists a plant's images as they lie: in camera folders such as OK and NG. Nothing is decoded here."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.data.images import images_below, list_images, subfolders
from fedrobust.data.layout import is_category

DEFAULT_CATEGORY = "default"
TRAIN, CALIBRATION, TEST = "train", "calibration", "test"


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


@dataclass(frozen=True)
class Entry:
    path: Path
    site: str
    category: str
    label: str
    defective: bool
    group: str = ""
    mask: Path | None = None
    split: str = ""


@dataclass
class Listing:
    """`root` is what `data.group_pattern` sees paths relative to. `ignore` holds masks by (site, category)."""

    root: Path
    entries: list[Entry] = field(default_factory=list)
    ignore: dict[tuple[str, str], Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def list_camera_folders(root: Path, labels: Labels) -> Listing | None:
    """`<site>/OK` or `<site>/<category>/OK`; `root` holds the sites, or is one. None for any other layout."""

    def labelled(folder: Path) -> bool:
        return any(labels.defective(child.name) is not None for child in subfolders(folder))

    if any(map(is_category, (root, *subfolders(root)))):
        return None
    listing, sites = Listing(root), [root] if labelled(root) else subfolders(root)
    for site in sites:
        name = Path(os.path.abspath(site)).name  # noqa: PTH100 (a link keeps its own name)
        nested = {child.name: child for child in subfolders(site) if labelled(child)}
        for category, folder in ({DEFAULT_CATEGORY: site} if labelled(site) else nested).items():
            for path in [*list_images(site), *list_images(folder)]:
                if path.stem.casefold() == "ignore":
                    listing.ignore[name, category] = path
            for child in subfolders(folder):
                if (defective := labels.defective(child.name)) is not None:
                    listing.entries += [
                        Entry(path, name, category, child.name, defective) for path in images_below(child)
                    ]
    if not listing.entries:
        return None
    found = {entry.site for entry in listing.entries}
    for site in sites if len(sites) > 1 else ():
        require(
            site.name in found or not (labelled(site) or images_below(site)),
            f"{site}: has no image in a folder named {' or '.join(labels.good)} (data.good_labels)",
        )
    used = {*(entry.path for entry in listing.entries), *listing.ignore.values()}
    for folder, count in Counter(path.parent for path in images_below(root) if path not in used).items():
        listing.notes.append(
            f"{folder}: its {count} images are not used, as no folder that data.good_labels or data.defect_labels "
            "names holds them"
        )
    return listing
