"""Runs the backbone over images."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from platformdirs import user_cache_path

from fedrobust.compat import onnx_runtime
from fedrobust.core import __version__
from fedrobust.core.devices import memory_for
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest, file_digest
from fedrobust.core.parallel import threads
from fedrobust.core.precision import full_precision
from fedrobust.features.cache import ArrayCache
from fedrobust.features.probes import probe_images
from fedrobust.features.spec import ONLY_BUNDLES, FeatureSpec

_CONVERTERS = ("torch", "timm", "onnxscript")  # another version can give another graph
_CACHED_BYTES = 2e9
_PIXELS_IN_A_BATCH = 2**22

_log = logging.getLogger("fedrobust")  # not core.progress, so that benchmarks/gpu.py needs torch and timm alone


def check_weights(weights: Path, spec: FeatureSpec) -> None:
    require(
        file_digest(weights) == spec.weights_sha256,
        f"{weights}: not the {spec.backbone} weights that this model was built with (SHA-256 {spec.weights_sha256})",
    )


class Embedder:
    """Loads the backbone only when the first image comes.

    On a CPU it runs in ONNX Runtime if it is given as an `onnx` file, or if its precision is not torch's float32.
    """

    def __init__(
        self, spec: FeatureSpec, weights: Path, device: str = "cpu", batch_size: int = 32, onnx: Path | None = None
    ) -> None:
        self.spec = spec
        self.weights = weights
        self.device = device
        self.onnx = onnx
        self.in_torch = device != "cpu" or (spec.precision == "float32" and not onnx)
        # One image at a time is no slower on a CPU, and its features then never depend on its neighbours.
        most = max(1, _PIXELS_IN_A_BATCH // (spec.size[0] * spec.size[1]))
        self.batch_size = 1 if device == "cpu" else min(batch_size, most)

    @cached_property
    def network(self) -> Any:
        require(find_spec("torch") and find_spec("timm"), ONLY_BUNDLES)
        from fedrobust.features.network import load_network

        if self.onnx:
            check_weights(self.weights, self.spec)
        return load_network(self.spec, self.weights, self.device)

    def _converted(self) -> bytes:
        network = self.network if self.device == "cpu" else Embedder(self.spec, self.weights).network
        _log.info("Converting %s for ONNX Runtime, which is done once for each size of image", self.spec.backbone)
        import torch

        from fedrobust.features.conversion import to_onnx

        return to_onnx(network, torch.zeros(1, 3, *self.spec.size[::-1]), ["images", "patches"], {})

    def graph(self) -> bytes:
        """The backbone in ONNX, for one image."""
        if self.onnx:
            return self.onnx.read_bytes()
        require(find_spec("torch") and find_spec("timm"), ONLY_BUNDLES)
        cache = ArrayCache(user_cache_path("fedrobust"))
        key = digest(__version__, self.spec, *map(version, _CONVERTERS))
        with suppress(OSError):
            found = cache.get(key)
            if found is not None:
                return found.tobytes()
        graph = self._converted()
        with suppress(OSError):  # a service may have no home to write in
            cache.put(key, np.frombuffer(graph, np.uint8))
            cache.trim(_CACHED_BYTES)
        return graph

    @cached_property
    def _session(self) -> Any:
        return onnx_runtime.session(self.graph(), threads())

    @memory_for("the backbone", "preprocessing.size, or on a GPU training.batch_size")
    def _patches(self, images: np.ndarray) -> np.ndarray:
        if not self.in_torch:
            return np.asarray(self._session.run(None, {"images": images.transpose(0, 3, 1, 2)})[0])
        network = self.network
        import torch

        in_half = torch.autocast(self.device, torch.float16, self.spec.precision == "float16")
        with torch.no_grad(), full_precision(self.device), in_half:
            return np.asarray(
                network(torch.from_numpy(images).to(self.device).permute(0, 3, 1, 2)).float().contiguous().cpu()
            )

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
            patches = self._patches(np.stack(batch))
            require(np.isfinite(patches).all(), f"{self.weights}: these weights give NaN or infinite features")
            yield from patches

    def probes(self) -> np.ndarray:
        """`[n, h, w, d]`: the patches of the probe images."""
        return np.array(list(self.embed(map(self.prepare, probe_images(self.spec.size)))))
