"""Training recipes: each turns a batch in [0, 1] into its loss. All draw from torch's generator."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Beta
from torch.nn.functional import cross_entropy, pad

_NOISE = 0.1
_EPSILON = 4 / 255
_ATTACK_STEPS = 3
_FRACTALS = 200
_POINTS = 4000
_MIXING_ROUNDS = 4
_MIXUP_ALPHA = 20.0


def moved(x: Tensor) -> Tensor:
    """What every recipe starts from: each image shifted by up to an eighth of its side, and half of them mirrored."""
    (height, width) = x.shape[2:]
    reach = min(x.shape[2:]) // 8
    padded = pad(x, [reach] * 4, "reflect")
    corners = torch.randint(2 * reach + 1, (len(x), 2)).tolist()
    x = torch.stack(
        [image[:, top : top + height, left : left + width] for image, (top, left) in zip(padded, corners, strict=True)]
    )
    return torch.where(_for_each(x, torch.rand(len(x)) < 0.5), x.flip(3), x)


def _for_each(x: Tensor, values: Tensor) -> Tensor:
    return values.to(x.device).view(-1, 1, 1, 1)


def _noise(network: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    noisy = x + _NOISE * _for_each(x, torch.rand(len(x))) * torch.randn_like(x)
    return cross_entropy(network(noisy.clamp(0, 1)), labels)


def _adversarial(network: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    """Madry et al. (2018), with a short PGD."""
    change = torch.empty_like(x).uniform_(-_EPSILON, _EPSILON)
    network.eval()
    for _ in range(_ATTACK_STEPS):
        loss = cross_entropy(network((x + change.requires_grad_()).clamp(0, 1)), labels)
        change = (change.detach() + _EPSILON / 2 * torch.autograd.grad(loss, change)[0].sign()).clamp(
            -_EPSILON, _EPSILON
        )
    return cross_entropy(network.train()((x + change).clamp(0, 1)), labels)


@lru_cache(maxsize=1)
def fractals(height: int, width: int) -> Tensor:
    """Attractors of random affine maps, coloured by the maps that led to each point, on a coloured ground."""
    rng = np.random.default_rng(0)
    each = np.arange(_FRACTALS)
    maps = rng.uniform(-0.7, 0.7, (_FRACTALS, 4, 2, 3))
    colours = rng.random((_FRACTALS, 5, 3))
    images = np.tile(colours[:, 4, None, None], (1, height, width, 1))
    point = np.zeros((_FRACTALS, 2))
    colour = colours[:, 0]
    trail = []
    for chosen in rng.integers(4, size=(_POINTS, _FRACTALS)):
        point = np.einsum("fij,fj->fi", maps[each, chosen, :, :2], point) + maps[each, chosen, :, 2]
        colour = (colour + colours[each, chosen]) / 2
        trail.append((point, colour))
    points, shades = map(np.array, zip(*trail, strict=True))
    low, high = np.quantile(points, [0.02, 0.98], 0)
    cells = (((points - low) / (high - low)).clip(0, 1) * (height - 1, width - 1)).astype(int)
    images[each, cells[..., 0], cells[..., 1]] = shades
    return torch.tensor(images, dtype=torch.float32).permute(0, 3, 1, 2)


def _pixmix(network: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    """Hendrycks et al. (2022): up to four sums or products with a fractal or an augmented copy."""
    from torchvision.transforms.v2 import RandAugment

    def coin() -> Tensor:
        return _for_each(x, torch.rand(len(x)) < 0.5)

    def drawn(a: float, b: float) -> Tensor:
        return _for_each(x, Beta(a, b).sample((len(x),)))

    augment = RandAugment(1)
    rounds = _for_each(x, torch.randint(_MIXING_ROUNDS + 1, (len(x),)))
    mixed = torch.where(coin(), augment(x), x)
    for number in range(_MIXING_ROUNDS):
        other = torch.where(
            coin(), augment(x), fractals(*x.shape[2:])[torch.randint(_FRACTALS, (len(x),))].to(x.device)
        )
        within = coin()
        a = torch.where(within, drawn(3, 1), 1 + drawn(1, 3))
        b = torch.where(within, drawn(1, 3), -drawn(1, 3))
        added = (a * (2 * mixed - 1) + b * (2 * other - 1) + 1) / 2
        multiplied = (2 * mixed) ** a * (2 * other).clamp(min=1e-3) ** b / 2
        mixed = torch.where(number < rounds, torch.where(coin(), added, multiplied).clamp(0, 1), mixed)
    return cross_entropy(network(mixed), labels)


def _regmixup(network: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    """Pinto et al. (2022): the plain loss plus that of strongly mixed pairs."""
    share = float(Beta(_MIXUP_ALPHA, _MIXUP_ALPHA).sample())
    partner = torch.randperm(len(x))
    plain, mixed = network(torch.cat([x, x[partner].lerp(x, share)])).chunk(2)
    return (
        cross_entropy(plain, labels)
        + share * cross_entropy(mixed, labels)
        + (1 - share) * cross_entropy(mixed, labels[partner])
    )


RECIPES: dict[str, Callable[[nn.Module, Tensor, Tensor], Tensor]] = {
    "baseline": lambda network, x, labels: cross_entropy(network(x), labels),
    "noise": _noise,
    "adversarial": _adversarial,
    "pixmix": _pixmix,
    "regmixup": _regmixup,
}
