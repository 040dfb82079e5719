"""Starts and stops Flower's simulation on Ray. The only caller of `run_simulation`."""

import gc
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
from unittest import mock

from fedrobust import offline

# isort: split
import ray
from flwr.simulation import run_simulation

from fedrobust.clients.app import client_app
from fedrobust.config import Training
from fedrobust.devices import pick_device
from fedrobust.errors import FedRobustError, require
from fedrobust.parallel import cores
from fedrobust.progress import Cancelled, cancelled
from fedrobust.strategies.app import Federation, server_app

_CONNECT_SECONDS = 10


def _start(workers: int, device: str, options: dict[str, Any]) -> dict[str, float]:
    import torch

    threads, gpus = max(1, cores() // workers), min(workers, torch.cuda.device_count()) if device == "cuda" else 0
    os.environ.setdefault("RAY_worker_niceness", "0")
    ray.init(**offline.RAY_INIT_ARGS, num_cpus=threads * workers, num_gpus=gpus, **options)
    return {"num_cpus": threads, "num_gpus": gpu_share(gpus, workers)}


def _attach(address: str, workers: int | None, device: str, options: dict[str, Any]) -> dict[str, float]:
    host, _, port = address.rpartition(":")
    try:  # Ray itself would go on trying for minutes
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise FedRobustError(f"training.ray_address: no Ray answers at {address!r} (host:port): {error}") from error
    # Only a driver that joins other machines may look up its own address, and it does so towards the cluster.
    with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", not host.startswith(("127.", "localhost"))):
        ray.init(address=address, **options)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    cpus, gpus = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
    require(cpus and (gpus or device == "cpu"), f"training.ray_address: the cluster has no {device} to work on")
    threads = min(max(1, cpus // (workers or cpus)), *(node["CPU"] for node in nodes))
    return {"num_cpus": threads, "num_gpus": gpu_share(gpus, workers or cpus) if device == "cuda" else 0}


def gpu_share(gpus: int, workers: int) -> float:
    """The fraction of a GPU that a worker claims, so that all of them fit."""
    return gpus and (1000 // math.ceil(workers / gpus)) / 1000


@contextmanager
def _ray(training: Training, workers: int, scratch: Path, verbose: bool) -> Iterator[dict[str, float]]:
    """A started or joined Ray. Yields what one worker takes of it."""
    device = pick_device(training.device)
    options = {
        "log_to_driver": verbose,
        "logging_level": logging.INFO if verbose else logging.CRITICAL,
        "runtime_env": {"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)} | offline.VARIABLES},
    }
    no_trace_on_sigterm = mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
    try:
        with offline.local_ray(scratch), no_trace_on_sigterm, warnings.catch_warnings():
            if not verbose:
                warnings.filterwarnings("ignore", module="ray")
            if training.ray_address:
                yield _attach(training.ray_address, training.ray_workers, device, options)
            else:
                yield _start(workers, device, options)
    finally:
        ray.shutdown()


@contextmanager
def _signals_cancel() -> Iterator[None]:
    """An exception in Flower's main thread leaves its other threads waiting, so a signal only sets a flag."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = [signal.signal(number, lambda *_: cancelled.set()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def _stop_workers() -> None:
    """Flower would wait for ever for a site that never answered, and gives no handle on its workers."""
    for handle in [thing for thing in gc.get_objects() if type(thing) is ray.actor.ActorHandle]:
        ray.kill(handle)


def run_on_ray(
    sites: int, workers: int, training: Training, scratch: Path, work: Callable[[Federation], None], verbose: bool
) -> None:
    def work_and_release(federation: Federation) -> None:
        try:
            work(federation)
        finally:
            if federation.grid.unanswered:
                _stop_workers()

    cancelled.clear()
    try:
        with _ray(training, workers, scratch, verbose) as resources, _signals_cancel():
            backend: Any = {"client_resources": resources}
            run_simulation(
                server_app(sites, work_and_release), client_app(lambda _: scratch), sites, backend_config=backend
            )
    except Cancelled:
        cancelled.clear()
        raise KeyboardInterrupt from None
    except RuntimeError as error:
        if not error.__cause__:  # not Flower's wrapping of a failed start
            raise
        cancelled.set()  # or the ServerApp would go on waiting for its nodes
        raise FedRobustError(f"Ray could not run the simulation: {error.__cause__.__cause__ or error}") from error
    cancelled.clear()
