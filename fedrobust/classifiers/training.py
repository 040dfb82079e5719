"""A small trainer. Each epoch has a seed of its own, so a resumed run equals an unbroken one."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from fedrobust.classifiers.loading import (
    CLASSIFIER_FILE,
    INITIAL_FILE,
    WEIGHTS_FILE,
    Training,
    read_tensors,
    read_training,
)
from fedrobust.classifiers.recipes import RECIPES, moved
from fedrobust.core.errors import require
from fedrobust.core.files import atomic, write_json
from fedrobust.core.folder import claim, publish, refuse_finished
from fedrobust.core.progress import stage

_CHECKPOINT = "checkpoint.safetensors"
_WARM_UP = 0.15


def _save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic(path) as file:
        file.write(save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}))


def train(
    training: Training, images: np.ndarray, labels: np.ndarray, folder: Path, device: str, overwrite: bool
) -> None:
    """SGD with momentum, a linear warm-up and a cosine decay. A finished folder of the same settings is left alone."""
    with claim(folder) as scratch:
        files = WEIGHTS_FILE, _CHECKPOINT, INITIAL_FILE
        # A finished classifier stays until the new one is finished too.
        work = scratch / "staged" if overwrite and (folder / WEIGHTS_FILE).exists() else folder
        if overwrite or not (folder / CLASSIFIER_FILE).exists():
            refuse_finished([work / name for name in files], overwrite)
            for name in files:
                (work / name).unlink(missing_ok=True)
            write_json(work / CLASSIFIER_FILE, training.model_dump(mode="json"))
        require(
            read_training(work) == training,
            f"{folder}: holds a training with other settings or data; choose another --output_dir, or pass --overwrite",
        )
        if not (work / WEIGHTS_FILE).exists():
            _fit(training, torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels), work, device)
        if work != folder:
            publish(work, folder, files)


def _fit(training: Training, images: Tensor, labels: Tensor, folder: Path, device: str) -> None:
    torch.manual_seed(training.seed)
    network = training.untrained().to(device)
    done = 0
    _save(folder / INITIAL_FILE, network.state_dict())
    optimiser = torch.optim.SGD(network.parameters(), 0, momentum=0.9, weight_decay=5e-4, nesterov=True)
    if (folder / _CHECKPOINT).exists():
        saved = read_tensors(folder / _CHECKPOINT)
        done = int(saved.pop("epochs"))
        for name, parameter in network.named_parameters():
            optimiser.state[parameter]["momentum_buffer"] = saved.pop(f"momentum.{name}").to(device)
        network.load_state_dict(saved)
    batches = max(1, len(labels) // training.batch_size)
    with stage(f"{folder.name}: epochs", training.epochs - done) as advance:
        for epoch in range(done, training.epochs):
            torch.manual_seed(training.seed * 1_000_003 + epoch + 1)
            for number, batch in enumerate(torch.randperm(len(labels)).tensor_split(batches)):
                progress = (epoch + (number + 0.5) / batches) / training.epochs
                rate = min(progress / _WARM_UP, (1 + math.cos(math.pi * progress)) / 2)
                optimiser.param_groups[0]["lr"] = training.learning_rate * rate
                loss = RECIPES[training.recipe](
                    network, moved(images[batch].to(device) / 255), labels[batch].to(device)
                )
                require(loss.isfinite(), f"--learning_rate: the loss diverged in epoch {epoch + 1}; lower it")
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            momenta = {f"momentum.{n}": optimiser.state[p]["momentum_buffer"] for n, p in network.named_parameters()}
            _save(folder / _CHECKPOINT, network.state_dict() | momenta | {"epochs": torch.tensor(epoch + 1)})
            advance(1)
    _save(folder / WEIGHTS_FILE, network.state_dict())
    (folder / _CHECKPOINT).unlink()
