"""Score a camera's folder as files arrive. Each decision is printed as: number, decision, score, file."""

import socket
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from fedrobust.commands import user_path
from fedrobust.commands.inspecting import add_line_arguments, running_line
from fedrobust.commands.listening import add_listening_arguments, address_of, checked_token, models_of, server_of
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_FRAME_BYTES
from fedrobust.core.sockets import bound

if TYPE_CHECKING:
    from fedrobust.line.line import Line

_MOST_WAITING = 8  # marks that are sent over HTTP


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="FOLDER")
    add_line_arguments(parser)
    add_listening_arguments(parser)
    parser.add_argument("--port", type=int, help="show the station's screen on it; default: none")
    parser.add_argument("--settle", type=float, default=1.0, help="seconds that a file must rest first; default: 1")
    parser.add_argument(
        "--patience", type=float, default=30.0, help="seconds after which a broken file is an error; default: 30"
    )
    parser.add_argument("--once", action="store_true", help="end when no file is left to score")


@contextmanager
def _screen(line: "Line", listener: socket.socket, token: str | None, arguments: Namespace) -> Iterator[None]:
    """Another thread serves the station's screen meanwhile."""
    from fedrobust.core.progress import log
    from fedrobust.line.http_guards import Limits

    server = server_of(line, Limits(token, MAX_FRAME_BYTES, _MOST_WAITING), arguments, decides=False)
    listener.listen()
    thread = threading.Thread(target=server.run, args=[[listener]], name="screen")
    thread.start()
    log.info("open %s for the station's screen", address_of(listener, arguments))
    try:
        yield
    finally:
        server.should_exit = server.force_exit = True
        thread.join()


def run(arguments: Namespace) -> None:
    from fedrobust.core.progress import log
    from fedrobust.core.text import say, shown
    from fedrobust.line.watching import Watcher

    folder = arguments.folder
    require(folder.is_dir(), f"{folder}: is not a folder")
    require(not folder.resolve().is_relative_to(arguments.output_dir.resolve() / "kept"), f"{folder}: is the record's")
    require(folder.resolve() != arguments.output_dir.resolve(), "--output_dir: must differ from the watched folder")
    require(
        0 <= arguments.settle < 3600 and 0 <= arguments.patience < 3600, "--settle and --patience: 0 to 3600 seconds"
    )
    has_screen = arguments.port is not None
    token = checked_token(arguments) if has_screen else None
    errors = 0
    with ExitStack() as running:
        listener = running.enter_context(bound(arguments.host, arguments.port)) if has_screen else None
        line = running.enter_context(running_line(arguments))
        log.info("watching %s with %s; the record is %s", folder, models_of(line), line.record.path)
        if listener:
            running.enter_context(_screen(line, listener, token, arguments))
        for found in Watcher(folder, line, arguments.settle, arguments.patience).decisions(arguments.once):
            decision = found.decision
            if decision.error:
                errors += 1
                log.warning("%s", decision.error)
            name = " ".join(decision.source.splitlines())
            say(f"{shown(found.number, 'd')} {decision.decision} {shown(decision.score, '.4g')} {name}")
            sys.stdout.flush()
    require(not errors, f"{errors} of the files gave an error, as named above")
