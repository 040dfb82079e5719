"""Progress of long stages: a bar on a terminal, plain lines in a file."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

log = logging.getLogger("fedrobust")

# Work runs in the ServerApp's thread, which Ctrl-C does not reach: every step of a stage checks this.
cancelled = threading.Event()
_nesting = threading.local()
_SECONDS_BETWEEN_LINES = 10

Advance = Callable[[int], None]


class Cancelled(Exception):
    """The run was interrupted from another thread."""


@cache
def _console() -> "Console":
    """Made only once something is shown, so that the maths can run where rich is not installed."""
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def check_cancelled(_steps: int = 0) -> None:
    if cancelled.is_set():
        raise Cancelled


@contextmanager
def stage(title: str, total: int) -> Iterator[Advance]:
    """Yield a function to call with the number of steps just done. Inner stages stay silent."""
    if getattr(_nesting, "inside", False) or not log.isEnabledFor(logging.INFO):
        yield check_cancelled
        return
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    terminal = _console().is_terminal
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=_console(), transient=True)
    task = bar.add_task(escape(title), total=total)
    started = time.monotonic()
    last_line = started
    done = 0

    def advance(steps: int) -> None:
        nonlocal done, last_line
        check_cancelled()
        done += steps
        bar.advance(task, steps)
        now = time.monotonic()
        if not terminal and now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            left = timedelta(seconds=round((now - started) * (total - done) / max(done, 1)))
            log.info("%s: %d/%d%s", title, done, total, f", about {left} left" if done else "")

    _nesting.inside = True
    if terminal:
        bar.start()
    else:
        log.info("%s: started", title)
    try:
        yield advance
    finally:
        _nesting.inside = False
        if terminal:
            bar.stop()
    log.info("%s: done in %.1f s", title, time.monotonic() - started)


@contextmanager
def silently() -> Iterator[None]:
    """No stage or warning from this thread is shown. A study keeps them in its cells' records."""
    before = getattr(_nesting, "inside", False), getattr(_nesting, "silent", False)
    _nesting.inside = _nesting.silent = True
    try:
        yield
    finally:
        _nesting.inside, _nesting.silent = before


log.addFilter(lambda record: record.levelno != logging.WARNING or not getattr(_nesting, "silent", False))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        _console().print(prefix + record.getMessage())


def show_progress() -> None:
    """Send progress and warnings to standard error, as the commands do."""
    log.handlers = [_ConsoleHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
