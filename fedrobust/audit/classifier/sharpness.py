"""How much the weights can be disturbed before accuracy falls by 0.10 (after Jiang et al., 2020).

The noise of size s is Gaussian (`pac_bayes`) or the worst within s (`worst_case`), plain or in proportion to each
weight (`_magnitude`). The measures are 1 / s^2, and |w|^2 / (4 s^2) from the origin and from the initial weights.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedrobust.audit.settings import MeasureSettings

DROP = 0.1
_RANGE = (1e-6, 10.0)
_FLOOR = 1e-3  # added to each weight's size, where noise is in proportion to it
_BATCH = 128


def largest_tolerated(drop_at: Callable[[float], float], bisections: int) -> float:
    """Bisects on a logarithmic scale. NaN if no size in the range costs that much, as for a model near chance."""
    low, high = _RANGE
    for _ in range(bisections):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if drop_at(middle) > DROP else (middle, high)
    return math.sqrt(low * high) if high < _RANGE[1] else math.nan


class _Landscape:
    """A network's accuracy and loss as functions of all its weights in one vector."""

    def __init__(self, network: nn.Module, x: Tensor, labels: Tensor, settings: MeasureSettings, seed: int) -> None:
        self._network = network
        self._settings = settings
        self._seed = seed
        self._batches = list(zip(x.split(_BATCH), labels.split(_BATCH), strict=True))
        self._named = dict(network.named_parameters())
        self.weights = nn.utils.parameters_to_vector(self._named.values()).detach()
        self._clean = self._accuracy(self.weights)

    def _logits(self, weights: Tensor, x: Tensor) -> Tensor:
        parts = weights.split([p.numel() for p in self._named.values()])
        given = {name: part.view(p.shape) for (name, p), part in zip(self._named.items(), parts, strict=True)}
        return functional_call(self._network, given, x)

    @torch.no_grad()
    def _accuracy(self, weights: Tensor) -> float:
        return float(torch.cat([self._logits(weights, x).argmax(1) == y for x, y in self._batches]).float().mean())

    def random_drop(self, size: Tensor) -> float:
        torch.manual_seed(self._seed)  # the same draws at every size, or the bisection would chase noise
        draws = [self._accuracy(self.weights + size * torch.randn_like(size)) for _ in range(self._settings.draws)]
        return self._clean - sum(draws) / len(draws)

    def worst_drop(self, size: Tensor) -> float:
        change = torch.zeros_like(size)
        steps = self._settings.steps
        for step in range(steps):
            x, labels = self._batches[step % len(self._batches)]
            loss = nn.functional.cross_entropy(self._logits(self.weights + change.requires_grad_(), x), labels)
            direction = torch.autograd.grad(loss, change)[0].nan_to_num().sign()
            change = (change.detach() + direction * size * min(1, 2 / steps)).clamp(-size, size)
        return self._clean - self._accuracy(self.weights + change)


def sharpness_measures(
    network: nn.Module, initial: nn.Module | None, x: Tensor, labels: Tensor, settings: MeasureSettings, seed: int
) -> dict[str, float]:
    landscape = _Landscape(network, x, labels, settings, seed)
    found = {}
    weights = landscape.weights
    moved = weights - nn.utils.parameters_to_vector(initial.parameters()) if initial else weights * math.nan
    for name, drop in (("pac_bayes", landscape.random_drop), ("worst_case", landscape.worst_drop)):
        for suffix, unit in (("", torch.ones_like(weights)), ("_magnitude", weights.abs() + _FLOOR)):
            size = largest_tolerated(lambda s, drop=drop, unit=unit: drop(s * unit), settings.bisections)  # type: ignore[misc]
            found[f"{name}{suffix}_noise"] = size
            found[f"{name}{suffix}_sharpness"] = size**-2
            if not suffix:
                for origin, vector in (("origin", weights), ("initialisation", moved)):
                    found[f"{name}_from_{origin}"] = float(vector.square().sum()) / (4 * size**2)
    return found
