"""The validation report: one printable page on one exact model, for an auditor."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from fedrobust.core import __version__
from fedrobust.core.errors import require
from fedrobust.core.files import read_versioned, write_csv, write_text
from fedrobust.core.hashing import file_digest
from fedrobust.core.text import shown
from fedrobust.detector.detector import Detector
from fedrobust.detector.storage import MODEL_FILE, SITES, model_version
from fedrobust.line.record import ERROR
from fedrobust.plant import validation
from fedrobust.plant.folder import ModelFolder
from fedrobust.plant.validation import Judged
from fedrobust.report.page import Table, rendered

PAGE_FILE = "validation.html"
PHOTOS_FILE = "validation.csv"
_MOST_NAMED = 12
_CAUSES = {
    "round": "a round of the federation",
    "learn": "learning from the operators' marks",
    "calibrate": "calibration",
    "stored": "being put into its folder",
    "earlier": "an earlier release",
}


@dataclass(frozen=True)
class Subject:
    """A model, and the id that a line's record has for it."""

    model: Detector
    version: str


def model_before(folder: Path, weights: Path | None, device: str) -> Subject | None:
    """The one that this folder had before, if it has kept one."""
    kept = ModelFolder(folder)
    steps = kept.history().steps
    if len(steps) < 2 or not kept.has(steps[-2].model):
        return None
    return Subject(kept.load(steps[-2].model, weights, device), steps[-2].model)


def _groups(judged: Sequence[Judged]) -> dict[str, list[Judged]]:
    defective = [each for each in judged if each.known.is_defective]
    kinds = sorted({each.known.kind for each in defective})
    groups = {
        "Good parts rejected": [each for each in judged if not each.known.is_defective],
        "Defects passed": defective,
    }
    if len(kinds) > 1:
        groups |= {f"… of the kind {kind}": [each for each in defective if each.known.kind == kind] for kind in kinds}
    return groups


def _results(judged: Sequence[Judged], before: Sequence[Judged] | None) -> Table:
    rows = []
    for name, group in _groups(judged).items():
        found = validation.mistakes(group)
        low, high = found.interval
        counts = [
            f"{found.count} of {found.images}",
            str(found.groups),
            f"{found.rate:.1%}",
            f"{low:.1%} to {high:.1%}",
        ]
        earlier = [f"{validation.mistakes(_groups(before)[name]).count} of {found.images}"] if before else []
        rows.append([name, *counts, *earlier])
    header = [
        "",
        "photos",
        "independent parts or lots",
        "rate",
        "95% interval",
        *(["the model before"] if before else []),
    ]
    return Table("results", "Results", header, rows)


def _run_settings(folder: Path) -> dict[str, Any] | None:
    """Those of the round or the run that made the model, if its folder knows them."""
    kept = ModelFolder(folder)
    source = kept.present_inputs().source
    if source:
        return kept.source(source).filed.config
    settings = (
        folder.resolve().parents[1] if folder.resolve().parent.name == SITES else folder
    ) / "federated_config.json"
    return read_versioned(settings, 1) if settings.is_file() else None


def _in_one_line(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())


def _settings(folder: Path) -> dict[str, str]:
    """Those that decide what a model learns, by their section."""
    settings = _run_settings(folder)
    if not settings:
        return {"Settings": "Its folder does not hold those of the run that made it."}
    sections = {"Seed": str(settings["seed"])}
    for name in ("model", "aggregation", "inference"):
        sections[f"Settings: {name}"] = _in_one_line(settings[name])
    privacy = settings["differential_privacy"]
    if privacy["enabled"]:
        sections["Privacy"] = _in_one_line({key: privacy[key] for key in ("epsilon", "delta", "unit", "noise")})
    return sections


def _about_the_model(model: Detector, folder: Path) -> dict[str, str]:
    good = set(model.trained_on)
    defective = set(model.taught_by)
    promise = model.threshold_note or model.false_alarms or "no rate of false alarms is stated"
    return {
        "SHA-256 of model.json": file_digest(folder / MODEL_FILE),
        "Method": model.kind + (", under differential privacy" if model.private else ""),
        "Came on the line by": _CAUSES[ModelFolder(folder).history().steps[-1].cause],
        "Threshold": f"{shown(model.threshold, '.6g')}; {promise}",
        "Learned from": f"{len(good)} good and {len(defective)} defective photos, and any that other sites have kept",
        "Their digest": validation.digest_of(list(good | defective)),
        "Features": _in_one_line(asdict(model.features)),
    } | _settings(folder)


def _named(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _changes(new: Subject, old: Subject, judged: Sequence[Judged], before: Sequence[Judged]) -> Iterator[str]:
    ours, theirs = new.model, old.model
    yield f"The model before is {old.version}. Its threshold was {shown(theirs.threshold, '.6g')}."
    if (ours.kind, ours.features) != (theirs.kind, theirs.features):
        yield f"It had another method or other features: {theirs.kind} on {theirs.features.backbone}."
    for label, now, then in (
        ("good", ours.trained_on, theirs.trained_on),
        ("defective", ours.taught_by, theirs.taught_by),
    ):
        added = len({*now} - {*then})
        yield f"{added} {label} photos were added to what it learns from, and {len({*then} - {*now})} taken out."
    pairs = list(zip(judged, before, strict=True))
    better = [now.known.name for now, then in pairs if then.is_wrong and not now.is_wrong]
    worse = [now.known.name for now, then in pairs if now.is_wrong and not then.is_wrong]
    yield f"{len(better)} photos are now judged rightly that were not, and {len(worse)} wrongly that were not."
    if worse:
        yield f"Newly wrong: {_named(worse)}."


def write_validation(
    subject: Subject,
    before: Subject | None,
    folder: Path,
    samples: Path,
    part_pattern: re.Pattern[str] | None,
    lot_pattern: re.Pattern[str] | None,
    out: Path,
) -> Table:
    """Write the page and a table of every photo's decision, and return the results. `folder` is the model's."""
    model = subject.model
    given = validation.known_photos(samples, model, part_pattern, lot_pattern or model.group_pattern)
    distinct = validation.once_each(given)
    learned_parts = {known.part for known in distinct if model.has_learned(known.photo)}
    photos = [known for known in distinct if known.part not in learned_parts]
    for is_defective, label in ((False, "good"), (True, "defective")):
        is_left = any(known.is_defective == is_defective for known in photos)
        require(
            is_left, f"{samples}: the model has learned from every {label} part there; give some that are new to it"
        )
    judged = validation.judge(model, photos)
    earlier = validation.judge(before.model, photos) if before and before.model.threshold else None
    require(model_version(folder) == subject.version, f"{folder}: changed while it was being validated")

    rows = [
        [j.known.name, j.known.photo.sha256, j.known.kind, j.known.part, j.decision, j.level, j.is_wrong]
        for j in judged
    ]
    write_csv(out / PHOTOS_FILE, ["path", "sha256", "kind", "part", "decision", "score_over_threshold", "wrong"], rows)
    results = _results(judged, earlier)
    page = rendered(
        "validation.html.j2",
        title=f"Validation of model {subject.version}",
        made=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}, by fedrobust {__version__}",
        samples=samples.resolve().name,
        samples_digest=validation.digest_of([known.photo.sha256 for known in photos]),
        counts={"used": len(photos), "copies": len(given) - len(distinct), "learned": len(distinct) - len(photos)},
        errors=sum(each.decision == ERROR for each in judged),
        results=results,
        wrong=_named(
            [each.known.name for each in sorted(judged, key=lambda j: not j.known.is_defective) if each.is_wrong]
        ),
        repeats=validation.repeatability(judged),
        named=_named,
        about=_about_the_model(model, folder),
        notes=model.notes,
        changes=list(_changes(subject, before, judged, earlier)) if before and earlier else [],
    )
    write_text(out / PAGE_FILE, page)
    return results
