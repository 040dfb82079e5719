"""A frame and a start beside those of version 0.1, on one core, and how far int8 scores depend on the runtime.

python experiments/benchmarks/frames.py --old_checkout OLD --old_model PLANTS_MODEL --bundle BUNDLE --images DIR
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from measuring import use_cores

FRAMES = """
import json, sys, time
import fedrobust
model, times = fedrobust.load_model(sys.argv[1]), []
model.warm_up()
for path in sys.argv[2:]:
    wall, cpu = time.perf_counter(), time.process_time()
    model.predict(path)
    times.append([time.perf_counter() - wall, time.process_time() - cpu])
print(json.dumps(times))
"""
TURNS, FRAMES_IN_A_TURN = 5, 20


def python(checkout: Path, *words: object) -> tuple[str, list[float]]:
    """Its output, and its seconds and CPU seconds."""
    wall, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command, env = [sys.executable, *map(str, words)], os.environ | {"PYTHONPATH": str(checkout)}
    output = subprocess.run(command, env=env, cwd=checkout, check=True, capture_output=True, text=True).stdout
    return output, [time.perf_counter() - wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu]


def speed(versions: list[tuple[Path, Path]], paths: list[Path]) -> None:
    """The versions take turns, so that a slow minute slows both."""
    frames, starts = [[], []], [[], []]
    for _ in range(TURNS):
        for at, (checkout, model) in enumerate(versions):
            frames[at] += json.loads(python(checkout, "-c", FRAMES, model, *paths[:FRAMES_IN_A_TURN])[0])
            with tempfile.TemporaryDirectory() as out:
                words = "-m", "fedrobust", "predict", "--model", model, "--output_dir", out, paths[0]
                starts[at].append(python(checkout, *words)[1])
    for name, times in (("a frame", frames), ("predict on one image", starts)):
        for clock, (old, new) in zip(("seconds", "CPU seconds"), np.median(times, 1).T, strict=True):
            print(f"{name}, {clock}: {old:.3f} in 0.1, {new:.3f} now, {old / new:.2f} times as fast")


def runtimes(bundle: Path, paths: list[Path]) -> None:
    """torch is what a GPU runs. Its floats round otherwise, which moves some of the whole numbers by one."""
    import fedrobust

    model = fedrobust.load_model(bundle, device="cpu")
    other = replace(model)
    other.embedder.in_torch = True
    ours, theirs = (np.array([each.score for each in m.predict_batch(paths)]) for m in (model, other))
    moved, rejected = np.abs(theirs / ours - 1), (ours > model.threshold, theirs > model.threshold)
    print(f"in torch, scores move by {np.median(moved):.2%} in the median and {moved.max():.2%} at most")
    print(f"rejected of {len(paths)}: {np.sum(rejected, 1)}; decided otherwise: {np.not_equal(*rejected).sum()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("old_checkout", "old_model", "bundle", "images"):
        parser.add_argument(f"--{flag}", type=lambda text: Path(text).absolute(), required=True)
    arguments = parser.parse_args()
    use_cores(1)
    images = sorted(path for path in arguments.images.rglob("*") if path.is_file())
    speed([(arguments.old_checkout, arguments.old_model), (Path(__file__).parents[2], arguments.bundle)], images)
    runtimes(arguments.bundle, images)
