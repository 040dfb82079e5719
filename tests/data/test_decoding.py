"""One picture in every form that is read, and damaged copies of each."""

import io
import struct
import time
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import encoded
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fedrobust import FedRobustError
from fedrobust.data.decoding import decode
from fedrobust.data.images import as_picture, peak_of, read_image, shallow_note
from fedrobust.line.inspector import Frame


def picture(seed=0, height=40, width=56):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **{"photometric": "rgb" if values.ndim == 3 else None} | options)
    return file.getvalue()


def deep(values, bits=16):
    return np.rint(values / 255 * (2**bits - 1)).astype(np.uint16)


def netpbm(values, most):
    return b"P%d %d %d %d\n" % (3 + values.ndim, *values.shape[1::-1], most) + values.astype(">u2").tobytes()


def by_pillow(kind, mode=None, **options):
    return lambda x: encoded(Image.fromarray(x).convert(mode), kind, **options)


def with_preview(x, **options):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(x[::4, ::4], photometric="rgb", subfiletype=1, **options)
        writer.write(x, photometric="rgb")
    return file.getvalue()


def opaque(x):
    return np.dstack([x, np.full(x.shape[:2], np.iinfo(x.dtype).max, x.dtype)])


COLOUR = {
    **{kind: by_pillow(kind) for kind in ("PNG", "BMP", "TIFF", "PPM", "JPEG2000", "QOI", "PCX", "TGA")},
    "WebP": by_pillow("WEBP", lossless=True),
    "RGBA PNG": by_pillow("PNG", "RGBA"),
    "CMYK TIFF": by_pillow("TIFF", "CMYK"),
    "16-bit PNG": lambda x: imagecodecs.png_encode(deep(x)),
    "16-bit RGBA PNG": lambda x: imagecodecs.png_encode(opaque(deep(x))),
    "16-bit PPM": lambda x: netpbm(deep(x), 65535),
    "10-bit PPM": lambda x: netpbm(deep(x, 10), 1023),
    **{f"{how} TIFF": lambda x, how=how: tiff(deep(x), compression=how) for how in ("lzw", "zlib", "packbits", "zstd")},
    "planar TIFF": lambda x: tiff(x.transpose(2, 0, 1), planarconfig="separate"),
    "planar 16-bit TIFF": lambda x: tiff(deep(x).transpose(2, 0, 1), planarconfig="separate"),
    "tiled big-endian BigTIFF": lambda x: tiff(deep(x), tile=(16, 16), byteorder=">", bigtiff=True),
    "16-bit RGBA TIFF": lambda x: tiff(opaque(deep(x)), extrasamples=["unassalpha"]),
    "16-bit CMYK TIFF": lambda x: tiff(np.dstack([deep(255 - x), 0 * deep(x[..., 0])]), photometric="separated"),
    **{f"{kind} TIFF": lambda x, kind=kind: tiff((x / 255).astype(kind)) for kind in ("float16", "float32", "float64")},
    "TIFF with a preview": with_preview,
    "TIFF under its preview": lambda x: with_preview(x, subifds=1),
    "ImageJ's 16-bit TIFF": lambda x: tiff(deep(x).transpose(2, 0, 1), imagej=True, photometric="minisblack"),
    "12-bit JPEG 2000": lambda x: imagecodecs.jpeg2k_encode(deep(x, 12), 0, bitspersample=12, codecformat="jp2"),
    "16-bit JPEG 2000": lambda x: imagecodecs.jpeg2k_encode(deep(x), 0, codecformat="jp2"),
}
GREY = {
    **{f"grey {kind}": by_pillow(kind) for kind in ("PNG", "PPM", "GIF", "TIFF")},
    "palette TIFF": by_pillow("TIFF", "P"),
    "grey and alpha": by_pillow("PNG", "LA"),
    "16-bit grey PNG": lambda x: imagecodecs.png_encode(deep(x)),
    "16-bit grey and alpha": lambda x: imagecodecs.png_encode(opaque(deep(x))),
    "12-bit PGM": lambda x: netpbm(deep(x, 12), 4095),
    "packed 12-bit TIFF": lambda x: tiff(deep(x, 12), bitspersample=12),
    "white is zero": lambda x: tiff(255 - x, photometric="miniswhite"),
    "16-bit white is zero": lambda x: tiff(deep(255 - x), photometric="miniswhite"),
    "int32 TIFF": lambda x: tiff(deep(x).astype(np.int32)),
    "uint32 TIFF": lambda x: tiff(x.astype(np.uint32) * 0x01010101),
    "PFM": lambda x: encoded(Image.fromarray(x.astype(np.float32) / 255), "PPM"),
}
LOSSY = {
    "JPEG": by_pillow("JPEG", quality=98, subsampling=0),
    "progressive JPEG": by_pillow("JPEG", quality=98, subsampling=0, progressive=True),
    "AVIF": by_pillow("AVIF", quality=95, subsampling="4:4:4"),
    "JPEG in TIFF": by_pillow("TIFF", "YCbCr", compression="jpeg", quality=98),
    "Lab TIFF": by_pillow("TIFF", "LAB"),
}
FORMS = COLOUR | GREY | LOSSY
UNCOMPRESSED = ("BMP", "PPM", "PGM", "PFM", "TGA", "PCX")


def saved(form, values):
    values = values[..., 0] if form in GREY else values
    return FORMS[form](values), np.broadcast_to(np.atleast_3d(values), (*values.shape[:2], 3))


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=4)
@given(st.integers(0, 10**6), st.integers(17, 60), st.integers(17, 60))
def test_every_form_gives_the_pixels_of_its_png_twin(form, seed, height, width):
    content, expected = saved(form, picture(seed, height, width))
    difference = np.abs(np.asarray(read_image("f", content), int) - expected)
    assert difference.mean() < 3 if form in LOSSY else not difference.any()


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("colour", [False, True])
def test_low_bits_are_read_at_the_depth_that_is_set_and_named_at_another(bits, colour):
    values = picture() if colour else picture()[..., 0]
    low, twin = deep(values, bits), np.asarray(as_picture(values))
    for content in (imagecodecs.png_encode(low), tiff(low), netpbm(low, 65535)):
        assert np.array_equal(image := read_image("f", content, bits), twin)
        assert not shallow_note(peak_of(image), bits)
        assert shallow_note(peak_of(read_image("f", content)), 16).endswith(f"preprocessing.bit_depth: {bits}")
        with pytest.raises(FedRobustError, match=r"^f: .*too high for a preprocessing\.bit_depth"):
            read_image("f", content, bits - 2)
    for frame in (low, low.astype(">u2"), Image.open(io.BytesIO(imagecodecs.png_encode(low)))):
        assert np.array_equal(as_picture(frame, bits), twin)


def test_16_bit_files_are_rounded_to_the_nearest_of_8_bits():
    values = np.random.default_rng(0).integers(0, 65536, (20, 30, 3), np.uint16)
    for content in (imagecodecs.png_encode(values), tiff(values)):
        assert np.array_equal(read_image("f", content), np.rint(values / 257))
    for content in (imagecodecs.png_encode(values[..., 0].copy()), tiff(values[..., 0])):
        assert np.array_equal(np.asarray(read_image("f", content))[..., 0], np.rint(values[..., 0] / 257))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_upright_as_pillow_turns_a_png(orientation):
    (exif := Image.Exif())[274] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(Image.fromarray(picture()), "PNG", exif=exif))))
    for values, options in ((deep(picture()), {}), (picture(), {})):
        assert np.array_equal(
            read_image("f", tiff(values, extratags=[(274, "H", 1, orientation)], **options)), expected
        )


@pytest.mark.parametrize(
    "kind", ["TIFF", "PNG", "GIF", "WEBP", "MPO", "stack", "one header", "channels", "JPEG", "PPM"]
)
def test_several_pages_are_never_read_as_the_first(kind):
    pages = [Image.fromarray(picture(seed)) for seed in range(2)]
    stack = np.stack([picture(seed)[..., 0] for seed in range(2)])
    made = {
        "stack": lambda: tiff(deep(stack), photometric="minisblack", imagej=True),
        "one header": lambda: tiff(stack, photometric="minisblack", imagej=True, truncate=True),
        **{name: lambda: b"".join(encoded(page, kind) for page in pages) for name in ("JPEG", "PPM")},
        "channels": lambda: tiff(stack, photometric="minisblack", planarconfig="separate"),
    }
    content = made[kind]() if kind in made else encoded(pages[0], kind, save_all=True, append_images=pages[1:])
    with pytest.raises(FedRobustError, match=r"^f: .*(2 pages|several grey channels)"):
        read_image("f", content)
    for cut in (content[: int(0.7 * len(content))],) * content.startswith(b"II"):
        for damaged in (cut, cut.ljust(len(content), b"\0")):
            with pytest.raises(FedRobustError, match=r"^f: "):
                read_image("f", damaged)


@pytest.mark.parametrize("form", FORMS)
def test_a_half_copied_file_is_named_where_its_format_can_show_it(form):
    content, _ = saved(form, picture(0, 120, 160))
    raw = any(name in form for name in UNCOMPRESSED)
    raw |= content[:2] in (b"II", b"MM") and tifffile.TiffFile(io.BytesIO(content)).pages[0].compression == 1
    for share in (0.3, 0.6, 0.85):
        cut = content[: int(share * len(content))]
        for damaged in (cut, *[cut.ljust(len(content), b"\0")] * (not raw)):
            with pytest.raises(FedRobustError, match=r"^f: cannot be read as an image: \S"):
                read_image("f", damaged)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS)
def test_damaged_copies_give_a_picture_or_one_error_in_bounded_time_and_memory(form):
    (content, _), rng, started = saved(form, picture()), np.random.default_rng(0), time.process_time()
    tracemalloc.start()
    try:
        for _ in range(25):
            damaged = np.frombuffer(content, np.uint8).copy()
            places = rng.integers(0, rng.choice([min(300, len(content)), len(content)]), 3)
            damaged[places] = rng.integers(0, 256, 3)
            frame = Frame.decoded("f", damaged.tobytes())
            assert frame.picture.mode == "RGB" if frame.picture else frame.error.startswith("f: cannot be read")
        assert tracemalloc.get_traced_memory()[1] < 2e9 and time.process_time() - started < 60
    finally:
        tracemalloc.stop()


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.filterwarnings("ignore:Image size")
def test_the_limit_of_pixels_is_the_same_by_every_way_in(tmp_path):
    tifffile.imwrite(tmp_path / "big.tif", shape=(10_001, 10_000), dtype=np.uint8)
    (tmp_path / "big.png").write_bytes(png_header(10_000, 10_001))
    (tmp_path / "bomb.png").write_bytes(png_header(60_000, 60_000))
    array, lazy = np.broadcast_to(np.uint8(0), (10_001, 10_000)), Image.open(tmp_path / "big.png")
    for frame in (*tmp_path.iterdir(), array, lazy):
        with pytest.raises(FedRobustError, match="over the limit of 100,000,000 pixels"):
            as_picture(frame)
    assert "over the limit of 100,000,000" in Frame.decoded("f", png_header(10_000, 10_001)).error
    assert decode("f", encoded(Image.new("1", (8192, 8192)), "PNG")).size == (8192, 8192)
