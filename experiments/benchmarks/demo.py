"""The demo's time, and the peak memory of all its processes together (proportional set size; Linux).

python experiments/benchmarks/demo.py
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "fedrobust.simulate",
            "--config",
            "demo",
            "--output_dir",
            folder,
            *sys.argv[1:],
        ]
        start, peak, process = time.perf_counter(), 0, psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
            time.sleep(1)
    print(f"exit code {process.returncode}, {time.perf_counter() - start:.0f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
