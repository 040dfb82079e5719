"""Tries a model on parts whose labels are known, as its line would judge them."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import stage
from fedrobust.data.files import subfolders
from fedrobust.data.images import Photo
from fedrobust.data.layout import DEFECTIVE as NO_KIND
from fedrobust.data.truth import kind_name
from fedrobust.detector.detector import Detector
from fedrobust.line.inspector import Frame, fit_view
from fedrobust.line.live_model import NO_THRESHOLD
from fedrobust.line.operating_point import Mistakes
from fedrobust.line.record import DEFECTIVE, ERROR, GOOD, Verdict
from fedrobust.line.samples import LABELS, listed
from fedrobust.models.false_alarms import GoodScores


@dataclass(frozen=True)
class KnownPhoto:
    """`name` is its path within the samples. Photos of one `part` show one piece, and those of a `lot` are alike."""

    photo: Photo
    name: str
    is_defective: bool
    kind: str
    part: str
    lot: str


@dataclass(frozen=True)
class Judged:
    """`level` is the score over the threshold. A frame that the line would refuse has none."""

    known: KnownPhoto
    decision: Verdict
    level: float | None

    @property
    def is_wrong(self) -> bool:
        """An error stops a part, and so counts as a rejection."""
        return (self.decision == GOOD) == self.known.is_defective


@dataclass(frozen=True)
class Repeatability:
    """Of the parts that have several photos.

    Attributes:
        disagreeing: Those that pass in one photo and not in another.
        spread: The pooled standard deviation of a part's score, over the threshold.
    """

    parts: int
    photos: int
    disagreeing: list[str]
    spread: float | None


def _found(pattern: re.Pattern[str] | None, name: str) -> str:
    match = pattern.search(name) if pattern else None
    return (match[min(1, match.re.groups)] or "").casefold() if match else ""


def known_photos(
    folder: Path, model: Detector, part_pattern: re.Pattern[str] | None, lot_pattern: re.Pattern[str] | None
) -> list[KnownPhoto]:
    """The photos in the folder's OK and NG. A folder in NG is a kind of defect."""
    found = []
    for is_defective in (False, True):
        folders = [each for each in subfolders(folder) if LABELS.defective(each.name) is is_defective]
        require(folders, f"{folder}: must hold good and defective parts, in folders such as OK and NG")
        for path in listed(folders, is_defective):
            within = path.relative_to(folder)
            name = within.as_posix()
            part = _found(part_pattern, path.stem)
            require(part or not part_pattern, f"--part_pattern: is not found in {path.stem}")
            defect = kind_name(within.parts[1]) if len(within.parts) > 2 else NO_KIND
            photo = Photo.of(path, model.read(path), model.features.bit_depth)
            part = (within.parent / part).as_posix() if part else name
            lot = _found(lot_pattern, name) or part
            found.append(KnownPhoto(photo, name, is_defective, defect if is_defective else GOOD, part, lot))
    return found


def once_each(photos: Sequence[KnownPhoto]) -> list[KnownPhoto]:
    """A copy of a picture is no further evidence, and no repeated photo."""
    first = dict[str, KnownPhoto]()
    for known in photos:
        twin = first.setdefault(known.photo.pixels, known)
        require(
            twin.is_defective == known.is_defective, f"{known.name}: is a copy of {twin.name}, with the other label"
        )
    return list(first.values())


def judge(model: Detector, photos: Sequence[KnownPhoto]) -> list[Judged]:
    require(model.threshold, NO_THRESHOLD)
    assert model.threshold
    judged = []
    with stage("scoring images", len(photos)) as advance:
        for known in photos:
            advance(1)
            try:
                view, _ = fit_view(Frame(known.name, None, model.read(known.photo.path)), model)
            except FedRobustError:
                judged.append(Judged(known, ERROR, None))
                continue
            (found,) = model.from_views([view])
            judged.append(Judged(known, DEFECTIVE if found.is_defective else GOOD, found.score / model.threshold))
    return judged


def mistakes(judged: Sequence[Judged]) -> Mistakes:
    """Each lot counts once in the rate and its interval."""
    _, lots = np.unique([each.known.lot for each in judged], return_inverse=True)
    return Mistakes.of(GoodScores(np.zeros(len(judged)), lots), np.array([each.is_wrong for each in judged], bool))


def repeatability(judged: Sequence[Judged]) -> Repeatability:
    by_part = defaultdict[str, list[Judged]](list)
    for each in judged:
        by_part[each.known.part].append(each)
    repeated = {part: photos for part, photos in by_part.items() if len(photos) > 1}
    levels = [np.array([each.level for each in photos if each.level is not None]) for photos in repeated.values()]
    levels = [each for each in levels if len(each) > 1]
    squares = sum(float(np.square(each - each.mean()).sum()) for each in levels)
    freedom = sum(len(each) - 1 for each in levels)
    return Repeatability(
        parts=len(repeated),
        photos=sum(map(len, repeated.values())),
        disagreeing=[part for part, photos in repeated.items() if len({each.is_wrong for each in photos}) > 1],
        spread=(squares / freedom) ** 0.5 if freedom else None,
    )


def digest_of(hashes: Sequence[str]) -> str:
    """The SHA-256 of these SHA-256s, sorted, with a newline after each."""
    return hashlib.sha256("".join(f"{each}\n" for each in sorted(hashes)).encode()).hexdigest()
