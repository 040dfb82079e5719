"""Run a grid of settings over one start of Ray. Run it again to resume, or to redo what has changed."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import report, simulate
from fedrobust.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    simulate.add_run_arguments(parser)
    report.add_report_arguments(parser)


def run(arguments: Namespace) -> None:
    from fedrobust.study.grid import load_study

    report.check_limits(arguments)
    study, base, points = load_study(arguments.config, simulate.overrides_of(arguments))

    from fedrobust.study.results import read_results, write_results_csv
    from fedrobust.study.runner import dry_run, run_study

    if arguments.dry_run:
        dry_run(points)
        return
    failures = run_study(study, base, points, arguments.overwrite, arguments.verbose)
    results = read_results(base.output.dir)
    write_results_csv(results)
    print(f"\n{len(results.finished)} cells are finished: {base.output.dir / 'results.csv'}")
    if results.finished:
        report.report_on(results, base.output.dir, arguments)
    require(not failures, f"{len(failures)} cells failed; they are named above, and run again next time")
