"""Starts Streamlit on loopback, with nothing that calls out."""

import sys
from pathlib import Path
from unittest import mock

from streamlit.web import bootstrap

import fedrobust.offline  # noqa: F401

_OPTIONS = {
    "server.address": "127.0.0.1",
    "server.headless": True,
    "server.fileWatcherType": "none",
    "server.maxUploadSize": 100,
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
    "client.showErrorDetails": "none",
    "client.showErrorLinks": False,
    "global.developmentMode": False,
    "runner.magicEnabled": False,
    "runner.fastReruns": False,  # or two runs would share one torch module at a time
    "theme.primaryColor": "#0072B2",
}


def serve(folders: list[Path], data_root: Path | None, port: int) -> None:
    options = {key.replace(".", "_"): value for key, value in (_OPTIONS | {"server.port": port}).items()}
    bootstrap.load_config_options(options)
    sys.path.append("")
    # No option stops Streamlit from looking up this machine's addresses when a page of another origin connects.
    with mock.patch.multiple("streamlit.net_util", get_external_ip=lambda: None, get_internal_ip=lambda: None):
        script = Path(__file__).parent / "script" / "main.py"
        bootstrap.run(str(script), False, [str(data_root or ""), *map(str, folders)], options)
