"""The table of kinds. Other packages add theirs as entry points, so a name in a file can import nothing else."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from fedrobust.core import plugins
from fedrobust.core.errors import require, unknown
from fedrobust.models.base import LESSONS, ROWS, SCORES, Kind, Shape, Step
from fedrobust.models.gaussian import Gaussian
from fedrobust.models.lessons import Lessons
from fedrobust.models.patchcore import PatchCore

PATCHCORE, GAUSSIAN = "patchcore", "gaussian"
KINDS: dict[str, type[Kind]] = {PATCHCORE: PatchCore, GAUSSIAN: Gaussian, LESSONS: Lessons}
LEAST_SHARE = 0.009  # less would need more noise than a secure sum has room for
_RESERVED = (ROWS, SCORES, LESSONS)
_GROUP = "fedrobust.detectors"


@dataclass(frozen=True)
class KindInputs:
    """What a kind's constructor may ask for by naming a parameter after it."""

    seed: int
    rounds: int
    num_neighbors: int = 1
    clipping_norm: float | None = None
    private: bool = False
    lessons_only: bool = False


@cache
def find_kind(name: str) -> type[Kind]:
    if name in KINDS:
        return KINDS[name]
    installed = entry_points(group=_GROUP)
    require(
        name in installed.names,
        f"{unknown('kind of model', name, [*KINDS, *installed.names])}. Any other comes from an installed package, "
        f"as an entry point in {_GROUP}",
    )
    kind: Any = plugins.import_function(installed[name].value)
    require(isinstance(kind, type) and issubclass(kind, Kind), f"{name!r} is not a subclass of fedrobust.models.Kind")
    require(not kind.__abstractmethods__, f"{name!r} lacks {', '.join(sorted(kind.__abstractmethods__))}")
    require(not kind.sends_rows, f"{name!r} must send sums: the privacy proof does not cover rows")
    return kind


def make_kind(name: str, shape: Shape, inputs: KindInputs, params: Mapping[str, Any]) -> Kind:
    kind: Kind = plugins.call(find_kind(name), shape, inputs, params)
    steps = getattr(kind, "steps", ())
    require(
        name in KINDS
        or (
            all(isinstance(step, Step) for step in steps)
            and all(s.name not in _RESERVED and s.share >= LEAST_SHARE and 0 < s.bound < math.inf for s in steps)
            and len({step.name for step in steps}) == len({(step.name, step.bound) for step in steps})
            and 0 < math.fsum(step.share for step in steps) <= 1 + 1e-12
        ),
        f"model.detector: {name} needs steps, each a Step, with shares of at least {LEAST_SHARE} that add up to at "
        f"most 1, one positive bound for each name, and other names than {', '.join(_RESERVED)}",
    )
    return kind
