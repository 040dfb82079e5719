"""Lay out the solar cells of ELPV as eight plants, and run the config `recommended` on them."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import add_output_arguments, add_set_argument, simulate

_PLANTS = 8
_DEFECTS = 5


def add_arguments(parser: ArgumentParser) -> None:
    add_output_arguments(parser)
    add_set_argument(parser, f"data.defects_per_site=null, to learn from all defects and not {_DEFECTS} a plant")


def run(arguments: Namespace) -> None:
    from fedrobust.api import run_simulation
    from fedrobust.config.files import load_config, parse_overrides
    from fedrobust.core.folder import claim, publish
    from fedrobust.core.text import say
    from fedrobust.data import elpv

    out = arguments.output_dir
    plants = arguments.output_dir / "plants"
    overrides = {"data.group_pattern": elpv.GROUP_PATTERN} | parse_overrides(arguments.set)
    config = load_config("recommended", overrides)  # so that a misspelt key is named before anything is written
    if not config.privacy:  # which allows no draw of a few defects, and needs them all
        overrides = {"data.defects_per_site": _DEFECTS} | overrides
    say(elpv.CREDIT)
    if not plants.exists():
        dealt = elpv.deal(elpv.cells(), _PLANTS, 0)
        with claim(out) as scratch:
            elpv.write_plants(scratch / "staged" / plants.name, dealt)
            publish(scratch / "staged", out, [plants.name])
    found = run_simulation(
        "recommended", output_dir=out, data_root=plants, overrides=overrides, overwrite=arguments.overwrite
    )
    simulate.show(found.summary, out)
