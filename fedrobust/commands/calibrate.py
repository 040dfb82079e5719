"""Set a model's threshold from samples of this line, or add confirmed good images to its own bank."""

import math
from argparse import ArgumentParser, Namespace
from dataclasses import replace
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
    from fedrobust.line.operating_point import Aim, Costs, Scores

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
    """None if the threshold stays. Costs set it only where nothing else is asked for."""
    from fedrobust.line.operating_point import Aim

    rate, threshold, escape_rate = arguments.false_alarm_rate, arguments.threshold, arguments.escape_rate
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


def _report(
    old: "Detector", new: "Detector", before: "Scores", after: "Scores", aim: "Aim | None", costs: "Costs | None"
) -> None:
    from fedrobust.core.text import say, shown

    used = len(after.good.values) + len(after.defective.values)
    source = f", from {used} images" if aim and not aim.threshold else ""
    pairs = {"before": (old.threshold, before), "after": (new.threshold, after)}
    outcomes = {name: scores.at(threshold) for name, (threshold, scores) in pairs.items() if threshold is not None}
    rejects = f", rejects {outcomes['before'].false_alarms.count} of the good ones" if used and old.threshold else ""
    say(f"threshold {shown(new.threshold, '.4g')}{source}; the old one, {shown(old.threshold, '.4g')}{rejects}")
    if aim and not aim.threshold and (left_out := aim.left_out(after)):
        outcomes["after, cross-validated"] = left_out
    if used and outcomes:
        print_outcomes(outcomes, costs)
    if (now := outcomes.get("after")) and now.false_alarms.rate == 1:
        say("note: this threshold rejects every good sample")
    if now and now.escapes.rate == 1:
        say("note: this threshold passes every defective sample")
    higher = old.threshold and new.threshold and new.threshold > old.threshold
    if not len(after.defective.values) and (higher or new.model.key != old.model.key):
        say("note: a higher threshold or a larger bank passes more defects; count them with --defective")
    if aim and (said := new.threshold_note or new.false_alarms):
        say(f"note: {said}")


def run(arguments: Namespace) -> None:
    from fedrobust.core.text import say
    from fedrobust.data.holdout import count_different
    from fedrobust.detector.probes import check_decides, with_probes
    from fedrobust.detector.storage import WEIGHTS_FILE, new_model_folder
    from fedrobust.line.calibration import with_good_images, with_reference
    from fedrobust.line.operating_point import Aim
    from fedrobust.line.samples import Labelled, Samples, listed, scores_on, unseen

    costs = costs_of(arguments)
    aim, pattern = _aim(arguments, costs), group_pattern_of(arguments)
    paths = listed(arguments.inputs, False), listed(arguments.defective, True), listed(arguments.add, False)
    with new_model_folder(arguments.model, arguments.output_dir, arguments.overwrite) as staged:
        is_set_anew = aim and aim.threshold is None
        old = model = open_model(arguments, check_threshold=not is_set_anew).on_this_machine()
        samples = Samples(model, staged.parent, bool(arguments.add), pattern)
        all_good, defective, added = map(samples.photos, paths)
        known_good, scoring = {photo.pixels for photo in (*all_good, *added)}, samples.scoring
        for photo in defective:
            require(photo.pixels not in known_good, f"{photo.path}: is given as defective, and as good")
        added = unseen(added, model.has_learned, "is in the bank")
        if added := list(samples.checked(Labelled(added, []), model).good):
            model = with_good_images(model, scoring.store, added)
            say(f"{len(added)} images were added to the model's own bank")
        only_pictures = not aim and all(map(model.has_learned, all_good))
        good = [] if only_pictures else unseen(all_good, model.has_learned, "is in the bank")
        defective = unseen(defective, model.has_learned, "has taught the model")
        both = samples.grouped(Labelled(good, defective), arguments.inputs, arguments.defective)
        both = samples.checked(both, model)
        if aim:
            aim.check_enough(count_different(both.good))
        left_out = {photo.sha256 for photo in both.suspects}
        all_good = [photo for photo in all_good if photo.sha256 not in left_out]
        before, after = (scores_on(scoring, each, both) for each in (old, model))
        if tuned := len({photo.sha256 for photo in good}.intersection(model.tuned_on)):
            say(f"note: {tuned} of the good images set up a lesson in 'feedback learn', so they flatter the model")
        if not aim and good and model.threshold:  # its false alarms are stated anew
            aim = Aim(arguments.false_alarm_rate, model.threshold)
        if aim:
            model = (model if aim.threshold and not good else model.holding_site_data()).with_threshold(
                aim.choose(after)
            )
        model = with_reference(model, scoring, all_good, both.good) if all_good else model
        model = with_probes(model, scoring.store)
        if aim and not arguments.keep_threshold:
            check_decides(model, arguments.model, after.good.values, after.defective.values)
        _report(old, model, before, after, aim, costs)
        model = replace(model, group_pattern=pattern or model.group_pattern)
        model.save(staged, bundle=(arguments.model / WEIGHTS_FILE).exists())
    say(f"The model is in {arguments.output_dir}")
