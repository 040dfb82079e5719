"""Score a camera's folder as files arrive. Each decision is printed as: number, decision, score, file."""

import sys
from argparse import ArgumentParser, Namespace

from fedrobust.commands import user_path
from fedrobust.commands.inspecting import add_line_arguments, inspector
from fedrobust.core.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="FOLDER")
    add_line_arguments(parser)
    parser.add_argument("--settle", type=float, default=1.0, help="seconds that a file must rest first; default: 1")
    parser.add_argument(
        "--patience", type=float, default=30.0, help="seconds after which a broken file is an error; default: 30"
    )
    parser.add_argument("--once", action="store_true", help="end when no file is left to score")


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
    errors = 0
    with inspector(arguments) as line:
        log.info("watching %s with model %s; the record is %s", folder, line.model.current.version, line.record.path)
        for found in Watcher(folder, line, arguments.settle, arguments.patience).decisions(arguments.once):
            decision = found.decision
            if decision.error:
                errors += 1
                log.warning("%s", decision.error)
            name = " ".join(decision.source.splitlines())
            say(f"{shown(found.number, 'd')} {decision.decision} {shown(decision.score, '.4g')} {name}")
            sys.stdout.flush()
    require(not errors, f"{errors} of the files gave an error, as named above")
