"""`fedrobust serve` beside scoring in process: latency from one caller, and a load from eight."""

import argparse
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

import fedrobust
from fedrobust.data.files import images_below
from fedrobust.line.record import Record


@contextmanager
def served(model: Path, folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--model", model, "--output_dir", folder, "--port", str(port)]
    with subprocess.Popen([sys.executable, "-m", "fedrobust", "serve", *flags]) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/predict", psutil.Process(server.pid)
        finally:
            server.terminate()


def latency(url: str, model: fedrobust.Detector, paths: list[Path], count: int) -> None:
    """Each frame goes both ways in turn, from its file."""
    seconds, differences = [], []
    with httpx.Client(trust_env=False) as client:
        for at in range(count + 5):
            path, start = paths[at % len(paths)], time.perf_counter()
            ours, middle = model.predict(path).score, time.perf_counter()
            theirs = client.post(url, content=path.read_bytes()).json()["score"]
            seconds.append((middle - start, time.perf_counter() - middle))
            differences.append(abs(theirs - ours))
    for name, share in (("median", 0.5), ("99th percentile", 0.99)):
        inside, outside = 1000 * np.quantile(seconds[5:], share, 0)
        print(f"{name}: {inside:.1f} ms in process, {outside:.1f} ms over HTTP, {outside / inside:.3f} times")
    print(f"largest difference of a score: {max(differences):g}")


def load(url: str, server: psutil.Process, folder: Path, paths: list[Path], count: int) -> None:
    frames, own, memory = [path.read_bytes() for path in paths], threading.local(), {}

    def call(at: int) -> int | None:
        own.client = getattr(own, "client", None) or httpx.Client(trust_env=False, timeout=60)
        reply = own.client.post(url, content=frames[at % len(frames)], params={"source": at})
        if (at + 1) % (count // 10) == 0:
            memory[at + 1] = round(server.memory_info().rss / 1e6)
        return reply.json()["id"] if reply.status_code == 200 else None

    with ThreadPoolExecutor(8) as callers, closing(Record(folder)) as record:
        numbers = list(callers.map(call, range(count)))
        right = sum(bool(number) and record.get(number)["source"] == str(at) for at, number in enumerate(numbers))
    print(f"{right} of {count} requests were answered and are in the record; megabytes by request: {memory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["latency", "load"])
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--requests", type=int, help="default: 300 for latency, 10,000 for load")
    arguments = parser.parse_args()
    images = images_below(arguments.images)
    with tempfile.TemporaryDirectory() as scratch, served(arguments.model, Path(scratch)) as (address, process):
        if arguments.part == "latency":
            latency(address, fedrobust.load_model(arguments.model), images, arguments.requests or 300)
        else:
            load(address, process, Path(scratch), images, arguments.requests or 10_000)
