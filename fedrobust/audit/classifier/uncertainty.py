"""Attacks on a classifier's confidence. They need no labels, so they work on unknown images too."""

import numpy as np
import torch
from torch import Tensor

from fedrobust.audit import searches
from fedrobust.audit.ball import Ball
from fedrobust.audit.classifier.subject import CONFIDENCES, acceptance_threshold, margins
from fedrobust.audit.parts import Audit, Tables
from fedrobust.audit.subject import Decisions, Images, Row, Subject, as_images, as_tensor
from fedrobust.core.progress import stage

AIMS = ("none", "overconfidence", "underconfidence")
_BINS = 15


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """Expected calibration error, over 15 bins of equal width."""
    bins = np.ceil(confidences * _BINS).astype(int)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def _attack(subject: Subject, clean: Tensor, aim: str) -> Tensor:
    """Widen the margin of the model's own answer, or flatten its output while keeping that answer."""
    settings = subject.config.uncertainty
    said = torch.tensor(subject.decide(as_images(clean)).labels, device=clean.device)

    def objective(x: Tensor) -> tuple[Tensor, Tensor]:
        logits = subject.outputs(x)
        margin = margins(logits, said)
        flat = logits.log_softmax(1).mean(1) - 10 * (0.1 - margin).relu()
        return margin if aim == "overconfidence" else flat, torch.zeros_like(said, dtype=torch.bool)

    with subject.passing_through():
        return searches.apgd(objective, clean, clean, Ball("linf", settings.epsilon), settings.steps, subject.draws)


def _decided(subject: Subject, images: Images, aim: str) -> Decisions:
    if aim == "none":
        return subject.decide(images)
    batches = as_tensor(images, subject.device).split(subject.batch_size)
    return subject.decide([image for batch in batches for image in as_images(_attack(subject, batch, aim))])


def uncertainty(audit: Audit) -> Tables:
    sample = audit.examples.head(audit.config.adversarial.images)
    confidence = CONFIDENCES["softmax"]
    rows = list[Row]()
    nothing = audit.unknown["unrecognisable"]
    unknown = (audit.novel or [image for images in zip(*nothing, strict=True) for image in images])[
        : len(sample.images)
    ]
    with stage("attacks on confidence", len(audit.subjects) * len(AIMS)) as advance:
        for subject, clean in audit.clean.items():
            right = clean.values[clean.labels == audit.examples.labels]
            threshold = acceptance_threshold(confidence(right), audit.config.dar.accept)
            for aim in AIMS:
                known = _decided(subject, sample.images, aim)
                found = confidence(known.values)
                hits = known.labels == sample.labels
                rows.append(
                    {
                        "model": subject.name,
                        "aim": aim,
                        "epsilon": 0.0 if aim == "none" else audit.config.uncertainty.epsilon,
                        "accuracy": float(hits.mean()),
                        "mean_confidence": float(found.mean()),
                        "calibration_error": calibration_error(found, hits),
                        "known_accepted": float((found >= threshold).mean()),
                        "unknown_rejected": float(
                            (confidence(_decided(subject, unknown, aim).values) < threshold).mean()
                        ),
                        "images": len(hits),
                    }
                )
                advance(1)
    return {"uncertainty": rows}
