"""How `calibrate` and `feedback learn` count samples: in which groups, and at what costs of both mistakes."""

import math
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedrobust.core.errors import require

if TYPE_CHECKING:
    from fedrobust.line.operating_point import Costs, Outcome


def add_group_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--group_pattern",
        help="a regular expression that finds each sample's part or lot in its path, "
        "from the folder that you name down; default: the model's",
    )


def group_pattern_of(arguments: Namespace) -> re.Pattern[str] | None:
    from fedrobust.config.keys import Data
    from fedrobust.core.schema import validate

    return validate(Data, {"group_pattern": arguments.group_pattern}, "--group_pattern").group_pattern


def add_cost_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cost_of_escape", type=float, help="of one defective part that passes")
    parser.add_argument("--cost_of_false_alarm", type=float, help="of one good part that is rejected")
    parser.add_argument("--defect_rate", type=float, help="the share of the line's parts that are defective")


def costs_of(arguments: Namespace) -> "Costs | None":
    from fedrobust.line.operating_point import Costs

    given = arguments.cost_of_escape, arguments.cost_of_false_alarm, arguments.defect_rate
    if given == (None, None, None):
        return None
    require(None not in given, "give --cost_of_escape, --cost_of_false_alarm and --defect_rate together")
    require(
        all(0 < cost < math.inf for cost in given[:2]), "--cost_of_escape and --cost_of_false_alarm: must be above 0"
    )
    require(0 < arguments.defect_rate < 1, "--defect_rate: must lie between 0 and 1; for 2%, give 0.02")
    return Costs(*given)


def print_outcomes(outcomes: Mapping[str, "Outcome"], costs: "Costs | None") -> None:
    from fedrobust.core.text import print_table
    from fedrobust.line.operating_point import PARTS

    header = ["", "good parts rejected", "defects passed", *([f"expected cost of {PARTS:,} parts"] if costs else [])]
    rows = []
    for name, outcome in outcomes.items():
        rows.append([name, str(outcome.false_alarms), str(outcome.escapes)])
        if costs:
            low, high = map(costs.of, outcome.escapes.interval, outcome.false_alarms.interval)
            rows[-1].append(f"{outcome.cost(costs):,.2f} ({low:,.2f} to {high:,.2f})")
    print_table("On the samples, with 95% intervals", header, rows)
