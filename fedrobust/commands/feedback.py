"""Mark a line's decisions right or wrong, and learn from the mistakes."""

from argparse import ArgumentParser, Namespace
from contextlib import closing

from fedrobust.commands import add_model_arguments, add_record_argument, open_model, user_path
from fedrobust.commands.sample_flags import (
    add_cost_arguments,
    add_group_argument,
    costs_of,
    group_pattern_of,
    print_outcomes,
)
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_FRAME_BYTES

_PRIVATE = (
    "this model was private. The guarantee still holds for what left the site, but does not cover the new model, "
    "which holds the marked images' features with no noise: keep it at the site"
)
_NO_COSTS = (
    "the share of defects passed weighs as much as that of good parts rejected; "
    "--cost_of_escape, --cost_of_false_alarm and --defect_rate weigh them as this line does"
)
_REFUSED = "Check the marks. Right ones can be stopped too, and you can still add their images to the site's folders"


def _mark(arguments: Namespace) -> None:
    """Say that a decision was right or wrong. Marking it again corrects the mark."""
    from fedrobust.core.files import read_limited
    from fedrobust.line.marks import mark
    from fedrobust.line.record import Record

    with closing(Record(arguments.output_dir)) as record:
        content = read_limited(arguments.image, MAX_FRAME_BYTES) if arguments.image else None
        label = mark(record, arguments.id, arguments.verdict == "right", content, arguments.kind, arguments.by)
    print(f"the part of decision {arguments.id} is marked as {label}")


def _learn(arguments: Namespace) -> None:
    """Make the next model from the marks. It replaces the one in --model if it is no worse on the samples."""
    from fedrobust.core.folder import was_cut_off
    from fedrobust.core.text import say
    from fedrobust.line.marks import read_marks
    from fedrobust.line.record import Record
    from fedrobust.plant.folder import ModelFolder
    from fedrobust.plant.learning import EQUAL_COSTS, learn, take

    costs = costs_of(arguments)
    pattern = group_pattern_of(arguments)
    folder = ModelFolder(arguments.model)
    require(folder.path.is_dir(), f"{folder.path}: is not a folder")
    with folder.changing() as scratch:
        old = folder.current()
        if was_cut_off(folder.path):
            say(f"this command had already put model {old} in {folder.path}")
            return
        with closing(Record(arguments.output_dir)) as record:
            marks = read_marks(record, product=arguments.product)
        model = open_model(arguments).on_this_machine()
        found = learn(folder, scratch, model, marks, arguments.samples, pattern)
        say(f"{found.false_alarms} false alarms join the good parts, and {found.defects} marked defects teach a lesson")
        if found.corrections:
            say(f"{found.corrections} images that it had learned with the other label are taken out")
        print_outcomes({"before": found.trial.before.outcome, "after": found.trial.after.outcome}, costs)
        if found.threshold_samples:
            say(f"note: {found.threshold_samples} of these samples also set the threshold, so both rows flatter")
        if not costs:
            say(f"note: {_NO_COSTS}")
        objection = found.trial.objection(costs or EQUAL_COSTS)
        require(not objection, f"model {old} stays, as the new one is worse: {objection}. {_REFUSED}")
        new = take(folder, scratch, found)
        say(f"model {new} has replaced {old} in {folder.path}; 'fedrobust feedback rollback' undoes that")
    if model.private:
        say(f"note: {_PRIVATE}")


def _rollback(arguments: Namespace) -> None:
    """Put back the model that the last 'learn', 'calibrate' or round replaced."""
    from fedrobust.core.folder import was_cut_off
    from fedrobust.plant.folder import ModelFolder

    folder = ModelFolder(arguments.model)
    require(folder.path.is_dir(), f"{folder.path}: is not a folder")
    with folder.changing() as scratch:
        old = folder.current()
        if was_cut_off(folder.path):
            print(f"this command had already put model {old} back")
            return
        folder.roll_back(scratch)
        print(f"model {folder.current()} is back in place of {old}")
        if folder.history().rolled_back_labels:
            print(f"note: {folder.history().labels_held_back}")


def _contribute(arguments: Namespace) -> None:
    """Copy the images that the model has learned from into the site's folders, for the federation's next run."""
    from fedrobust.core.text import say
    from fedrobust.detector.loading import load_model
    from fedrobust.line.marks import read_marks
    from fedrobust.line.record import Record
    from fedrobust.plant.contributing import contribute

    model = load_model(arguments.model)
    with closing(Record(arguments.output_dir)) as record:
        marks = read_marks(record, product=arguments.product)
    copied, withdrawn = contribute(marks, {*model.trained_on, *model.taught_by}, arguments.site)
    say(f"{arguments.site}: {copied} images were copied in, and {withdrawn} withdrawn. Nothing is sent until a run")
    if model.private:
        say("note: a private run covers the defects as it does the others, and spends on all the site's images again")


_ACTIONS = {"mark": _mark, "learn": _learn, "rollback": _rollback, "contribute": _contribute}


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    mark, learn, rollback, contribute = (
        actions.add_parser(name, help=action.__doc__, description=action.__doc__) for name, action in _ACTIONS.items()
    )
    mark.add_argument("id", type=int, help="the decision's number")
    mark.add_argument("verdict", choices=["right", "wrong"], type=str.lower)
    mark.add_argument("--image", type=user_path, help="the frame again, if it was not kept")
    mark.add_argument("--kind", default="", help="of the defect")
    mark.add_argument("--by", default="", metavar="NAME", help="who says so")
    add_model_arguments(learn)
    learn.add_argument(
        "--samples", required=True, type=user_path, help="holds parts whose labels are sure, in OK and NG"
    )
    add_cost_arguments(learn)
    add_group_argument(learn)
    contribute.add_argument("site", type=user_path, metavar="SITE_FOLDER", help="holds the site's OK and NG")
    for action in (rollback, contribute):
        action.add_argument("--model", required=True, type=user_path, help="the line's model")
    for action in (learn, contribute):
        action.add_argument("--product", default="", help="whose marks to read, where the line has several")
    for action in (mark, learn, contribute):
        add_record_argument(action)


def run(arguments: Namespace) -> None:
    _ACTIONS[arguments.action](arguments)
