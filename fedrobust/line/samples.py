"""Images of the line that are known to be good or defective, as a finished model sees them."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from PIL import Image

from fedrobust.config.keys import Data
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import log
from fedrobust.data.confirmed import Confirmed
from fedrobust.data.holdout import all_but, cluster_numbers
from fedrobust.data.ignore import blanked
from fedrobust.data.images import Framing, FramingFile, Photo, check_depth
from fedrobust.data.inventory import list_inputs
from fedrobust.data.listing import Labels
from fedrobust.data.plants import group_of
from fedrobust.data.repeats import sketch, with_repeats
from fedrobust.detector.detector import Detector
from fedrobust.detector.label_check import Findings
from fedrobust.features.cache import ArrayCache
from fedrobust.features.store import FeatureStore
from fedrobust.line.operating_point import Scores
from fedrobust.models.false_alarms import GoodScores
from fedrobust.models.suspects import FOREIGN, find_suspects
from fedrobust.scoring.cached import Scoring

_LEAST_SCORE = 1e-30
LABELS = Labels(Data().good_labels, Data().defect_labels)


@dataclass(frozen=True)
class Labelled:
    """Photos whose labels are sure."""

    good: Sequence[Photo] = ()
    defective: Sequence[Photo] = ()
    suspects: Sequence[Photo] = ()  # given as good, and left out


def listed(given: Sequence[Path], defective: bool) -> list[Path]:
    """The images in these files and folders, unless a folder's name says that they have the other label."""
    paths = []
    names = ("good", "defective")
    for each in given:
        for path in list_inputs([each]):
            folders = (path.parent.name, *path.relative_to(each.parent).parent.parts)
            require(
                (not defective) not in map(LABELS.defective, folders),
                f"{path.parent}: is named as a folder of {names[not defective]} parts, "
                f"and only {names[defective]} ones may be given",
            )
            paths.append(path)
    return paths


def unseen(photos: Sequence[Photo], is_known: Callable[[Photo], bool], why: str) -> list[Photo]:
    """The photos without those that the model has learned from, whose scores would flatter it."""
    kept = [photo for photo in photos if not is_known(photo)]
    if photos and not kept:
        raise FedRobustError(f"{photos[0].path.parent}: every one of these images {why}; give some that are new to it")
    if len(kept) < len(photos):
        log.warning("%d of %d images are left out, as each %s", len(photos) - len(kept), len(photos), why)
    return kept


def _saved(pixels: np.ndarray | None, path: Path) -> FramingFile | None:
    if pixels is None:
        return None
    Image.fromarray(pixels).save(path)
    return FramingFile.of(path)


class Samples:
    """Reads images as the model frames them. With `keep`, each is embedded once however many models score it."""

    def __init__(self, model: Detector, scratch: Path, keep: bool, pattern: re.Pattern[str] | None = None) -> None:
        self._model = model
        self._pattern = pattern
        self._sketches = dict[Path, np.ndarray]()
        embedder = model.embedder
        cache = ArrayCache(scratch / "cache")
        store = FeatureStore(model.features, embedder.weights, cache, model.search, embedder.device, onnx=embedder.onnx)
        self.scoring = Scoring(store, keep)
        self.framing = Framing(
            ignore_file=_saved(model.ignore, scratch / "ignore.png"),
            template_file=_saved(model.template, scratch / "template.png"),
        )

    def photos(self, paths: Sequence[Path]) -> list[Photo]:
        """The photos in these files, each picture once."""
        found = {}
        for path in paths:
            image = self._model.read(path)
            photo = Photo.of(path, image, self._model.features.bit_depth)
            photo = found[path] = replace(photo.framed(self.framing), confirmed=path in Confirmed())
            self._sketches[photo.path] = sketch(blanked(image, None if photo.template_file else photo.ignore))
        once = {photo.pixels: photo for photo in found.values()}
        if paths:
            check_depth(list(once.values()), paths[0].parent, is_chosen=True)
        if len(once) < len(paths):
            log.warning("%d of %d images are copies of others, and count once", len(paths) - len(once), len(paths))
        return list(once.values())

    def grouped(self, samples: Labelled, good_from: Sequence[Path], defective_from: Sequence[Path]) -> Labelled:
        """The samples in groups: by the pattern that was given, or the model's own, or else as repeats."""
        pattern = self._pattern or self._model.group_pattern

        def group(label: str, photos: Sequence[Photo], given: Sequence[Path], required: bool) -> list[Photo]:
            if not photos:
                return []
            named = _named(photos, _common_folder(given), pattern, required) if pattern else photos
            found = with_repeats(named, samples.good, self._sketches)
            groups = len(set(cluster_numbers(found)))
            log.info("%s samples: %d in %d group%s", label, len(found), groups, "s" if groups > 1 else "")
            return found

        # As at a site, only good images must be in a named group; but a line may name its files unlike the run's.
        return Labelled(
            group("good", samples.good, good_from, required=bool(self._pattern)),
            group("defective", samples.defective, defective_from, required=False),
        )

    def checked(self, samples: Labelled, model: Detector) -> Labelled:
        """The samples without the good ones that stand out, and that the model rejects. Doubtful ones are named."""
        for photo in samples.good:
            require(not (photo.pose and photo.pose.error), f"{photo.path}: {photo.pose and photo.pose.error}")
        scores = scores_on(self.scoring, model, samples)
        good, defective = (np.log(each.values.clip(_LEAST_SCORE)) for each in (scores.good, scores.defective))
        is_odd = find_suspects(good, scores.good.groups) & (scores.good.values > (model.threshold or 0))
        if len(good):  # however many there are, or they would lift the threshold above every defect
            is_odd |= scores.good.values > max(FOREIGN * np.median(scores.good.values), 2 * (model.threshold or 0))
        suspects = [photo for photo, odd in zip(samples.good, is_odd, strict=True) if odd and not photo.confirmed]
        look_good = compress(samples.defective, defective < np.median(good)) if len(good) else ()
        for note in Findings(tuple(suspects), look_good=tuple(look_good)).notes():
            log.warning("%s", note)
        return Labelled(all_but(samples.good, suspects), samples.defective, suspects)


def _common_folder(given: Sequence[Path]) -> Path:
    """Its name is searched, and those above it are not, as they could match by chance. OK and NG lie in their lot."""
    folders = [(path if path.is_dir() else path.parent).absolute() for path in given]
    folder = Path(os.path.commonpath(list(map(os.path.normpath, folders))))  # a link keeps the name that it was given
    return folder if LABELS.defective(folder.name) is None else folder.parent


def _named(photos: Sequence[Photo], folder: Path, pattern: re.Pattern[str], required: bool) -> list[Photo]:
    photos = [replace(photo, group=group_of(photo.path, folder.parent, pattern, False)) for photo in photos]
    unnamed = [os.path.relpath(photo.path, folder.parent) for photo in photos if not photo.group]
    if unnamed:
        missing = f"{pattern.pattern!r} is not found in {unnamed[0]}"
        require(not required, f"--group_pattern: {missing}")
        log.warning(
            "the group pattern %s; each of %d such images counts as a part, which may flatter the model. "
            "Name a folder further up, or give --group_pattern",
            missing,
            len(unnamed),
        )
    return photos


def scores_of(scoring: Scoring, model: Detector, photos: Sequence[Photo]) -> GoodScores:
    scoring.prepare("scoring images", [(model.model, photos)])
    scores = scoring.image_scores(model.model, photos)
    require(np.isfinite(scores).all(), f"the {model.kind} model gave a score that is NaN or infinite")
    return GoodScores(scores, cluster_numbers(photos))


def scores_on(scoring: Scoring, model: Detector, photos: Labelled) -> Scores:
    suspect_share = len(photos.suspects) / max(1, len(photos.good) + len(photos.suspects))
    good = replace(scores_of(scoring, model, photos.good), suspect_share=suspect_share)
    return Scores(good, scores_of(scoring, model, photos.defective))
