"""The evaluator against its floor (reading the files, and one sort of the maps' pixels), and its memory.

python experiments/benchmarks/evaluator.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from measuring import seconds
from PIL import Image

from fedrobust.evaluation.folders import evaluate_folder


def write_case(root: Path, count: int, size: tuple[int, int], dtype: str) -> None:
    """Half the maps are good. The rest are in three folders, with one or two defects of about 2% of the image."""
    rng, (width, height) = np.random.default_rng(0), size
    types = [{"defect_name": "d", "pixel_value": 255, "relative_saturation": True, "saturation_threshold": 0.8}]
    (root / "data/part").mkdir(parents=True)
    (root / "data/part/defects_config.json").write_text(json.dumps(types))
    for i in range(count):
        folder = "good" if i % 2 else f"defect{i % 3}"
        scores = np.array(Image.fromarray(rng.random((40, 40), np.float32)).resize(size, Image.Resampling.BICUBIC))
        for channel in range(0 if folder == "good" else 1 + i % 4 // 2):
            mask = np.zeros((height, width), np.uint8)
            top, left = rng.integers(0, height * 6 // 7), rng.integers(0, width * 6 // 7)
            mask[top : top + height // 7, left : left + width // 7] = 255
            scores[mask > 0] += rng.random()
            path = root / f"data/part/ground_truth/{folder}/{i}/{channel}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(mask).save(path, compress_level=1)
        (root / "maps" / folder).mkdir(parents=True, exist_ok=True)
        if dtype == "float32":
            Image.fromarray(scores).save(root / f"maps/{folder}/{i}.tiff")
        else:
            Image.fromarray((15000 * (scores + 1)).astype(dtype)).save(
                root / f"maps/{folder}/{i}.png", compress_level=1
            )


def floor(root: Path) -> None:
    for path in (root / "data").rglob("*.png"):
        np.asarray(Image.open(path))
    np.concatenate([np.asarray(Image.open(path)).ravel() for path in (root / "maps").glob("*/*")]).sort()


def whole_command(root: Path) -> tuple[float, float]:
    """Seconds and peak GB. It is started from a small process, as a child's peak includes its parent's."""
    flags = ["--object_name", "part", "--dataset_base_dir", root / "data", "--anomaly_maps_dir", root / "maps"]
    peak = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    peak += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", peak, sys.executable, "-m", "fedrobust", "evaluate", "--niceness", "0", *flags]
    start = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - start, int(printed.split()[-1]) * 1024 / 1e9


def main() -> None:
    for dtype in ("uint16", "float32"):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            write_case(root, 300, (400, 400), dtype)
            least = seconds(partial(floor, root), 3)
            ours = seconds(partial(evaluate_folder, root / "data", "part", root / "maps"), 3)
            command = whole_command(root)[0]
            print(
                f"300 {dtype} maps of 400 x 400: floor {least:.2f} s; on one thread {ours:.2f} s, {ours / least:.1f}x;"
            )
            print(f"  the whole command on {os.cpu_count()} cores {command:.2f} s, {command / least:.1f}x")
    for count in (60, 600):
        with tempfile.TemporaryDirectory() as folder:
            write_case(Path(folder), count, (1000, 750), "float32")
            took, peak = whole_command(Path(folder))
            print(f"{count} float32 maps of 1000 x 750: the whole command {took:.1f} s, peak {peak:.2f} GB")


if __name__ == "__main__":
    main()
