"""Reading a config file, with `--set` overrides on top."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from fedrobust.config import Config
from fedrobust.errors import FedRobustError, require
from fedrobust.files import parse_yaml
from fedrobust.limits import MAX_BANK_ROWS
from fedrobust.schema import validate

_SHIPPED = Path(__file__).parent / "configs"
Settings = dict[str, Any]


def shipped(relative: str) -> Path:
    return _SHIPPED / relative


def find_config(name: str | Path) -> Path:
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


def read_settings(name: str | Path) -> Settings:
    path = find_config(name)
    settings = parse_yaml(path.read_bytes(), path)
    require(settings is not None, f"{path}: is empty")
    require(isinstance(settings, dict), f"{path}: must hold keys and values, such as 'seed: 42'")
    model = settings.get("model")
    if isinstance(model, dict) and "coreset_percentage" in model:
        require("coreset_ratio" not in model, f"{path}: model.coreset_percentage is coreset_ratio; keep one")
        model["coreset_ratio"] = model.pop("coreset_percentage")
        if not settings.keys() & {"federated", "aggregation"}:  # the centralized baseline's form
            settings |= {"federated": {"num_clients": 1}, "aggregation": {"global_bank_size": MAX_BANK_ROWS}}
    return settings


def parse_overrides(assignments: Iterable[str]) -> Settings:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        require(equals and key, f"--set {assignment}: expected section.key=value")
        overrides[key.strip()] = parse_yaml(text, f"--set {key}")
    return overrides


def overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """A copy with each dotted key set."""
    settings = deepcopy(settings)
    for dotted, value in overrides.items():
        *sections, key = dotted.replace("model.coreset_percentage", "model.coreset_ratio").split(".")
        node = settings
        for section in sections:
            if node.get(section) is None:
                node[section] = {}
            node = node[section]
            require(isinstance(node, dict), f"{dotted}: {section} is a value, not a section")
        node[key] = deepcopy(value)
    return settings


def load_config(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    source = f"{name} with the command line's settings" if overrides else name
    return validate(Config, overridden(read_settings(name), overrides or {}), source)
