"""Train a small classifier to audit. Run the same command again to resume it."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import add_device_argument, add_labelled_arguments, add_output_arguments
from fedrobust.core.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    add_labelled_arguments(parser)
    parser.add_argument("--architecture", choices=["mlp", "convnet", "resnet18", "wide_resnet"], default="resnet18")
    parser.add_argument(
        "--recipe", choices=["baseline", "noise", "adversarial", "pixmix", "regmixup"], default="baseline"
    )
    for flag, default in (("width", 64), ("epochs", 30), ("batch_size", 64), ("learning_rate", 0.05), ("seed", 0)):
        parser.add_argument(f"--{flag}", type=type(default), default=default, help=f"default: {default}")
    add_device_argument(parser)
    add_output_arguments(parser)


def run(arguments: Namespace) -> None:
    import numpy as np

    from fedrobust.classifiers.data import checked_size, read_labelled
    from fedrobust.classifiers.loading import Training
    from fedrobust.classifiers.training import train
    from fedrobust.core.devices import pick_device
    from fedrobust.core.hashing import digest
    from fedrobust.core.schema import validate

    data = read_labelled(arguments.data)
    settings = {key: value for key, value in vars(arguments).items() if key in Training.model_fields} | {
        "size": checked_size(arguments.size) or data.size,
        "class_count": len(data.classes) or int(data.labels.max()) + 1,
        "classes": data.classes,
        "data_sha256": "",
    }
    training = validate(Training, settings, "fedrobust train")
    require(
        2 * len(np.unique(data.labels)) > training.class_count,
        f"{arguments.data}: most of its {training.class_count} classes have no image. Folder names that are all "
        "numbers are taken as labels, so count them from 0 or add a letter",
    )
    images = data.pixels(np.arange(len(data.labels)), training.size)
    training = training.model_copy(update={"data_sha256": digest(images, data.labels)})
    train(training, images, data.labels, arguments.output_dir, pick_device(arguments.device), arguments.overwrite)
    print(f"The classifier is in {arguments.output_dir}")
