"""Starts Streamlit on loopback, with nothing that calls out."""

import sys
from pathlib import Path
from pkgutil import resolve_name

from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from streamlit.web import bootstrap

from fedrobust.compat.names import replaced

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
# No option stops Streamlit from looking up this machine's addresses when a page of another origin connects.
EXTERNAL_IP = "streamlit.net_util:get_external_ip"
INTERNAL_IP = "streamlit.net_util:get_internal_ip"
MIDDLEWARE = "streamlit.web.server.starlette.starlette_app:create_streamlit_middleware"
_OWN_NAMES = ["127.0.0.1", "localhost"]  # under any other, a web page could reach it through a rebound name


def serve(script: Path, arguments: list[str], port: int) -> None:
    options = {key.replace(".", "_"): value for key, value in (_OPTIONS | {"server.port": port}).items()}
    bootstrap.load_config_options(options)
    sys.path.append("")
    streamlits_own = resolve_name(MIDDLEWARE)
    host_check = Middleware(TrustedHostMiddleware, allowed_hosts=_OWN_NAMES)
    with (
        replaced(EXTERNAL_IP, lambda: None),
        replaced(INTERNAL_IP, lambda: None),
        replaced(MIDDLEWARE, lambda: [host_check, *streamlits_own()]),
    ):
        bootstrap.run(str(script), False, arguments, options)
