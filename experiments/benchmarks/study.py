"""A study of 64 cells from an empty cache, against running a sample of its cells one by one.

python experiments/benchmarks/study.py --data_root DIR
"""

import argparse
import sys
import tempfile
from pathlib import Path

import yaml
from measuring import measure, simulate

SETTINGS = {"model.backbone": "resnet18", "model.coreset_ratio": 0.01, "aggregation.global_bank_size": 1000}
GRID = {
    "strategy": ["federated_coreset", "fedavg", "coordinate_median", "robust"],
    "attack": ["none", "scaling", "sign_flip", "plant_defects"],
}
SEEDS = [0, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", required=True, help="holds the categories")
    parser.add_argument("--categories", nargs=2, default=["bottle", "commutator"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), {"data.root": arguments.data_root, "data.categories": arguments.categories}
        (folder / "all.yaml").write_text(yaml.safe_dump({"study": {"seeds": SEEDS, "grids": [GRID]}}))
        flags = [f"--set={key}={value}" for key, value in (SETTINGS | data | {"output.dir": folder}).items()]
        study = measure([sys.executable, "-m", "fedrobust", "study", "--config", folder / "all.yaml", *flags])[
            "seconds"
        ]
        cells = len(list((folder / "cells").iterdir()))
        (folder / "one.yaml").write_text("seed: 42")
        # The cheapest kind of cell, once for each category, so the comparison does not favour the study.
        single = [
            simulate(folder / "one.yaml", SETTINGS | data | {"data.categories": c})["seconds"]
            for c in arguments.categories
        ]
    apart = cells * sum(single) / len(single)
    print(f"{cells} cells and the report: {study:.0f} s; one by one: {apart:.0f} s; ratio {study / apart:.3f}")


if __name__ == "__main__":
    main()
