"""Run a grid of settings over one start of Ray. Run it again to resume, or to redo what has changed."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import report, simulate


def add_arguments(parser: ArgumentParser) -> None:
    simulate.add_run_arguments(parser)
    report.add_report_arguments(parser)


def run(arguments: Namespace) -> None:
    from fedrobust.api import CellsFailed, run_study
    from fedrobust.study.grid import load_study

    report.check_limits(arguments)
    overrides = simulate.overrides_of(arguments)
    failure = None
    _, base, points = load_study(arguments.config, overrides)

    from fedrobust.study.results import read_results
    from fedrobust.study.runner import dry_run

    if arguments.dry_run:
        dry_run(points)
        return
    try:
        run_study(
            arguments.config,
            overrides=overrides,
            overwrite=arguments.overwrite,
            verbose=arguments.verbose,
            report=False,
        )
    except CellsFailed as error:
        failure = error
    results = read_results(base.output.dir)
    print(f"\n{len(results.finished)} cells are finished: {base.output.dir / 'results.csv'}")
    if results.finished:
        report.report_on(results, base.output.dir, arguments)
    if failure:
        raise failure
