"""Write a corrupted copy of a classifier's data in CIFAR-10-C's layout: a .npy for each shift, and labels.npy."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import add_labelled_arguments, add_output_arguments
from fedrobust.commands.auditing import add_shift_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_labelled_arguments(parser)
    add_shift_arguments(parser)
    parser.add_argument("--seed", type=int, default=0)
    add_output_arguments(parser)


def run(arguments: Namespace) -> None:
    import numpy as np

    from fedrobust.audit.settings import ShiftSettings
    from fedrobust.audit.shifts import SHIFTS, shifted
    from fedrobust.classifiers.data import checked_size, read_labelled
    from fedrobust.core.folder import claim, publish, refuse_finished
    from fedrobust.core.progress import stage
    from fedrobust.core.schema import validate

    given = {"images": 1, "names": arguments.shift, "severities": arguments.severity}
    settings = validate(ShiftSettings, {k: v for k, v in given.items() if v}, "--shift")
    out = arguments.output_dir
    files = [f"{name}.npy" for name in ("labels", *SHIFTS)]
    refuse_finished([out / name for name in files], arguments.overwrite)
    data = read_labelled(arguments.data)
    images = data.pixels(np.arange(len(data.labels)), checked_size(arguments.size) or data.size)
    with claim(out) as scratch, stage("corrupting", len(settings.names)) as advance:
        staged = scratch / "staged"
        staged.mkdir()
        for name in settings.names:
            np.save(
                staged / name,
                [shifted(image, name, n, arguments.seed) for n in settings.severities for image in images],
            )
            advance(1)
        np.save(
            staged / "labels",
            np.tile(data.labels, len(settings.severities)).astype(np.min_scalar_type(data.labels.max())),
        )
        publish(staged, out, files)
    print(f"{out}: {len(settings.names)} shifts, each with {len(images)} images at each of {settings.severities}")
