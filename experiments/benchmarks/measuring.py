"""What the benchmarks share: a command's time, and the peak memory of all its processes together (Linux)."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil


def use_cores(count: int) -> None:
    """Keep this process and all that it starts to the last `count` cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-count:])
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(count)))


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
