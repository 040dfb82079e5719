"""A study's config, and the cells that it expands to."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from fedrobust.config.files import Settings, Source, name_of, overridden, read_settings
from fedrobust.config.keys import Attack, Config, Count, Natural, Params, Privacy, UserPath
from fedrobust.core.errors import require, unknown
from fedrobust.core.schema import Record, validate
from fedrobust.methods.registry import find_attack

MAX_CELLS = 100_000
AXES = {
    "seed": "seed",
    "category": "data.categories",
    "detector": "model.detector",
    "strategy": "aggregation.strategy",
    "attack": "attack.type",
    "fraction": "attack.malicious_fraction",
    "epsilon": "differential_privacy.epsilon",
    "partition": "federated.partitioning",
}
Axis = list[Any] | dict[str, Settings | None]


class AnomalibModel(Record):
    """A baseline: the name of a model's class in anomalib, and the arguments of its constructor."""

    model: str
    params: Params = Field(default_factory=dict)
    trained: Literal["pooled", "alone"] = "pooled"
    epochs: Count = 100


class Study(Record):
    title: str = "Federated inspection study"
    seeds: list[Natural] | None = Field(default=None, min_length=1)
    grids: list[dict[str, Axis]] = Field(default_factory=lambda: [dict[str, Axis]()], min_length=1)
    anomalib: dict[str, AnomalibModel] = Field(default_factory=dict)
    timed: bool = False
    cache_dir: UserPath | None = None
    cache_gb: PositiveFloat = 20


@dataclass(frozen=True)
class Point:
    """A place in a grid, before it is crossed with the categories that its data has."""

    labels: dict[str, str]
    config: Config


def _choices(name: str, axis: Axis, source: object) -> list[tuple[str, Settings]]:
    """A list gives values of one key. A mapping gives named sets of overrides."""
    require(axis, f"{source}: study.grids: {name} has no values")
    if isinstance(axis, dict):
        return [(label, settings or {}) for label, settings in axis.items()]
    require(name in AXES or "." in name, f"{source}: study.grids: {unknown('axis', name, [*AXES, 'section.key'])}")
    if name == "epsilon":
        off = [value is None or str(value).lower() == "none" for value in axis]
        return [
            (
                "none" if plain else str(value),
                {"differential_privacy.enabled": not plain, AXES[name]: 1 if plain else value},
            )
            for value, plain in zip(axis, off, strict=True)
        ]
    return [(str(value), {AXES.get(name, name): value}) for value in axis]


def _canonical(config: Config, set_aside: bool) -> Config:
    """Settings that have no effect are reset, so that cells that are the same are run once."""
    attack = Attack(planted_share=config.attack.planted_share) if config.attack.type == "none" else config.attack
    attack = attack.model_copy(update={"set_aside": set_aside or config.attack.set_aside})
    return config.model_copy(
        update={"attack": attack, "differential_privacy": config.privacy or Privacy(enabled=False)}
    )


def _points(study: Study, base: Settings, fixed: Mapping[str, Any], source: object) -> Iterator[Point]:
    seeds = study.seeds or [base.get("seed", Config().seed)]
    grids = [{name: _choices(name, axis, source) for name, axis in ({"seed": seeds} | g).items()} for g in study.grids]
    size = sum(math.prod(map(len, grid.values())) for grid in grids)
    require(size <= MAX_CELLS, f"{source}: the study has {size:,} cells, over the limit of {MAX_CELLS:,}")
    for grid in grids:
        for chosen in itertools.product(*grid.values()):
            changes = {key: value for _, settings in chosen for key, value in settings.items()}
            labels = {name: label for name, (label, _) in zip(grid, chosen, strict=True) if name != "seed"}
            where = (
                f"{source}, at {', '.join(f'{name} {label}' for name, label in labels.items())}" if labels else source
            )
            config = validate(Config, overridden(base, changes), where)
            if "data.categories" in changes and "data.categories" in fixed:  # --categories narrows such a grid
                wanted = validate(Config, base, source).data.categories
                if not set(config.data.categories) & set(wanted):
                    continue
            yield Point(labels, config)


def load_study(source: Source, overrides: Mapping[str, Any]) -> tuple[Study, Config, list[Point]]:
    """The `study` section, the config that the grids start from, and every point."""
    settings = overridden(read_settings(source), overrides)
    name = name_of(source)
    require("study" in settings, f"{name}: has no 'study' section; a single run is 'fedrobust simulate'")
    study = validate(Study, settings.pop("study"), f"{name}: study")
    settings = overridden(settings, {"output.dir": (settings.get("output") or {}).get("dir", "outputs/study")})
    settings = overridden(settings, {"output.measure_sight": False})  # which no study reports
    base = validate(Config, settings, name)
    points = list(_points(study, settings, overrides, name))
    require(points, f"{name}: no grid has the categories that --categories names")
    # Defects that any cell plants are kept out of every cell's test set, so that all can be compared.
    planted = any(p.config.attack.type != "none" and find_attack(p.config.attack.type).plants for p in points)
    return study, base, [Point(point.labels, _canonical(point.config, planted)) for point in points]
