"""Simulate a federation over time, from the `timeline` of a config such as demo_timeline."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fedrobust.commands import simulate
from fedrobust.core.text import print_table, say


def add_arguments(parser: ArgumentParser) -> None:
    simulate.add_run_arguments(parser)


def run(arguments: Namespace) -> None:
    from fedrobust.planning.timeline import load_timeline

    config, steps = load_timeline(arguments.config, simulate.overrides_of(arguments))

    from fedrobust.report import timeline as page
    from fedrobust.simulation.timeline import plan_timeline, run_timeline

    if arguments.dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            for number, moment in enumerate(plan_timeline(config, steps, Path(scratch))[1], 1):
                say(f"step {number}: {moment.step}. The members are {', '.join(moment.sites)}")
        return
    record = run_timeline(config, steps, arguments.overwrite, arguments.verbose, page.write_timeline_page)
    for name, found in page.by_site(record).items():
        print_table(f"site {name}", page.HEADER, page.rows(found))
    out = config.output.dir
    say(f"\nOpen {out / 'report.html'}. The model that each line ends with is in {out / 'sites'}")
