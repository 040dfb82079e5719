"""Mark a line's decisions right or wrong, and learn from the mistakes."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from fedrobust.data.images import Photo
    from fedrobust.detector.detector import Detector
    from fedrobust.line.marks import Mistake
    from fedrobust.line.samples import Labelled, Samples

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
        label = mark(record, arguments.id, arguments.verdict == "right", content)
    print(f"the part of decision {arguments.id} is marked as {label}")


def _to_learn(model: "Detector", mistakes: list["Mistake"], samples: "Samples") -> "Labelled":
    from fedrobust.core.progress import log
    from fedrobust.line.samples import Labelled
    from fedrobust.models.bank_with_lessons import BankWithLessons

    known = {False: set(model.trained_on), True: set(model.taught_by)}
    for mistake in mistakes:
        require(
            mistake.sha256 not in known[not mistake.defective],
            f"{mistake.path}: the model has learned this image with the other label; correct the mark, or roll back",
        )
    good, missed = (
        [m.path for m in mistakes if m.defective == label and m.sha256 not in known[label]] for label in known
    )
    require(good or missed, "no decision is marked wrong that this model has not learned from")
    if missed and not isinstance(model.shared, BankWithLessons):
        cannot = (
            f"{len(missed)} missed defects teach nothing, as only a site's model of the kind 'lessons' learns from "
            "defects; lower this one's threshold with 'fedrobust calibrate --defective'"
        )
        require(good, cannot)
        log.warning("%s", cannot)
        missed = []
    return Labelled(samples.photos(good), samples.photos(missed))


def _gate_samples(folder: Path, model: "Detector", mistakes: list["Mistake"], samples: "Samples") -> "Labelled":
    """Without the images that either model has learned from."""
    from fedrobust.data.files import subfolders
    from fedrobust.line.samples import LABELS, Labelled, listed, unseen

    folders = {label: [f for f in subfolders(folder) if LABELS.defective(f.name) is label] for label in (False, True)}
    require(
        all(folders.values()), f"--samples: {folder} must hold good and defective parts, in folders such as OK and NG"
    )
    good, defective = (samples.photos(listed(found, label)) for label, found in folders.items())
    for photos, label in ((good, False), (defective, True)):
        opposed = {mistake.sha256: mistake for mistake in mistakes if mistake.defective != label}
        for photo in photos:
            require(photo.sha256 not in opposed, f"{photo.path}: an operator has given this image the other label")
    marked = {mistake.sha256 for mistake in mistakes}

    def is_known(photo: "Photo") -> bool:
        return model.has_learned(photo) or photo.sha256 in marked

    good = unseen(good, is_known, "is in the bank, or about to be")
    defective = unseen(defective, is_known, "has taught the model, or is about to")
    return samples.checked(samples.grouped(Labelled(good, defective), [folder], [folder]), model)


def _learn(arguments: Namespace) -> None:
    """Make the next model from the marked mistakes. It replaces the one in --model if it is no worse on the samples."""
    from fedrobust.core.folder import claim, was_cut_off
    from fedrobust.core.text import say
    from fedrobust.detector.storage import model_version
    from fedrobust.line.learning import EQUAL_COSTS, next_model
    from fedrobust.line.live_model import NO_THRESHOLD
    from fedrobust.line.marks import mistakes
    from fedrobust.line.promotion import promote
    from fedrobust.line.record import Record
    from fedrobust.line.samples import Samples

    costs, pattern, folder = costs_of(arguments), group_pattern_of(arguments), arguments.model
    require(folder.is_dir(), f"{folder}: is not a folder")
    with claim(folder) as scratch:
        if was_cut_off(folder):
            say(f"this command had already put model {model_version(folder)} in {folder}")
            return
        with closing(Record(arguments.output_dir)) as record:
            marked = mistakes(record)
        model, old = open_model(arguments).on_this_machine(), model_version(folder)
        require(model.threshold, f"{folder}: {NO_THRESHOLD}")
        assert model.threshold
        samples = Samples(model, scratch, keep=True, pattern=pattern)
        new = _to_learn(model, marked, samples)
        found = next_model(model, samples.scoring, new, _gate_samples(arguments.samples, model, marked, samples))
        say(f"{len(new.good)} false alarms join the good parts, and {len(new.defective)} missed defects teach a lesson")
        print_outcomes({"before": found.before.at(model.threshold), "after": found.after.at(model.threshold)}, costs)
        if not costs:
            say(f"note: {_NO_COSTS}")
        objection = found.objection(costs or EQUAL_COSTS)
        require(not objection, f"model {old} stays, as the new one is worse: {objection}. {_REFUSED}")
        promote(found.model, folder, scratch)
        say(f"model {model_version(folder)} has replaced {old} in {folder}; 'fedrobust feedback rollback' undoes that")
    if model.private:
        say(f"note: {_PRIVATE}")


def _rollback(arguments: Namespace) -> None:
    """Put back the model that the last 'learn' replaced."""
    from fedrobust.core.folder import claim, was_cut_off
    from fedrobust.detector.storage import model_version
    from fedrobust.line.promotion import roll_back

    require(arguments.model.is_dir(), f"{arguments.model}: is not a folder")
    with claim(arguments.model) as scratch:
        if was_cut_off(arguments.model):
            print(f"this command had already put model {model_version(arguments.model)} back")
            return
        old = model_version(arguments.model)
        roll_back(arguments.model, scratch)
        print(f"model {model_version(arguments.model)} is back in place of {old}")


def _contribute(arguments: Namespace) -> None:
    """Copy the images that the model has learned from into the site's folders, for the federation's next run."""
    from fedrobust.core.text import say
    from fedrobust.detector.loading import load_model
    from fedrobust.line.marks import contribute
    from fedrobust.line.record import Record

    model = load_model(arguments.model)
    with closing(Record(arguments.output_dir)) as record:
        copied, withdrawn = contribute(record, {*model.trained_on, *model.taught_by}, arguments.site)
    say(f"{arguments.site}: {copied} images were copied in, and {withdrawn} withdrawn. Nothing is sent until a run")
    if model.private:
        say("note: a private run covers them as it does the others, and spends on all the site's images again")


_ACTIONS = {"mark": _mark, "learn": _learn, "rollback": _rollback, "contribute": _contribute}


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    mark, learn, rollback, contribute = (
        actions.add_parser(name, help=action.__doc__, description=action.__doc__) for name, action in _ACTIONS.items()
    )
    mark.add_argument("id", type=int, help="the decision's number")
    mark.add_argument("verdict", choices=["right", "wrong"], type=str.lower)
    mark.add_argument("--image", type=user_path, help="the frame again, if it was not kept")
    add_model_arguments(learn)
    learn.add_argument(
        "--samples", required=True, type=user_path, help="holds parts whose labels are sure, in OK and NG"
    )
    add_cost_arguments(learn)
    add_group_argument(learn)
    contribute.add_argument("site", type=user_path, metavar="SITE_FOLDER", help="holds the site's OK and NG")
    for action in (rollback, contribute):
        action.add_argument("--model", required=True, type=user_path, help="the line's model")
    for action in (mark, learn, contribute):
        add_record_argument(action)


def run(arguments: Namespace) -> None:
    _ACTIONS[arguments.action](arguments)
