"""What changes between two photos of one part on an ordinary day: its light, sharpness, noise and place."""

import math

import numpy as np
from PIL import Image, ImageFilter

COPIES = 24  # which go through all the changes
NOISELESS_COPIES = 16  # the first ones
_MOST_MOVEMENT = 0.06  # of the frame's side
_DIRECTIONS = 8
# What comes into view is not known, so it is guessed in each of these ways.
_FILLS = ("edge", "reflect", "wrap")
_GAINS = (0.75, 1.0, 1.25, 0.87, 1.12)
_BLURRED = 1 / 3  # of the copies
_BLUR = (0.6, 1.2)  # pixels
_NOISE = (2.0, 7.0)  # grey levels


def moved(pixels: np.ndarray, across: float, down: float, fill: str) -> np.ndarray:
    """The picture `[height, width, 3]`, moved by those shares of its sides. `fill` is a mode of `numpy.pad`."""
    height, width = pixels.shape[:2]
    x = round(across * width)
    y = round(down * height)
    padded = np.pad(pixels, ((abs(y), abs(y)), (abs(x), abs(x)), (0, 0)), fill)  # type: ignore[call-overload]
    return np.asarray(padded[abs(y) - y :, abs(x) - x :][:height, :width])


def varied(picture: Image.Image, number: int) -> Image.Image:
    """The picture as the camera might also have taken it. Successive numbers go through all directions and lights."""
    rng = np.random.default_rng(number)
    angle = 2 * math.pi * number / _DIRECTIONS
    distance = _MOST_MOVEMENT * rng.uniform(0.6, 1)
    fill = _FILLS[number % len(_FILLS)]
    picture = Image.fromarray(moved(np.asarray(picture), distance * math.cos(angle), distance * math.sin(angle), fill))
    if rng.random() < _BLURRED:
        picture = picture.filter(ImageFilter.GaussianBlur(rng.uniform(*_BLUR)))
    levels = np.asarray(picture, np.float32) * _GAINS[number % len(_GAINS)]
    if number >= NOISELESS_COPIES:
        channels = rng.choice((1, 3))
        levels += rng.uniform(*_NOISE) * rng.standard_normal((*levels.shape[:2], channels), np.float32)
    return Image.fromarray(np.rint(levels).clip(0, 255).astype(np.uint8))
