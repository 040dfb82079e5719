"""Starts and stops Flower's simulation on a local Ray. The only caller of `run_simulation`."""

import gc
import logging
import os
import signal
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
from fedrobust.errors import FedRobustError
from fedrobust.features.embedder import pick_device
from fedrobust.progress import Cancelled, cancelled
from fedrobust.strategies.app import Federation, server_app

_MOST_WORKERS = 8  # each holds its own copy of torch and the backbone


def worker_count(training: Training, sites: int) -> int:
    return min(training.ray_workers or min(cores(), _MOST_WORKERS), sites)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _ray(training: Training, sites: int, scratch: Path, verbose: bool) -> Iterator[dict[str, float]]:
    """A started Ray. Yields what one worker takes of it."""
    workers = worker_count(training, sites)
    threads, gpus = max(1, cores() // workers), int(pick_device(training.device) == "cuda")
    os.environ.setdefault("RAY_worker_niceness", "0")
    no_trace_on_sigterm = mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
    try:
        with offline.local_ray(scratch), no_trace_on_sigterm, warnings.catch_warnings():
            if not verbose:
                warnings.filterwarnings("ignore", module="ray")
            ray.init(
                **offline.RAY_INIT_ARGS,
                num_cpus=threads * workers,
                num_gpus=gpus,
                log_to_driver=verbose,
                logging_level=logging.INFO if verbose else logging.CRITICAL,
                runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)}},
            )
            yield {"num_cpus": threads, "num_gpus": gpus * (1000 // workers) / 1000}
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


def run_federation(
    sites: int, training: Training, scratch: Path, work: Callable[[Federation], None], verbose: bool = False
) -> None:
    """Run `work` in a ServerApp, beside `sites` nodes that find their settings in `scratch`."""
    logging.getLogger("flwr").setLevel(logging.INFO if verbose else logging.CRITICAL)

    def work_and_release(federation: Federation) -> None:
        try:
            work(federation)
        finally:
            if federation.grid.unanswered:
                _stop_workers()

    cancelled.clear()
    try:
        with _ray(training, sites, scratch, verbose) as resources, _signals_cancel():
            backend: Any = {"client_resources": resources}
            run_simulation(server_app(sites, work_and_release), client_app(scratch), sites, backend_config=backend)
    except Cancelled:
        cancelled.clear()
        raise KeyboardInterrupt from None
    except RuntimeError as error:
        if not error.__cause__:  # not Flower's wrapping of a failed start
            raise
        cancelled.set()  # or the ServerApp would go on waiting for its nodes
        raise FedRobustError(f"Ray could not run the simulation: {error.__cause__.__cause__ or error}") from error
    cancelled.clear()
