"""Starts a simulated federation: on Ray, or in this process where Ray would only cost time."""

import ctypes
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, RecordDict
from threadpoolctl import threadpool_limits

from fedrobust.clients.app import client_app, site_number
from fedrobust.compat.flower import LocalGrid
from fedrobust.config.keys import Training
from fedrobust.core.errors import require
from fedrobust.core.host import loggers_kept
from fedrobust.core.parallel import cores, threads
from fedrobust.core.progress import log
from fedrobust.federation.opening import open_site
from fedrobust.federation.site import Site
from fedrobust.simulation import attacker
from fedrobust.transport.grid import WatchedGrid, convene
from fedrobust.transport.protocol import CONFIG, JOB, PREPARE, SITE
from fedrobust.updates.messages import Request, Update

_MOST_WORKERS = 8  # each holds its own copy of torch and the backbone


def worker_count(training: Training, sites: int) -> int:
    """0 for none: the sites then work in this process."""
    if training.ray_workers is None:
        return min(cores(), _MOST_WORKERS, sites) if sites > 1 else 0
    return min(training.ray_workers, sites)


def simulated_sites(scratch: Path, around: Callable[[], AbstractContextManager[object]] = nullcontext) -> Any:
    """The ClientApp of sites that have joined runs in `scratch`. Each does its work inside `around`."""

    def site_in(context: Context, job: str) -> Site:
        return open_site(scratch, job, site_number(context))

    def answer(site: Site, request: Request) -> Update:
        with around():
            return attacker.answer(site, request)

    app = client_app(site_in, answer)

    @app.query(PREPARE)
    def prepare(message: Message, context: Context) -> Message:
        with around():
            site_in(context, str(message.content[CONFIG][JOB])).prepare()
        return Message(RecordDict(), reply_to=message)

    return app


@cache
def _keep_to_the_workers_threads() -> None:
    """NumPy and torch are imported before Ray says how many cores a worker has, so they would take all of them."""
    threadpool_limits(threads())
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(threads())


@contextmanager
def _in_a_worker() -> Iterator[None]:
    _keep_to_the_workers_threads()
    yield
    # glibc keeps what a backbone has freed, which for large images is half a gigabyte in every idle worker.
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def run_federation(
    sites: int,
    training: Training,
    scratch: Path,
    work: Callable[[WatchedGrid], None],
    verbose: bool = False,
    preload: bool = False,
) -> None:
    """Run `work` beside that many nodes. It may run any number of experiments, which then share one start of Ray.

    With `preload`, workers import torch as they start, and so while this process does.
    """
    workers = worker_count(training, sites)
    if (workers or training.ray_address) and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        require(not training.ray_address, "training.ray_address: this program uses a Ray already; call ray.shutdown()")
        log.warning("this program uses a Ray already, which Flower would shut down, so the sites work in this process")
        workers = 0
    with loggers_kept("flwr"):
        logging.getLogger("flwr").setLevel(logging.INFO if verbose else logging.CRITICAL)
        if workers or training.ray_address:
            from fedrobust.simulation.cluster import run_on_ray

            run_on_ray(
                simulated_sites(scratch, _in_a_worker), sites, workers, training, scratch, work, verbose, preload
            )
        else:
            contexts = (Context(1, 2 + n, {SITE: n}, RecordDict(), {}) for n in range(sites))
            grid: Any = LocalGrid(simulated_sites(scratch), contexts)
            work(convene(grid, sites))
