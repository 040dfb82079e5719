"""A whole detector as one torch module: differentiable for the audit, and exportable to ONNX."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedrobust.data.ignore import BLANK, at_size, watched_patches
from fedrobust.detector.speck_module import SpeckContrasts, straight_through
from fedrobust.evaluation.heatmap import lifted, map_axis
from fedrobust.features.int8 import Int8Linear
from fedrobust.features.spec import Size

if TYPE_CHECKING:  # benchmarks/gpu.py runs this module with torch and timm alone
    from fedrobust.detector.detector import Detector

_HALF_BITS = 2.0**11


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
        return straight_through(exact, ((high + low.floor()) / _HALF_BITS + 0.5).floor()) if rounding else exact


class Inspected(NamedTuple):
    """Some frames' anomaly maps, and whether each shows one whole part, if the model follows one."""

    maps: Tensor
    has_part: Tensor | None


class DetectorGraph(nn.Module):
    """From RGB `[n, 3, height, width]` in [0, 1], of one `frame_size`, to anomaly maps `[n, height, width]`.

    Pillow rounds to whole grey levels after resizing each axis. So does this, with a straight-through gradient.
    """

    def __init__(self, detector: "Detector", frame_size: Size) -> None:
        super().__init__()
        network = detector.embedder.network
        spec = detector.features
        model = detector.model
        ignore = detector.ignore
        template = detector.part_finder
        view_size = template.size if template else frame_size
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
        self.finder = None
        if template:
            from fedrobust.detector.part_module import PartFinder  # which needs SciPy

            self.finder = PartFinder(template, frame_size)
        self.specks = SpeckContrasts(view_size, grid, model.speck_steps) if model.speck_steps else None
        self.across, self.down = map(_Resize, view_size, spec.size)
        self.map_across = buffer(map_axis(grid[1], spec.size[0], view_size[0]))
        self.map_down = buffer(map_axis(grid[0], spec.size[1], view_size[1]))
        self.seen = buffer(1 if ignore is None else ~at_size(ignore, view_size))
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
        return self.inspect(images).maps

    def inspect(self, images: Tensor) -> Inspected:
        levels = straight_through(255 * images, (255 * images).round()) if self.rounding else 255 * images
        if not self.finder:
            heat, score = self._heat_and_score(levels)
            return Inspected(lifted(heat, heat.amax((1, 2), True), score) if self.scores_images else heat, None)
        poses, has_part = self.finder(levels.detach())
        part = self.finder.cut_out(levels, poses)
        heat, score = self._heat_and_score(straight_through(part, part.floor()) if self.rounding else part)
        heat = self.finder.map_in_frame(heat, poses)
        return Inspected(lifted(heat, heat.amax((1, 2), True), score), has_part)

    def _heat_and_score(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        view = levels * self.seen + BLANK * (1 - self.seen)
        levels = self.down(self.across(view, self.rounding).transpose(2, 3), self.rounding).transpose(2, 3)
        patches = self.network((levels / 255 - self.mean) / self.std)
        patches = self.features(patches.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        if self.specks:
            patches = torch.cat([patches, self.specks(view, self.rounding)], 3)
        grid = self.model(patches) * self.watched
        heat = self.map_down @ grid @ self.map_across.T * self.seen
        return heat, (grid if self.scores_images else heat).amax((1, 2), True)
