"""Make a finished model again without some of its sites, from the uploads that its run saved."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import user_path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, type=user_path, help="RUN/CATEGORY")
    parser.add_argument(
        "--sites", required=True, type=int, nargs="+", metavar="NUMBER", help="numbers, from 0, not names"
    )
    parser.add_argument("--output_dir", required=True, type=user_path, help="where the new model goes")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in the output folder")


def run(arguments: Namespace) -> None:
    from fedrobust.core.text import say, shown
    from fedrobust.simulation.exclude import exclude_sites

    model = exclude_sites(arguments.model, arguments.sites, arguments.output_dir, arguments.overwrite)
    print(f"{arguments.output_dir}: {model.shared.bank_rows:,} rows, threshold {shown(model.threshold, '.4g')}")
    for note in filter(None, [*model.notes, model.threshold_note]):
        say(f"note: {note}")
    print("The run's test figures describe the old model, so they are not copied.")
