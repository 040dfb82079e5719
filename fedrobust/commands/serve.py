"""Decide on images over HTTP, record each decision, and show the station's screen. It takes up new models."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands.inspecting import MEGABYTE, add_line_arguments, running_line
from fedrobust.commands.listening import add_listening_arguments, address_of, checked_token, models_of, server_of
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_FRAME_BYTES
from fedrobust.core.sockets import bound


def add_arguments(parser: ArgumentParser) -> None:
    add_line_arguments(parser)
    add_listening_arguments(parser)
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument("--max_megabytes", type=int, default=64, help="of one request; default: 64")
    parser.add_argument("--max_queue", type=int, default=32, help="requests that may wait; default: 32")


def run(arguments: Namespace) -> None:
    token = checked_token(arguments)
    from fedrobust.core.progress import log
    from fedrobust.line.http_guards import Limits

    limits = Limits(token, arguments.max_megabytes * MEGABYTE, arguments.max_queue)
    require(
        0 < limits.most_bytes <= MAX_FRAME_BYTES, f"--max_megabytes: must be from 1 to {MAX_FRAME_BYTES // MEGABYTE}"
    )
    require(limits.most_waiting > 0, "--max_queue: must be 1 or more")
    with bound(arguments.host, arguments.port) as listener, running_line(arguments) as line:
        server = server_of(line, limits, arguments, decides=True)
        listener.listen()
        address = address_of(listener, arguments)
        log.info("serving %s on %s; the record is %s", models_of(line), address, line.record.path)
        log.info("open %s for the station's screen", address)
        server.run([listener])
