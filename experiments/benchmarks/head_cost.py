"""What the trained head adds to the CPU time of `fedrobust elpv`, and to the time of a frame, against lessons alone."""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from measuring import seconds, use_cores

DETECTORS = ("lessons", "head")
FRAMES = 100


def cpu_seconds(command: list[str]) -> float:
    """The CPU time of a command and all that it starts. It is sampled, as nobody waits for Ray's workers."""
    by_process = {}
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            for each in (process, *process.children(recursive=True)):
                times = each.cpu_times()
                by_process[each.pid] = times.user + times.system
        time.sleep(0.5)
    if process.returncode:
        raise SystemExit(f"{command} ended with exit code {process.returncode}")
    return sum(by_process.values())


def run_seconds(detector: str, out: Path) -> float:
    command = [sys.executable, "-m", "fedrobust", "elpv", "--output_dir", str(out / detector)]
    return cpu_seconds([*command, "--set", f"model.detector={detector}"])


def frame_seconds(out: Path) -> dict[str, float]:
    """The median time of a frame from its file, on one core. The two models take turns."""
    use_cores(1)
    import fedrobust

    models = {name: fedrobust.load_model(min((out / name / "default" / "sites").iterdir())) for name in DETECTORS}
    times = defaultdict(list)
    for frame in sorted((out / "head" / "plants").rglob("*.png"))[:FRAMES]:
        for name, model in models.items():
            times[name].append(seconds(partial(model.predict, frame)))
    return {name: statistics.median(found) for name, found in times.items()}


def show(what: str, found: dict[str, float]) -> None:
    ratio = found["head"] / found["lessons"]
    print(f"{what}: {found['lessons']:.4g} s with lessons, {found['head']:.4g} s with the head; ratio {ratio:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, required=True, help="a new folder, which keeps both runs")
    output_dir = parser.parse_args().output_dir
    show("CPU time of the run", {name: run_seconds(name, output_dir) for name in DETECTORS})
    show("a frame", frame_seconds(output_dir))
