"""Generated parts that lie anywhere on a striped conveyor, at any turn."""

import numpy as np
from PIL import Image, ImageDraw

FRAME = (400, 300)
CROP = (144, 112)
SPECK_AT = (100, 70)  # in the crop
STICKER_AT = (45, 72)


def part(rng, speck=False, label=True, sticker=False):
    """In a crop's pixels, and transparent around the part. The sticker lies where the ignore mask does."""
    picture = Image.new("RGBA", CROP, (170, 170, 180, 0))
    draw = ImageDraw.Draw(picture)
    draw.rounded_rectangle((12, 12, 131, 99), 12, (170, 170, 180 + int(rng.integers(-3, 4))))
    draw.ellipse((24, 24, 46, 46), (40, 40, 50))
    if label:
        draw.rectangle((70, 24, 116, 44), (200, 90, 60))
    if speck:
        draw.ellipse((SPECK_AT[0] - 3, SPECK_AT[1] - 3, SPECK_AT[0] + 2, SPECK_AT[1] + 2), "black")
    if sticker:
        draw.ellipse((STICKER_AT[0] - 6, STICKER_AT[1] - 6, STICKER_AT[0] + 6, STICKER_AT[1] + 6), "blue")
    return picture


def frame(rng, *placed):
    """Each of the `placed` is a part, the x and y of its centre, and its clockwise turn in degrees."""
    stripes = 70 + 15 * np.sin(np.arange(FRAME[0]) / 4 + rng.uniform(0, 7))
    picture = Image.fromarray(np.tile(stripes, (FRAME[1], 1)).astype(np.uint8)).convert("RGB")
    for each, x, y, degrees in placed:
        layer = Image.new("RGBA", FRAME)
        layer.paste(each, ((FRAME[0] - CROP[0]) // 2, (FRAME[1] - CROP[1]) // 2))
        layer = layer.rotate(-degrees, Image.Resampling.BICUBIC, translate=(x - FRAME[0] / 2, y - FRAME[1] / 2))
        picture.paste(layer, mask=layer)
    return Image.fromarray((np.asarray(picture) + rng.normal(0, 2, (*FRAME[::-1], 3))).clip(0, 255).astype(np.uint8))


def anywhere(rng):
    return rng.uniform(100, 300), rng.uniform(100, 200), rng.uniform(-180, 180)


def in_frame(point, x, y, degrees):
    """Where a point of the crop lies when the part is placed so."""
    found = complex(point[0] - CROP[0] / 2, point[1] - CROP[1] / 2) * np.exp(1j * np.radians(degrees))
    return x + found.real, y + found.imag


def template(rng):
    left = (FRAME[0] - CROP[0]) // 2
    top = (FRAME[1] - CROP[1]) // 2
    return frame(rng, (part(rng), FRAME[0] / 2, FRAME[1] / 2, 0)).crop((left, top, left + CROP[0], top + CROP[1]))


def ignore_mask():
    """The conveyor in the crop, and the place of the sticker."""
    mask = Image.new("L", CROP, "white")
    ImageDraw.Draw(mask).rounded_rectangle((14, 14, 129, 97), 12, "black")
    ImageDraw.Draw(mask).rectangle(
        (STICKER_AT[0] - 12, STICKER_AT[1] - 12, STICKER_AT[0] + 12, STICKER_AT[1] + 12), "white"
    )
    return mask


def write_plant(folder, good=24):
    rng = np.random.default_rng(0)
    for name in ("OK", "NG"):
        (folder / name).mkdir(parents=True)
    template(rng).save(folder / "template.png")
    ignore_mask().save(folder / "ignore.png")
    for number in range(good):
        frame(rng, (part(rng), *anywhere(rng))).save(folder / f"OK/{number:02}.png")
    for number in range(3):
        frame(rng, (part(rng, label=False), *anywhere(rng))).save(folder / f"NG/{number}.png")
    return folder
