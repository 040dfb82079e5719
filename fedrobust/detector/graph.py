"""A whole detector as one torch module: differentiable for the audit, and exportable to ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fedrobust.data.ignore import BLANK, at_size, watched_patches
from fedrobust.evaluation.heatmap import lifted, map_axis
from fedrobust.features.int8 import Int8Linear
from fedrobust.features.spec import FeatureSpec, Size
from fedrobust.models.base import Model

_HALF_BITS = 2.0**11


def _through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The rounded values, with the gradient of the exact ones."""
    return rounded.detach() + (exact - exact.detach()) if exact.requires_grad else rounded


class _Resize(nn.Module):
    """Pillow's 8-bit bilinear resize of the last axis, to the grey level: a private model magnifies any difference.

    Pillow's weights have 22 bits. In two halves of 11, every sum is a whole number that float32 holds exactly.
    """

    def __init__(self, source: int, target: int) -> None:
        super().__init__()
        offsets = np.arange(source)[:, None] + 0.5 - (np.arange(target) + 0.5) * (source / target)
        weights = (1 - np.abs(offsets * (1 / max(1, source / target)))).clip(0)
        high, low = np.divmod(np.floor(weights / weights.sum(0) * _HALF_BITS**2 + 0.5), _HALF_BITS)
        self.high, self.low = (nn.Buffer(torch.tensor(half, dtype=torch.float32)) for half in (high, low))

    def forward(self, levels: Tensor, rounding: bool) -> Tensor:
        high = levels @ self.high
        low = levels @ self.low / _HALF_BITS
        exact = (high + low) / _HALF_BITS
        return _through(exact, ((high + low.floor()) / _HALF_BITS + 0.5).floor()) if rounding else exact


class DetectorGraph(nn.Module):
    """From RGB `[n, 3, height, width]` in [0, 1], of one `frame_size`, to anomaly maps `[n, height, width]`.

    Pillow rounds to whole grey levels after resizing each axis. So does this, with a straight-through gradient.
    """

    def __init__(
        self, network: nn.Module, spec: FeatureSpec, model: Model, frame_size: Size, ignore: np.ndarray | None
    ) -> None:
        super().__init__()
        self.network = network
        self.model = model.module()
        self.rounding = True
        self.scores_images = model.scores_images
        self.features = nn.Identity()  # `[n, d, h, w]` passes through, for Grad-CAM
        device = next(network.parameters()).device
        with torch.no_grad():
            grid = network(torch.zeros(1, 3, *spec.size[::-1], device=device)).shape[1:3]

        def buffer(values: object) -> Tensor:
            return nn.Buffer(torch.tensor(np.array(values, np.float32)))

        self.mean, self.std = (buffer(np.reshape(values, (3, 1, 1))) for values in (spec.mean, spec.std))
        self.across, self.down = map(_Resize, frame_size, spec.size)
        self.map_across = buffer(map_axis(grid[1], spec.size[0], frame_size[0]))
        self.map_down = buffer(map_axis(grid[0], spec.size[1], frame_size[1]))
        self.seen = buffer(1 if ignore is None else ~at_size(ignore, frame_size))
        self.watched = buffer(watched_patches(ignore, grid))
        self.to(device).eval()

    @contextmanager
    def without_rounding(self) -> Iterator[None]:
        """The score is then the integral of its gradient."""
        parts = [part for part in self.modules() if isinstance(part, DetectorGraph | Int8Linear)]
        try:
            for part in parts:
                part.rounding = False
            yield
        finally:
            for part in parts:
                part.rounding = True

    def forward(self, images: Tensor) -> Tensor:
        levels = _through(255 * images, (255 * images).round()) if self.rounding else 255 * images
        levels = self.across(levels * self.seen + BLANK * (1 - self.seen), self.rounding)
        levels = self.down(levels.transpose(2, 3), self.rounding).transpose(2, 3)
        patches = self.network((levels / 255 - self.mean) / self.std)
        patches = self.features(patches.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        grid = self.model(patches) * self.watched
        heat = self.map_down @ grid @ self.map_across.T * self.seen
        return lifted(heat, heat.amax((1, 2), True), grid.amax((1, 2), True)) if self.scores_images else heat
