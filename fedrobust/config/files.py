"""Reading a config file, with `--set` overrides on top."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

from fedrobust.config.keys import HEAD, LESSONS, Config
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import parse_yaml, read_limited
from fedrobust.core.limits import MAX_BANK_ROWS, MAX_SETTINGS_BYTES
from fedrobust.core.schema import validate

_SHIPPED = Path(__file__).parents[1] / "configs"
Settings = dict[str, Any]
Source = str | PathLike[str] | Mapping[str, Any]


def shipped(relative: str) -> Path:
    return _SHIPPED / relative


def find_config(name: str | PathLike[str]) -> Path:
    """A path, or a shipped config by its name or by its path in the repository."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    ours = sorted(_SHIPPED.rglob("*.yaml"))
    for candidate in ours:
        relative = candidate.relative_to(_SHIPPED)
        if path in (Path(candidate.stem), relative, relative.with_suffix(""), "configs" / relative):
            return candidate
    raise FedRobustError(f"{name}: no such config file; shipped ones: {', '.join(p.stem for p in ours)}")


def name_of(source: Source) -> str:
    return "config" if isinstance(source, Mapping) else str(source)


def read_settings(source: Source) -> Settings:
    require(
        isinstance(source, str | PathLike | Mapping),
        f"config: must be a path, a shipped name or a dict, not {source!r:.60}",
    )
    if isinstance(source, Mapping):
        path = Path(name_of(source))
        settings = overridden({}, source)
    else:
        path = find_config(source)
        settings = parse_yaml(read_limited(path, MAX_SETTINGS_BYTES), path)
    require(settings is not None, f"{path}: is empty")
    require(isinstance(settings, dict), f"{path}: must hold keys and values, such as 'seed: 42'")
    model = settings.get("model")
    if isinstance(model, dict) and "coreset_percentage" in model:
        require("coreset_ratio" not in model, f"{path}: model.coreset_percentage is coreset_ratio; keep one")
        model["coreset_ratio"] = model.pop("coreset_percentage")
        if not settings.keys() & {"federated", "aggregation"}:  # the centralized baseline's form
            settings |= {"federated": {"num_clients": 1}, "aggregation": {"global_bank_size": MAX_BANK_ROWS}}
    return settings


class _Whole(dict[Any, Any]):
    """A mapping given with --set, which replaces all that was at its key."""


def parse_overrides(assignments: Iterable[str]) -> Settings:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        require(equals and key, f"--set {assignment}: expected section.key=value")
        value = parse_yaml(text, f"--set {key}")
        overrides[key.strip()] = _Whole(value) if isinstance(value, dict) else value
    return overrides


def _dotted(tree: Any, prefix: str = "") -> Settings:
    """Each key of a nested mapping on its own, so that it leaves the rest of its section as it is."""
    require(isinstance(tree, Mapping), f"overrides: must map keys such as 'model.backbone' to values, not {tree!r:.60}")
    found: Settings = {}
    for key, value in tree.items():
        section = type(value) is dict and value and all(isinstance(name, str) and "." not in name for name in value)
        found |= _dotted(value, f"{prefix}{key}.") if section else {f"{prefix}{key}": value}
    return found


def with_flags(
    overrides: Mapping[str, Any] | None, output_dir: object, data_root: object, categories: object
) -> Settings:
    """An argument of its own wins over a dotted key."""
    flags = {"output.dir": output_dir, "data.root": data_root, "data.categories": categories}
    return _dotted(overrides or {}) | {key: value for key, value in flags.items() if value is not None}


def overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """A copy with each dotted key set."""
    settings = deepcopy(settings)
    for dotted, value in overrides.items():
        *sections, key = str(dotted).replace("model.coreset_percentage", "model.coreset_ratio").split(".")
        node = settings
        for section in sections:
            if node.get(section) is None:
                node[section] = {}
            node = node[section]
            require(isinstance(node, dict), f"{dotted}: {section} is a value, not a section")
        node[key] = deepcopy(value)
    _settle_lessons_only(settings, overrides)
    return settings


def _settle_lessons_only(settings: Settings, overrides: Mapping[str, Any]) -> None:
    """`recommended` must take any other detector, and to share rows from it means to run lessons."""
    if "model.lessons_only" not in overrides:
        if overrides.get("model.detector", LESSONS) not in (LESSONS, HEAD):
            settings["model"].pop("lessons_only", None)
    elif overrides["model.lessons_only"] is False and settings["model"].get("detector") == HEAD:
        require("model.detector" not in overrides, f"model.lessons_only: {HEAD} shares no rows; {LESSONS} can")
        settings["model"]["detector"] = LESSONS


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    name = name_of(source) + (" with its overrides" if overrides else "")
    return validate(Config, overridden(read_settings(source), overrides or {}), name)
