"""Accounts for every visible file of the data: what it is used as, or why it is left out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.data.beside import separate
from fedrobust.data.files import files_below, is_image

MASK = "mask"
NOT_AN_IMAGE = "not an image of a kind that is read, nor the label of a defective one"
CONTRADICTED = "filed as good, but a label marks a defect"
_MOST_SUBFOLDERS = 20
_MOST_NAMED = 5


class Files(NamedTuple):
    folder: str
    count_of_files: int
    used: bool
    use: str  # or why they are left out
    example: str


def take_inventory(root: Path, files: Iterable[Path], uses: Mapping[Path, str], unused_image: str) -> list[Files]:
    """Files are summed up by their folder, or by the highest that is all unused or has very many subfolders."""
    files = list(files)
    children = defaultdict(set)
    for folder in {path.parent for path in files if path.absolute() in uses}:
        for child in (folder, *folder.parents):
            children[child.parent].add(child)

    def summed_up_in(folder: Path) -> Path:
        below_root = [each for each in (*reversed(folder.parents), folder) if root in each.parents]
        whole = (f for f in below_root if f not in children[f.parent] or len(children[f]) > _MOST_SUBFOLDERS)
        return next(whole, folder)

    places = {folder: summed_up_in(folder) for folder in {path.parent for path in files}}
    rows = defaultdict(list)
    for path in files:
        use = uses.get(path.absolute())
        is_used = use not in (None, CONTRADICTED)
        rows[str(places[path.parent]), is_used, use or (unused_image if is_image(path) else NOT_AN_IMAGE)].append(path)
    return [Files(folder, len(paths), used, use, paths[0].name) for (folder, used, use), paths in sorted(rows.items())]


def left_out_notes(inventory: Sequence[Files]) -> list[str]:
    """Folders of images come first, as leaving those out changes the figures."""
    unused = (row for row in inventory if not row.used and row.use != CONTRADICTED)  # those are named one by one
    rows = sorted(unused, key=lambda row: row.use == NOT_AN_IMAGE)
    notes = [
        f"{row.folder}: {row.count_of_files} file{'s are' if row.count_of_files > 1 else ' is'} not used, "
        f"such as {row.example}: {row.use}"
        for row in rows[:_MOST_NAMED]
    ]
    more = sum(row.count_of_files for row in rows[_MOST_NAMED:])
    return notes + ([f"{more} more files are not used; --dry_run and files.csv list all folders"] if more else [])


def sort_inputs(given: Sequence[Path]) -> tuple[list[Path], dict[Path, str]]:
    """The photos that a command line names, as files or as folders, and why each other file is skipped."""
    photos = list[Path]()
    skipped = dict[Path, str]()
    for path in given:
        require(path.exists(), f"{path}: no such file or folder")
        files = list(files_below(path))
        found, masks = separate(files, path) if path.is_dir() else ([path], {})
        require(found, f"{path}: holds no images" + "".join(f"; {file.name} is {NOT_AN_IMAGE}" for file in files[:1]))
        photos += found
        skipped |= {file: f"a {MASK}" if file in masks else NOT_AN_IMAGE for file in sorted({*files} - {*found})}
    examples = {(path.parent, why): path.name for path, why in reversed(skipped.items())}
    for (folder, why), count in Counter((path.parent, why) for path, why in skipped.items()).items():
        log.warning("%s: %d skipped, such as %s: %s", folder, count, examples[folder, why], why)
    return photos, skipped


def list_inputs(given: Sequence[Path]) -> list[Path]:
    return sort_inputs(given)[0]
