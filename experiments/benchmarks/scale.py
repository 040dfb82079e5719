"""Time and peak memory of whole runs on Ray: the demo, ten times the images or the sites, and AutoVI's size.

python experiments/benchmarks/scale.py demo|images|sites|autovi
"""

import sys
import tempfile
from pathlib import Path

from measuring import show, simulate
from PIL import Image

from fedrobust.data.synthetic import write_parts

BANK, MEASURED = "aggregation.global_bank_size", "output.max_measured_sites"


def run(train: int, test: int, size: tuple[int, int], settings: dict[str, object]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        write_parts(data := Path(scratch) / "plate", 0, [0] * train, [0] * test)
        for path in data.rglob("*.png") if max(size) > 192 else ():
            Image.open(path).resize(size, Image.Resampling.NEAREST).save(path, compress_level=1)
        given = {"data.root": data, "model.backbone": "resnet18", "preprocessing.size": list(size)} | settings
        return show(f"{train} images, {settings}", simulate("fedavg_iid_config", given))


def compare(least: dict[str, float], small: dict[str, float], large: dict[str, float]) -> None:
    """The `least` run has next to no work, so its time is the start-up."""
    start, memory = least["seconds"], large["gigabytes"] / small["gigabytes"]
    print(f"time without start-up {(large['seconds'] - start) / (small['seconds'] - start):.1f}x, memory {memory:.2f}x")


def main(kind: str) -> None:
    if kind == "demo":
        show("demo", simulate("demo", {}))
    elif kind == "autovi":  # uploads are as large as with the default bank of 10,000, whose search takes much longer
        settings = {BANK: 2000, "aggregation.oversample_factor": 10, "model.backbone": "resnet50"}
        run(300, 2, (1000, 750), settings | {MEASURED: 1, "training.ray_workers": 2})
    elif kind == "images":
        compare(*(run(count, 10, (128, 128), {BANK: 1000}) for count in (10, 400, 4000)))
    else:  # a fifth of the sites in each of five rounds, so that every one is heard
        settings = {"aggregation.strategy": "robust", BANK: 4000, MEASURED: 10, "model.coreset_ratio": 0.5}
        settings |= {"federated.sample_share": 0.2, "federated.num_rounds": 5}
        compare(
            *(run(3 * count, 10, (64, 64), {"federated.num_clients": count} | settings) for count in (5, 100, 1000))
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
