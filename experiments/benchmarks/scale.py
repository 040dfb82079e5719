"""Time and peak memory of whole runs on Ray: ten times the images, ten times the sites, and AutoVI's size.

python experiments/benchmarks/scale.py images|sites|autovi
"""

import json
import sys
import tempfile
from pathlib import Path

from measuring import measure
from PIL import Image

from fedrobust.data.synthetic import write_parts


def run(train: int, test: int, size: tuple[int, int], settings: dict[str, object]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "plate"
        write_parts(data, 0, [0] * train, [0] * test)
        for path in data.rglob("*.png") if max(size) > 192 else ():
            Image.open(path).resize(size, Image.Resampling.NEAREST).save(path, compress_level=1)
        given = {"model.backbone": "resnet18", "preprocessing.size": list(size)} | settings
        flags = ["--config", "fedavg_iid_config", "--data_root", data, "--output_dir", Path(scratch) / "out"]
        found = measure(
            [sys.executable, "-m", "fedrobust.simulate", *flags, "--set", *(f"{k}={v}" for k, v in given.items())]
        )
        (category,) = json.loads((Path(scratch) / "out" / "summary.json").read_text())["categories"].values()
    figures = "{seconds:.0f} s, {gigabytes:.2f} GB".format(**found)
    print(f"{train} images, {settings}: {figures}, AUROC {category['federated']['image_auroc']:.3f}", flush=True)
    return found


def main(kind: str) -> None:
    if (
        kind == "autovi"
    ):  # uploads are as large as with the default bank of 10,000, whose search alone takes much longer
        bank = {"aggregation.global_bank_size": 2000, "aggregation.oversample_factor": 10}
        run(
            300,
            2,
            (1000, 750),
            {"model.backbone": "resnet50", "output.max_measured_sites": 1, "training.ray_workers": 2} | bank,
        )
        return
    if kind == "images":
        small, large = (run(count, 10, (128, 128), {"aggregation.global_bank_size": 1000}) for count in (200, 2000))
    else:  # a fifth of the sites in each of five rounds, so that every one is heard
        fixed = {
            "aggregation.strategy": "robust",
            "aggregation.global_bank_size": 4000,
            "output.max_measured_sites": 10,
        }
        fixed |= {"federated.sample_share": 0.2, "federated.num_rounds": 5, "model.coreset_ratio": 0.5}
        small, large = (run(3 * count, 10, (64, 64), {"federated.num_clients": count} | fixed) for count in (100, 1000))
    print(f"time {large['seconds'] / small['seconds']:.1f}x, memory {large['gigabytes'] / small['gigabytes']:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
