"""How soon drift is named, and how often it is named wrongly, on ELPV and KolektorSDD: docs/results.md#on-the-line.

The model is one site's `recommended`, made from up to 100 good images. The others are the line's clean frames.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from line_site import Line, add_arguments, elpv_photos
from PIL import Image, ImageEnhance, ImageFilter

from fedrobust.data.images import Photo
from fedrobust.data.picture import measure
from fedrobust.detector.detector import Detector
from fedrobust.line.drift import DriftMonitor

CHANGED, NAMED_WITHIN, CLEAN_BEFORE = 120, 50, 30
Frame = tuple[np.ndarray, float]


def noisy(picture: Image.Image) -> Image.Image:
    grey = np.asarray(picture.convert("L"))
    noise = np.random.default_rng(int(grey.sum())).normal(0, 4, grey.shape)
    return Image.fromarray(np.rint(grey + noise).clip(0, 255).astype(np.uint8))


CHANGES = {
    "brightness": lambda picture: ImageEnhance.Brightness(picture).enhance(0.8),
    "sharpness": lambda picture: picture.filter(ImageFilter.GaussianBlur(0.7)),
    "noise": noisy,
}


def commutator_photos(root: Path) -> tuple[list[Photo], list[Photo]]:
    good, bad = (sorted(root.glob(f"commutator/t*/{kind}/*")) for kind in ("good", "crack"))
    return tuple([replace(Photo.checked(path), group=path.name[:5]) for path in paths] for paths in (good, bad))


def changed(photo: Photo, cause: str) -> Photo:
    path = ARGUMENTS.output_dir / cause / f"{photo.sha256}.png"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        CHANGES[cause](photo.read()).save(path)
    return Photo.checked(path)


@cache
def measures_of(photo: Photo) -> np.ndarray:
    return measure(photo.read(), None)


def watch(model: Detector, frames: Sequence[Frame]) -> Iterator[DriftMonitor]:
    monitor, now = DriftMonitor(model.reference, model.false_alarms.upper_limit), datetime.now(UTC)
    for measures, score in frames:
        monitor.see(now, measures, score, score > model.threshold)
        yield monitor


def alarms(model: Detector, frames: Sequence[Frame]) -> int:
    """Each time that a cause is newly named."""
    named = [set(), *({drift.cause for drift in monitor.drift} for monitor in watch(model, frames))]
    return sum(len(now - before) for before, now in pairwise(named))


def trial(line: Line, good: list[Photo], bad: list[Photo], seed: int, new_lots: bool) -> dict[str, list[float]]:
    rng, found = np.random.default_rng(seed), defaultdict(list)
    lots = rng.permutation(sorted({photo.group for photo in good}))
    own = [p for p in good if p.group in lots[::3]] if new_lots else list(rng.permutation(good)[::3])
    own = list(rng.permutation(own)[:100])
    # The same photos are changed for every seed, so that they are embedded once.
    pool = list(np.random.default_rng(0).permutation(good)[:CHANGED])
    clean = [photo for photo in good if photo not in set(own) and not (new_lots and photo.group in lots[::3])]
    model = line.model(own, [])

    def frames(photos: Sequence[Photo]) -> list[Frame]:
        scores = line.scoring.image_scores(model.model, photos)
        return [(measures_of(photo), score) for photo, score in zip(photos, scores, strict=True)]

    def shuffled(some: list[Frame]) -> list[Frame]:
        return [some[at] for at in rng.permutation(len(some))]

    usual, defects = frames(clean), frames(bad[:: max(1, len(bad) // 100)])
    after = {cause: frames([changed(photo, cause) for photo in pool if photo in clean]) for cause in CHANGES}
    found["false alarms in 5,000 frames, lot by lot"] = [5000 * alarms(model, usual) / len(usual)]
    for _ in range(ARGUMENTS.orders):
        found["false alarms in 5,000 frames, shuffled"].append(5000 * alarms(model, shuffled(usual)) / len(usual))
        before = shuffled(usual)[:CLEAN_BEFORE]
        for cause, drifted in after.items():
            seen = watch(model, before + shuffled(drifted)[:NAMED_WITHIN])
            named = [cause in {drift.cause for drift in monitor.drift} for monitor in seen][CLEAN_BEFORE:]
            found[f"{cause}: named within {NAMED_WITHIN} frames"].append(any(named))
            found[f"{cause}: frames until then"] += [named.index(True) + 1] if any(named) else []
        run = [(bool(m.defect_run), bool(m.drift)) for m in watch(model, before + shuffled(defects)[:NAMED_WITHIN])]
        for name, said in zip(("a run of defects", "drift"), np.any(run, 0), strict=True):
            found[f"{NAMED_WITHIN} defects: called {name}"].append(said)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--data_root", type=Path, required=True, help="holds commutator")
    parser.add_argument("--orders", type=int, default=20)
    ARGUMENTS = parser.parse_args()
    sets = {"commutator": commutator_photos(ARGUMENTS.data_root), "ELPV": elpv_photos(ARGUMENTS.part)}
    for data, (good, bad) in sets.items():
        line = Line.of(good, ARGUMENTS.output_dir)
        for new_lots in (False, True):
            trials = [trial(line, good, bad, seed, new_lots) for seed in range(ARGUMENTS.seeds)]
            print(f"\n{data}, frames of {'new' if new_lots else 'the same'} lots")
            for name in trials[0]:
                print(f"  {name}: {np.mean([value for found in trials for value in found[name]]):.2f}")
