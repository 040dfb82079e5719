"""Switches off every outside call that Flower, Ray and the model hub make by default.

Flower and Ray read these variables when they are imported, so this module is imported first.
Ray's worker processes inherit them.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    # Despite its name this keeps Ray on loopback on Linux too; without it Ray finds its own
    # address by aiming a socket at a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
os.environ.update(VARIABLES)

# A program that imported Flower or Ray before us has already read the defaults.
for _module, _name, _value in (
    ("flwr.supercore.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
):
    if _module in sys.modules:
        setattr(sys.modules[_module], _name, _value)

# "local" ignores an inherited RAY_ADDRESS; declaring no TPUs stops a metadata query.
RAY_INIT_ARGS: dict[str, Any] = {"address": "local", "include_dashboard": False, "resources": {"TPU": 0}}


@contextmanager
def local_ray(scratch: Path) -> Iterator[None]:
    """Within this block a new Ray starts no API server, and Flower keeps its files in `scratch`.

    That server probes three cloud-metadata addresses even with usage statistics and the dashboard
    off. No setting stops it, hence the private name; if Ray renames it, this raises.
    """
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch.dict(os.environ, FLWR_HOME=str(scratch / "flwr")),
    ):
        yield
