"""Switches off every outside call that Flower, Ray, ONNX Runtime and the model hub make by default."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedrobust.compat.names import replace_name

# Despite its name this keeps Ray on loopback on Linux too; without it Ray finds its own address by aiming a
# socket at a public DNS server.
_RAY_CLUSTER = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_RAY_CONSTANTS = "ray._private.ray_constants"
VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    _RAY_CLUSTER: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
READ_AT_IMPORT = {
    "flwr.supercore.telemetry:FLWR_TELEMETRY_ENABLED": "0",
    f"{_RAY_CONSTANTS}:ENABLE_RAY_CLUSTER": False,
    "huggingface_hub.constants:HF_HUB_DISABLE_TELEMETRY": True,
}


def switch_off() -> None:
    """For this process and those that it starts, whether or not the libraries are imported already."""
    os.environ.update(VARIABLES)
    for name, value in READ_AT_IMPORT.items():
        if name.partition(":")[0] in sys.modules:
            replace_name(name, value)


@contextmanager
def switched_off() -> Iterator[None]:
    """Afterwards the calling program's own Ray can join a cluster again, if it could before."""
    could = os.environ.get(_RAY_CLUSTER, "1").lower() in ("1", "true")
    could = getattr(sys.modules.get(_RAY_CONSTANTS), "ENABLE_RAY_CLUSTER", could)
    switch_off()
    try:
        yield
    finally:
        if _RAY_CONSTANTS in sys.modules:
            replace_name(f"{_RAY_CONSTANTS}:ENABLE_RAY_CLUSTER", could)
