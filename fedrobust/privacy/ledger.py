"""A site's record of what it has released. An entry is on disk before the release leaves."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import PositiveFloat

from fedrobust.core.errors import FedRobustError
from fedrobust.core.files import read_versioned, write_json
from fedrobust.core.hashing import digest
from fedrobust.core.schema import Record, validate
from fedrobust.data.images import Photo
from fedrobust.privacy.accountant import PrivacyAccountant

FORMAT_VERSION = 1


class Refusal(FedRobustError):
    """A site will not answer. Unlike its other errors, the text may leave the site."""


class Release(Record):
    statistic: str
    group: str  # releases in different groups are about different images
    share: PositiveFloat


class LedgerEntry(Record):
    """One site's part in one run. The run's whole budget counts as spent from its first release."""

    format_version: int = FORMAT_VERSION
    run: str
    site: int
    epsilon: PositiveFloat
    delta: PositiveFloat
    images: list[str]  # SHA-256 of each file, of its pixels, and of each protected group's name
    releases: list[Release] = []  # noqa: RUF012 (pydantic copies defaults)


def booked(photos: Sequence[Photo], by_group: bool) -> list[str]:
    """What an entry lists. A protected group is listed too, so that its later photos find its budget spent."""
    names = {name for photo in photos for name in (photo.sha256, photo.pixels) if name}
    return sorted(names | {digest(photo.group) for photo in photos if by_group and photo.group})


def _read(path: Path) -> LedgerEntry:
    return validate(LedgerEntry, read_versioned(path, FORMAT_VERSION), path)


def _extend(path: Path, images: set[str], releases: Sequence[Release] = ()) -> None:
    """Add to an entry what another copy of it lists. Releases are only appended, so the longer list is the later."""
    known = _read(path)
    if images.issubset(known.images) and len(releases) <= len(known.releases):
        return
    with FileLock(path.parent / ".lock"):
        entry = _read(path)
        changes = {"images": sorted(images.union(entry.images)), "releases": max(entry.releases, releases, key=len)}
        write_json(path, entry.model_copy(update=changes).model_dump(), durable=True)


@dataclass(frozen=True)
class Ledger:
    """Spending follows the images, so it adds up even when a later run shares them out differently."""

    folder: Path
    lifetime_epsilon: float | None = None
    lifetime_delta: float | None = None

    def entries(self, run: str = "") -> list[LedgerEntry]:
        """Of all runs, or of that one."""
        return [_read(path) for path in sorted(self.folder.glob(f"{run}-site*.json" if run else "[!.]*.json"))]

    def take_over(self, other: Path, photos: Sequence[Photo]) -> None:
        """Copy another ledger's entries on these photos or their groups, so that they count here from now on."""
        names = set(booked(photos, by_group=True))
        for entry in Ledger(other).entries():
            path = self._path(entry)
            images = set(entry.images)
            if images.isdisjoint(names):
                continue
            if path.exists() and images.isdisjoint(_read(path).images):  # another federation's run of the same number
                path = path.with_stem(f"{path.stem}-{digest(entry.images)[:16]}")
            if not path.exists():
                write_json(path, entry.model_dump(), durable=True)
            else:
                _extend(path, images, entry.releases)

    def recognise(self, photos: Sequence[Photo]) -> None:
        """Add these photos' pixels to the entries that list only their files, as those of version 0.2 do."""
        pixels_of = {photo.sha256: photo.pixels for photo in photos if photo.pixels}
        for path in self.folder.glob("[!.]*.json"):
            _extend(path, {pixels_of[image] for image in _read(path).images if image in pixels_of})

    def _path(self, entry: LedgerEntry) -> Path:
        return self.folder / f"{entry.run}-site{entry.site}.json"

    def spent(self, images: Collection[str], other_than: str = "") -> tuple[float, float]:
        """The most epsilon, and the most delta, that recorded runs have spent on any one of these images."""
        spending = self._spending(other_than)
        epsilons, deltas = zip((0.0, 0.0), *(spending[image] for image in images if image in spending), strict=True)
        return max(epsilons), max(deltas)

    def _spending(self, other_than: str = "") -> dict[str, tuple[float, float]]:
        runs: dict[str, dict[str, LedgerEntry]] = defaultdict(dict)
        for entry in self.entries():
            for image in entry.images if entry.run != other_than else ():
                runs[image][entry.run] = entry
        return {
            image: (math.fsum(e.epsilon for e in entries.values()), math.fsum(e.delta for e in entries.values()))
            for image, entries in runs.items()
        }

    def used_up(self, epsilon: float, delta: float) -> set[str]:
        """The images and groups that cannot afford one more run of that budget."""
        return {image for image, spent in self._spending().items() if not self._affords(spent, (epsilon, delta))}

    def protected(self, photos: Sequence[Photo]) -> list[Photo]:
        """Those of a group that a run has protected whole. Releasing one by itself would undo that."""
        listed = {name for entry in self.entries() for name in entry.images}
        return [photo for photo in photos if photo.group and digest(photo.group) in listed]

    def allows(self, entry: LedgerEntry) -> bool:
        return self._affords(self.spent(entry.images, other_than=entry.run), (entry.epsilon, entry.delta))

    def _affords(self, spent: tuple[float, float], asked: tuple[float, float]) -> bool:
        if not self.lifetime_epsilon and not self.lifetime_delta:
            return True
        budget = PrivacyAccountant(self.lifetime_epsilon, self.lifetime_delta)
        budget.step(spent[0], min(spent[1], 1 - 1e-9))
        budget.step(*asked)
        return budget.check_budget()

    @contextmanager
    def held(self) -> Iterator[None]:
        """No other site or run that holds the ledger enters anything meanwhile."""
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".held"):
                yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refusal(f"cannot write its ledger in {self.folder}: {error.strerror}") from None

    def enter(self, entry: LedgerEntry, release: Release) -> None:
        """Record `release` in the site's entry, or refuse it."""
        with self._writing():
            self._enter(entry, release)

    def _enter(self, entry: LedgerEntry, release: Release) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self._path(entry)
        with FileLock(self.folder / ".lock"):
            if path.exists():
                asked = entry
                entry = _read(path)
                if asked != entry.model_copy(update={"releases": []}):
                    raise Refusal("refuses to go on with a run that began on other images or another budget")
            elif any(set(entry.images) & set(other.images) for other in self.entries(entry.run)):
                raise Refusal("refuses to spend twice: another site of its ledger holds one of its images or groups")
            elif not self.allows(entry):
                raise Refusal("refuses to overspend: this run would take its images past their lifetime budget")
            releases = [*entry.releases, release]
            if math.fsum(r.share for r in releases if r.group == release.group) > 1 + 1e-12:
                raise Refusal("refuses to overspend: this run's budget is used up")
            write_json(path, entry.model_copy(update={"releases": releases}).model_dump(), durable=True)
