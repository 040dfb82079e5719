"""The one exception that users are meant to see, and the messages that many places share."""

import importlib.util
from collections.abc import Iterable
from difflib import get_close_matches


class FedRobustError(ValueError):
    """Bad input, or a run that cannot go on. The message names the file or key and the cause."""


class DamagedFile(FedRobustError):
    """What stands beside it may still be of use."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise FedRobustError(message)


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = get_close_matches(str(name), choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {what} {name!r}{hint}; valid choices: {', '.join(choices) or 'none'}"


def require_extra(extra: str, *modules: str) -> None:
    """Stop unless these modules are installed. With no `extra`, they are part of every full install."""
    missing = ", ".join(name for name in modules if not importlib.util.find_spec(name))
    target = f".[{extra}]" if extra else "."
    require(not missing, f'this needs {missing}; in the fedrobust checkout, run: pip install "{target}"')
