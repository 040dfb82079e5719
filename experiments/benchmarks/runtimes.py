"""How far a bundle's int8 scores move when torch computes them, as on a GPU, in place of ONNX Runtime.

python experiments/benchmarks/runtimes.py --bundle BUNDLE --images DIR
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import fedrobust


def compare(bundle: Path, paths: list[Path]) -> None:
    """torch rounds its floats otherwise, which moves some of the whole numbers by one."""
    in_onnx = fedrobust.load_model(bundle, device="cpu")
    in_torch = replace(in_onnx)
    in_torch.embedder.in_torch = True
    onnx_scores = np.array([each.score for each in in_onnx.predict_batch(paths)])
    torch_scores = np.array([each.score for each in in_torch.predict_batch(paths)])
    moved = np.abs(torch_scores / onnx_scores - 1)
    changed = (onnx_scores > in_onnx.threshold) != (torch_scores > in_onnx.threshold)
    print(f"in torch, scores move by {np.median(moved):.2%} in the median and {moved.max():.2%} at most")
    print(f"{changed.sum()} of {len(paths)} decisions change")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True)
    arguments = parser.parse_args()
    compare(arguments.bundle, sorted(path for path in arguments.images.rglob("*") if path.is_file()))
