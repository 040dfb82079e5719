"""Runs the backbone over images."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedrobust.errors import require
from fedrobust.features.spec import FeatureSpec

_PIXELS_IN_A_BATCH = 2**22


def pick_device(device: str) -> str:
    """`auto`, `cpu` or `cuda`, as `cpu` or `cuda`."""
    require(device in ("auto", "cpu", "cuda"), f"unknown device {device!r}; valid choices: auto, cpu, cuda")
    if device == "cpu":
        return device
    import torch

    require(device == "auto" or torch.cuda.is_available(), "device: cuda was asked for, but torch finds no GPU")
    return "cuda" if torch.cuda.is_available() else "cpu"


class Embedder:
    """Loads torch and the backbone only when the first image comes."""

    def __init__(self, spec: FeatureSpec, weights: Path, device: str = "cpu", batch_size: int = 32) -> None:
        self.spec, self.weights, self.device = spec, weights, device
        # One image at a time is no slower on a CPU, and its features then never depend on its neighbours.
        most = max(1, _PIXELS_IN_A_BATCH // (spec.size[0] * spec.size[1]))
        self._batch_size = 1 if device == "cpu" else min(batch_size, most)

    @cached_property
    def network(self) -> Any:
        from fedrobust.features.network import load_network

        return load_network(self.spec, self.weights, self.device)

    def prepare(self, image: Image.Image) -> np.ndarray:
        """The whole RGB image, resized and normalised: `[H, W, 3]`."""
        pixels = np.asarray(image.resize(self.spec.size, Image.Resampling.BILINEAR), np.float32) / 255
        return (pixels - np.array(self.spec.mean, np.float32)) / np.array(self.spec.std, np.float32)

    def embed(self, prepared: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """`[h, w, d]` patches for each prepared image."""
        images = iter(prepared)
        while batch := list(islice(images, self._batch_size)):
            import torch

            inputs = torch.from_numpy(np.stack(batch)).to(self.device).permute(0, 3, 1, 2)
            # TF32 convolutions would make a GPU's scores differ from the CPU's in the third digit.
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                patches = self.network(inputs).contiguous().cpu().numpy()
            require(np.isfinite(patches).all(), f"{self.weights}: these weights give NaN or infinite features")
            yield from patches
