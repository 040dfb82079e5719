"""Opens the detectors and the images that an audit is asked about."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np

from fedrobust.audit.detector.subject import DetectorSubject
from fedrobust.audit.evasions import Surrogate
from fedrobust.audit.parts import Audit
from fedrobust.audit.settings import AuditConfig, DefenceSettings
from fedrobust.audit.subject import Examples, Subject, balanced_order
from fedrobust.config.keys import STORED, Config
from fedrobust.core.errors import require
from fedrobust.core.files import read_versioned
from fedrobust.core.hashing import file_digest
from fedrobust.core.schema import validate
from fedrobust.data import synthetic
from fedrobust.data.files import images_below, subfolders
from fedrobust.data.images import Photo, as_picture, read_image
from fedrobust.data.inventory import list_inputs
from fedrobust.data.layout import Category
from fedrobust.data.listing import is_category
from fedrobust.detector.detector import Detector
from fedrobust.detector.loading import load_model
from fedrobust.detector.storage import FORMAT_VERSION, MODEL_FILE
from fedrobust.features.spec import DINO, FeatureSpec, input_size
from fedrobust.features.weights import find_weights
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.merge import thin
from fedrobust.planning.sources import load_categories
from fedrobust.report.audit_record import Source

_REFERENCES = 16
_SURROGATE_ROWS = 1000
_ALL_TAUGHT = "every defective image here taught lessons, so the figures on defects flatter; give others in --data_root"


def _run_config(folder: Path) -> Config | None:
    """That of the run which a model lies in, for its data section."""
    for place in (folder, folder.absolute().parent, folder.absolute().parent.parent):
        path = place / "federated_config.json"
        if path.exists():
            record = read_versioned(path, 1)
            return validate(
                Config, {key: record.get(key) for key in ("seed", "data", "federated")}, path, context=STORED
            )
    return None


def open_category(folder: Path, model: Detector, root: Path | None, scratch: Path) -> Category:
    """The model's own category in `root`, or by default in the data of its run. Of a site's model, that site's."""
    config = _run_config(folder)
    require(root or config, f"--data_root: is needed, as {folder} is not in a run folder that names its data")
    config = config or Config()
    data = config.data.model_copy(update={"root": root, "manifest": None}) if root else config.data
    single = data.root and (is_category(data.root) or not (data.root / model.category).is_dir())
    data = data.model_copy(update={"categories": [] if single else [model.category]})
    reading = config.preprocessing.model_copy(update={"bit_depth": model.features.bit_depth})
    found = load_categories(config.model_copy(update={"data": data, "preprocessing": reading}), scratch)
    named = [category for category in found if category.name == model.category or len(found) == 1]
    require(named, f"--data_root: {data.root} holds no category {model.category!r}, which {folder} is a model of")
    own = [site for site in named[0].sites if {photo.sha256 for photo in site.train} & set(model.trained_on)]
    return replace(own[0], name=named[0].name) if len(own) == 1 and own[0].test else named[0]


def references_of(category: Category) -> list[np.ndarray]:
    return [_pixels(photo) for photo in sorted(category.train, key=lambda photo: photo.sha256)[:_REFERENCES]]


def _pixels(photo: Photo) -> np.ndarray:
    return np.array(read_image(photo.path, None, photo.bit_depth))


def _teaching(folders: Sequence[Path], category: Category) -> set[str]:
    """The defective test images that taught these models or the other sites of their runs, or show such a part."""
    places = {*folders, *(site for f in folders if f.parent.name == "sites" for site in subfolders(f.parent))}
    files = (place / MODEL_FILE for place in places if (place / MODEL_FILE).exists())
    taught = {sha256 for file in files for sha256 in read_versioned(file, FORMAT_VERSION).get("taught_by", ())}
    defects = [sample.photo for sample in category.test if sample.defective]
    parts = {photo.cluster for photo in defects if photo.sha256 in taught}
    return {photo.sha256 for photo in defects if photo.cluster in parts}


def examples_of(category: Category, config: AuditConfig, seen: set[str]) -> Examples:
    tests = [sample for sample in category.test if sample.photo.sha256 not in seen]
    labels = np.array([sample.defective for sample in tests], np.int64)
    order = balanced_order(labels, config.seed)[: config.images]
    return Examples([_pixels(tests[i].photo) for i in order], labels[order], [tests[i].truth for i in order])


def _novel(
    category: Category, root: Path | None, config: AuditConfig, like: np.ndarray
) -> tuple[list[np.ndarray], str]:
    count = config.shifts.images
    size = (like.shape[1], like.shape[0])
    others = [
        f
        for f in (subfolders(root) if root and not category.sites else ())
        if is_category(f) and f.name != category.name
    ]
    if config.dar.novel or others:
        lists = [list_inputs([config.dar.novel])] if config.dar.novel else [images_below(f / "train") for f in others]
        paths = islice(filter(None, chain(*zip_longest(*lists))), count)
        source = config.dar.novel.name if config.dar.novel else ", ".join(folder.name for folder in others)
        return [
            np.array(read_image(path, None, None).resize(size)) for path in paths
        ], f"the novel parts are from {source}"
    if category.synthetic:
        return [], ""
    rng = np.random.default_rng(config.seed)
    plates = [
        np.array(synthetic.draw_part(rng, n % synthetic.MAX_VARIANTS, None)[0].resize(size)) for n in range(count)
    ]
    return plates, "the data holds no other category, so the novel parts are generated plates (dar.novel gives others)"


def _surrogate(first: DetectorSubject) -> Surrogate:
    """A small detector of the same parts on another backbone: what an attacker without the model could build."""
    settings = first.config.adversarial
    spec = first.model.features
    backbone = settings.surrogate or (DINO if spec.backbone != DINO else "resnet18")
    weights = find_weights(backbone, settings.surrogate_weights)
    size = input_size(backbone, spec.size, [spec.size])
    layers = () if backbone == DINO else ("layer2", "layer3")
    other = FeatureSpec(backbone, file_digest(weights), layers, 3, size, spec.mean, spec.std)
    model = Detector("", other, first.model.shared, first.threshold, weights=weights, device=first.model.device)
    *grids, last = model.patches([as_picture(image) for image in first.references])
    rows = np.concatenate([grid.reshape(-1, grid.shape[2]) for grid in grids or [last]])
    model = replace(model, model=MemoryBank.of(thin(rows, _SURROGATE_ROWS, 0)))
    model = replace(model, threshold=model.from_patches(last, size).score or 1)
    plain = first.config.model_copy(update={"defence": DefenceSettings()})
    return Surrogate(DetectorSubject(backbone, model, plain))


def _in_whole_levels(config: AuditConfig) -> AuditConfig:
    """An 8-bit image changes by whole grey levels, so those are the sizes that are run and reported. 0.031 means 8."""
    levels = [math.floor(255 * epsilon + 0.1) for epsilon in config.adversarial.linf if epsilon]
    require(all(levels), "adversarial.linf: an 8-bit image cannot change by less than 1/255")
    adversarial = config.adversarial.model_copy(update={"linf": [level / 255 for level in levels]})
    return config.model_copy(update={"adversarial": adversarial})


def open_audit(
    sources: Sequence[Source], root: Path | None, config: AuditConfig, device: str, scratch: Path, attacked: bool
) -> Audit:
    models = [load_model(source.model, weights=source.weights, device=device).on_this_machine() for source in sources]
    require(len({m.category for m in models}) == 1, "--model: models that are compared must be of one category")
    config = _in_whole_levels(config)
    folder = Path(sources[0].model)
    category = open_category(folder, models[0], root, scratch)
    run = _run_config(folder)
    taught = _teaching([Path(source.model).expanduser() for source in sources], category)
    warnings = {}
    if taught and all(sample.photo.sha256 in taught for sample in category.test if sample.defective):
        taught = set()
        warnings = {_ALL_TAUGHT: None}
    examples = examples_of(category, config, taught.union(*(model.trained_on for model in models)))
    least = min(config.images, config.shifts.images, config.adversarial.images)
    require(
        len(set(examples.labels[:least])) == 2,
        f"{category.name}: an audit needs a good and a defective test image in each sample (images: 2 or more)",
    )
    references = references_of(category)
    subjects = [DetectorSubject(s.name, model, config, references) for s, model in zip(sources, models, strict=True)]
    novel, note = _novel(category, root or (run.data.root if run else None), config, examples.images[0])
    notes = [
        f"{s.name}: {text}"
        for s, m in zip(sources, models, strict=True)
        for text in (*m.notes, m.threshold_note)
        if text
    ]
    notes += [f"{len(taught)} defective images are left out, as they or their parts taught lessons"] if taught else []
    surrogate = _surrogate(subjects[0]) if attacked and "transfer" in config.adversarial.attacks else None
    if surrogate:
        notes.append(f"transfer attacks come from a detector on {surrogate.subject.name}")
    return Audit(
        config, list[Subject](subjects), examples, novel, surrogate, True, [*notes, *filter(None, [note])], warnings
    )
