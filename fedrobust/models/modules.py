"""The built-in models as torch modules, from patches `[n, h, w, d]` to scores `[n, h, w]`."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedrobust.bank.search import distances_in_torch


class Nearest(nn.Module):
    """`combine` takes the distances to the `banks`, in ascending order."""

    def __init__(
        self,
        banks: Sequence[np.ndarray],
        combine: Callable[..., Tensor],
        neighbors: int,
        clip: float | None,
        matrix: np.ndarray | None,
    ) -> None:
        super().__init__()
        self.sizes = [len(bank) for bank in banks]
        self.combine = combine
        self.neighbors = neighbors
        self.clip = clip
        self.rows = nn.Buffer(torch.tensor(np.concatenate(banks)))
        self.norms = nn.Buffer(self.rows.square().sum(1))
        self.matrix = None if matrix is None else nn.Buffer(torch.tensor(matrix, dtype=torch.float32))

    def forward(self, patches: Tensor) -> Tensor:
        queries = patches.flatten(1, 2)
        if self.clip is not None:
            queries = queries * (self.clip / queries.norm(dim=2, keepdim=True).clamp(min=self.clip))
        if self.matrix is not None:
            queries = queries @ self.matrix
        distances = [
            distances_in_torch(queries, rows, norms, min(self.neighbors, len(rows)))
            for rows, norms in zip(self.rows.split(self.sizes), self.norms.split(self.sizes), strict=True)
        ]
        ranked = torch.stack(distances).sort(0).values if len(distances) > 1 else distances
        return self.combine(ranked).reshape(patches.shape[:3])


class Combined(nn.Module):
    def __init__(self, combine: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.combine = combine
        self.parts = nn.ModuleList(parts)

    def forward(self, patches: Tensor) -> Tensor:
        return self.combine(*(part(patches) for part in self.parts))


class OfNearestSite(nn.Module):
    """The scaled scores of the part whose centre is nearest to the image's mean patch.

    Each of the `inputs` picks the features that its part takes.
    """

    def __init__(
        self,
        parts: Sequence[nn.Module],
        inputs: Sequence[Callable[[Tensor], Tensor]],
        centres: np.ndarray,
        scales: np.ndarray,
    ) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.inputs = inputs
        self.centres = nn.Buffer(torch.tensor(centres, dtype=torch.float32))
        self.scales = nn.Buffer(torch.tensor(scales, dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        mean_patch = features[..., : self.centres.shape[1]].mean((1, 2))
        nearest = (mean_patch[:, None] - self.centres).square().sum(2).argmin(1)
        by_part = [part(pick(features)) for part, pick in zip(self.parts, self.inputs, strict=True)]
        scores = torch.stack(by_part, 1) * self.scales[:, None, None]
        return scores.gather(1, nearest[:, None, None, None].expand(-1, 1, *scores.shape[2:]))[:, 0]
