"""A site's heads as torch modules, for gradients and ONNX."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.methods.head.scale import DISCOUNT, LIFT, NEAREST, SCORING_PATCHES, STEEPNESS, DistanceScale
from fedrobust.methods.lessons.modules import Decide, as_buffer
from fedrobust.methods.lessons.scale import LEAST_DISTANCE


class Logits(nn.Module):
    """`Heads.logits`, from patches `[n, h, w, d]` to `[n, heads, h w]`."""

    def __init__(self, first: np.ndarray, biases: np.ndarray, second: np.ndarray, intercepts: np.ndarray) -> None:
        super().__init__()
        self.first = as_buffer(first)
        self.biases = as_buffer(biases)
        self.second = as_buffer(second)
        self.intercepts = as_buffer(intercepts)

    def forward(self, patches: Tensor) -> Tensor:
        hidden = functional.gelu(
            patches.flatten(1, 2)[..., : len(self.first)] @ self.first + self.biases, approximate="tanh"
        )
        return ((hidden.unflatten(2, self.second.shape) * self.second).sum(3) + self.intercepts).transpose(1, 2)


class DecideWithHeads(nn.Module):
    """`BankWithHead`, from patches `[n, h, w, d]` to scores `[n, h, w]`."""

    def __init__(
        self,
        measure: nn.Module,
        decide: Decide,
        logits: nn.Module,
        distance_weights: np.ndarray,
        scale: DistanceScale,
        head_weights: np.ndarray,
        blend: np.ndarray,
    ) -> None:
        super().__init__()
        self.measure = measure
        self.decide = decide
        self.logits = logits
        self.distance_weights = as_buffer(distance_weights[:, None])
        self.scale = scale
        self.head_weights = as_buffer(head_weights)
        self.blend = blend.tolist()

    def _by_patch(self, patches: Tensor, distances: Tensor) -> Tensor:
        standard = (distances.clamp(min=LEAST_DISTANCE).log()[:, None] - self.scale.location) / self.scale.spread
        usual = standard.clamp(min=NEAREST)
        whole = self.logits(patches) + self.distance_weights * usual + DISCOUNT * (standard - usual)
        return torch.where(distances[:, None] > 0, whole, whole.amin(2, keepdim=True))

    def forward(self, patches: Tensor) -> Tensor:
        levels = self.decide.levels(self.measure(patches))
        by_patch = self._by_patch(patches, levels.distances)
        by_head = by_patch.topk(min(SCORING_PATCHES, by_patch.shape[2])).values.mean(2)
        bank_weight, lesson_weight, constant = self.blend
        level = (by_head * self.head_weights).sum(1, keepdim=True) + constant
        level = level + bank_weight * levels.of_patches + lesson_weight * levels.of_first_lesson
        heat = (by_patch * self.head_weights[:, None]).sum(1)
        peaks = level + STEEPNESS * (heat - heat.amax(1, keepdim=True))
        lifted = levels.patches + LIFT * (level - levels.patches.amax(1, keepdim=True)).clamp(min=0)
        return self.decide.scores(levels._replace(image=levels.image.maximum(level), patches=lifted.maximum(peaks)))
