"""From a config to the features that it asks for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedrobust.bank.search import Search
from fedrobust.config.keys import Config
from fedrobust.core.devices import pick_device
from fedrobust.core.hashing import file_digest
from fedrobust.data.layout import AUTOVI_LARGE, AUTOVI_SMALL
from fedrobust.features.cache import ArrayCache
from fedrobust.features.spec import DINO, FeatureSpec, Size, input_size
from fedrobust.features.store import FeatureStore
from fedrobust.features.weights import find_weights, repository, trained_with

_OF_THE_PAPER = ("wide_resnet50_2", "wide_resnet101_2")


def asked_size(config: Config, category: str) -> Size | None:
    options = config.preprocessing
    by_object = dict.fromkeys(AUTOVI_SMALL, options.resize_small) | dict.fromkeys(AUTOVI_LARGE, options.resize_large)
    return options.size or by_object.get(category)


def _normalisation(config: Config) -> tuple[Any, Any]:
    options = config.preprocessing
    own = trained_with(config.model.backbone) if options.normalize_as_trained else None
    return own or (options.normalize_mean, options.normalize_std)


def backbone_notes(config: Config) -> Iterator[str]:
    name = config.model.backbone
    own = trained_with(name)
    if own and own != _normalisation(config):
        yield (
            f"{name} was trained on images normalised by mean {own[0]} and deviation {own[1]}, and this run uses "
            "others; preprocessing.normalize_as_trained: true takes its own"
        )
    if config.preprocessing.center_crop:
        yield "preprocessing.center_crop hides the edges of each image, so a defect there passes"
    if name in _OF_THE_PAPER and not config.model.weights and not repository(name).endswith(".tv_in1k"):
        yield f"{name} has the weights {repository(name)}; the PatchCore paper's are model.backbone: {name}.tv_in1k"


def feature_spec(config: Config, category: str, image_sizes: Sequence[Size]) -> FeatureSpec:
    """With no weights named yet."""
    model = config.model
    options = config.preprocessing
    convolutional = model.backbone != DINO
    mean, std = _normalisation(config)
    return FeatureSpec(
        backbone=model.backbone,
        weights_sha256="",
        layers=tuple(model.layers) if convolutional else tuple(map(str, sorted(set(model.blocks)))),
        neighborhood_size=model.neighborhood_size if convolutional else 1,
        size=input_size(model.backbone, asked_size(config, category), image_sizes, options.tiles),
        mean=mean,
        std=std,
        tiles=options.tiles,
        precision="float16" if convolutional and model.precision == "int8" else model.precision,
        bit_depth=options.bit_depth,
        center_crop=options.center_crop,
    )


def open_store(config: Config, spec: FeatureSpec, cache: ArrayCache) -> FeatureStore:
    model = config.model
    training = config.training
    weights = find_weights(model.backbone, model.weights)
    device = pick_device(training.device, spec.precision)
    spec = replace(spec, weights_sha256=file_digest(weights))
    search = Search.best(device, model.use_faiss)
    return FeatureStore(spec, weights, cache, search, device, training.batch_size, training.num_workers)
