"""A site's bank and lessons as torch modules, for gradients and ONNX."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.data.specks import CHANNELS, Steps, channels_of
from fedrobust.methods.lessons.scale import (
    BEST_CANDIDATES,
    LEAST_DISTANCE,
    LIKEST_EXEMPLARS,
    MISSING_SHARE,
    MOST_EXPONENT,
    SLOPE,
    top_count,
)


def as_buffer(values: np.ndarray | float) -> Tensor:
    return nn.Buffer(torch.tensor(np.asarray(values, np.float32)))


def _rows_at(rows: Tensor, positions: Tensor) -> Tensor:
    """Of `[n, m, k]`, those at the positions `[n, j]`."""
    return rows.gather(1, positions[:, :, None].expand(-1, -1, rows.shape[2]))


def _padded_with_edges(grids: Tensor) -> Tensor:
    """`[n, h + 2, w + 2, c]`."""
    rows = torch.cat([grids[:, :1], grids, grids[:, -1:]], 1)
    return torch.cat([rows[:, :, :1], rows, rows[:, :, -1:]], 2)


class LayoutMaps(nn.Module):
    """`Layout.maps`, from centred patches `[n, h w, d]` to two maps `[n, h w]`."""

    def __init__(self, axes: np.ndarray, exemplars: np.ndarray, watched: np.ndarray) -> None:
        super().__init__()
        self.axes = as_buffer(axes)
        self.exemplars = as_buffer(exemplars.transpose(1, 2, 0, 3))
        self.watched = as_buffer(watched[:, :, None])
        self.grid = watched.shape
        self.likest = min(LIKEST_EXEMPLARS, len(exemplars))
        self.top = top_count(MISSING_SHARE, watched)

    def forward(self, centred: Tensor) -> list[Tensor]:
        height, width = self.grid
        moves = [(y, x) for y in range(3) for x in range(3)]
        padded = _padded_with_edges((centred @ self.axes).unflatten(1, self.grid))
        around = torch.stack([padded[:, y : y + height, x : x + width] for y, x in moves], 4)
        lengths = self.exemplars.square().sum(3, keepdim=True) + around.square().sum(3, keepdim=True)
        distances = (lengths - 2 * self.exemplars @ around).clamp(min=LEAST_DISTANCE**2).sqrt()
        nearest = functional.pad(distances.amin(3), (0, 0, 1, 1, 1, 1), value=torch.inf)
        offers = [nearest[:, 2 - y : 2 - y + height, 2 - x : 2 - x + width, 3 * y + x] for y, x in moves]
        lacking = (distances.amin(4) * self.watched).flatten(1, 2).transpose(1, 2)
        likest = _rows_at(lacking, lacking.sum(2).topk(self.likest, largest=False).indices)
        best = likest.topk(self.top).values.sum(2).argmin(1, keepdim=True)
        return [torch.stack(offers).amin(0).flatten(1), _rows_at(likest, best)[:, 0]]


class SpeckRatios(nn.Module):
    """`SpeckLimits.ratios`, from features `[n, h, w, d + CHANNELS]` to `[n, h w]`."""

    def __init__(self, steps: Steps, limits: np.ndarray) -> None:
        super().__init__()
        self.channels = nn.Buffer(torch.tensor(channels_of(steps)))
        self.limits = as_buffer(limits)

    def forward(self, features: Tensor) -> Tensor:
        return (features[..., -CHANNELS:].index_select(3, self.channels) / self.limits).amax(3).flatten(1)


class Measure(nn.Module):
    """From patches `[n, h, w, d]` to each image's scores, maps and candidates' vectors, side by side.

    `patches` and `means` each search the site's own bank, and then that of the other sites if there is one.
    """

    def __init__(
        self,
        patches: Sequence[nn.Module],
        means: Sequence[nn.Module],
        matrix: np.ndarray,
        mean_matrix: np.ndarray,
        origin: np.ndarray,
        axes: np.ndarray,
        watched: np.ndarray,
        tops: Sequence[int],
        layout: LayoutMaps | None,
        specks: SpeckRatios | None,
        candidates: int,
    ) -> None:
        super().__init__()
        self.patches = nn.ModuleList(patches)
        self.means = nn.ModuleList(means)
        self.matrix = as_buffer(matrix)
        self.mean_matrix = as_buffer(mean_matrix)
        self.origin = as_buffer(origin)
        self.axes = as_buffer(axes)
        self.watched = as_buffer(watched.ravel())
        self.count = int(watched.sum())
        self.tops = tops
        self.layout = layout
        self.specks = specks
        self.candidates = candidates

    def forward(self, features: Tensor) -> Tensor:
        patches = features.flatten(1, 2)[..., : len(self.origin)]
        mean = (patches * self.watched[:, None]).sum(1, keepdim=True) / self.count
        whitened = ((patches - mean) @ self.matrix)[:, None]
        whole = (mean @ self.mean_matrix)[:, None]
        unlike = torch.stack([bank(whole)[:, 0, 0] for bank in self.means]).amin(0).clamp(min=LEAST_DISTANCE)
        found = [torch.stack([bank(whitened)[:, 0] for bank in self.patches]).amin(0)]
        if self.layout:
            found += self.layout(patches - mean)
        if self.specks:
            found.append(self.specks(features))
        maps = [each.clamp(min=LEAST_DISTANCE) * self.watched for each in found]
        first, *further = (each.topk(top).values.mean(1) for each, top in zip(maps, self.tops, strict=True))
        candidates = _rows_at(patches, maps[0].topk(self.candidates).indices)
        vectors = functional.normalize((candidates - self.origin) @ self.axes, dim=2)
        return torch.cat([torch.stack([first, unlike, *further], 1), *maps, vectors.flatten(1)], 1)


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
        lengths: list[int],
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
        self.lengths = lengths
        self.candidates = lengths[2] // len(centre)
        self.cut = cut
        self.has_lessons = bool(len(directions))
        self.location = as_buffer(location)
        self.spread = as_buffer(spread)
        self.directions = as_buffer(directions.T)
        self.weights = as_buffer(weights)
        self.offsets = as_buffer(offsets)
        self.centre = as_buffer(centre)

    def levels(self, packed: Tensor) -> LevelTensors:
        scores, maps, vectors = packed.split(self.lengths, 1)
        maps = maps.unflatten(1, (len(self.spread) - 1, -1))
        distances = maps[:, 0]
        logarithms = maps.clamp(min=LEAST_DISTANCE).log()
        standard = (scores.log() - self.location) / self.spread
        image = standard.amax(1, keepdim=True)
        # The whole image has no map, and takes the shape of the distances.
        local = standard[:, :2].amax(1, keepdim=True) + (logarithms[:, 0] - scores[:, :1].log()) / self.spread[0]
        if len(self.spread) > 2:
            local = local.maximum(((logarithms[:, 1:] - self.location[2:, None]) / self.spread[2:, None]).amax(1))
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
