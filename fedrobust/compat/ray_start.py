"""Starts and stops Ray with no outside call."""

import gc
from typing import Any

import ray

from fedrobust.compat.names import replaced

API_SERVER = "ray._private.node:Node.start_api_server"
TRACE_ON_SIGTERM = "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER"
CLUSTER = "ray._private.ray_constants:ENABLE_RAY_CLUSTER"


def start(**options: Any) -> None:
    """A new Ray on loopback, with no API server.

    That server probes three cloud-metadata addresses even with usage statistics and the dashboard off, and no
    setting stops it. "local" ignores an inherited RAY_ADDRESS, and declaring no TPUs stops another such query.
    """
    with replaced(API_SERVER, lambda *_, **__: None), replaced(TRACE_ON_SIGTERM, True), replaced(CLUSTER, False):
        ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, **options)


def attach(address: str, **options: Any) -> None:
    """Only a driver that joins other machines may look up its own address, and it does so towards the cluster."""
    with replaced(TRACE_ON_SIGTERM, True), replaced(CLUSTER, not address.startswith(("127.", "localhost"))):
        ray.init(address=address, **options)


def stop_workers() -> None:
    """Flower would wait for ever for a site that never answered, and gives no handle on its workers."""
    for handle in [thing for thing in gc.get_objects() if type(thing) is ray.actor.ActorHandle]:
        if ray.is_initialized():  # or this would start a Ray with all its defaults
            ray.kill(handle)
