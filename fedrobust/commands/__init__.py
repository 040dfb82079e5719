"""One module for each command and script, with `add_arguments(parser)` and `run(arguments)`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedrobust.detector.detector import Detector


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def add_output_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", required=True, type=user_path)
    parser.add_argument("--overwrite", action="store_true", help="replace finished work in the output folder")


def add_set_argument(parser: ArgumentParser, example: str) -> None:
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=f"such as {example}")


def add_device_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")


def add_labelled_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, type=user_path, help="class folders, or an .npz of images and labels")
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="that images are resized to")


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, type=user_path, help="RUN/CATEGORY, or RUN/CATEGORY/sites/NAME")
    parser.add_argument("--weights", type=user_path, help="the backbone's safetensors file, for use offline")
    add_device_argument(parser)


def add_record_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", required=True, type=user_path, help="the folder of the line's record")


def add_actions(parser: ArgumentParser, actions: Mapping[str, Callable[..., None]], whose: str) -> list[ArgumentParser]:
    """Each is described by its docstring, and takes a folder."""
    chosen = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    parsers = [chosen.add_parser(name, help=each.__doc__, description=each.__doc__) for name, each in actions.items()]
    for each in parsers:
        each.add_argument("folder", type=user_path, metavar="FOLDER", help=f"where {whose} state is kept")
    return parsers


def open_model(arguments: Namespace, check_threshold: bool = True) -> "Detector":
    """The model, with its notes shown, its backbone loaded, and its threshold checked against this machine."""
    from dataclasses import replace

    from fedrobust.core.progress import log
    from fedrobust.detector.loading import load_model

    model = load_model(arguments.model, weights=arguments.weights, device=arguments.device)
    for note in filter(None, [*model.notes, model.threshold_note]):
        log.warning("%s: %s", arguments.model, note)
    model = model if check_threshold else replace(model, probe_scores=[])
    model.warm_up()
    return model
