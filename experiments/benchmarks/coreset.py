"""select_coreset against plain farthest-first, in one run.

python experiments/benchmarks/coreset.py [--data_root DIR]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from fedrobust.bank import select_coreset
from fedrobust.config.files import load_config
from fedrobust.features.cache import ArrayCache
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.sources import load_categories


def subtracting(rows: np.ndarray, k: int) -> list[int]:
    """As it is usually written: each pick subtracts a row from all rows."""
    nearest, picks = np.full(len(rows), np.inf, rows.dtype), [0]
    while len(picks) < k:
        np.minimum(nearest, np.linalg.norm(rows - rows[picks[-1]], axis=1), out=nearest)
        picks.append(int(nearest.argmax()))
    return picks


def matrix_vector(rows: np.ndarray, k: int) -> list[int]:
    """The fastest plain form: one float32 matrix-vector product for each pick."""
    norms, nearest, picks = np.einsum("ij,ij->i", rows, rows), np.full(len(rows), np.inf, rows.dtype), [0]
    while len(picks) < k:
        np.minimum(nearest, norms - 2 * (rows @ rows[picks[-1]]) + norms[picks[-1]], out=nearest)
        picks.append(int(nearest.argmax()))
    return picks


def patches(root: str, count: int) -> np.ndarray:
    config = load_config("fedavg_iid_config", {"data.root": root, "model.backbone": "resnet18"})
    with tempfile.TemporaryDirectory() as scratch:
        plan = make_plan(config, load_categories(config, Path(scratch))[0])
        store = plan.open_store(ArrayCache(Path(scratch)))
        return np.concatenate(list(store.patches(plan.category.train, keep=False)))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_root", help="a category, to use its ResNet-18 patches as well as Gaussian rows")
    parser.add_argument("--rows", type=int, default=160_000)
    parser.add_argument("--picks", type=int, default=1600)
    arguments = parser.parse_args()
    sets = {"Gaussian": np.random.default_rng(0).standard_normal((arguments.rows, 384), np.float32)}
    if arguments.data_root:
        sets["patches"] = patches(arguments.data_root, arguments.rows)
    k = arguments.picks
    for name, rows in sets.items():
        start = time.perf_counter()
        ours = select_coreset(rows, k).tolist()
        seconds = time.perf_counter() - start
        print(f"{name} {rows.shape}, {k} picks: select_coreset {seconds:.2f} s")
        # Every pick of a plain form costs the same, so the slow one is timed on some and scaled.
        for plain, timed in ((subtracting, min(k, 50)), (matrix_vector, k)):
            start = time.perf_counter()
            theirs = plain(rows, timed)
            whole = (time.perf_counter() - start) * (k - 1) / (timed - 1)
            same = len(set(ours[:timed]) & set(theirs))
            print(f"  {plain.__name__}: {whole:.1f} s, {whole / seconds:.0f}x; {same} of {timed} picks in common")


if __name__ == "__main__":
    main()
