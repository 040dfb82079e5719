"""Pack a model for a line with no network: bundled with its backbone's weights, or as one ONNX file."""

from argparse import ArgumentParser, Namespace
from typing import Any

from fedrobust.commands import add_model_arguments, add_output_arguments, open_model, user_path
from fedrobust.core.errors import require, require_extra
from fedrobust.core.limits import MAX_IMAGE_PIXELS

_MOST_SIDE = 16_384


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="*", type=user_path, metavar="FILE_OR_FOLDER", help="images to check ONNX with")
    add_model_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--format", choices=["bundle", "onnx"], default="bundle")
    parser.add_argument(
        "--frame_size",
        type=int,
        nargs=2,
        metavar=("WIDTH", "HEIGHT"),
        help="for ONNX; default: that of the training images",
    )
    parser.add_argument("--batch", action="store_true", help="for ONNX: take a stack of frames, of any length")


def _to_onnx(arguments: Namespace) -> None:
    require_extra("", "torch", "onnx", "onnxscript", "onnxruntime")
    from fedrobust.core.folder import refuse_finished, refuse_shared
    from fedrobust.core.progress import log
    from fedrobust.data.inventory import list_inputs
    from fedrobust.detector.onnx_export import export_onnx

    path = arguments.output_dir / "model.onnx"
    refuse_shared(arguments.output_dir)
    refuse_finished([path], arguments.overwrite)
    files = list_inputs(arguments.inputs)
    model = open_model(arguments)
    trials = list(map(model.read, files))
    size: Any = arguments.frame_size or model.frame_size or (trials and trials[0].size)
    require(size, "--frame_size: this model does not record its images' size; give it, or an image of the line")
    width, height = size
    require(
        min(size) >= 1 and max(size) <= _MOST_SIDE and width * height <= MAX_IMAGE_PIXELS,
        f"--frame_size: sides run from 1 to {_MOST_SIDE:,}, with at most {MAX_IMAGE_PIXELS:,} pixels",
    )
    misfit = model.misfit((width, height))
    if misfit:
        log.warning("--frame_size: %s, so its threshold holds only if the frames show the same view", misfit)
    worst = export_onnx(model, path, (width, height), trials, arguments.batch)
    frames = "frames, " if arguments.batch else ""
    print(f"{path}: takes uint8 RGB [{frames}{height}, {width}, 3]")
    print(f"On {1 + len(trials)} images, onnxruntime's scores are within {worst:.1e} of ours")


def run(arguments: Namespace) -> None:
    from fedrobust.detector.storage import new_model_folder

    if arguments.format == "onnx":
        _to_onnx(arguments)
        return
    require(
        not (arguments.inputs or arguments.frame_size or arguments.batch),
        "images, --frame_size and --batch are for --format onnx",
    )
    with new_model_folder(arguments.model, arguments.output_dir, arguments.overwrite) as staged:
        open_model(arguments).save(staged, bundle=True)
    print(f"{arguments.output_dir}: holds the model and its backbone, and needs no network")
