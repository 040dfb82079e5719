"""Runs the backbone over images."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedrobust.core.devices import memory_for
from fedrobust.core.errors import require
from fedrobust.features.spec import FeatureSpec

_PIXELS_IN_A_BATCH = 2**22


@contextmanager
def exact_inference() -> Iterator[None]:
    """TF32 convolutions would make a GPU's scores differ from the CPU's in the third digit."""
    import torch

    with (
        memory_for("the backbone", "training.batch_size or preprocessing.size"),
        torch.no_grad(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield


class Embedder:
    """Loads torch and the backbone only when the first image comes."""

    def __init__(self, spec: FeatureSpec, weights: Path, device: str = "cpu", batch_size: int = 32) -> None:
        self.spec, self.weights, self.device = spec, weights, device
        # One image at a time is no slower on a CPU, and its features then never depend on its neighbours.
        most = max(1, _PIXELS_IN_A_BATCH // (spec.size[0] * spec.size[1]))
        self.batch_size = 1 if device == "cpu" else min(batch_size, most)

    @cached_property
    def network(self) -> Any:
        from fedrobust.features.network import load_network

        return load_network(self.spec, self.weights, self.device)

    def prepare(self, image: Image.Image) -> np.ndarray:
        """The whole RGB image, resized and normalised: `[H, W, 3]`."""
        # Pillow rounds after each axis, and which goes first depends on its version. That moves a score by up to 1%.
        for size in ((self.spec.size[0], image.height), self.spec.size):
            image = image.resize(size, Image.Resampling.BILINEAR)
        pixels = np.asarray(image, np.float32) / 255
        return (pixels - np.array(self.spec.mean, np.float32)) / np.array(self.spec.std, np.float32)

    def embed(self, prepared: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """`[h, w, d]` patches for each prepared image."""
        images = iter(prepared)
        while batch := list(islice(images, self.batch_size)):
            import torch

            with exact_inference():
                inputs = torch.from_numpy(np.stack(batch)).to(self.device).permute(0, 3, 1, 2)
                patches = self.network(inputs).contiguous().cpu().numpy()
            require(np.isfinite(patches).all(), f"{self.weights}: these weights give NaN or infinite features")
            yield from patches
