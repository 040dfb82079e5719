"""Decide on images over HTTP, and record each decision. A new model in --model is taken up while it runs."""

import ssl
from argparse import ArgumentParser, Namespace

from fedrobust.commands import user_path
from fedrobust.commands.inspecting import MEGABYTE, add_line_arguments, inspector
from fedrobust.core.errors import FedRobustError, require, require_extra
from fedrobust.core.limits import MAX_FRAME_BYTES
from fedrobust.core.sockets import bound, is_loopback

_SHORTEST_TOKEN = 16
_LONGEST_TOKEN = 8192


def add_arguments(parser: ArgumentParser) -> None:
    add_line_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs --token_file")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument("--token_file", type=user_path, help="holds the bearer token that every request must send")
    parser.add_argument("--tls", type=user_path, nargs=2, metavar=("CERTIFICATE", "KEY"), help="PEM files, for HTTPS")
    parser.add_argument("--max_megabytes", type=int, default=64, help="of one request; default: 64")
    parser.add_argument("--max_queue", type=int, default=32, help="requests that may wait; default: 32")


def _token(arguments: Namespace) -> str | None:
    if not arguments.token_file:
        return None
    from fedrobust.core.files import read_limited

    token = read_limited(arguments.token_file, _LONGEST_TOKEN).decode("utf-8-sig", "replace").strip()
    require(
        len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable(),
        f"{arguments.token_file}: must hold one line of at least {_SHORTEST_TOKEN} ASCII characters",
    )
    return token


def _check_tls(certificate: str, key: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise FedRobustError(f"--tls: {certificate} and {key} are no PEM certificate with its key: {error}") from error


def run(arguments: Namespace) -> None:
    require_extra("serve", "fastapi", "prometheus_client", "python_multipart", "uvicorn")
    from fedrobust.compat.http_server import limited_server
    from fedrobust.core.progress import log
    from fedrobust.line.http_api import make_app
    from fedrobust.line.http_guards import Limits

    limits = Limits(_token(arguments), arguments.max_megabytes * MEGABYTE, arguments.max_queue)
    host = arguments.host
    require(limits.token or is_loopback(host), f"--host: other machines can reach {host}, so it needs --token_file")
    require(
        0 < limits.most_bytes <= MAX_FRAME_BYTES, f"--max_megabytes: must be from 1 to {MAX_FRAME_BYTES // MEGABYTE}"
    )
    require(limits.most_waiting > 0, "--max_queue: must be 1 or more")
    require(0 <= arguments.port < 2**16, "--port: must be from 0 to 65535")
    certificate, key = arguments.tls or (None, None)
    if arguments.tls:
        _check_tls(*arguments.tls)
    elif not is_loopback(host):
        log.warning("without --tls, the token and the images cross the network unencrypted")
    with bound(host, arguments.port) as listener, inspector(arguments) as line:
        server = limited_server(make_app(line, limits), log_level="warning", ssl_certfile=certificate, ssl_keyfile=key)
        listener.listen()
        scheme = "https" if key else "http"
        bracketed = f"[{host}]" if ":" in host else host
        address = f"{scheme}://{bracketed}:{listener.getsockname()[1]}"
        log.info("serving model %s on %s; the record is %s", line.model.current.version, address, line.record.path)
        server.run([listener])
