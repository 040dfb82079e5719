"""Gives the calling program's settings back, after libraries that change them."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loggers_kept(*names: str) -> Iterator[None]:
    before = [(logger, logger.level, logger.propagate, [*logger.handlers]) for logger in map(logging.getLogger, names)]
    try:
        yield
    finally:
        for logger, level, propagate, handlers in before:
            logger.setLevel(level)
            logger.propagate = propagate
            logger.handlers = handlers


@contextmanager
def signals_kept() -> Iterator[dict[int, object]]:
    """Yields the signals that end a run, or none in a thread that may not handle them."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {int(number): signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
    try:
        yield dict(before)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def settings_kept() -> Iterator[None]:
    environment = dict(os.environ)
    hook = sys.excepthook
    path = [*sys.path]
    tracing = faulthandler.is_enabled()
    try:
        with loggers_kept("root"), signals_kept(), warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        sys.excepthook = hook
        sys.path[:] = path
        if not tracing:
            faulthandler.disable()
