"""The set of images that an attacker may choose from."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_BISECTIONS = 16
_LARGEST_SCALE = 32


@dataclass(frozen=True)
class Ball:
    """Within `epsilon` of a clean image, in `linf` or `l2`, and within [0, 1]. Tensors are `[n, 3, height, width]`."""

    norm: str
    epsilon: float

    def size(self, change: Tensor) -> Tensor:
        order = math.inf if self.norm == "linf" else 2
        return torch.linalg.vector_norm(change, order, (1, 2, 3), keepdim=True, dtype=torch.float64).to(change.dtype)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that follows this gradient furthest."""
        return gradient.sign() if self.norm == "linf" else gradient / self.size(gradient).clamp(min=1e-30)

    def project(self, clean: Tensor, x: Tensor) -> Tensor:
        change = x - clean
        if self.norm == "linf":
            return (clean + change.clamp(-self.epsilon, self.epsilon)).clamp(0, 1)
        return (clean + change * (self.epsilon / self.size(change).clamp(min=1e-30)).clamp(max=1)).clamp(0, 1)

    def random(self, clean: Tensor) -> Tensor:
        """Noise of the full size."""
        return self.project(clean, clean + self.epsilon * self.steepest(torch.randn_like(clean)))

    def in_whole_levels(self, clean: Tensor, x: Tensor) -> Tensor:
        """An 8-bit image near `x` in the ball. Rounding can add length, so an L2 change is scaled until it fits."""
        levels = (255 * clean).round()
        change = 255 * (x - clean)
        room = 255 * self.epsilon + 1e-6
        if self.norm == "linf":
            return (levels + change.round().clamp(-math.floor(room), math.floor(room))).clamp(0, 255) / 255
        scale = torch.zeros_like(self.size(change))
        for step in range(_BISECTIONS):
            trial = scale + _LARGEST_SCALE * 0.5 ** (step + 1)
            scale = torch.where(self.size((trial * change).round()) <= room, trial, scale)
        return (levels + (scale * change).round()).clamp(0, 255) / 255
