"""The `fedrobust` command. A subcommand's module is imported only when it is chosen."""

import argparse
import atexit
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from fedrobust.core import __version__
from fedrobust.core.errors import FedRobustError

_MEMORY_SETTINGS = "preprocessing.size, aggregation.global_bank_size or the size of the images"
COMMANDS = {
    "simulate": "train a federated detector and compare it with pooling and with going alone",
    "elpv": "try it on real solar cells, laid out as eight plants",
    "predict": "score images with a saved model",
    "calibrate": "set a model's threshold from local samples and costs, or add good images to its bank",
    "serve": "decide on images over HTTP, record each decision, and show the station's screen",
    "watch": "the same for a camera's folder, as files arrive",
    "decisions": "search a line's record, and write what is found as CSV",
    "feedback": "mark decisions right or wrong, learn from the mistakes, or roll back",
    "validate": "try a model on known parts, and write one page for an auditor",
    "export": "bundle a model with its backbone, or write it as ONNX",
    "evaluate": "AUC-sPRO and AUC-ROC of a folder of anomaly maps",
    "study": "run a grid of settings over one start of Ray, resumably",
    "report": "make the HTML report of a run, or of a study with its tables and figures",
    "audit": "attack a detector, a classifier or a config's privacy",
    "dashboard": "browse runs, studies and audits, and try shifts on a model live",
    "train": "train a small classifier to audit",
    "coordinator": "run a real federation: invite sites, start rounds, and see who has which version",
    "site": "join a real federation from a plant, and see what has left it",
    "timeline": "simulate a federation over time, as sites join, learn, leave or turn hostile",
    "deploy": "write a Flower app that runs a config once on real sites",
    "exclude": "take sites out of a finished model",
}


def run_command(name: str, argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Run `fedrobust.commands.<name>`. Bad input ends with one line on standard error, and exit code 1."""
    # NumPy's idle threads spin for 2**28 cycles, on the cores that faiss needs next. It reads this when it is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    from fedrobust.core.devices import memory_for
    from fedrobust.core.folder import as_command
    from fedrobust.core.progress import show_progress

    # Importing torch and Flower makes a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    module = importlib.import_module(f"fedrobust.commands.{name}")
    parser = argparse.ArgumentParser(prog, description=module.__doc__)
    module.add_arguments(parser)
    arguments = parser.parse_args(argv)
    show_progress()
    warnings.filterwarnings("ignore", "Image size")  # Pillow's; our own limit refuses files with a message
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with as_command(name, sys.argv[1:] if argv is None else list(argv)), memory_for(name, _MEMORY_SETTINGS):
            module.run(arguments)
    except FedRobustError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        place = error.filename or getattr(arguments, "output_dir", None)
        sys.exit(f"error: {place}: {error.strerror}" if place and error.strerror else f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("fedrobust", description="Federated PatchCore on Flower and Ray.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    run_command(name, argv[1:], f"fedrobust {name}")
