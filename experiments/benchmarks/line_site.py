"""What the benchmarks of the line share: one site's model with the `recommended` settings, and ELPV's cells."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedrobust.config.files import load_config
from fedrobust.data import elpv
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.site import Site
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.scoring.cached import Scoring

CONFIG = load_config("recommended", {})


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=Path, required=True, help="keeps the features, as for lessons.py")
    parser.add_argument("--part", choices=["final", "tuning"], default="final", help="of ELPV's cells")
    parser.add_argument("--seeds", type=int, default=5)


def elpv_photos(part: str) -> tuple[list[Photo], list[Photo]]:
    """Good and defective, each with its module as its group."""
    cells = [cell for cell in elpv.cells() if cell.tuning == (part == "tuning")]
    photos = {cell: replace(Photo.checked(cell.path), group=str(cell.module)) for cell in cells}
    return tuple([photo for cell, photo in photos.items() if cell.label == label] for label in ("OK", "NG"))


@dataclass(frozen=True)
class Line:
    scoring: Scoring

    @classmethod
    def of(cls, photos: Sequence[Photo], folder: Path) -> "Line":
        spec = feature_spec(CONFIG, "", [photo.size for photo in photos])
        return cls(Scoring(open_store(CONFIG, spec, ArrayCache(folder / "cache")), keep=True))

    def model(self, good: list[Photo], defective: list[Photo]) -> Detector:
        """A fifth of the good images is held out."""
        images = [photo for at, photo in enumerate(good) if at % 5], good[::5], defective
        site = Site(0, 1, "line", *images, self.scoring.store, CONFIG, True, [])
        return site.for_the_line(site.personalize(None))
