"""One module for each command and script, with `add_arguments(parser)` and `run(arguments)`."""

from pathlib import Path


def user_path(text: str) -> Path:
    return Path(text).expanduser()
