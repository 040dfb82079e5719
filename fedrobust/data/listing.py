"""Lists a plant's images as they lie: in camera folders such as OK and NG. Nothing is decoded here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedrobust.data.images import images_below, list_images, subfolders
from fedrobust.data.layout import is_category
from fedrobust.errors import require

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
    listing, unread = Listing(root), []
    for site in [root] if labelled(root) else subfolders(root):
        name = Path(os.path.abspath(site)).name  # noqa: PTH100 (a link keeps its own name)
        nested = {} if labelled(site) else {child.name: child for child in subfolders(site) if labelled(child)}
        if not nested and not labelled(site):
            unread += [site] * bool(images_below(site))
            continue
        for category, folder in (nested or {DEFAULT_CATEGORY: site}).items():
            for path in [*list_images(site), *list_images(folder)]:
                if path.stem.casefold() == "ignore":
                    listing.ignore[name, category] = path
            for child in subfolders(folder):
                defective, paths = labels.defective(child.name), images_below(child)
                if defective is not None:
                    listing.entries += [Entry(path, name, category, child.name, defective) for path in paths]
                elif paths:
                    listing.notes.append(
                        f"{child}: its {len(paths)} images are not used, as its name is in neither data.good_labels "
                        "nor data.defect_labels"
                    )
    if not listing.entries:
        return None
    for site in unread:
        require(False, f"{site}: holds images, but no folder named {' or '.join(labels.good)} (data.good_labels)")
    return listing
