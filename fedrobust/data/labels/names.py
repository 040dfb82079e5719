"""Matches the names in label files and manifests with the files on the disk.

Systems differ in case, in Unicode form and in their slashes, and tools add hashes to a name and encode it as a URL.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self
from urllib.parse import unquote

from fedrobust.core.errors import require
from fedrobust.data.decoding import IMAGE_SUFFIXES

MOST_FOLDERS = 32  # of a name, that are compared
_FEW_PHOTOS = 50
_DATE = r"(?:19|20)\d\d[01]\d[0-3]\d"
# Label Studio puts `1a2b3c4d-` before the name of an upload, and `1a2b3c4d__` before that of a download.
_UPLOAD_PREFIX = re.compile(rf"(?!{_DATE})([0-9a-f]{{8}})(?:-|__)(?=.)")
_EXTENSION = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
# Roboflow renames `part.png` to `part_png.rf.<hash>.jpg`.
_ROBOFLOW_SUFFIX = re.compile(rf"(?:_({_EXTENSION}))?(?:_(?:{_EXTENSION})){{0,4}}\.rf\.([0-9a-z]{{6,}})")
_MOST_PREFIXES = 4
_LOCAL_FILE = "/?d="  # in Label Studio's URL of a file on its own disk


def folded(text: str) -> str:
    """The text in the one spelling that is compared."""
    return unicodedata.normalize("NFC", text).casefold()


class Likeness(NamedTuple):
    """How well two names agree. Of several candidates, the greatest wins."""

    same_key: bool
    folders_in_common: int
    same_suffix: bool
    same_spelling: bool


@dataclass(frozen=True)
class Name:
    """The name of an image.

    Attributes:
        stem: As it is spelt, without its extension.
        suffix: The extension that it had before any tool renamed it.
        folders: Folded, from the nearest to the farthest.
        key: The stem, folded and with no URL encoding.
        original: The key without the hashes that tools add, and without the punctuation that they replace.
        hashes: Those that were taken off.
    """

    stem: str
    suffix: str
    folders: tuple[str, ...]
    key: str
    original: str
    hashes: frozenset[str]

    @classmethod
    def of_stem(cls, stem: str, suffix: str = "", folders: Iterable[str] = ()) -> Self:
        key = folded(unquote(stem))
        renamings = _ROBOFLOW_SUFFIX.findall(key)
        hashes = {found_hash for _, found_hash in renamings}
        if renamings and renamings[0][0]:
            suffix = f".{renamings[0][0]}"
        rest = _ROBOFLOW_SUFFIX.sub("", key)
        for _ in range(_MOST_PREFIXES):
            prefix = _UPLOAD_PREFIX.match(rest)
            if not prefix:
                break
            hashes.add(prefix[1])
            rest = rest[prefix.end() :]
        original = re.sub(r"[\W_]+", "-", rest).strip("-")
        return cls(stem, suffix.lower(), tuple(map(folded, folders)), key, original, frozenset(hashes))

    @classmethod
    def of_file(cls, path: Path | PurePosixPath) -> Self:
        return cls.of_stem(path.stem, path.suffix, path.parent.parts[::-1][:MOST_FOLDERS])

    @property
    def index_keys(self) -> tuple[str, str]:
        """What to look it up by: first as it is, and then as it was before any tool renamed it."""
        return self.key, f"/{self.original}"

    def fits(self, other: "Name") -> bool:
        """Whether both can name one image. Two uploads of one name, each with a hash of its own, are two images."""
        if self.key == other.key:
            return True
        is_renamed = self.hashes < other.hashes or other.hashes < self.hashes
        return is_renamed and self.original == other.original

    def likeness(self, other: "Name") -> Likeness:
        agreeing = takewhile(bool, map(str.__eq__, self.folders, other.folders))
        in_common = sum(agreeing)
        return Likeness(self.key == other.key, in_common, self.suffix == other.suffix, self.stem == other.stem)


def written_path(text: str) -> PurePosixPath:
    """The path in what a label file calls an image: a path of any system, or a URL."""
    if _LOCAL_FILE in text:
        text = text.partition(_LOCAL_FILE)[2]
    elif "://" in text:
        text = text.partition("://")[2].partition("?")[0]
    return PurePosixPath(unquote(text).replace("\\", "/"))


class PhotoIndex:
    """Photos by name, indexed so that thousands of them can have the same one."""

    def __init__(self, photos: Iterable[Path]) -> None:
        self._names = {photo: Name.of_file(photo) for photo in photos}
        self._by_key = defaultdict[str, list[Path]](list)
        self._by_parent = defaultdict[tuple[str, Path], list[Path]](list)
        self._by_folder_name = defaultdict[tuple[str, str], list[Path]](list)
        for photo, name in self._names.items():
            self._by_parent[name.key, photo.parent].append(photo)
            for key in name.index_keys:
                self._by_key[key].append(photo)
                for folder in set(photo.parent.parts):
                    self._by_folder_name[key, folder].append(photo)

    def beside(self, name: Name, file: Path) -> list[Path]:
        """The other photos of that very name in the file's folder."""
        return [photo for photo in self._by_parent.get((name.key, file.parent), []) if photo != file]

    def nearest(self, name: Name, file: Path) -> list[Path]:
        """The photos that the name fits best: those beside the file, or else those that share most folder names."""
        folders = set(file.parent.parts)
        candidates = self.beside(name, file) or self._fitting(name, folders)

        def rank(photo: Path) -> tuple[bool, int, bool, bool]:
            likeness = name.likeness(self._names[photo])
            in_common = len(folders.intersection(photo.parent.parts))
            return photo.parent == file.parent, in_common, likeness.same_suffix, likeness.same_spelling

        best = max(map(rank, candidates), default=None)
        return [photo for photo in candidates if rank(photo) == best]

    def _fitting(self, name: Name, folders: set[str]) -> list[Path]:
        for key in name.index_keys:
            candidates = self._by_key.get(key, [])
            if len(candidates) > _FEW_PHOTOS:  # the rarest folder name, such as a serial number, then says most
                sharing = filter(None, (self._by_folder_name.get((key, folder)) for folder in sorted(folders)))
                candidates = min(sharing, key=len, default=candidates)[:_FEW_PHOTOS]
            fitting = [photo for photo in candidates if name.fits(self._names[photo])]
            if fitting:
                return fitting
        return []


class FileFinder:
    """Finds files by paths that were written on another system. It lists each folder once."""

    def __init__(self) -> None:
        self._listings = dict[Path, dict[str, list[Path]]]()

    def find(self, folder: Path, written: str) -> Path | None:
        """The file at that path from the folder, however the disk spells it."""
        if "\0" in written:
            return None
        path = Path(os.path.normpath(folder / Path(written.replace("\\", "/")).expanduser()))
        if os.path.isfile(path):  # noqa: PTH113 (it does not raise for a name that is too long)
            return path
        found = Path(path.anchor)
        for part in path.relative_to(path.anchor).parts:
            if os.path.exists(found / part):  # noqa: PTH110
                found /= part
                continue
            spellings = self._listing(found).get(folded(part), [])
            if not spellings:
                return None
            require(len(spellings) == 1, f"{written!r} could be {' or '.join(map(str, spellings[:2]))}")
            found = spellings[0]
        return found if found.is_file() else None

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with suppress(OSError):
                for path in sorted(folder.iterdir()):
                    self._listings[folder][folded(path.name)].append(path)
        return self._listings[folder]
