"""Finds files in folders, without opening them."""

from collections.abc import Iterator
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.data.decoding import IMAGE_SUFFIXES


def visible(folder: Path) -> list[Path]:
    """The folder's entries by name, without hidden ones; none if there is no such folder."""
    if not folder.is_dir():
        return []
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX")


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in suffixes and not path.is_dir()]


def files_below(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A folder's own files, and then those of the folders under it. A link that leads back up is not followed."""
    real = folder.resolve()
    if real not in _above:
        folders = {path: path.is_dir() for path in visible(folder)}
        yield from (path for path, is_folder in folders.items() if not is_folder)
        for child in filter(folders.get, folders):
            yield from files_below(child, (*_above, real))


def images_below(folder: Path) -> list[Path]:
    return list(filter(is_image, files_below(folder)))


def by_id(paths: list[Path]) -> dict[str, Path]:
    """Files by their name without its extension, which is what pairs images, masks and maps."""
    found: dict[str, Path] = {}
    for path in paths:
        require(path.stem not in found, f"{path}: has the same id as {found.get(path.stem)}; keep one")
        found[path.stem] = path
    return found
