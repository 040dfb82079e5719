"""From an image file to the values that it stores, upright. Every image, mask and map is decoded here."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_PIECES_OF_AN_IMAGE

FORMATS = {
    "PNG": ".png",
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp .dib",
    "WEBP": ".webp",
    "PPM": ".pgm .ppm .pbm .pnm .pfm",
    "JPEG2000": ".jp2 .j2k .jpx",
    "AVIF": ".avif",
    "GIF": ".gif",
    "QOI": ".qoi",
    "PCX": ".pcx",
    "SUN": ".ras",
    "TGA": ".tga",  # last, as it has no signature
}
IMAGE_SUFFIXES = tuple(" ".join(FORMATS.values()).split())
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ALWAYS_COMPRESSED = ("WEBP", "JPEG2000", "AVIF", "GIF", "QOI")
_ZEROS = bytes(128)  # more than compressed pixels end with
_JPEG_DAMAGE = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")
_UNFINISHED = "its end is missing, as if it were still being copied"
_OVER_THE_LIMIT = f"is over the limit of {MAX_IMAGE_PIXELS:,} pixels"

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # we check for what it would only log


@dataclass(frozen=True)
class Decoded:
    """`pixels` is a Pillow image of 8 bits or fewer, or an array `[height, width, channels]` of grey, RGB and alpha.

    `white` is the largest value, where the file states it.
    """

    format: str
    pixels: Image.Image | np.ndarray
    white: int | None = None
    white_is_zero: bool = False

    @property
    def suffix(self) -> str:
        own = f".{self.format.lower()}"
        return own if own in IMAGE_SUFFIXES else FORMATS[self.format].split()[0]

    @property
    def size(self) -> tuple[int, int]:
        pixels = self.pixels
        return pixels.size if isinstance(pixels, Image.Image) else (pixels.shape[1], pixels.shape[0])


def check_size(width: int, height: int) -> None:
    require(width * height <= MAX_IMAGE_PIXELS, f"{width} x {height} {_OVER_THE_LIMIT}")
    require(width * height, "it has no pixels")


def _check_pages(count: int) -> None:
    require(count == 1, f"it has {count} pages or frames, and must have one: save each as a file of its own")


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """EXIF's orientations 2 to 4 are flips, and 5 to 8 are the same flips after a transposition."""
    if orientation not in range(2, 9):
        return values
    flipped = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    return np.flip(values.swapaxes(0, 1) if orientation > 4 else values, flipped)


def exif_orientation(path: Path) -> int:
    """How a photo is turned or flipped when it is read. 1 is not at all."""
    with suppress(OSError), Image.open(path, formats=list(FORMATS)) as image:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def pixels_of(image: Image.Image) -> Image.Image | np.ndarray:
    check_size(*image.size)
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return np.atleast_3d(np.asarray(image)) if image.mode.startswith(("I", "F")) else image


def _check_tiff_page(page: Any, content: bytes) -> None:
    check_size(page.imagewidth, page.imagelength)
    require(page.tilewidth * page.tilelength <= MAX_IMAGE_PIXELS, f"a tile {_OVER_THE_LIMIT}")
    for start, length in zip(page.dataoffsets, page.databytecounts, strict=True):
        zeroed = page.compression != 1 and length and not any(content[start : start + length][-len(_ZEROS) :])
        require(start + length <= len(content) and not zeroed, _UNFINISHED)


def _tiff(content: bytes) -> Decoded:
    """Pillow misreads colour of more than 8 bits, and tifffile converts no colours, so each has its part."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(io.BytesIO(content)) as tiff:
        pages: list[Any] = [page.aspage() for page in islice(tiff.pages, MAX_PIECES_OF_AN_IMAGE)]
        require(len(pages) < MAX_PIECES_OF_AN_IMAGE, f"it has {len(pages):,} pages or more, and must have one")
        next_page = content[tiff.pages.next_page_offset or 0 :][: tiff.tiff.offsetsize]
        require(pages and all(page.tags for page in pages) and not any(next_page), _UNFINISHED)
        pages += [nested.aspage() for page in pages for nested in page.pages or ()]
        page, *others = [page for page in pages if not page.is_reduced and not page.is_mask] or pages
        for each in (page, *others[:2]):
            _check_tiff_page(each, content)
        stack = tiff.series[0]
        require((tiff.imagej_metadata or {}).get("images", 1) * page.size <= max(stack.size, page.size), _UNFINISHED)
        if tiff.is_imagej and stack.axes == "CYX" and len(others) == 2:  # how ImageJ saves colour of 16 bits
            return Decoded("TIFF", np.moveaxis(stack.asarray(maxworkers=1), 0, 2))
        _check_pages(max(page.imagedepth + len(others), stack.size // stack.keyframe.size))  # a stack can have one page
        colours = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}.get(page.photometric)
        bits = int(np.max(page.bitspersample))
        if bits < 8 or (bits == 8 and not colours):
            image = Image.open(io.BytesIO(content), formats=["TIFF"])
            image.seek(pages.index(page))
            shown = pixels_of(image)
            if bits == 1 and page.photometric == PHOTOMETRIC.MINISWHITE:
                return Decoded("TIFF", 255 * np.atleast_3d(~np.asarray(shown)).astype(np.uint8), white_is_zero=True)
            return Decoded("TIFF", shown)
        alpha = any(extra != EXTRASAMPLE.UNSPECIFIED for extra in page.extrasamples[:1])
        inks = page.photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel == 4
        require(
            inks or page.photometric == PHOTOMETRIC.PALETTE or (colours and page.samplesperpixel <= 4),
            f"it is {getattr(page.photometric, 'name', 'of an unknown kind')} with {page.samplesperpixel} channels of "
            f"{bits} bits; save it as grey or RGB",
        )
        require(colours != 1 or page.samplesperpixel == 1 + alpha, "it has several grey channels, and must have one")
        values = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, 2)
        values = values.reshape(*values.shape[:2], -1)
        white = 2**bits - 1 if 8 < bits < 16 else None
        if page.photometric == PHOTOMETRIC.PALETTE:
            values = page.colormap.T[values[..., 0]]
            white = 65535 if page.colormap.max() > 255 else 255
        elif inks:
            left = 1 - values.astype(np.float32) / (1 if values.dtype.kind == "f" else 2**bits - 1)
            values = left[..., :3] * left[..., 3:]
            white = None
        else:
            values = values[..., : (colours or 0) + alpha]
            if values.dtype == np.int8 or (values.dtype.kind in "iu" and values.max() > 65535):
                white = np.iinfo(values.dtype).max
        orientation = int(page.tags.valueof("Orientation", 1))
        return Decoded("TIFF", upright(values, orientation), white, page.photometric == PHOTOMETRIC.MINISWHITE)


def _check_jpeg_data(content: bytes) -> None:
    """Refuse a JPEG whose decoder warns of damage. Pillow hides those warnings, and fills the damage in."""
    try:
        simplejpeg.decode_jpeg(content, "GRAY", min_width=1, min_height=1, strict=True)
    except ValueError as error:  # it also refuses some rare forms that Pillow reads
        require(not any(warning in str(error) for warning in _JPEG_DAMAGE), f"it is damaged: {error}")


def _check_jpeg(content: bytes, header_end: int, size: tuple[int, int]) -> None:
    """A camera may add smaller previews, but one of the same size is another frame."""
    end = content.find(b"\xff\xd9", header_end)
    following = None
    require(end >= 0, _UNFINISHED)
    scans = content.count(b"\xff\xda", header_end, end)
    require(scans <= MAX_PIECES_OF_AN_IMAGE, f"it is over the limit of {MAX_PIECES_OF_AN_IMAGE:,} scans")
    _check_jpeg_data(content)
    with suppress(OSError, ValueError):
        following = Image.open(io.BytesIO(content[content.index(b"\xff\xd8\xff", end) :]), formats=["JPEG"])
    _check_pages(2 if following and following.size == size else 1)


def _other(file: IO[bytes]) -> Decoded:
    image: Any = Image.open(file, formats=list(FORMATS))
    check_size(*image.size)
    header_end = file.tell()
    tiles = list(image.tile)
    if image.format != "MPO":
        _check_pages(getattr(image, "n_frames", 1))
    file.seek(0)
    content = file.read()
    if image.format in ("JPEG", "MPO"):
        _check_jpeg(content, header_end, image.size)
    if image.format == "PPM":
        _check_pages(content.count(content[:header_end]))
    require(image.format not in _ALWAYS_COMPRESSED or not content.endswith(_ZEROS), _UNFINISHED)
    bits = content[content.index(b"\xff\x4f\xff\x51") + 42] % 128 + 1 if image.format == "JPEG2000" else 8
    if bits > 8:
        from imagecodecs import jpeg2k_decode

        return Decoded("JPEG2000", np.atleast_3d(jpeg2k_decode(content)), 2**bits - 1 if bits < 16 else None)
    if image.format == "PNG":
        Image.open(io.BytesIO(content)).verify()
        if tiles[0].args in ("RGB;16B", "RGBA;16B", "LA;16B"):  # of which Pillow drops the low byte
            from imagecodecs import png_decode

            return Decoded("PNG", upright(png_decode(content), image.getexif().get(ExifTags.Base.Orientation, 1)))
    if image.format == "PPM" and image.mode == "RGB" and tiles[0].codec_name == "ppm" and tiles[0].args[1] == 65535:
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, tiles[0].offset)
        return Decoded("PPM", values.reshape(image.height, image.width, 3))
    stretched = image.format == "PPM" and tiles[0].codec_name != "raw"  # by Pillow, from the maximum that it states
    return Decoded(image.format, pixels_of(image), 65535 if stretched else None)


def decode(path: Path | str, content: bytes | None = None) -> Decoded:
    """With `content`, the path only names it."""
    try:
        with Path(path).open("rb") if content is None else io.BytesIO(content) as file:
            require(file.seek(0, io.SEEK_END) <= MAX_IMAGE_BYTES, f"it is over the limit of {MAX_IMAGE_BYTES:,} bytes")
            file.seek(0)
            start = file.read(4)
            return _tiff(start + file.read()) if start in _TIFF_STARTS else _other(file)
    except Exception as error:  # a damaged header can make a decoder raise almost anything
        ours = {
            UnidentifiedImageError: f"it is none of {', '.join(FORMATS)}",
            Image.DecompressionBombError: f"it {_OVER_THE_LIMIT}",
        }
        cause = ours.get(type(error)) or getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FedRobustError(f"{path}: cannot be read as an image: {cause}") from error
