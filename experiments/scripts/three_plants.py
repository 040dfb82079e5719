"""Rearrange KolektorSDD (in the MVTec layout) as three plants with unlike cameras, for docs/plants.md."""

import argparse
from itertools import cycle
from pathlib import Path

from fedrobust.data.files import list_images
from fedrobust.data.images import CameraProfile, read_image

CAMERAS = {
    "north": CameraProfile(),
    "south": CameraProfile(gamma=0.6, noise=4),
    "west": CameraProfile(gamma=1.4, blur=0.004),
}
TARGETS = {"train/good": "plants/{}/OK", "test/crack": "plants/{}/NG", "test/good": "unseen/{}"}
DEFECTS_EACH = 5


def item_of(path: Path) -> str:
    return path.stem.split("_")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("category", type=Path, help="holds train/good, test/good and test/crack")
    parser.add_argument(
        "output_dir", type=Path, help="gets plants/<plant>/OK and NG, and good parts that no run sees in unseen/"
    )
    arguments = parser.parse_args()
    images = {source: list_images(arguments.category / source) for source in TARGETS}
    plant_of = {}  # an item's cracked surfaces go where its good ones are
    for source in ("train/good", "test/good"):
        plant_of |= dict(zip(sorted(set(map(item_of, images[source]))), cycle(CAMERAS)))
    for source, target in TARGETS.items():
        for plant, camera in CAMERAS.items():
            own = [path for path in images[source] if plant_of.get(item_of(path)) == plant]
            folder = arguments.output_dir / target.format(plant)
            folder.mkdir(parents=True)
            for seed, path in enumerate(own[: DEFECTS_EACH if "crack" in source else None]):
                camera.apply(read_image(path), seed).convert("L").save(folder / f"{path.stem}.png", compress_level=1)


if __name__ == "__main__":
    main()
