"""Set a model's threshold from good images of this line, or add confirmed good images to its own bank."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import add_model_arguments, open_model, user_path
from fedrobust.core.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", type=user_path, metavar="FILE_OR_FOLDER", help="good images not in the bank"
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--add", nargs="+", default=[], type=user_path, metavar="FILE_OR_FOLDER", help="for the own bank"
    )
    parser.add_argument("--false_alarm_rate", type=float, default=0.05, help="default: 0.05")
    parser.add_argument("--group_pattern", help="a regular expression that finds each image's part or lot in its path")


def run(arguments: Namespace) -> None:
    from fedrobust.config.keys import Data
    from fedrobust.core.schema import validate
    from fedrobust.core.text import say, shown
    from fedrobust.data.images import list_inputs
    from fedrobust.data.listing import Labels
    from fedrobust.detector.storage import WEIGHTS_FILE, new_model_folder
    from fedrobust.line.calibration import with_good_images, with_new_threshold

    require(0 < arguments.false_alarm_rate < 1, "--false_alarm_rate: must lie between 0 and 1")
    require(arguments.inputs or arguments.add, "give good images to set the threshold by, or --add, or both")
    pattern = validate(Data, {"group_pattern": arguments.group_pattern}, "--group_pattern").group_pattern
    good, added = list_inputs(arguments.inputs), list_inputs(arguments.add)
    labels = Labels(Data().good_labels, Data().defect_labels)
    for given in (*arguments.inputs, *arguments.add):
        for path in list_inputs([given]):
            require(
                not any(map(labels.defective, (path.parent.name, *path.relative_to(given.parent).parent.parts))),
                f"{path.parent}: is named as a folder of defective parts, and only good ones may be given",
            )
    with new_model_folder(arguments.model, arguments.output_dir, arguments.overwrite) as staged:
        old = model = open_model(arguments)
        if added:
            model = with_good_images(model, added)
            say(f"{len(model.trained_on) - len(old.trained_on)} images were added to the model's own bank")
        if good:
            model, used, rejected = with_new_threshold(model, good, arguments.false_alarm_rate, pattern)
            before, after = (shown(m.threshold, ".4g") for m in (old, model))
            say(f"threshold {after}, from {used} images; the old one, {before}, rejects {rejected} of them")
            if old.threshold and model.threshold and model.threshold > old.threshold:
                say("note: a higher threshold passes more defects; score your defective samples again")
            say(f"note: {model.threshold_note}" if model.threshold_note else str(model.false_alarms))
        else:
            say("note: the threshold is unchanged while scores can only fall; score your defective samples again")
        model.save(staged, bundle=(arguments.model / WEIGHTS_FILE).exists())
    say(f"The model is in {arguments.output_dir}")
