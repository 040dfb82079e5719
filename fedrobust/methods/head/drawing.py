"""Draws defects on good photos, for a head that has no real one to learn from. They are never test evidence."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_COARSE = (32, 32)  # the grid on which a place is chosen
_CORNERS = 10  # of a blot

Outline = Callable[[ImageDraw.ImageDraw, np.ndarray, float, np.random.Generator], None]
Filling = Callable[[Image.Image, np.random.Generator], np.ndarray]


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _line(pen: ImageDraw.ImageDraw, start: np.ndarray, side: float, rng: np.random.Generator) -> None:
    angles = rng.uniform(0, 2 * math.pi) + np.cumsum(rng.normal(0, 0.35, 6))
    steps = side * rng.uniform(0.01, 0.05, (len(angles), 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    points = start + np.cumsum(steps, 0) - steps.sum(0) / 2
    pen.line(points.ravel().tolist(), 255, max(1, round(side * rng.uniform(0.003, 0.01))))


def _blot(least: float, most: float) -> Outline:
    """A ragged shape whose radius lies between those shares of the picture's side."""

    def outline(pen: ImageDraw.ImageDraw, centre: np.ndarray, side: float, rng: np.random.Generator) -> None:
        angles = np.linspace(0, 2 * math.pi, _CORNERS, endpoint=False)
        radii = side * _log_uniform(rng, least, most) * rng.uniform(0.6, 1.2, (_CORNERS, 1))
        stretch = rng.uniform(0.6, 1.5)
        points = centre + radii * np.column_stack([stretch * np.cos(angles), np.sin(angles) / stretch])
        pen.polygon(points.ravel().tolist(), 255)

    return outline


def _darker_or_lighter(picture: Image.Image, rng: np.random.Generator) -> np.ndarray:
    pixels = np.asarray(picture, np.float32)
    if rng.random() < 0.75:
        return pixels * rng.uniform(0.3, 0.75)
    return pixels + (255 - pixels) * rng.uniform(0.2, 0.6)


def _from_elsewhere(picture: Image.Image, rng: np.random.Generator) -> np.ndarray:
    shift = rng.uniform(0.125, 0.875, 2) * picture.size[::-1]
    return np.roll(np.asarray(picture, np.float32), shift.astype(int).tolist(), (0, 1))


def _rough(picture: Image.Image, rng: np.random.Generator) -> np.ndarray:
    grain = rng.normal(0, rng.uniform(15, 35), (picture.height, picture.width, 1))
    return np.asarray(picture, np.float32) * rng.uniform(0.6, 1) + grain


# Each sort's outline, what fills it, and how soft its edge is, as a share of the picture's side.
_SORTS: dict[str, tuple[Outline, Filling, float]] = {
    "crack": (_line, _darker_or_lighter, 0.002),
    "pit": (_blot(0.01, 0.04), _darker_or_lighter, 0.002),
    "scratch": (_line, _rough, 0.002),
    "stain": (_blot(0.03, 0.12), _darker_or_lighter, 0.012),
    "rough place": (_blot(0.015, 0.06), _rough, 0.003),
    "pasted piece": (_blot(0.03, 0.1), _from_elsewhere, 0.002),
}


def _place(picture: Image.Image, rng: np.random.Generator) -> np.ndarray:
    """A point that is likelier where the picture has structure, so that few defects fall on an empty background."""
    edges = picture.convert("L").filter(ImageFilter.FIND_EDGES).crop((1, 1, picture.width - 1, picture.height - 1))
    structure = np.sqrt(np.asarray(edges.convert("F").resize(_COARSE, Image.Resampling.BOX), float)).ravel() + 0.01
    row, column = divmod(rng.choice(structure.size, p=structure / structure.sum()), _COARSE[0])
    return (np.array([column, row]) + rng.random(2)) / _COARSE * picture.size


def with_defect(picture: Image.Image, number: int, seed: int) -> Image.Image:
    """The picture with one drawn defect. Successive numbers go through all sorts."""
    rng = np.random.default_rng([seed, number])
    outline, filling, softness = list(_SORTS.values())[number % len(_SORTS)]
    side = math.sqrt(picture.width * picture.height)
    mask = Image.new("L", picture.size)
    outline(ImageDraw.Draw(mask), _place(picture, rng), side, rng)
    filled = Image.fromarray(filling(picture, rng).clip(0, 255).astype(np.uint8))
    return Image.composite(filled, picture, mask.filter(ImageFilter.GaussianBlur(softness * side)))
