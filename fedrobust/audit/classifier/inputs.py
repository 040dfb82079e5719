"""Opens the classifiers and the images that an audit is asked about."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedrobust.audit.classifier.subject import ClassifierSubject
from fedrobust.audit.evasions import Surrogate
from fedrobust.audit.parts import Audit
from fedrobust.audit.settings import AuditConfig, DefenceSettings
from fedrobust.audit.subject import Examples, Subject, balanced_order
from fedrobust.classifiers.data import LabelledImages, read_labelled
from fedrobust.classifiers.loading import Classifier, load_classifier
from fedrobust.core.devices import pick_device
from fedrobust.core.errors import require
from fedrobust.features.spec import Size
from fedrobust.report.audit_record import Source


def examples_of(data: LabelledImages, count: int, size: Size, seed: int) -> Examples:
    order = balanced_order(data.labels, seed)[:count]
    return Examples(list(data.pixels(order, size)), data.labels[order], [None] * len(order), len(data.labels))


def subject_of(
    name: str, model: Classifier, data: LabelledImages, size: Size, config: AuditConfig, device: str
) -> ClassifierSubject:
    subject = ClassifierSubject(name, model.network, config, pick_device(device), size, model.classes or data.classes)
    require(
        data.labels.max() < subject.class_count,
        f"{data.source}: has the label {data.labels.max()}, but {name} has {subject.class_count} classes",
    )
    require(
        not (model.classes and data.classes) or model.classes == data.classes,
        f"{data.source}: its classes are not those that {name} was trained on, {', '.join(model.classes)}",
    )
    return subject


def training_examples(audit: Audit, path: Path, tested: Path, size: Size) -> Examples:
    data = read_labelled(path)
    classes = read_labelled(tested).classes
    outputs = min(len(subject.decide(audit.examples.images[:1]).values[0]) for subject in audit.subjects)
    require(
        data.labels.max() < outputs and (data.classes == classes or not (data.classes and classes)),
        f"{path}: its classes are not those of {tested} and of the models",
    )
    return examples_of(data, audit.config.images, size, audit.config.seed)


def open_audit(
    sources: Sequence[Source], path: Path, size: Size | None, config: AuditConfig, device: str
) -> tuple[Audit, list[Classifier], Size]:
    data = read_labelled(path)
    models = [load_classifier(source.model, source.weights) for source in sources]
    sizes = {model.size for model in models if model.size}
    require(
        size or len(sizes) <= 1, "--size: these models were made for different sizes; choose one to compare them at"
    )
    size = size or next(iter(sizes), data.size)
    subjects = [subject_of(s.name, model, data, size, config, device) for s, model in zip(sources, models, strict=True)]
    notes = [f"images are resized to {size[0]} x {size[1]} before any shift or attack"] if size != data.size else []
    notes += [
        f"{s.name} has {s.class_count} outputs and the data {len(data.classes)} classes, taken as its first"
        for s in subjects
        if data.classes and s.class_count != len(data.classes)
    ]
    novel = list[np.ndarray]()
    surrogate = None
    settings = config.adversarial
    if config.dar.novel:
        novel = examples_of(read_labelled(config.dar.novel, labelled=False), config.images, size, config.seed).images
    if settings.surrogate:
        plain = config.model_copy(update={"defence": DefenceSettings()})
        other = load_classifier(settings.surrogate, settings.surrogate_weights)
        surrogate = Surrogate(subject_of(settings.surrogate, other, data, size, plain, device))
    examples = examples_of(data, config.images, size, config.seed)
    return Audit(config, list[Subject](subjects), examples, novel, surrogate, False, notes), models, size
