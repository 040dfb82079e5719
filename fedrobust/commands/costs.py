"""The costs of both mistakes, as `calibrate` and `feedback learn` take them and show them."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedrobust.core.errors import require

if TYPE_CHECKING:
    from fedrobust.line.operating_point import Costs, Outcome


def add_cost_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--escape_cost", type=float, help="of one defective part that passes")
    parser.add_argument("--false_alarm_cost", type=float, help="of one good part that is rejected")
    parser.add_argument("--defect_rate", type=float, help="the share of the line's parts that are defective")


def costs_of(arguments: Namespace) -> "Costs | None":
    from fedrobust.line.operating_point import Costs

    given = arguments.escape_cost, arguments.false_alarm_cost, arguments.defect_rate
    if given == (None, None, None):
        return None
    require(None not in given, "give --escape_cost, --false_alarm_cost and --defect_rate together")
    require(all(0 < cost < math.inf for cost in given[:2]), "--escape_cost and --false_alarm_cost: must be above 0")
    require(0 < arguments.defect_rate < 1, "--defect_rate: must lie between 0 and 1; for 2%, give 0.02")
    return Costs(*given)


def print_outcomes(outcomes: Mapping[str, "Outcome"], costs: "Costs | None") -> None:
    from fedrobust.core.text import print_table, shown
    from fedrobust.line.operating_point import PARTS

    header = ["", "good parts rejected", "defects passed", *[f"expected cost of {PARTS:,} parts"] * bool(costs)]
    rows = []
    for name, outcome in outcomes.items():
        cost = outcome.cost(costs) if costs and outcome.escapes.images and outcome.false_alarms.images else None
        rows.append([name, str(outcome.false_alarms), str(outcome.escapes), shown(cost, ",.2f")][: len(header)])
    print_table("On the samples, with 95% intervals", header, rows)
