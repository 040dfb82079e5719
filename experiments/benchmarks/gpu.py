"""Runs the CUDA tests, then times embedding, coreset and search on the GPU and on the CPU.

    python experiments/benchmarks/gpu.py

It needs only torch, torchvision and timm: no network, no data, and fedrobust not installed. The weights are random,
which changes no timing. The test of lessons is skipped unless fedrobust's other dependencies are there too.
"""

import argparse
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/end_to_end")]

import numpy as np  # noqa: E402
import timm  # noqa: E402
import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

from fedrobust.bank.coreset import farthest_first, projection  # noqa: E402
from fedrobust.bank.search import Search  # noqa: E402
from fedrobust.features.embedder import Embedder  # noqa: E402
from fedrobust.features.spec import FeatureSpec  # noqa: E402
from fedrobust.models.memory_bank import MemoryBank  # noqa: E402


def stages(device: str, weights: Path, count: int) -> dict[str, float]:
    """Every stage ends with its result on the host, so no work is left in the GPU's queue."""
    spec = FeatureSpec("resnet18", "", ("layer2", "layer3"), 3, (256, 256), (0,) * 3, (1,) * 3)
    images = np.random.default_rng(0).standard_normal((count, 256, 256, 3), np.float32)
    embedder, search, seconds = Embedder(spec, weights, device), Search.best(device), {}

    def timed(name: str, work: Callable[[int], np.ndarray]) -> np.ndarray:
        work(1)
        start = time.perf_counter()
        result = work(count)
        seconds[name] = time.perf_counter() - start
        return result

    rows = timed("embedding", lambda n: np.array(list(embedder.embed(images[:n])))).reshape(-1, 384)
    projected = rows @ projection(384, 0)
    picks = timed("10% coreset", lambda n: farthest_first(projected, 102 * n, device=device))
    score = MemoryBank.of(rows[picks]).scorer(search)
    timed("search", lambda n: score(rows[: 1024 * n]))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    count = parser.parse_args().images
    passed = unittest.main("test_gpu", argv=["gpu"], exit=False).result.wasSuccessful()
    gpu = torch.cuda.is_available()
    print(
        f"{count} images, ResNet-18 at 256 x 256;",
        torch.cuda.get_device_name() if gpu else "NO GPU: nothing ran on one",
    )
    with tempfile.TemporaryDirectory() as folder:
        save_file(timm.create_model("resnet18").state_dict(), weights := Path(folder) / "weights")
        found = {device: stages(device, weights, count) for device in ["cpu", "cuda"][: 1 + gpu]}
    for name, seconds in found["cpu"].items():
        on_gpu = f", GPU {found['cuda'][name]:.2f} s, {seconds / found['cuda'][name]:.1f}x" if gpu else ""
        print(f"{name}: CPU {seconds:.2f} s{on_gpu}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
