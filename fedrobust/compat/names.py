"""Replaces a name in another library. If the name is gone this raises, so that no guard lapses in silence."""

from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name


def replace_name(name: str, value: object) -> object:
    """Set `module:attribute` or `module:Class.attribute`, and return what it was."""
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    before = resolve_name(name)
    setattr(resolve_name(f"{module}:{owner}"), attribute, value)
    return before


@contextmanager
def replaced(name: str, value: object) -> Iterator[None]:
    before = replace_name(name, value)
    try:
        yield
    finally:
        replace_name(name, before)
