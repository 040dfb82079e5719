"""The one place where image files are listed and decoded."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps, UnidentifiedImageError

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import file_digest
from fedrobust.core.limits import MAX_IMAGE_PIXELS
from fedrobust.data.ignore import blanked
from fedrobust.data.truth import solid

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")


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
def opened(path: Path | str, content: bytes | None = None) -> Iterator[Image.Image]:
    """The decoded, upright image, in the mode it was stored in. With `content`, the path only names it."""
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=_FORMATS) as image:
            require(
                image.width * image.height <= MAX_IMAGE_PIXELS,
                f"{image.width} x {image.height} is over the limit of {MAX_IMAGE_PIXELS:,} pixels",
            )
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except Exception as error:  # a damaged header can make Pillow raise almost anything
        unknown = isinstance(error, UnidentifiedImageError) and f"it is none of {', '.join(_FORMATS)}"
        cause = unknown or getattr(error, "strerror", None) or error
        raise FedRobustError(f"{path}: cannot be read as an image: {cause}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB. 16-bit values are scaled, and floats are taken to run from 0 to 1."""
    if image.mode.startswith(("I", "F")):
        full = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32)
        require(values.min() >= 0 and values.max() <= full, f"its values must lie between 0 and {full}")
        image = Image.fromarray(np.rint(values * (255 / full)).astype(np.uint8))
    return image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")


def read_image(path: Path | str, content: bytes | None = None) -> Image.Image:
    with opened(path, content) as image:
        return to_rgb(image)


Frame = str | PathLike[str] | Image.Image | np.ndarray


def as_picture(frame: Frame) -> Image.Image:
    """A file, a Pillow image, or an array `[height, width]` or `[height, width, 1, 3 or 4]` in RGB order."""
    if isinstance(frame, str | PathLike):
        return read_image(Path(frame).expanduser())
    if isinstance(frame, Image.Image):
        return to_rgb(ImageOps.exif_transpose(frame))
    values = np.atleast_3d(frame)
    require(
        np.ndim(frame) in (2, 3) and values.shape[2] in (1, 3, 4) and 0 < values[..., 0].size <= MAX_IMAGE_PIXELS,
        f"a frame must be [height, width] or [height, width, 1, 3 or 4], of at most {MAX_IMAGE_PIXELS:,} pixels, "
        f"not {list(np.shape(frame))}",
    )
    if values.dtype != np.uint8:
        full = 65535 if values.dtype == np.uint16 else 1
        require(
            (full > 1 or values.dtype.kind == "f") and values.min() >= 0 and values.max() <= full,
            f"a frame must hold uint8, uint16, or floats from 0 to 1; this one holds other {values.dtype} values",
        )
        values = np.rint(values.astype(np.float32) * (255 / full)).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values[..., :3]).convert("RGB")


def list_inputs(given: list[Path]) -> list[Path]:
    """The image files that a command line names, as files or as folders."""
    paths: list[Path] = []
    for path in given:
        require(path.exists(), f"{path}: no such file or folder")
        found = images_below(path) if path.is_dir() else [path]
        require(found, f"{path}: holds no images")
        paths += found
    return paths


@dataclass(frozen=True)
class IgnoreFile:
    """A site's ignore mask: white is ignored."""

    path: Path = field(repr=False)
    sha256: str


@lru_cache(maxsize=8)
def _read_ignore(file: IgnoreFile) -> np.ndarray:
    return solid(np.asarray(read_image(file.path)).max(2))


@dataclass(frozen=True)
class CameraProfile:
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
    camera: CameraProfile | None = None
    ignore_file: IgnoreFile | None = None
    group: str = ""  # as the user named it
    repeat_of: str = ""  # with no named group: the SHA-256 of the first of the photos that nearly repeat it
    calibration: bool = False  # the user set it apart for the threshold

    @classmethod
    def of(cls, path: Path, image: Image.Image) -> "Photo":
        return cls(path.absolute(), file_digest(path), image.size)

    @classmethod
    def checked(cls, path: Path) -> "Photo":
        return cls.of(path, read_image(path))

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for photos with equal pixels, wherever their files are."""
        return self.sha256, self.camera, self.ignore_file

    @property
    def cluster(self) -> str:
        """Equal for photos that are not independent evidence. Other photos can change it, so no release may use it."""
        return self.group or self.repeat_of or self.sha256

    @property
    def ignore(self) -> np.ndarray | None:
        return _read_ignore(self.ignore_file) if self.ignore_file else None

    def read(self) -> Image.Image:
        """A camera may reuse a name, and caches and ledgers know a photo by its hash."""
        content = self.path.read_bytes()
        require(hashlib.sha256(content).hexdigest() == self.sha256, f"{self.path}: has changed since it was checked")
        image = read_image(self.path, content)
        return blanked(self.camera.apply(image, int(self.sha256[:8], 16)) if self.camera else image, self.ignore)
