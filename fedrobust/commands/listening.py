"""The HTTP side of `serve` and `watch`: who may call it, and the station's screen."""

import socket
import ssl
from argparse import ArgumentParser, Namespace
from datetime import time
from typing import TYPE_CHECKING

from fedrobust.commands import user_path
from fedrobust.commands.inspecting import model_folders, read_secret
from fedrobust.core.errors import FedRobustError, require, require_extra
from fedrobust.core.sockets import is_loopback

if TYPE_CHECKING:
    from uvicorn import Server

    from fedrobust.line.http_guards import Limits
    from fedrobust.line.line import Line

_SHORTEST_TOKEN = 16


def clock_time(text: str) -> time:
    return time.fromisoformat(text.zfill(5)).replace(tzinfo=None)


def add_listening_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs --token_file")
    parser.add_argument(
        "--token_file", type=user_path, help="holds the token that programs send and people sign in with"
    )
    parser.add_argument("--tls", type=user_path, nargs=2, metavar=("CERTIFICATE", "KEY"), help="PEM files, for HTTPS")
    parser.add_argument(
        "--shifts",
        nargs="+",
        type=clock_time,
        default=[time(6), time(14), time(22)],
        metavar="HH:MM",
        help="when each shift starts; default: 06:00 14:00 22:00",
    )
    parser.add_argument("--samples", type=user_path, help="OK and NG folders, by which the screen tries a new model")


def _check_tls(certificate: str, key: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise FedRobustError(f"--tls: {certificate} and {key} are no PEM certificate with its key: {error}") from error


def checked_token(arguments: Namespace) -> str | None:
    """The token, if there is one, once all flags for listening have been checked."""
    from fedrobust.core.progress import log

    require_extra("serve", "fastapi", "prometheus_client", "python_multipart", "uvicorn")
    host = arguments.host
    token = read_secret(arguments.token_file) if arguments.token_file else None
    require(
        token is None or (len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()),
        f"{arguments.token_file}: must hold one line of at least {_SHORTEST_TOKEN} ASCII characters",
    )
    require(token or is_loopback(host), f"--host: other machines can reach {host}, so it needs --token_file")
    require(0 <= arguments.port < 2**16, "--port: must be from 0 to 65535")
    require(not arguments.samples or arguments.samples.is_dir(), f"--samples: {arguments.samples} is not a folder")
    if arguments.tls:
        _check_tls(*arguments.tls)
    elif not is_loopback(host):
        log.warning("without --tls, the token and the images cross the network unencrypted")
    return token


def server_of(line: "Line", limits: "Limits", arguments: Namespace, decides: bool) -> "Server":
    from fedrobust.compat.http_server import limited_server
    from fedrobust.line.http_api import make_app
    from fedrobust.station.jobs import Jobs
    from fedrobust.station.routes import add_station

    app = make_app(line, limits, decides)
    backbone_flags = [
        f"--device={arguments.device}",
        *([f"--weights={arguments.weights}"] if arguments.weights else []),
    ]
    jobs = Jobs(model_folders(arguments), arguments.output_dir, arguments.samples, backbone_flags)
    add_station(app, line, jobs, limits.token, arguments.shifts)
    certificate, key = arguments.tls or (None, None)
    return limited_server(app, log_level="warning", ssl_certfile=certificate, ssl_keyfile=key)


def address_of(listener: socket.socket, arguments: Namespace) -> str:
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    return f"{'https' if arguments.tls else 'http'}://{host}:{listener.getsockname()[1]}"


def models_of(line: "Line") -> str:
    versions = {product: inspector.model.current.version for product, inspector in line.inspectors.items()}
    return ", ".join(
        f"model {version}" + (f" for {product}" if product else "") for product, version in versions.items()
    )
