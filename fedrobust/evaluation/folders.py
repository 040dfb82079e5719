"""The evaluator's reading of a data set and a folder of anomaly maps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.parallel import read_ahead
from fedrobust.core.progress import log, stage
from fedrobust.data.decoding import decode
from fedrobust.data.files import by_id, list_images, subfolders
from fedrobust.data.masks import Annotations, read_plane
from fedrobust.data.truth import GOOD, GroundTruth
from fedrobust.evaluation.metrics import evaluate_stream

_MAP_SUFFIXES = (".png", ".tif", ".tiff")


def list_objects(dataset: Path) -> list[str]:
    require(dataset.is_dir(), f"{dataset}: the data set folder does not exist")
    marks = ("defects_config.json", "ground_truth", "test_public/ground_truth")
    return [folder.name for folder in subfolders(dataset) if any((folder / m).exists() for m in marks)]


def maps_parent(maps: Path, name: str) -> Path:
    """The folder that holds `good` and the defect folders."""
    return next((path for path in (maps / name / "test", maps / name) if path.is_dir()), maps)


def _pair(annotations: Annotations, parent: Path) -> list[tuple[Path, str, Path | None]]:
    """(map, folder, mask) for each test image, the defective ones first."""
    maps = {folder.name: by_id(list_images(folder, _MAP_SUFFIXES)) for folder in subfolders(parent)}
    require(any(maps.values()), f"{parent}: no anomaly maps; expected <folder>/<id>.png or .tiff in it")
    entries: list[tuple[Path, str, Path | None]] = []
    for folder in sorted({*maps, *annotations.folders()} - {GOOD}):
        masks, unmatched = annotations.pair(folder, maps.get(folder, {}))
        if unmatched:
            raise FedRobustError(f"{unmatched[0]}: this ground truth has no map in {parent / folder}")
        entries += [(maps[folder][name], folder, mask) for name, mask in masks.items()]
    return entries + [(path, GOOD, None) for path in maps.get(GOOD, {}).values()]


def evaluate_folder(dataset: Path, name: str, maps: Path, threads: int = 0) -> dict[str, Any]:
    """The content of metrics.json for one object."""
    require((dataset / name).is_dir(), f"{dataset}: {unknown('object', name, list_objects(dataset))}")
    require(maps.is_dir(), f"{maps}: the anomaly maps folder does not exist")
    annotations = Annotations.of(dataset / name)
    entries = _pair(annotations, maps_parent(maps, name))
    good_images = {path.stem: path for path in list_images(dataset / name / "test" / GOOD)}
    left_out = good_images.keys() - {path.stem for path, folder, _ in entries if folder == GOOD}
    if left_out:
        log.warning("%d good test images have no map (first: %s)", len(left_out), good_images[min(left_out)])

    def read(entry: tuple[Path, str, Path | None]) -> tuple[Path, np.ndarray, str, GroundTruth | None]:
        path, folder, mask = entry
        scores = read_plane(path)
        require(scores.dtype.kind != "f" or np.isfinite(scores).all(), f"{path}: holds NaN or infinity")
        return path, scores, folder, annotations.read(mask, path) if mask else None

    mask_shapes: set[tuple[int, ...]] = set()

    def good_shape(path: Path, stored: tuple[int, ...]) -> tuple[int, ...]:
        """The size of the object's masks, unless the image itself shows that sizes are mixed."""
        if mask_shapes == {stored}:
            return stored
        if path.stem in good_images and (annotations.types is None or len(mask_shapes) != 1):
            return decode(good_images[path.stem]).size[::-1]
        return next(iter(mask_shapes)) if len(mask_shapes) == 1 else stored

    def fitted() -> Iterator[tuple[np.ndarray, str, GroundTruth | None]]:
        warned = False
        with stage(f"{name}: reading maps", len(entries)) as advance:
            for path, scores, folder, truth in read_ahead(read, entries, threads):
                if truth:
                    mask_shapes.add(truth.shape)
                    if not truth.defects:
                        log.warning("%s: its mask is empty, so it counts for image metrics only", path)
                height, width = truth.shape if truth else good_shape(path, scores.shape)
                if scores.shape != (height, width):
                    if not warned:
                        log.warning("%s: resized to %d x %d, as are others of another size", path, width, height)
                    warned = True
                    image = Image.fromarray(scores.astype(scores.dtype.newbyteorder("=")))
                    scores = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
                yield scores, folder, truth
                advance(1)

    return evaluate_stream(fitted(), len(entries)) | {"object_name": name}
