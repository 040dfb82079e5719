"""A study of 64 cells from an empty cache, against running a sample of its cells one by one.

python experiments/benchmarks/study.py --data_root DIR
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

SETTINGS = {"model": {"backbone": "resnet18", "coreset_ratio": 0.01}, "aggregation": {"global_bank_size": 1000}}
GRID = {
    "strategy": ["federated_coreset", "fedavg", "coordinate_median", "robust"],
    "attack": ["none", "scaling", "sign_flip", "plant_defects"],
}
SEEDS = [0, 1]


def timed(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fedrobust", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", required=True, help="holds the categories")
    parser.add_argument("--categories", nargs=2, default=["bottle", "commutator"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), ["--data_root", arguments.data_root, "--categories"]
        (folder / "one.yaml").write_text(yaml.safe_dump(SETTINGS))
        (folder / "all.yaml").write_text(yaml.safe_dump(SETTINGS | {"study": {"seeds": SEEDS, "grids": [GRID]}}))
        study = timed(
            "study", "--config", folder / "all.yaml", "--output_dir", folder / "all", *data, *arguments.categories
        )
        cells = len(list((folder / "all/cells").iterdir()))
        # The cheapest kind of cell, once for each category, so the comparison does not favour the study.
        single = [
            timed("simulate", "--config", folder / "one.yaml", "--output_dir", folder / c, *data, c)
            for c in arguments.categories
        ]
    apart = cells * sum(single) / len(single)
    print(f"{cells} cells and the report: {study:.0f} s; one by one: {apart:.0f} s; ratio {study / apart:.3f}")


if __name__ == "__main__":
    main()
