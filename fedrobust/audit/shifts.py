"""The 19 common corruptions of Hendrycks and Dietterich (2019), seeded, on NumPy, SciPy and Pillow alone.

The strengths are those of ImageNet-C, or of CIFAR-10-C for images of up to 64 pixels a side. The slight shifts are
our own, and have the sizes that an inspection cell meets.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage, signal

from fedrobust.core.hashing import digest

Pixels = np.ndarray  # [height, width, 3], from 0 to 1
_SMALL_SIDE = 64


def _picture(x: Pixels) -> Image.Image:
    return Image.fromarray(np.rint(255 * x.clip(0, 1)).astype(np.uint8))


def _blur(x: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(x, sigma, mode="nearest", axes=(0, 1))


def _filtered(x: np.ndarray, kernel: np.ndarray, border: Any) -> np.ndarray:
    reach = len(kernel) // 2
    padded = np.pad(x, ((reach, reach), (reach, reach), (0, 0)), border)
    return signal.fftconvolve(padded, (kernel / kernel.sum()).astype(np.float32)[..., None], "valid", axes=(0, 1))


def _zoomed(image: Image.Image, factor: float) -> np.ndarray:
    margins = np.array(image.size) * (1 - 1 / factor) / 2
    return np.asarray(
        image.resize(image.size, Image.Resampling.BILINEAR, (*margins, *(image.size - margins))), np.float32
    )


def _clouds(shape: tuple[int, ...], rng: Generator, decay: float) -> np.ndarray:
    """`[height, width, 1]` from 0 to 1: noise at every scale, each `decay` times weaker than the one twice as
    coarse."""
    total = np.zeros(shape[:2], np.float32)
    for octave in range(max(1, int(np.log2(max(shape[:2]))))):
        noise = Image.fromarray(rng.uniform(-1, 1, [1 + 2 ** (octave + 1)] * 2).astype(np.float32))
        total += np.asarray(noise.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)) / decay**octave
    return ((total - total.min()) / max(np.ptp(total), 1e-9))[..., None]


def _streaked(x: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    steps = np.arange(2 * radius + 1)
    kernel = np.zeros((4 * radius + 1,) * 2)
    cells = 2 * radius - np.rint(np.outer([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))], steps)).astype(
        int
    )
    np.add.at(kernel, tuple(cells), np.exp(-0.5 * (steps / sigma) ** 2))
    return _filtered(x, kernel, "edge")


def _impulses(x: Pixels, rng: Generator, share: float) -> Pixels:
    return np.where(rng.random(x.shape) < share, rng.integers(0, 2, x.shape), x)


def _defocus(x: Pixels, _: Generator, radius: float, softness: float) -> Pixels:
    offsets = np.arange(-12, 13)
    return _filtered(x, _blur((np.hypot(offsets, offsets[:, None]) <= radius) * 1.0, softness), "reflect")


def _glass(x: Pixels, rng: Generator, sigma: float, reach: int, passes: int) -> Pixels:
    """Last pixel first, each takes the value that a random neighbour has at that moment."""
    x = _blur(x, sigma)
    place = np.arange(x[..., 0].size)
    for _ in range(passes):
        moved = np.indices(x.shape[:2]) + rng.integers(-reach, reach, (2, *x.shape[:2]))
        source = np.ravel_multi_index(tuple(moved), x.shape[:2], "clip").ravel()
        at = place.copy()
        while (onward := source[at] > at).any():
            at[onward] = source[at[onward]]
        x = x.reshape(-1, 3)[source[at]].reshape(x.shape)
    return _blur(x, sigma)


def _zoom(x: Pixels, _: Generator, most: float, count: int) -> Pixels:
    image = _picture(x)
    return (x + sum(_zoomed(image, factor) for factor in np.linspace(1, most, count)) / 255) / (count + 1)


def _snow(
    x: Pixels,
    rng: Generator,
    mean: float,
    spread: float,
    zoom: float,
    cut: float,
    radius: int,
    sigma: float,
    kept: float,
) -> Pixels:
    flakes = _zoomed(Image.fromarray(rng.normal(mean, spread, x.shape[:2]).astype(np.float32)), zoom)
    flakes = _streaked((flakes * (flakes >= cut)).clip(0, 1)[..., None], radius, sigma, rng.uniform(-135, -45))
    whitened = np.maximum(x, 1.5 * x @ [[0.299], [0.587], [0.114]] + 0.5)
    return kept * x + (1 - kept) * whitened + flakes + flakes[::-1, ::-1]


def _frost(x: Pixels, rng: Generator, kept: float, added: float) -> Pixels:
    """The original overlays six photographs. These veins are generated, with about their colour and contrast."""
    veins = 1 - np.abs(2 * _clouds(x.shape, rng, 1.1) - 1)
    return kept * x + added * ((0.52, 0.61, 0.65) + 0.14 * (veins - veins.mean()) / max(veins.std(), 1e-9))


def _fog(x: Pixels, rng: Generator, thickness: float, decay: float) -> Pixels:
    return (x + thickness * _clouds(x.shape, rng, decay**2)) * x.max() / (x.max() + thickness)


def _brightness(x: Pixels, _: Generator, added: float) -> Pixels:
    value = x.max(2, keepdims=True)
    return np.minimum(value + added, 1) * np.divide(x, value, out=np.ones_like(x), where=value > 0)


def _saturate(x: Pixels, _: Generator, factor: float, added: float) -> Pixels:
    value = x.max(2, keepdims=True)
    chroma = np.ptp(x, 2, keepdims=True)
    hue = np.where(chroma > 0, (value - x) / chroma.clip(1e-9), (0, 1, 1))  # grey has the hue of red
    return value * (1 - (chroma / value.clip(1e-9) * factor + added).clip(0, 1) * hue)


def _elastic(x: Pixels, rng: Generator, pixels: float) -> Pixels:
    field = _blur(rng.uniform(-1, 1, (*x.shape[:2], 2)), max(2, 0.01 * max(x.shape))).transpose(2, 0, 1)
    places = np.indices(x.shape[:2]) + pixels * field / max(field.std(), 1e-9)
    return np.dstack([ndimage.map_coordinates(x[..., c], places, order=1, mode="reflect") for c in range(3)])


def _pixelate(x: Pixels, _: Generator, share: float) -> Pixels:
    image = _picture(x)
    coarse = image.resize((max(1, int(image.width * share)), max(1, int(image.height * share))), Image.Resampling.BOX)
    return np.asarray(coarse.resize(image.size, Image.Resampling.NEAREST)) / 255


def _jpeg(x: Pixels, _: Generator, quality: int) -> Pixels:
    file = io.BytesIO()
    _picture(x).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)) / 255


def _spatter(
    x: Pixels, rng: Generator, mean: float, spread: float, sigma: float, cut: float, edge: float, mud: int
) -> Pixels:
    drops = (_blur(rng.normal(mean, spread, (*x.shape[:2], 1)), sigma) > cut) * 1.0
    if not mud:  # the original shades each drop by its edges; this one by a light from the corner
        return x + 0.45 * edge * drops * (0.5 + _blur(drops - np.roll(drops, (1, 1), (0, 1)), 1)).clip(0, 1) * (
            0.69,
            0.93,
            0.93,
        )
    cover = _blur(drops, edge)
    cover *= cover >= 0.8
    return x * (1 - cover) + cover * (0.247, 0.165, 0.078)


def _moved(x: Pixels, rng: Generator, pixels: float) -> Pixels:
    angle = rng.uniform(0, 2 * np.pi)
    return ndimage.shift(x, (pixels * np.sin(angle), pixels * np.cos(angle), 0), order=1, mode="nearest")


# By name: the function, its five strengths for large images, and those for small ones.
# fmt: off
_SHIFTS: dict[str, tuple[Callable[..., Pixels], list[Any], list[Any]]] = {
    "gaussian_noise": (lambda x, rng, std: x + std * rng.standard_normal(x.shape, np.float32),
                       [0.08, 0.12, 0.18, 0.26, 0.38], [0.04, 0.06, 0.08, 0.09, 0.1]),
    "shot_noise": (lambda x, rng, photons: rng.poisson(x * photons) / photons,
                   [60, 25, 12, 5, 3], [500, 250, 100, 75, 50]),
    "impulse_noise": (_impulses, [0.03, 0.06, 0.09, 0.17, 0.27], [0.01, 0.02, 0.03, 0.05, 0.07]),
    "speckle_noise": (lambda x, rng, std: x * (1 + std * rng.standard_normal(x.shape, np.float32)),
                      [0.15, 0.2, 0.35, 0.45, 0.6], [0.06, 0.1, 0.12, 0.16, 0.2]),
    "gaussian_blur": (lambda x, _, sigma: _blur(x, sigma), [1, 2, 3, 4, 6], [0.4, 0.6, 0.7, 0.8, 1]),
    "defocus_blur": (_defocus, [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
                     [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)]),
    "glass_blur": (_glass, [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
                   [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)]),
    "motion_blur": (lambda x, rng, radius, sigma: _streaked(x, radius, sigma, rng.uniform(-45, 45)),
                    [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)], [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)]),
    "zoom_blur": (_zoom, [(1.11, 12), (1.15, 16), (1.2, 11), (1.24, 13), (1.3, 11)],
                  [(1.06, 7), (1.11, 12), (1.15, 16), (1.2, 21), (1.25, 26)]),
    "snow": (_snow, [(0.1, 0.3, 3, 0.5, 10, 4, 0.8), (0.2, 0.3, 2, 0.5, 12, 4, 0.7), (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
                     (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65), (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55)],
             [(0.1, 0.2, 1, 0.6, 8, 3, 0.95), (0.1, 0.2, 1, 0.5, 10, 4, 0.9), (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
              (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85), (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8)]),
    "frost": (_frost, [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)],
              [(1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)]),
    "fog": (_fog, [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
            [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)]),
    "spatter": (_spatter, [(0.65, 0.3, 4, 0.69, 0.6, 0), (0.65, 0.3, 3, 0.68, 0.6, 0), (0.65, 0.3, 2, 0.68, 0.5, 0),
                           (0.65, 0.3, 1, 0.65, 1.5, 1), (0.67, 0.4, 1, 0.65, 1.5, 1)],
                [(0.62, 0.1, 0.7, 0.7, 0.5, 0), (0.65, 0.1, 0.8, 0.7, 0.5, 0), (0.65, 0.3, 1, 0.69, 0.5, 0),
                 (0.65, 0.1, 0.7, 0.69, 0.6, 1), (0.65, 0.1, 0.5, 0.68, 0.6, 1)]),
    "brightness": (_brightness, [0.1, 0.2, 0.3, 0.4, 0.5], [0.05, 0.1, 0.15, 0.2, 0.3]),
    "contrast": (lambda x, _, kept: kept * x + (1 - kept) * x.mean((0, 1), np.float64),
                 [0.4, 0.3, 0.2, 0.1, 0.05], [0.75, 0.5, 0.4, 0.3, 0.15]),
    "saturate": (_saturate, [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
                 [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)]),
    "elastic_transform": (_elastic, [1.02, 1.32, 1.73, 2.04, 2.44], [0.3, 0.45, 0.6, 0.75, 0.9]),
    "pixelate": (_pixelate, [0.6, 0.5, 0.4, 0.3, 0.25], [0.95, 0.9, 0.85, 0.75, 0.65]),
    "jpeg_compression": (_jpeg, [25, 18, 15, 10, 7], [80, 65, 58, 50, 40]),
}
# fmt: on
CORRUPTIONS = tuple(_SHIFTS)
_LIGHT = [0.01, 0.02, 0.03, 0.05, 0.08]
_SLIGHT: dict[str, tuple[Callable[..., Pixels], list[float]]] = {
    "slight_dimming": (lambda x, _, share: x * (1 - share), _LIGHT),
    "slight_brightening": (lambda x, _, share: x * (1 + share), _LIGHT),
    "slight_blur": (lambda x, _, sigma: _blur(x, sigma), [0.4, 0.5, 0.6, 0.8, 1]),
    "slight_movement": (_moved, [0.25, 0.5, 1, 2, 3]),
}
_SHIFTS |= {name: (function, strengths, strengths) for name, (function, strengths) in _SLIGHT.items()}
SHIFTS = tuple(_SHIFTS)


def seeded(*parts: object) -> Generator:
    """A generator that depends on these values alone, so an image is treated alike in every sample and for
    every model."""
    return np.random.default_rng(int(digest(*parts), 16))


def shifted(image: np.ndarray, name: str, severity: int, seed: int = 0) -> np.ndarray:
    """uint8 RGB in and out. Severity 0 changes nothing."""
    if not severity:
        return image
    function, large, small = _SHIFTS[name]
    strength = (small if max(image.shape[:2]) <= _SMALL_SIDE else large)[severity - 1]
    strength = strength if isinstance(strength, tuple) else (strength,)
    return np.array(_picture(function(image.astype(np.float32) / 255, seeded(image, name, seed), *strength)))
