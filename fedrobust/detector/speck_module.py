"""`speck_contrasts` in torch, to the grey level."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedrobust.data.specks import RING, STEPS, Steps, cell_members
from fedrobust.features.spec import Size


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The rounded values, with the gradient of the exact ones."""
    return rounded.detach() + (exact - exact.detach()) if exact.requires_grad else rounded


def _on_the_ring(padded: Tensor, extreme: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    sides = extreme(padded[..., : -2 * RING], padded[..., 2 * RING :])
    rows = extreme(sides, padded[..., RING:-RING])
    return extreme(extreme(rows[:, :, : -2 * RING], rows[:, :, 2 * RING :]), sides[:, :, RING:-RING])


class _LightAndDark(nn.Module):
    """From spots `[n, 3, height, width]` to the highest contrasts `[n, h, w, 2]`."""

    def __init__(self, size: Size, grid: Sequence[int]) -> None:
        super().__init__()
        self.rows = nn.Buffer(torch.tensor(cell_members(size[1], grid[0])))
        self.columns = nn.Buffer(torch.tensor(cell_members(size[0], grid[1])))

    def forward(self, spots: Tensor, rounding: bool) -> Tensor:
        padded = functional.pad(spots, (RING,) * 4, "reflect")
        lightest = _on_the_ring(padded, torch.maximum)
        darkest = _on_the_ring(padded, torch.minimum)
        clutter = (lightest - darkest) / 2
        if rounding:
            clutter = straight_through(clutter, clutter.floor())
        both = torch.stack([(each - clutter).amax(1) for each in (spots - lightest, darkest - spots)], 3)
        by_row = both.index_select(1, self.rows.flatten()).unflatten(1, self.rows.shape).amax(2)
        return by_row.index_select(2, self.columns.flatten()).unflatten(2, self.columns.shape).amax(3).relu()


class SpeckContrasts(nn.Module):
    """From grey levels `[n, 3, height, width]`, of one `size`, to `[n, h, w, CHANNELS]`."""

    def __init__(self, size: Size, grid: Sequence[int], steps: Steps) -> None:
        super().__init__()
        self.grid = tuple(grid)
        self.by_step = nn.ModuleDict()
        for step in STEPS:
            if min(size) <= 2 * RING + 1:
                break
            if step > 1:
                size = size[0] // 2, size[1] // 2
            if step in steps:
                self.by_step[str(step)] = _LightAndDark(size, grid)
        self.coarsest = max(map(int, self.by_step), default=1)

    def forward(self, spots: Tensor, rounding: bool) -> Tensor:
        no_specks = spots[:, 0, :1, :1, None].expand(-1, *self.grid, 2) * 0
        contrasts = []
        for step in STEPS:
            if 1 < step <= self.coarsest:
                spots = functional.avg_pool2d(spots, 2)
                spots = straight_through(spots, (spots + 0.5).floor()) if rounding else spots
            contrasts.append(self.by_step[str(step)](spots, rounding) if str(step) in self.by_step else no_specks)
        return torch.cat(contrasts, 3)
