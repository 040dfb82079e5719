"""Runs Flower's simulation on a Ray that is started for it, or joined."""

import logging
import math
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedrobust.compat import flower, offline, ray_start
from fedrobust.config.keys import Training
from fedrobust.core.devices import pick_device
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.host import loggers_kept, signals_kept
from fedrobust.core.parallel import cores
from fedrobust.core.progress import Cancelled, cancelled, log
from fedrobust.transport.grid import WatchedGrid, convene

_CONNECT_SECONDS = 10


def _failure(what: str, cause: BaseException) -> FedRobustError:
    first_line = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return FedRobustError(f"Ray could not {what}; with training.ray_workers: 0 the sites work without it: {first_line}")


def _import_backbones() -> None:
    import timm  # noqa: F401


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def _start(workers: int, device: str, options: dict[str, Any]) -> dict[str, float]:
    threads = max(1, cores() // workers)
    gpus = min(workers, _gpu_count()) if device == "cuda" else 0
    os.environ.setdefault("RAY_worker_niceness", "0")
    log.info("Ray is starting, with %d worker%s", workers, "s" if workers > 1 else "")
    try:
        ray_start.start(num_cpus=threads * workers, num_gpus=gpus, **options)
    except Exception as error:  # which is the class that Ray raises when a busy machine makes it time out
        raise _failure("start", error) from error
    return {"num_cpus": threads, "num_gpus": gpu_share(gpus, workers)}


def _attach(address: str, workers: int | None, device: str, options: dict[str, Any]) -> dict[str, float]:
    host, _, port = address.rpartition(":")
    try:  # Ray itself would go on trying for minutes
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise FedRobustError(f"training.ray_address: no Ray answers at {address!r} (host:port): {error}") from error
    ray_start.attach(address, **options)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    cpus, gpus = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
    require(cpus and (gpus or device == "cpu"), f"training.ray_address: the cluster has no {device} to work on")
    threads = min(max(1, cpus // (workers or cpus)), *(node["CPU"] for node in nodes))
    return {"num_cpus": threads, "num_gpus": gpu_share(gpus, workers or cpus) if device == "cuda" else 0}


def gpu_share(gpus: int, workers: int) -> float:
    """The fraction of a GPU that a worker claims, so that all of them fit."""
    return gpus and (1000 // math.ceil(workers / gpus)) / 1000


@contextmanager
def _ray(training: Training, workers: int, scratch: Path, verbose: bool, preload: bool) -> Iterator[dict[str, float]]:
    """A started or joined Ray. Yields what one worker takes of it."""
    device = pick_device(training.device)
    environment: dict[str, Any] = {"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)} | offline.VARIABLES}
    options = {
        "log_to_driver": verbose,
        "logging_level": logging.INFO if verbose else logging.CRITICAL,
        "runtime_env": environment | ({"worker_process_setup_hook": _import_backbones} if preload else {}),
    }
    os.environ["FLWR_HOME"] = str(scratch / "flwr")
    try:
        with loggers_kept("ray"), warnings.catch_warnings():
            if not verbose:
                warnings.filterwarnings("ignore", module="ray")
            if training.ray_address:
                yield _attach(training.ray_address, training.ray_workers, device, options)
            else:
                yield _start(workers, device, options)
    finally:
        ray.shutdown()


def run_on_ray(
    client: ClientApp,
    sites: int,
    workers: int,
    training: Training,
    scratch: Path,
    work: Callable[[WatchedGrid], None],
    verbose: bool,
    preload: bool,
) -> None:
    server = ServerApp()
    running = threading.Lock()

    @server.main()
    def main(flowers: Any, _: Any) -> None:
        with running:
            grid = convene(flowers, sites)
            try:
                work(grid)
            finally:
                if grid.unanswered:
                    ray_start.stop_workers()

    try:
        with signals_kept() as signals, _ray(training, workers, scratch, verbose, preload) as resources:
            for number in signals:  # an exception in Flower's main thread would leave its other threads waiting
                signal.signal(number, lambda *_: cancelled.set())
            flower.simulate_on_ray(server, client, sites, resources)
    except Cancelled:
        raise KeyboardInterrupt from None
    except RuntimeError as error:
        if not error.__cause__:  # not Flower's wrapping of a failed start
            raise
        raise _failure("run the simulation", error.__cause__.__cause__ or error) from error
    finally:
        cancelled.set()  # or after a failed start the ServerApp would go on waiting for its nodes
        with running:
            cancelled.clear()
