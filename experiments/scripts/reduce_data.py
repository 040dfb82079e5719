"""Make the reduced copies behind docs/results.md from the downloads of MVTec AD's bottle and of KolektorSDD."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from fedrobust.data.files import list_images

TEST_ITEMS = {f"kos{number:02}" for number in (3, 17, 20, 23, 25, 27, 28, 32, 33, 35)}
COPIES = {"kos26", "kos34"}  # of kos01 and kos27, byte for byte


def bottle(download: Path) -> Iterator[tuple[Path, Path]]:
    """Each file, and where it goes."""
    for folder in download.glob("*/*/"):
        yield from ((path, path.relative_to(download)) for path in list_images(folder))


def commutator(download: Path) -> Iterator[tuple[Path, Path]]:
    """Good images are split by item, and every cracked one is for the test."""
    for path in download.glob("kos*/Part*.jpg"):
        item, mask = path.parent.name, path.with_name(f"{path.stem}_label.bmp")
        name = f"{item}_{path.name}"
        if item in COPIES:
            continue
        if Image.open(mask).getbbox():
            yield path, Path("test/crack", name)
            yield mask, Path("ground_truth/crack", f"{item}_{path.stem}_mask.png")
        else:
            yield path, Path("test/good" if item in TEST_ITEMS else "train/good", name)


SETS = {"bottle": (bottle, "RGB", (320, 320)), "commutator": (commutator, "L", (192, 480))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("download", type=Path, help="MVTec AD's folder bottle, or the folder that holds kos01")
    parser.add_argument("data_root", type=Path, help="gets a folder of that name")
    arguments = parser.parse_args()
    files_of, mode, size = SETS[arguments.name]
    files, folder = list(files_of(arguments.download)), arguments.data_root / arguments.name
    if not files:
        parser.error(f"{arguments.download}: holds no images in the layout of that download")
    if folder.exists():
        parser.error(f"{folder}: exists already")
    for source, place in files:
        (target := folder / place).parent.mkdir(parents=True, exist_ok=True)
        if place.parts[0] == "ground_truth":
            mask = Image.open(source).convert("L").resize(size, Image.Resampling.NEAREST)
            mask.point(lambda level: 255 * bool(level)).save(target)
        else:
            image = Image.open(source).convert(mode).resize(size, Image.Resampling.LANCZOS)
            image.save(target.with_suffix(".jpg"), quality=92)


if __name__ == "__main__":
    main()
