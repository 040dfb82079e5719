"""A site's bank and lessons as torch modules, for gradients and ONNX."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.methods.lessons.scale import BEST_CANDIDATES, LEAST_DISTANCE, MOST_EXPONENT, SLOPE


def as_buffer(values: np.ndarray | float) -> Tensor:
    return nn.Buffer(torch.tensor(np.asarray(values, np.float32)))


class Measure(nn.Module):
    """From patches `[n, h, w, d]` to each image's scores, patch distances and candidates' vectors, side by side.

    `patches` and `means` each search the site's own bank, and then that of the other sites if there is one.
    """

    def __init__(
        self,
        patches: Sequence[nn.Module],
        means: Sequence[nn.Module],
        matrix: np.ndarray,
        origin: np.ndarray,
        axes: np.ndarray,
        watched: np.ndarray,
        top: int,
        candidates: int,
    ) -> None:
        super().__init__()
        self.patches = nn.ModuleList(patches)
        self.means = nn.ModuleList(means)
        self.matrix = as_buffer(matrix)
        self.origin = as_buffer(origin)
        self.axes = as_buffer(axes)
        self.watched = as_buffer(watched.ravel())
        self.count = int(watched.sum())
        self.top = top
        self.candidates = candidates

    def forward(self, patches: Tensor) -> Tensor:
        patches = patches.flatten(1, 2)
        mean = (patches * self.watched[:, None]).sum(1, keepdim=True) / self.count
        centred = ((patches - mean) @ self.matrix)[:, None]
        whole = (mean @ self.matrix)[:, None]
        found = torch.stack([bank(centred)[:, 0] for bank in self.patches]).amin(0)
        unlike = torch.stack([bank(whole)[:, 0, 0] for bank in self.means]).amin(0).clamp(min=LEAST_DISTANCE)
        distances = found.clamp(min=LEAST_DISTANCE) * self.watched
        top = distances.topk(self.top).values.mean(1)
        chosen = distances.topk(self.candidates).indices
        candidates = patches.gather(1, chosen[:, :, None].expand(-1, -1, patches.shape[2]))
        vectors = functional.normalize((candidates - self.origin) @ self.axes, dim=2)
        return torch.cat([torch.stack([top, unlike], 1), distances, vectors.flatten(1)], 1)


class LevelTensors(NamedTuple):
    """Standardised scores: `[n, h w]` for `patches`, beside their `distances`, and `[n, 1]` for the others.

    Attributes:
        image: The highest of the image's scores.
        of_patches: The bank's score of its patches.
    """

    image: Tensor
    patches: Tensor
    distances: Tensor
    of_patches: Tensor
    of_first_lesson: Tensor


class Decide(nn.Module):
    """From what `Measure` gives to patch scores `[n, h, w]`, the highest of which is the image's score.

    Every score is first in standard deviations above the good images'. The arguments are those of `BankWithLessons`.
    """

    def __init__(
        self,
        grid: tuple[int, ...],
        layout: list[int],
        location: np.ndarray,
        spread: np.ndarray,
        directions: np.ndarray,
        weights: np.ndarray,
        offsets: np.ndarray,
        centre: np.ndarray,
        cut: float,
    ) -> None:
        super().__init__()
        self.grid = grid
        self.layout = layout
        self.candidates = layout[2] // len(centre)
        self.cut = cut
        self.has_lessons = bool(len(directions))
        self.location = as_buffer(location)
        self.spread = as_buffer(spread)
        self.directions = as_buffer(directions.T)
        self.weights = as_buffer(weights)
        self.offsets = as_buffer(offsets)
        self.centre = as_buffer(centre)

    def levels(self, packed: Tensor) -> LevelTensors:
        scores, distances, vectors = packed.split(self.layout, 1)
        standard = (scores.log() - self.location) / self.spread
        image = standard.amax(1, keepdim=True)
        # Whichever of the bank's scores is highest, the map has the shape of the distances.
        local = image + (distances.clamp(min=LEAST_DISTANCE) / scores[:, :1]).log() / self.spread[0]
        first_lesson = torch.zeros_like(image)
        if self.has_lessons:
            farthest, chosen = distances.topk(self.candidates)
            along = (vectors.unflatten(1, (self.candidates, -1)) - self.centre) @ self.directions
            by_candidate = along * farthest[:, :, None] + standard[:, :1, None] * self.weights - self.offsets
            by_lesson = by_candidate.topk(BEST_CANDIDATES, 1).values.mean(1)
            first_lesson = by_lesson[:, :1]
            image = image.maximum(by_lesson.amax(1, keepdim=True))
            local = local.scatter(1, chosen, local.gather(1, chosen).maximum(by_candidate.amax(2)))
        return LevelTensors(image, local, distances, standard[:, :1], first_lesson)

    def scores(self, levels: LevelTensors) -> Tensor:
        exponent = SLOPE * (levels.patches.minimum(levels.image) - self.cut)
        return (exponent.clamp(max=MOST_EXPONENT).exp() * (levels.distances > 0)).unflatten(1, self.grid)

    def forward(self, packed: Tensor) -> Tensor:
        return self.scores(self.levels(packed))


class Centred(nn.Module):
    """`centred_rows` of whole images."""

    def forward(self, patches: Tensor) -> Tensor:
        mean = patches.mean((1, 2), keepdim=True)
        return torch.cat([patches - mean, mean.expand_as(patches)], 3)
