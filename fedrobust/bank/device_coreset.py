"""Farthest-first on a GPU, where a pass over all rows for each pick is cheap and waiting for the host is not."""

from collections.abc import Callable

import numpy as np
import torch

from fedrobust.bank.rows import Rows
from fedrobust.core.devices import memory_for

_ROWS_IN_A_COPY = 2**18
_PICKS_BETWEEN_WAITS = 256


@memory_for("the coreset", "preprocessing.size")
def farthest_first_on(
    device: str, rows: Rows, k: int, start: np.ndarray | None, radius: float | None, advance: Callable[[int], None]
) -> np.ndarray:
    """The picks of `farthest_first`. The rows are copied over once, and only indices come back."""
    chunks = np.array_split(np.arange(len(rows)), 1 + len(rows) // _ROWS_IN_A_COPY)
    x = torch.cat([torch.tensor(rows[chunk], device=device) for chunk in chunks]).double()
    origin = x[0].clone()
    norms = torch.linalg.vector_norm(x.sub_(origin), dim=1).square()
    nearest = torch.full_like(norms, torch.inf)

    def meet(centres: torch.Tensor) -> None:
        closest = torch.addmm(centres.square().sum(1), x, centres.T, alpha=-2).amin(1)
        torch.minimum(nearest, (closest + norms).clamp_(0), out=nearest)

    if start is not None and len(start):
        for centres in (torch.tensor(start, device=device) - origin).split(64):
            meet(centres)
    picks: list[int] = []
    while (wanted := min(k - len(picks), len(x) - len(picks), _PICKS_BETWEEN_WAITS)) > 0:
        found = []
        for _ in range(wanted):
            best = nearest.max(0, keepdim=True)
            found.append(best)
            meet(x.index_select(0, best.indices))
            nearest.index_fill_(0, best.indices, -torch.inf)
        distances, indices = map(torch.cat, zip(*found, strict=True))
        new = indices[distances > (-1 if radius is None else radius**2)].tolist()
        picks += new
        advance(len(new))
        if len(new) < wanted:
            break
    return np.array(picks, np.int64)
