"""The one place where image files are listed and decoded."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from fedrobust.errors import FedRobustError, require
from fedrobust.hashing import file_digest
from fedrobust.limits import MAX_IMAGE_PIXELS

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")

# Our own, lower limit refuses such files with a plain message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def visible(folder: Path) -> list[Path]:
    """The folder's entries by name, without hidden ones; none if there is no such folder."""
    if not folder.is_dir():
        return []
    return sorted(p for p in folder.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX")


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def list_images(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in suffixes and not path.is_dir()]


def images_below(folder: Path) -> list[Path]:
    """The images in a folder and in all folders under it."""
    return list_images(folder) + [path for child in subfolders(folder) for path in images_below(child)]


def by_id(paths: list[Path]) -> dict[str, Path]:
    """Files by their name without its extension, which is what pairs images, masks and maps."""
    found: dict[str, Path] = {}
    for path in paths:
        require(path.stem not in found, f"{path}: has the same id as {found.get(path.stem)}; keep one")
        found[path.stem] = path
    return found


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The decoded, upright image, in the mode it was stored in."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            require(
                image.width * image.height <= MAX_IMAGE_PIXELS,
                f"{image.width} x {image.height} is over the limit of {MAX_IMAGE_PIXELS:,} pixels",
            )
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FedRobustError(f"{path}: cannot be read as an image: {cause}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB. 16-bit values are scaled, and floats are taken to run from 0 to 1."""
    if image.mode.startswith(("I", "F")):
        full = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32)
        require(values.min() >= 0 and values.max() <= full, f"its values must lie between 0 and {full}")
        image = Image.fromarray(np.rint(values * (255 / full)).astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def read_image(path: Path) -> Image.Image:
    with opened(path) as image:
        return to_rgb(image)


@dataclass(frozen=True)
class Look:
    """A simulated camera: its gamma, its blur as a share of the image's side, its noise in grey levels."""

    gamma: float = 1.0
    blur: float = 0.0
    noise: float = 0.0

    def apply(self, image: Image.Image, seed: int) -> Image.Image:
        image = image.filter(ImageFilter.GaussianBlur(self.blur * (image.width * image.height) ** 0.5))
        values = 255 * (np.asarray(image) / 255) ** self.gamma
        values += np.random.default_rng(seed).normal(0, self.noise, values.shape)
        return Image.fromarray(np.rint(values).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class Photo:
    """An image file that is known to decode, with its upright (width, height)."""

    path: Path
    sha256: str
    size: tuple[int, int]
    look: Look | None = None

    @classmethod
    def checked(cls, path: Path) -> "Photo":
        size = read_image(path).size
        return cls(path.absolute(), file_digest(path), size)

    @property
    def key(self) -> tuple[str, Look | None]:
        """Equal for photos with equal pixels, wherever their files are."""
        return self.sha256, self.look

    def read(self) -> Image.Image:
        image = read_image(self.path)
        return self.look.apply(image, int(self.sha256[:8], 16)) if self.look else image
