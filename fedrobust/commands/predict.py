"""Score images with a saved model, and write predictions.csv: path,score,is_defective."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fedrobust.commands import user_path
from fedrobust.errors import FedRobustError, require


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", type=user_path, metavar="FILE_OR_FOLDER")
    parser.add_argument("--model", required=True, type=user_path, help="RUN/CATEGORY")
    parser.add_argument("--output_dir", required=True, type=user_path)
    parser.add_argument("--weights", type=user_path, help="the backbone's safetensors file, for use offline")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing predictions.csv")


def run(arguments: Namespace) -> None:
    from fedrobust.data.images import images_below
    from fedrobust.detector import load_model
    from fedrobust.files import write_csv
    from fedrobust.progress import log, stage
    from fedrobust.run.folder import refuse_finished

    target = arguments.output_dir / "predictions.csv"
    refuse_finished([target], arguments.overwrite)
    model = load_model(arguments.model, weights=arguments.weights, device=arguments.device)
    paths: list[Path] = []
    for given in arguments.inputs:
        require(given.exists(), f"{given}: no such file or folder")
        found = images_below(given) if given.is_dir() else [given]
        require(found, f"{given}: holds no images")
        paths += found
    for note in model.notes:
        log.warning("%s: %s", arguments.model, note)
    model.warm_up()
    rows, unreadable = [], 0
    with stage("scoring images", len(paths)) as advance:
        for path in paths:
            try:
                prediction = model.predict(path)
                rows.append((str(path), prediction.score, prediction.is_defective))
            except FedRobustError as error:
                unreadable += 1
                log.warning("%s", error)
            advance(1)
    if rows:
        write_csv(target, ["path", "score", "is_defective"], rows)
        verdict = "no threshold" if model.threshold is None else f"{sum(bool(row[2]) for row in rows)} defective"
        print(f"{len(rows)} images scored, {verdict}: {target}")
    require(not unreadable, f"{unreadable} of {len(paths)} images could not be scored; they are named above")
