"""Train a federated detector for each category, and compare it with pooling and with going alone."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fedrobust.commands import add_set_argument


def add_run_arguments(parser: ArgumentParser, data_root_required: bool = False, config: str | None = None) -> None:
    about = "a YAML file, or a shipped config such as demo" + (f"; default: {config}" if config else "")
    parser.add_argument("--config", required=not config, default=config, help=about)
    parser.add_argument(
        "--data_root", required=data_root_required, help="a folder of categories or of sites, or one of them"
    )
    parser.add_argument("--categories", nargs="+", metavar="NAME", help="default: all that are found")
    parser.add_argument("--output_dir", help="default: output.dir of the config")
    add_set_argument(parser, "model.backbone=resnet18")
    parser.add_argument("--overwrite", action="store_true", help="replace finished work in the output folder")
    parser.add_argument("--dry_run", action="store_true", help="check config and data, print the plan, and stop")
    parser.add_argument("--verbose", action="store_true", help="show Flower's and Ray's own logs")


def overrides_of(arguments: Namespace) -> dict[str, Any]:
    """Config keys set on the command line."""
    from fedrobust.config.files import parse_overrides, with_flags

    return with_flags(parse_overrides(arguments.set), arguments.output_dir, arguments.data_root, arguments.categories)


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser, config="recommended")


def dry_run(arguments: Namespace, overrides: dict[str, Any]) -> None:
    from fedrobust.config.files import load_config

    config = load_config(arguments.config, overrides)

    from fedrobust.simulation.dry_run import describe_run

    describe_run(config)


def show(summary: dict[str, Any], folder: Path) -> None:
    from fedrobust.results.terminal import print_result

    print_result(summary, folder)


def run(arguments: Namespace) -> None:
    from fedrobust.api import run_simulation

    if arguments.dry_run:
        dry_run(arguments, overrides_of(arguments))
        return
    options = {"overwrite": arguments.overwrite, "verbose": arguments.verbose}
    found = run_simulation(arguments.config, overrides=overrides_of(arguments), **options)
    show(found.summary, found.output_dir)
