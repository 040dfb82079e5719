"""Robustness measures of a set of classifiers, their gaps, and how well each measure ranks the gaps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import kendalltau
from torch import nn

from fedrobust.audit.classifier.norms import folded, foreign_layers, norm_measures
from fedrobust.audit.classifier.sharpness import sharpness_measures
from fedrobust.audit.classifier.subject import ClassifierSubject, margins
from fedrobust.audit.parts import CLEAN, Audit, Tables, gaps
from fedrobust.audit.subject import Examples, Row, as_tensor
from fedrobust.core.progress import stage

_LEAST_MODELS = 5


def ranking(measured: Mapping[str, Sequence[float]], targets: Mapping[str, Sequence[float]]) -> Iterator[Row]:
    """For each gap, the measures from the strongest tau down, with the 95% interval of Fieller et al. (1957)."""
    for gap, values in targets.items():
        found: list[Any] = []
        for measure, scores in measured.items():
            pairs = np.array([scores, values], float)
            pairs = pairs[:, np.isfinite(pairs).all(0)]
            count = pairs.shape[1]
            if count >= _LEAST_MODELS and np.ptp(pairs, 1).all():
                found.append((measure, count, *map(float, kendalltau(*pairs))))
        for measure, count, tau, p in sorted(found, key=lambda entry: -abs(entry[2])):
            most = 1 - 4 / (count * (count - 1))  # one swap short: a perfect order is no certainty
            low, high = np.tanh(
                np.arctanh(np.clip(tau, -most, most)) + np.array([-1.96, 1.96]) * math.sqrt(0.437 / (count - 4))
            )
            interval = {"tau_low": min(tau, float(low)), "tau_high": max(tau, float(high))}
            yield {"gap": gap, "measure": measure, "tau": tau, **interval, "p_value": p, "models": count}


def _of_weights(
    audit: Audit, subject: ClassifierSubject, initial: nn.Module | None, data: Examples
) -> list[dict[str, float]]:
    sample = data.head(audit.config.measures.images)
    x = as_tensor(sample.images, subject.device)
    labels = torch.tensor(sample.labels, device=subject.device)
    network = folded(subject.network, x[:2])
    start = initial and folded(initial.to(subject.device), x[:2])
    margin = float(margins(torch.tensor(subject.decide(data.images).values), torch.tensor(data.labels)).quantile(0.1))
    if margin <= 0:
        audit.notes.append(
            "where over a tenth of the images are misclassified the margin is negative, and nothing is divided by it"
        )
    foreign = foreign_layers(network)
    if foreign:
        audit.notes.append(f"{subject.name}: the norms are not defined for its layers {', '.join(foreign)}")
    return [
        {"margin": margin}
        if foreign
        else norm_measures(network, start, x, margin, data.population or len(data.labels)),
        sharpness_measures(network, start, x, labels, audit.config.measures, audit.config.seed),
    ]


def measures(audit: Audit, initials: Mapping[str, nn.Module | None], train: Examples | None) -> Tables:
    names = ("norms", "sharpness", "ood_performance", "performance_gap", "proportional_performance", "train_val_gap")
    tables: Tables = {name: [] for name in names}
    measured = dict[str, list[float]]()
    targets = dict[str, list[float]]()
    if not train:
        audit.notes.append(
            "with no --train_data, margin and sharpness are taken on the test images, and there is no train_val_gap"
        )
    under_shifts = audit.under_shifts
    clean = audit.clean
    with stage("robustness measures", len(audit.subjects)) as advance:
        for subject in audit.subjects:
            assert isinstance(subject, ClassifierSubject)
            model: Row = {"model": subject.name}
            for name, found in zip(
                names, _of_weights(audit, subject, initials[subject.name], train or audit.examples), strict=False
            ):
                tables[name].append(model | {key: float(v) if math.isfinite(v) else None for key, v in found.items()})
                for key in (key for key in found if not key.endswith("_noise")):  # these only mirror the sharpness
                    measured.setdefault(key, [math.nan] * len(audit.subjects))[audit.subjects.index(subject)] = found[
                        key
                    ]
            for (shift, severity), by_model in under_shifts.items():
                figures = by_model[subject][1]
                where = model | {"shift": shift, "severity": severity}
                tables["ood_performance"].append(where | figures)
                for name, gap in zip(names[3:], gaps(under_shifts[CLEAN][subject][1], figures), strict=False):
                    tables[name] += [where | gap] if (shift, severity) != CLEAN else []
            tested = subject.figures(clean[subject], audit.examples)
            trained = subject.figures(subject.decide(train.images), train) if train else dict.fromkeys(tested)
            tables["train_val_gap"].append(model | gaps(trained, tested)[0] | {"train_accuracy": trained["accuracy"]})
            for name in names[3:]:
                for key in tested:
                    values = [row[key] for row in tables[name] if row["model"] == subject.name]
                    targets.setdefault(f"{name} {key}", []).append(float(np.array(values or [None], float).mean()))
            advance(1)
    if len(audit.subjects) < _LEAST_MODELS:
        audit.notes.append(f"measures are ranked only over {_LEAST_MODELS} models or more")
    return tables | {"ranking": list(ranking(measured, targets))}
