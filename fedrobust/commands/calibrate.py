"""Set a model's threshold from samples of this line, or add confirmed good images to its own bank."""

import math
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from fedrobust.commands import add_model_arguments, add_output_arguments, open_model, user_path
from fedrobust.commands.sample_flags import (
    add_cost_arguments,
    add_group_argument,
    costs_of,
    group_pattern_of,
    print_outcomes,
)
from fedrobust.core.errors import require

if TYPE_CHECKING:
    from fedrobust.detector.detector import Detector
    from fedrobust.line.operating_point import Aim, Costs
    from fedrobust.plant.calibration import Calibrated

_FALSE_ALARM_RATE = 0.05


def add_arguments(parser: ArgumentParser) -> None:
    images: dict = {"default": [], "type": user_path, "metavar": "FILE_OR_FOLDER"}
    parser.add_argument(
        "inputs", nargs="*", type=user_path, metavar="FILE_OR_FOLDER", help="good images not in the bank"
    )
    add_model_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--defective", nargs="+", help="defective samples", **images)
    parser.add_argument("--add", nargs="+", help="good images for the own bank", **images)
    aims = parser.add_mutually_exclusive_group()
    aims.add_argument(
        "--false_alarm_rate", type=float, default=_FALSE_ALARM_RATE, help="default: 0.05, unless costs are given"
    )
    aims.add_argument("--escape_rate", type=float, help="the share of defects that may pass")
    aims.add_argument("--threshold", type=float, help="take this one")
    aims.add_argument("--keep_threshold", action="store_true", help="only count, and renew the reference for drift")
    add_cost_arguments(parser)
    add_group_argument(parser)


def _aim(arguments: Namespace, costs: "Costs | None") -> "Aim | None":
    """What the flags ask of the threshold, or None if it stays. Costs set it only where nothing else is asked for."""
    from fedrobust.line.operating_point import Aim

    rate = arguments.false_alarm_rate
    threshold = arguments.threshold
    escape_rate = arguments.escape_rate
    require(0 < rate < 1, "--false_alarm_rate: must lie between 0 and 1")
    require(escape_rate is None or 0 < escape_rate < 1, "--escape_rate: must lie between 0 and 1")
    require(threshold is None or 0 < threshold < math.inf, "--threshold: must be above 0")
    require(not costs or (arguments.inputs and arguments.defective), "costs need good images, and --defective ones")
    asked = arguments.inputs or arguments.defective or threshold or escape_rate
    require(asked or arguments.add, "give good images to set the threshold by, or --add, or both")
    if arguments.keep_threshold or not asked:
        return None
    # The default is this very object, and a rate that was typed is another.
    return Aim(rate, threshold, escape_rate, costs if rate is _FALSE_ALARM_RATE else None)


def _report(old: "Detector", found: "Calibrated", aim: "Aim | None", costs: "Costs | None") -> None:
    from fedrobust.core.text import say, shown

    new = found.model
    if found.added:
        say(f"{found.added} images were added to the model's own bank")
    if found.tuned:
        say(f"note: {found.tuned} of the good images set up a lesson in 'feedback learn', so they flatter the model")
    outcomes = {}
    if old.threshold is not None:
        outcomes["before"] = found.before.at(old.threshold)
    if new.threshold is not None:
        outcomes["after"] = found.after.at(new.threshold)
    is_from_samples = aim and not aim.threshold
    cross_validated = aim.left_out(found.after) if aim and is_from_samples else None
    if cross_validated:
        outcomes["after, cross-validated"] = cross_validated

    defective_count = len(found.after.defective.values)
    count = len(found.after.good.values) + defective_count
    source = f", from {count} images" if is_from_samples else ""
    rejects = f", rejects {outcomes['before'].false_alarms.count} of the good ones" if count and old.threshold else ""
    say(f"threshold {shown(new.threshold, '.4g')}{source}; the old one, {shown(old.threshold, '.4g')}{rejects}")
    if count and outcomes:
        print_outcomes(outcomes, costs)

    now = outcomes.get("after")
    if now and now.false_alarms.rate == 1:
        say("note: this threshold rejects every good sample")
    if now and now.escapes.rate == 1:
        say("note: this threshold passes every defective sample")
    is_higher = old.threshold and new.threshold and new.threshold > old.threshold
    if not defective_count and (is_higher or found.added):
        say("note: a higher threshold or a larger bank passes more defects; count them with --defective")
    promise = new.threshold_note or new.false_alarms
    if promise and (aim or len(found.after.good.values)):
        say(f"note: {promise}")


def run(arguments: Namespace) -> None:
    from fedrobust.core.folder import refuse_finished
    from fedrobust.core.text import say
    from fedrobust.detector.storage import FILES
    from fedrobust.plant.calibration import Wish, calibrate
    from fedrobust.plant.folder import ModelFolder

    costs = costs_of(arguments)
    aim = _aim(arguments, costs)
    wish = Wish(aim, arguments.inputs, arguments.defective, arguments.add, group_pattern_of(arguments))
    origin = ModelFolder(arguments.model)
    target = ModelFolder(arguments.output_dir)
    refuse_finished([target.path / name for name in FILES], arguments.overwrite)
    with target.changing() as scratch:
        is_set_anew = aim and aim.threshold is None
        model = open_model(arguments, check_threshold=not is_set_anew).on_this_machine()
        _report(model, calibrate(origin, target, scratch, model, wish), aim, costs)
    say(f"The model is in {target.path}")
