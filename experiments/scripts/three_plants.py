"""Rearrange KolektorSDD (in the MVTec layout) as three plants with unlike cameras, for docs/plants.md."""

import argparse
from pathlib import Path

from fedrobust.data.files import list_images
from fedrobust.data.images import CameraProfile, read_image

CAMERAS = {
    "north": CameraProfile(),
    "south": CameraProfile(gamma=0.6, noise=4),
    "west": CameraProfile(gamma=1.4, blur=0.004),
}
DEFECTS_EACH = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("category", type=Path, help="holds train/good, test/good and test/crack")
    parser.add_argument("output_dir", type=Path, help="gets plants/<plant>/OK and NG, and unseen good parts in line/")
    arguments = parser.parse_args()
    for source, target in (("train/good", "plants/{}/OK"), ("test/crack", "plants/{}/NG"), ("test/good", "line/{}")):
        paths = list_images(arguments.category / source)
        items = sorted({path.stem.split("_")[0] for path in paths})
        for number, (plant, camera) in enumerate(CAMERAS.items()):
            own = [path for path in paths if path.stem.split("_")[0] in items[number :: len(CAMERAS)]]
            folder = arguments.output_dir / target.format(plant)
            folder.mkdir(parents=True)
            for seed, path in enumerate(own[: DEFECTS_EACH if "crack" in source else None]):
                camera.apply(read_image(path), seed).convert("L").save(folder / f"{path.stem}.png", compress_level=1)


if __name__ == "__main__":
    main()
