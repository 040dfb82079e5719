"""The parts of an audit that detectors and classifiers share. Each gives tables by name."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from fedrobust.audit import explanations
from fedrobust.audit.cascade import Cascade, Step
from fedrobust.audit.evasions import Surrogate
from fedrobust.audit.settings import AuditConfig
from fedrobust.audit.shifts import shifted
from fedrobust.audit.subject import Decisions, Examples, Images, Row, Subject
from fedrobust.audit.unrecognisable import unrecognisable
from fedrobust.core.progress import stage

CLEAN = ("clean", 0)
_THUMBNAIL = (96, 96)
_END_AT_THE_BOUNDARY = {"rays", "deepfool", "carlini_wagner"}
Tables = dict[str, list[Row]]
Figures = dict[str, float | None]


def gaps(clean: Figures, found: Figures) -> tuple[Figures, Figures]:
    """Clean less found, and that as a share of clean."""
    absolute: Figures = dict.fromkeys(clean)
    relative: Figures = dict.fromkeys(clean)
    for key, before in clean.items():
        after = found[key]
        if before is not None and after is not None:
            absolute[key] = before - after
            relative[key] = (before - after) / before if before else None
    return absolute, relative


@dataclass
class Audit:
    """`carry_over` lets the summary use the curve's adversarial images, which stop at the first epsilon that works.

    That is right where only the decision counts. A confidence could reject such mild images, and flatter the model.
    """

    config: AuditConfig
    subjects: list[Subject]
    examples: Examples
    novel: Images
    surrogate: Surrogate | None
    carry_over: bool
    notes: list[str] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)
    pictures: list[dict[str, Any]] = field(default_factory=list)
    _curves: dict[tuple[Subject, str], list[Step]] = field(default_factory=dict)

    @cached_property
    def clean(self) -> dict[Subject, Decisions]:
        found = {}
        with stage("clean images", len(self.subjects)) as advance:
            for subject in self.subjects:
                found[subject] = subject.decide(self.examples.images)
                advance(1)
        return found

    @cached_property
    def under_shifts(self) -> dict[tuple[str, int], dict[Subject, tuple[Decisions, Figures]]]:
        """Each image is corrupted once for all models."""
        sample = self.examples.head(self.config.shifts.images)
        found = dict[Any, Any]()
        conditions = [CLEAN, *(condition for condition in self.config.shifts.conditions if condition[1])]
        with stage("shifts", len(conditions)) as advance:
            for condition in conditions:
                images = [shifted(i, *condition, self.config.seed) for i in sample.images]
                found[condition] = {}
                for subject in self.subjects:
                    decisions = subject.decide(images)
                    found[condition][subject] = replace(decisions, maps=[]), subject.figures(decisions, sample)
                advance(1)
        return found

    def cascade(self, subject: Subject) -> Cascade:
        return Cascade(subject, self.examples.head(self.config.adversarial.images), self.surrogate, self.warnings)

    def curve(self, subject: Subject, norm: str, only_largest: bool = False) -> list[Step]:
        if (subject, norm) in self._curves and (self.carry_over or not only_largest):
            return self._curves[subject, norm]
        epsilons = self.config.adversarial.epsilons(norm)[-1 if only_largest else 0 :]
        cascade = self.cascade(subject)
        cascade.stop_early = self.carry_over or not only_largest
        with stage(f"{subject.name}: attacks in {norm}", len(epsilons)) as advance:
            steps = cascade.run(norm, epsilons, advance)
            cascade.check(steps[-1])
        if not only_largest:
            self._curves[subject, norm] = steps
        return steps

    @cached_property
    def unknown(self) -> dict[str, list[Images]]:
        """Sets of images of no known class, by kind."""
        nothing = unrecognisable(self.examples.images[: self.config.shifts.images], self.config.seed)
        return {"novel": [self.novel] if self.novel else [], "unrecognisable": list(nothing.values())}


def clean(audit: Audit) -> Tables:
    count = len(audit.examples.labels)
    return {
        "clean": [
            {"model": s.name, **s.figures(found, audit.examples), "images": count} for s, found in audit.clean.items()
        ]
    }


def shifts(audit: Audit) -> Tables:
    rows = []
    for subject in audit.subjects:
        for (name, severity), found in audit.under_shifts.items():
            decisions, figures = found[subject]
            gap, share = gaps(audit.under_shifts[CLEAN][subject][1], figures)
            row: Row = {"model": subject.name, "shift": name, "severity": severity, **figures}
            row |= {f"{key}_gap": value for key, value in gap.items()}
            rows.append(
                row | {f"{key}_gap_share": value for key, value in share.items()} | {"images": len(decisions.labels)}
            )
    return {"shifts": rows}


def adversarial(audit: Audit) -> Tables:
    pairs = [(subject, norm) for subject in audit.subjects for norm in audit.config.adversarial.norms]
    return {"adversarial": [row for s, norm in pairs for row in audit.cascade(s).rows(audit.curve(s, norm))]}


def dar(audit: Audit) -> Tables:
    """The share handled rightly: averaged over the sets of each kind, then over the kinds."""
    labels = audit.examples.labels
    rows = list[Row]()
    mild = _END_AT_THE_BOUNDARY & set(audit.config.adversarial.attacks)
    if mild and not audit.carry_over:
        audit.warnings[
            f"{', '.join(sorted(mild))} end where confidence is lowest, which flatters the adversarial DAR"
        ] = None
    for subject in audit.subjects:
        steps = [audit.curve(subject, norm, only_largest=True)[-1] for norm in audit.config.adversarial.norms]
        known = {
            "clean": [audit.clean[subject]],
            "corrupted": [found[subject][0] for condition, found in audit.under_shifts.items() if condition != CLEAN],
            "adversarial": [subject.decide(step.images) for step in steps if step.ball.epsilon],
        }
        unknown = {kind: [subject.decide(images) for images in sets] for kind, sets in audit.unknown.items()}
        for confidence, rule in subject.rules(audit.clean[subject], labels).items():
            shares = {
                kind: [rule(found, labels[: len(found.labels)]) for found in sets] for kind, sets in known.items()
            }
            shares |= {kind: [rule(found, None) for found in sets] for kind, sets in unknown.items()}
            means = {kind: float(np.mean(values)) if values else None for kind, values in shares.items()}
            for kind in (kind for kind, mean in means.items() if mean is None):
                audit.notes.append(
                    f"the DAR leaves out the kind '{kind}', of which there are no images"
                    + (" (dar.novel)" if kind == "novel" else "")
                )
            overall = float(np.mean([mean for mean in means.values() if mean is not None]))
            rows.append({"model": subject.name, "confidence": confidence, "dar": overall, **means})
    return {"dar": rows}


def _thumbnail(values: np.ndarray) -> list[Any]:
    image = Image.fromarray(values if values.ndim == 3 else (255 * values / (values.max() or 1)).astype(np.uint8))
    image.thumbnail(_THUMBNAIL)
    return np.asarray(image).tolist()


def _explained(audit: Audit, subject: Subject, number: int, draw: bool) -> Iterator[Row]:
    settings = audit.config.explanations
    image = audit.examples.images[number]
    truth = audit.examples.truths[number]
    mask = truth.union() if truth else None
    baseline = explanations.baseline_for(subject, image)
    versions = {condition: shifted(image, *condition, audit.config.seed) for condition in settings.conditions}
    label, *labels = subject.decide([image, *versions.values()]).labels.tolist()
    pictures = {"image": [image, list(versions.values())[-1]]}
    for method in settings.methods:
        before = explanations.explain(subject, image, method, label, baseline)
        if not before:
            audit.notes.append(f"{subject.name} has no {method}")
            continue
        for ((name, severity), version), new_label in zip(versions.items(), labels, strict=True):
            after = explanations.explain(subject, version, method, label, baseline)
            assert after is not None
            pictures[method] = [before.heat, after.heat]
            error = None if before.error is None else max(before.error, after.error or 0)
            if error and error > explanations.COMPLETENESS:
                missed = "Integrated Gradients misses its sum by over 5% on some images (explanations.max_steps)"
                audit.warnings[f"{subject.name}: {missed}"] = None
            yield {
                **{"model": subject.name, "method": method, "shift": name, "severity": severity, "image": number},
                "decision_held": new_label == label,
                **explanations.similarity(before.heat, after.heat),
                "on_defect": explanations.share_on(before.heat, mask),
                "on_defect_shifted": explanations.share_on(after.heat, mask),
                "defect_area": None if mask is None else float(mask.mean()),
                "completeness_error": error,
            }
    if draw:
        columns = {name: list(map(_thumbnail, pair)) for name, pair in pictures.items()}
        audit.pictures.append({"model": subject.name, "shift": list(versions)[-1], "columns": list(columns.items())})


def explanation_stability(audit: Audit) -> Tables:
    sample = audit.examples.head(audit.config.explanations.images)
    rows = list[Row]()
    drawn = next((number for number, truth in enumerate(sample.truths) if truth), 0)
    with stage("explanations", len(audit.subjects) * len(sample.images)) as advance:
        for subject in audit.subjects:
            for number in range(len(sample.images)):
                rows += _explained(audit, subject, number, number == drawn)
                advance(1)
    return {"explanations": rows}
