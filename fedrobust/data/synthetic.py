"""Seeded, generated parts with defects and masks, in the MVTec AD layout."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

NAME = "synthetic_plate"
MAX_VARIANTS = 6
DEFECTS = ("scratch", "stain")
_SIDE = 192


def _draw_marking(draw: ImageDraw.ImageDraw, variant: int, x: float, y: float) -> None:
    """What tells the good variants apart: the insert in the middle of the plate."""
    box = (x - 20, y - 20, x + 20, y + 20)
    if variant == 0:
        draw.ellipse(box, outline=(90, 92, 100), width=5)
    elif variant == 1:
        draw.rectangle(box, fill=(40, 90, 170))
    elif variant == 2:
        draw.regular_polygon((x, y, 24), 3, fill=(205, 160, 40))
    elif variant == 3:
        for dy in range(-18, 19, 9):
            draw.line((x - 22, y + dy, x + 22, y + dy), fill=(30, 110, 70), width=4)
    elif variant == 4:
        for dx, dy in np.ndindex(3, 3):
            draw.circle((x + 15 * (dx - 1), y + 15 * (dy - 1)), 4, fill=(170, 45, 50))
    else:
        draw.line(box, fill=(245, 245, 240), width=8)
        draw.line((x - 20, y + 20, x + 20, y - 20), fill=(245, 245, 240), width=8)


def draw_part(rng: np.random.Generator, variant: int, defect: str | None) -> tuple[Image.Image, Image.Image]:
    """A brushed metal plate with four holes, and the mask of its defect."""
    x, y = _SIDE / 2 + rng.uniform(-4, 4, 2)
    shade = int(rng.integers(150, 175))
    image = Image.new("RGB", (_SIDE, _SIDE), (38, 40, 46))
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((x - 78, y - 78, x + 78, y + 78), 16, fill=(shade, shade + 2, shade + 8))
    for dx, dy in ((-58, -58), (-58, 58), (58, -58), (58, 58)):
        draw.circle((x + dx, y + dy), 8, fill=(38, 40, 46), outline=(205, 207, 212), width=2)
    _draw_marking(draw, variant, x, y)

    mask = Image.new("L", image.size)
    if defect:
        bearing, heading = rng.uniform(0, 2 * np.pi, 2)
        centre = np.array([x, y]) + rng.uniform(40, 52) * np.array([np.cos(bearing), np.sin(bearing)])
        if defect == "scratch":
            half = rng.uniform(9, 18) * np.array([np.cos(heading), np.sin(heading)])
            ImageDraw.Draw(mask).line((*(centre - half), *(centre + half)), fill=255, width=3)
        else:
            radii = rng.uniform(4, 10, 2)
            ImageDraw.Draw(mask).ellipse((*(centre - radii), *(centre + radii)), fill=255)
        colour = (70, 70, 75) if defect == "scratch" else (120, 85, 50)
        strength = rng.uniform(0.3, 0.9)
        image.paste(colour, mask=mask.point(lambda value: int(value * strength)))

    values = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7)), np.float64)
    values += rng.normal(0, 2.5, (_SIDE, 1, 1)) + rng.normal(0, 3, (_SIDE, _SIDE, 1))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8)), mask


def write_parts(folder: Path, seed: int, train: list[int], test: list[int]) -> None:
    """A good training image for each variant in `train`; a good and a defective one for each in `test`."""
    rng = np.random.default_rng(seed)
    entries = [("train", "good", variant) for variant in train] + [("test", "good", v) for v in test]
    entries += [("test", DEFECTS[2 * i // len(test)], variant) for i, variant in enumerate(test)]
    for number, (split, kind, variant) in enumerate(entries):
        image, mask = draw_part(rng, variant, None if kind == "good" else kind)
        files = {folder / split / kind / f"{number:04}.png": image}
        if kind != "good":
            files[folder / "ground_truth" / kind / f"{number:04}_mask.png"] = mask
        for path, picture in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, compress_level=1)
