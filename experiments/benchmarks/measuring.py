"""What the benchmarks share: timing, and the peak memory of all of a command's processes together (Linux)."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil


def use_cores(count: int) -> None:
    """Keep this process and all that it starts to the last `count` cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-count:])
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(count)))


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def measure(command: Sequence[object]) -> dict[str, float]:
    """Seconds, and gigabytes of proportional set size, sampled every second."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
        with suppress(psutil.TimeoutExpired):
            process.wait(1)
    if process.returncode:
        raise SystemExit(f"{command[0]} ended with exit code {process.returncode}")
    return {"seconds": time.perf_counter() - start, "gigabytes": peak / 1e9}


def simulate(config: object, settings: Mapping[str, object], out: Path | None = None) -> dict[str, float]:
    """`measure` of the whole command, with the federated model's image AUROC and AUC-sPRO@0.3."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--set={key}={value}" for key, value in {**settings, "output.dir": out or scratch}.items()]
        found = measure([sys.executable, "-m", "fedrobust.simulate", "--config", config, *flags])
        (category,) = json.loads(Path(out or scratch, "summary.json").read_text())["categories"].values()
    return found | {"auroc": category["federated"]["image_auroc"], "spro": category["federated"]["auc_spro"]["0.3"]}


def show(name: str, found: dict[str, float]) -> dict[str, float]:
    print(name + ": {seconds:.1f} s, {gigabytes:.2f} GB, AUROC {auroc:.3f}, AUC-sPRO@0.3 {spro:.3f}".format(**found))
    return found
