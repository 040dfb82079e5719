"""Score images with a saved model. Writes predictions.csv (path,score,is_defective), boxes.csv and reasons.csv."""

from argparse import ArgumentParser, Namespace

from fedrobust.commands import add_model_arguments, add_output_arguments, open_model, user_path
from fedrobust.core.errors import FedRobustError, require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=user_path, metavar="FILE_OR_FOLDER")
    add_model_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--overlays", action="store_true", help="also draw each image's map and boxes, in overlays/")


def run(arguments: Namespace) -> None:
    from fedrobust.core.files import atomic, write_csv
    from fedrobust.core.folder import claim, publish, refuse_finished
    from fedrobust.core.progress import log, stage
    from fedrobust.data.images import Photo
    from fedrobust.data.inventory import sort_inputs
    from fedrobust.scoring.prediction import Box, BoxInMillimetres

    out = arguments.output_dir
    refuse_finished([out / "predictions.csv"], arguments.overwrite)
    finished = (out / "predictions.csv").exists()
    for name in ("boxes.csv", "reasons.csv", "skipped.csv", "learned.csv", "overlays"):
        require(finished or not (out / name).exists(), f"{out / name}: would be replaced; choose another --output_dir")
    drawn = (out / "overlays").resolve()
    for given in arguments.inputs:
        require(
            not given.resolve().is_relative_to(drawn), f"{given}: is where overlays are written, and would be replaced"
        )
    photos, skipped = sort_inputs(arguments.inputs)
    paths = [path for path in photos if not path.resolve().is_relative_to(drawn)]
    require(paths, f"{out / 'overlays'}: holds earlier results, and there is no other image to score")
    model = open_model(arguments)
    rows = []
    boxes = []
    reasons = []
    learned = []
    with claim(out) as scratch:
        refuse_finished([out / "predictions.csv"], arguments.overwrite)  # another run may have ended meanwhile
        staged = scratch / "staged"
        with stage("scoring images", len(paths)) as advance:
            for path in paths:
                advance(1)
                try:
                    picture = model.read(path)
                    view = model.view(picture)
                    require(not view.error, f"{path}: {view.error}")
                except FedRobustError as error:
                    log.warning("%s", error)
                    skipped[path] = str(error).removeprefix(f"{path}: ")
                    continue
                if model.has_learned(Photo.of(path, picture)):
                    learned.append(path)
                (prediction,) = model.from_views([view])
                rows.append((str(path), prediction.score, prediction.is_defective))
                boxes += [(str(path), *box, *(prediction.in_millimetres(box) or ())) for box in prediction.boxes]
                if prediction.rejected_by:
                    reasons.append((str(path), prediction.rejected_by, prediction.kind))
                if arguments.overlays:
                    with atomic(staged / "overlays" / f"{len(rows):05}_{path.stem[:60]}.png") as file:
                        prediction.overlay(picture).save(file, "PNG", compress_level=1)
        if rows:
            write_csv(staged / "predictions.csv", ["path", "score", "is_defective"], rows)
            in_millimetres = BoxInMillimetres._fields if model.mm_per_pixel else ()
            write_csv(staged / "boxes.csv", ["path", *Box._fields, *in_millimetres], boxes)
            write_csv(staged / "reasons.csv", ["path", "rejected_by", "kind"], reasons)
            if skipped:
                write_csv(staged / "skipped.csv", ["path", "why"], [(str(path), why) for path, why in skipped.items()])
            if learned:
                write_csv(staged / "learned.csv", ["path"], [[str(path)] for path in learned])
            publish(staged, out, ["overlays", "skipped.csv", "learned.csv"])
            verdict = "no threshold" if model.threshold is None else f"{sum(bool(row[2]) for row in rows)} defective"
            print(f"{len(rows)} images scored, {verdict}: {out / 'predictions.csv'}")
            if learned:
                print(
                    f"The model learned from {len(learned)} of them, so their scores are no test: an image that it "
                    f"learned as good passes whatever it shows. They are in {out / 'learned.csv'}"
                )
            if skipped:
                print(f"{len(skipped)} files skipped: {out / 'skipped.csv'}")
    unreadable = len(paths) - len(rows)
    require(not unreadable, f"{unreadable} of {len(paths)} images could not be scored; they are named above")
