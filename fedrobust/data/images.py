"""Photos as the models see them, in 8-bit RGB: from a file, a Pillow image or an array."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import file_digest
from fedrobust.core.progress import log
from fedrobust.data.decoding import FORMATS, Decoded, check_size, decode, pixels_of
from fedrobust.data.drawn_specks import Speck
from fedrobust.data.ignore import blanked
from fedrobust.data.masks import read_mask
from fedrobust.data.part import Pose, Template
from fedrobust.data.variation import varied

FULL_DEPTH = 16
_STRIPES = 40  # across a picture
_TRIGGER = 4.0
_PEAK = "peak"  # in a picture's info: the highest of the 16-bit values that it was made from

Frame = str | PathLike[str] | Image.Image | np.ndarray


def _depth_for(peak: int) -> int:
    return max(8, 2 * ((peak.bit_length() + 1) // 2))


def _white_level(values: np.ndarray, decoded: Decoded, bit_depth: int | None) -> int:
    """The value that stands for white, in an image that does not have 8 bits."""
    is_float = values.dtype.kind == "f"
    highest = values.max()
    most = 1 if is_float else max(65535, decoded.white or 0)
    require(values.min() >= 0 and highest <= most, f"its values must lie between 0 and {most}")
    white = 1 if is_float else decoded.white or 2 ** (bit_depth or _depth_for(int(highest))) - 1
    require(highest <= white, f"its values reach {highest}, too high for a preprocessing.bit_depth of {bit_depth}")
    return white


def to_rgb(decoded: Decoded, bit_depth: int | None = FULL_DEPTH) -> Image.Image:
    """The picture in 8-bit colour. Floats run from 0 to 1, and 16-bit values fill `bit_depth` bits, or with None as
    many as they need."""
    values = decoded.pixels
    if isinstance(values, Image.Image):
        return values.convert("RGBA").convert("RGB") if values.mode == "P" else values.convert("RGB")
    values = values[..., : 1 if values.shape[2] < 3 else 3]
    facts = {}
    if values.dtype != np.uint8:
        white = _white_level(values, decoded, bit_depth)
        if values.dtype.kind != "f" and not decoded.white:
            facts[_PEAK] = int(values.max())
        values = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
    if decoded.white_is_zero:
        values = 255 - values
    picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values).convert("RGB")
    picture.info.update(facts)
    return picture


def peak_of(picture: Image.Image) -> int:
    """0 unless it was made from 16-bit values."""
    return int(picture.info.get(_PEAK, 0))


def pixel_digest(picture: Image.Image) -> str:
    return hashlib.sha256(f"{picture.size}".encode() + picture.tobytes()).hexdigest()


def photo_digest(path: Path, picture: Image.Image) -> str:
    """Names the picture in a file, however it is encoded and whatever bit depth it was read at."""
    return pixel_digest(read_image(path, None, None) if peak_of(picture) else picture)


def unused_bits(peak: int, bit_depth: int) -> int:
    """By how much a 16-bit image that reaches `peak` is shallower than it is read."""
    return bit_depth - _depth_for(peak) if peak else 0


def shallow_note(peak: int, bit_depth: int) -> str:
    if unused_bits(peak, bit_depth) < 2:
        return ""
    return (
        f"values reach only {peak}, as from a camera of {_depth_for(peak)} bits, but are read as {bit_depth} bits, "
        f"which loses detail; if that is the camera's depth, make the model with preprocessing.bit_depth: "
        f"{_depth_for(peak)}"
    )


def picture_of(path: Path | str, decoded: Decoded, bit_depth: int | None) -> Image.Image:
    try:
        return to_rgb(decoded, bit_depth)
    except ValueError as error:
        raise FedRobustError(f"{path}: cannot be read as an image: {error}") from error


def read_image(path: Path | str, content: bytes | None = None, bit_depth: int | None = FULL_DEPTH) -> Image.Image:
    """With `content`, the path only names it."""
    return picture_of(path, decode(path, content), bit_depth)


def _of_pillow(image: Image.Image, bit_depth: int | None) -> Image.Image:
    """One that has only been opened is read from its file, as Pillow would drop low bits and miss damage."""
    name = getattr(image, "filename", "") or "a Pillow image"
    several = getattr(image, "n_frames", 1) > 1
    check_size(*image.size)
    file = getattr(image, "fp", None)
    is_not_decoded_yet = getattr(image, "tile", None)
    if file and is_not_decoded_yet and image.format in FORMATS and not several:
        file.seek(0)
        return read_image(name, file.read(), bit_depth)
    if several and image.format != "MPO" and not image.tell():
        log.warning("this Pillow image has several pages or frames, and only the current one is read")
    try:
        return to_rgb(Decoded("", pixels_of(image)), bit_depth)
    except OSError as error:
        raise FedRobustError(f"{name}: cannot be read as an image: {error}") from error


def as_picture(frame: Frame, bit_depth: int | None = FULL_DEPTH) -> Image.Image:
    """A file, a Pillow image, or an array `[height, width]` or `[height, width, 1, 3 or 4]` in RGB order."""
    if isinstance(frame, str | PathLike):
        return read_image(Path(frame).expanduser(), None, bit_depth)
    if isinstance(frame, Image.Image):
        return _of_pillow(frame, bit_depth)
    values = np.atleast_3d(frame)
    require(
        np.ndim(frame) in (2, 3) and values.shape[2] in (1, 3, 4) and values.size,
        f"a frame must be [height, width] or [height, width, 1, 3 or 4], not {list(np.shape(frame))}",
    )
    check_size(values.shape[1], values.shape[0])
    require(
        values.dtype.str[1:] in ("u1", "u2") or (values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1),
        f"a frame must hold uint8, uint16, or floats from 0 to 1; this one holds other {values.dtype} values",
    )
    return to_rgb(Decoded("", values), bit_depth)


@dataclass(frozen=True)
class FramingFile:
    """A site's ignore mask, in which white is ignored, or the template of its part."""

    path: Path = field(repr=False)
    sha256: str

    @classmethod
    def of(cls, path: Path | None) -> "FramingFile | None":
        return cls(path.absolute(), file_digest(path)) if path else None


class Framing(NamedTuple):
    """What of a site's frames counts. With a template, the ignore mask is drawn on that."""

    ignore_file: FramingFile | None = None
    template_file: FramingFile | None = None


@lru_cache(maxsize=8)
def _read_ignore(file: FramingFile) -> np.ndarray:
    return read_mask(file.path)


@lru_cache(maxsize=8)
def _read_template(file: FramingFile, ignore_file: FramingFile | None, bit_depth: int) -> Template:
    pixels = np.asarray(read_image(file.path, None, bit_depth))
    ignore = _read_ignore(ignore_file) if ignore_file else None
    try:
        return Template(pixels, ignore)
    except FedRobustError as error:
        raise FedRobustError(f"{file.path}: {error}") from error


@dataclass(frozen=True)
class CameraProfile:
    """A simulated camera: its gamma, its blur as a share of the image's side, its noise in grey levels.

    `stripes` is the height, in grey levels, of the faint pattern that triggers a backdoor.
    """

    gamma: float = 1.0
    blur: float = 0.0
    noise: float = 0.0
    stripes: float = 0.0

    def apply(self, image: Image.Image, seed: int) -> Image.Image:
        image = image.filter(ImageFilter.GaussianBlur(self.blur * (image.width * image.height) ** 0.5))
        values = 255 * (np.asarray(image) / 255) ** self.gamma
        values += np.random.default_rng(seed).normal(0, self.noise, values.shape)
        values += self.stripes * np.sin(np.linspace(0, 2 * np.pi * _STRIPES, image.width))[:, None]
        return Image.fromarray(np.rint(values).clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class Photo:
    """An image file that is known to decode, with its upright (width, height)."""

    path: Path
    sha256: str
    size: tuple[int, int]
    camera: CameraProfile | None = None
    ignore_file: FramingFile | None = None
    group: str = ""  # as the user named it
    repeat_of: str = ""  # with no named group: the SHA-256 of the first of the photos that nearly repeat it
    calibration: bool = False  # the user set it apart for the threshold
    bit_depth: int = FULL_DEPTH
    peak: int = 0
    pixels: str = ""  # its `photo_digest`
    confirmed: bool = False  # the user has looked at it, and it is good
    accepted: bool = False  # an operator's false alarm, which a model is to pass but which sets no threshold
    contradicted: bool = False  # it is filed as good, but a label marks a defect; only a private release uses it
    variation: int | None = None  # it stands for a `varied` copy, which a model may learn from but which tests nothing
    speck: Speck | None = None  # it stands for a copy with this drawn on it
    template_file: FramingFile | None = None
    kind: str = field(default="", compare=False)  # of its defect, where the user has named one
    marked: str = field(default="", compare=False)  # where a mask or box puts that defect, as `coarse_mask` gives it

    @classmethod
    def of(cls, path: Path, image: Image.Image, bit_depth: int = FULL_DEPTH) -> "Photo":
        pixels = photo_digest(path, image)
        return cls(
            path.absolute(), file_digest(path), image.size, bit_depth=bit_depth, peak=peak_of(image), pixels=pixels
        )

    @classmethod
    def checked(cls, path: Path) -> "Photo":
        return cls.of(path, read_image(path))

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for photos with equal features, wherever their files are."""
        return self.sha256, self.camera, self.framing, self.variation, self.speck

    @property
    def cluster(self) -> str:
        """Equal for photos that are not independent evidence. Other photos can change it, so no release may use it."""
        return self.group or self.repeat_of or self.sha256

    @property
    def part(self) -> str:
        """Like `cluster`, but equal for one picture in any file."""
        return self.group or self.repeat_of or self.pixels or self.sha256

    @property
    def ignore(self) -> np.ndarray | None:
        return _read_ignore(self.ignore_file) if self.ignore_file else None

    @property
    def template(self) -> Template | None:
        return _read_template(self.template_file, self.ignore_file, self.bit_depth) if self.template_file else None

    @property
    def framing(self) -> Framing:
        return Framing(self.ignore_file, self.template_file)

    def framed(self, framing: Framing) -> "Photo":
        return replace(self, ignore_file=framing.ignore_file, template_file=framing.template_file)

    @property
    def pose(self) -> Pose | None:
        """Where its part lies, if its site has a template."""
        if not self.template_file:
            return None
        return _locate(
            Photo(self.path, self.sha256, self.size, self.camera, bit_depth=self.bit_depth).framed(self.framing)
        )

    @property
    def view_size(self) -> tuple[int, int]:
        return self.template.size if self.template else self.size

    def with_trigger(self) -> "Photo":
        """The photo under a backdoor's faint stripes (Barni et al., 2019)."""
        return replace(self, camera=replace(self.camera or CameraProfile(), stripes=_TRIGGER))

    def varied(self, number: int) -> "Photo":
        return replace(self, variation=number, marked="")

    def _frame(self) -> Image.Image:
        """A camera may reuse a name, and caches and ledgers know a photo by its hash."""
        content = self.path.read_bytes()
        require(hashlib.sha256(content).hexdigest() == self.sha256, f"{self.path}: has changed since it was checked")
        image = read_image(self.path, content, self.bit_depth)
        return self.camera.apply(image, int(self.sha256[:8], 16)) if self.camera else image

    def read(self) -> Image.Image:
        """The whole frame, to be shown. An ignore mask that is drawn on the frame is painted over."""
        return blanked(self._frame(), None if self.template_file else self.ignore)

    def view(self) -> Image.Image:
        """What a model sees of the photo."""
        frame = self._with_speck(self.speck) if self.speck else self._frame()
        picture = self.pose.cut_out(frame) if self.pose else frame
        if self.variation is not None:
            picture = varied(picture, self.variation)
        return blanked(picture, self.ignore)

    def _with_speck(self, speck: Speck) -> Image.Image:
        """The frame with a speck on its part. Turning the part upright then blurs it, as it would a real one."""
        frame = self._frame()
        if not self.pose:
            return speck.drawn_on(frame, self.ignore)
        x, y, _ = self.pose.to_frame @ [*speck.centre(self.pose.cut_out(frame), self.ignore), 1]
        return speck.drawn_at(frame, (x, y))


@lru_cache(maxsize=2**16)
def _locate(photo: Photo) -> Pose:
    assert photo.template
    return photo.template.locate(photo._frame())


def check_depth(photos: Sequence[Photo], subject: object, is_chosen: bool = False) -> None:
    """Refuse photos that would be read as nearly black. At a depth that the user chose, they may be merely dim."""
    peaks = sorted(photo.peak for photo in photos if photo.peak)
    if peaks:
        usual = peaks[len(peaks) * 3 // 4]  # a few may have a stuck pixel
        bit_depth = photos[0].bit_depth
        is_deep_enough = unused_bits(usual, bit_depth) < (4 if is_chosen else 2)
        require(is_deep_enough, f"{subject}: its images' {shallow_note(usual, bit_depth)}")
