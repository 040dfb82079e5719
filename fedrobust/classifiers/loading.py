"""A classifier by name: a trained folder, `module:factory`, or a timm model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedrobust.classifiers.networks import ARCHITECTURES, Normalise
from fedrobust.core import plugins
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import read_versioned
from fedrobust.core.folder import settle
from fedrobust.core.schema import Record, validate
from fedrobust.features.spec import Size
from fedrobust.features.weights import find_weights

FORMAT_VERSION = 1
CLASSIFIER_FILE = "classifier.json"
WEIGHTS_FILE = "weights.safetensors"
INITIAL_FILE = "initial.safetensors"
Side = Annotated[int, Field(ge=8, le=512)]


class Training(Record):
    """classifier.json: all that decides a trained classifier."""

    format_version: int = FORMAT_VERSION
    architecture: Literal["mlp", "convnet", "resnet18", "wide_resnet"]
    recipe: Literal["baseline", "noise", "adversarial", "pixmix", "regmixup"]
    width: int = Field(ge=1, le=256)
    epochs: PositiveInt
    batch_size: int = Field(ge=2)
    learning_rate: PositiveFloat
    seed: int = Field(ge=0)
    size: tuple[Side, Side]
    class_count: int = Field(ge=2, le=100_000)
    classes: list[str]
    data_sha256: str

    def untrained(self) -> nn.Module:
        return ARCHITECTURES[self.architecture](self.class_count, self.width, self.size[0] * self.size[1])


@dataclass(frozen=True)
class Classifier:
    network: nn.Module
    size: Size | None = None
    classes: list[str] = field(default_factory=list)
    initial: nn.Module | None = None


def read_training(folder: Path) -> Training:
    settle(folder)
    return validate(Training, read_versioned(folder / CLASSIFIER_FILE, FORMAT_VERSION), folder / CLASSIFIER_FILE)


def read_tensors(path: Path) -> dict[str, Tensor]:
    require(path.is_file(), f"{path}: is not a file")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise FedRobustError(f"{path}: not a safetensors file ({error}); pickles are not read") from error


def _filled(network: nn.Module, path: Path) -> nn.Module:
    try:
        network.load_state_dict(read_tensors(path))
    except RuntimeError as error:
        raise FedRobustError(f"{path}: does not fit the model: {' '.join(str(error).split())[:300]}") from error
    return network


def _from_timm(name: str, weights: Path | None) -> Classifier:
    import timm

    require(
        timm.is_model(name.removeprefix("timm/")),
        f"--model: {name!r} is no folder from 'fedrobust train', no module:factory, and no timm model",
    )
    name = name.removeprefix("timm/")
    weights = find_weights(name, weights)
    network = timm.create_model(name)
    config = network.pretrained_cfg
    head = read_tensors(weights).get(f"{config.get('classifier')}.weight")
    if head is not None:
        network.reset_classifier(len(head))
    _, height, width = config["input_size"]
    return Classifier(
        nn.Sequential(Normalise(config["mean"], config["std"]), _filled(network, weights)), (width, height)
    )


def load_classifier(name: str, weights: Path | None = None) -> Classifier:
    folder = Path(name)
    if folder.is_dir():
        training = read_training(folder)
        require(weights or (folder / WEIGHTS_FILE).exists(), f"{folder}: its training has not finished; run it again")
        initial = _filled(training.untrained(), folder / INITIAL_FILE) if (folder / INITIAL_FILE).exists() else None
        network = _filled(training.untrained(), weights or folder / WEIGHTS_FILE)
        return Classifier(network, training.size, training.classes, initial)
    if ":" not in name:
        return _from_timm(name, weights)
    factory = plugins.import_function(name)
    require(
        weights or not name.startswith("fedrobust."),
        f"--weights: {name} is only an architecture, so it needs its weights",
    )
    try:
        network = factory()
    except Exception as error:  # a user's function can raise anything
        raise FedRobustError(f"--model: {name} failed: {type(error).__name__}: {error}") from error
    require(isinstance(network, nn.Module), f"--model: {name} must return a torch module")
    return Classifier(_filled(network, weights) if weights else network)
