"""Starts and stops Flower's simulation on a local Ray. The only caller of `run_simulation`."""

import gc
import logging
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from fedrobust import offline

# isort: split
import ray
from flwr.simulation import run_simulation

from fedrobust.clients import client_app
from fedrobust.config import Training
from fedrobust.errors import FedRobustError
from fedrobust.features.embedder import pick_device
from fedrobust.progress import Cancelled, cancelled
from fedrobust.strategies.app import Federation, server_app

_MOST_WORKERS = 8  # each holds its own copy of torch and the backbone
_SECONDS_TO_WIND_DOWN = 20


def worker_count(training: Training, sites: int) -> int:
    return min(training.ray_workers or min(cores(), _MOST_WORKERS), sites)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _backend(training: Training, sites: int, verbose: bool) -> dict[str, Any]:
    workers = worker_count(training, sites)
    threads, gpus = max(1, cores() // workers), int(pick_device(training.device) == "cuda")
    return {
        "client_resources": {"num_cpus": threads, "num_gpus": gpus * (1000 // workers) / 1000},
        "init_args": offline.RAY_INIT_ARGS
        | {
            "num_cpus": threads * workers,
            "num_gpus": gpus,
            "log_to_driver": verbose,
            "logging_level": logging.INFO if verbose else logging.CRITICAL,
        },
    }


def run_federation(
    sites: int, training: Training, scratch: Path, work: Callable[[Federation], None], verbose: bool = False
) -> None:
    """Run `work` in a ServerApp, beside `sites` nodes that find their settings in `scratch`."""
    logging.getLogger("flwr").setLevel(logging.INFO if verbose else logging.CRITICAL)
    os.environ.setdefault("RAY_worker_niceness", "0")
    failures: list[Exception] = []
    server_threads: list[threading.Thread] = []

    def guarded(federation: Federation) -> None:
        server_threads.append(threading.current_thread())
        try:
            work(federation)
        except Exception as error:
            failures.append(error)
        if federation.grid.unanswered:
            _stop_workers()

    cancelled.clear()
    try:
        no_trace_on_sigterm = mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
        with offline.local_ray(scratch), no_trace_on_sigterm, warnings.catch_warnings():
            if not verbose:
                warnings.filterwarnings("ignore", module="ray")
            backend = _backend(training, sites, verbose)
            run_simulation(server_app(sites, guarded), client_app(scratch), sites, backend_config=backend)
    except RuntimeError as error:
        cause = error.__cause__ and (error.__cause__.__cause__ or error.__cause__)
        raise FedRobustError(f"Ray could not run the simulation: {cause or error}") from error
    finally:
        cancelled.set()
        for thread in server_threads:
            thread.join(_SECONDS_TO_WIND_DOWN)
        if server_threads and not server_threads[0].is_alive():
            cancelled.clear()
    if failures and not isinstance(failures[0], Cancelled):
        raise failures[0]
    if failures:
        raise KeyboardInterrupt


def _stop_workers() -> None:
    """Flower would wait for ever for a site that never answered, and gives no handle on its workers."""
    if ray.is_initialized():
        for handle in [thing for thing in gc.get_objects() if type(thing) is ray.actor.ActorHandle]:
            ray.kill(handle)
