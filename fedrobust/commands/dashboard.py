"""Browse runs, studies and audits, and try shifts on a model live. It listens on this machine only."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fedrobust.commands import user_path
from fedrobust.commands.auditing import MODULES
from fedrobust.core.errors import require, require_extra


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="*", type=user_path, metavar="FOLDER", help="to search; default: the working folder"
    )
    parser.add_argument("--data_root", type=user_path, help="the detectors' images; default: those of each one's run")
    parser.add_argument("--port", type=int, default=8501, help="default: 8501")


def run(arguments: Namespace) -> None:
    require_extra("dashboard", "streamlit", *MODULES)
    for folder in filter(None, [*arguments.folders, arguments.data_root]):
        require(folder.is_dir(), f"{folder}: is not a folder")
    require(0 < arguments.port < 2**16, "--port: must be from 1 to 65535")

    from fedrobust.compat.streamlit_server import serve

    script = Path(__file__).parents[1] / "dashboard/script/main.py"
    folders = arguments.folders or [Path()]
    serve(script, [str(arguments.data_root or ""), *map(str, folders)], arguments.port)
