"""Checks on the arrays that callers of the public classes pass in."""

from collections.abc import Sequence

import numpy as np

from fedrobust.core.errors import require


def as_updates(client_updates: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Float `[n_i, d]` arrays with one `d`. An empty update may have any shape."""
    updates = [np.asarray(update) for update in client_updates]
    for i, update in enumerate(updates):
        require(update.dtype.kind in "fiu", f"update {i} must hold numbers, not {update.dtype}")
        require(update.ndim == 2 or not update.size, f"update {i} must have shape [n, d], not {update.shape}")
    widths = {update.shape[1] for update in updates if update.size}
    require(len(widths) <= 1, f"the updates differ in their number of features: {sorted(widths)}")
    return [update if update.dtype.kind == "f" else update.astype(np.float64) for update in updates]
