"""Rules and attacks are plain functions: found by name, and given the arguments that they ask for."""

import importlib
import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.hashing import file_digest
from fedrobust.core.schema import validate

Function = Callable[..., Any]


def import_function(name: str) -> Function:
    """The function that `package.module:name` names."""
    module, _, attribute = name.partition(":")
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing a user's module can raise anything
        raise FedRobustError(f"cannot load {name!r}: {type(error).__name__}: {error}") from error
    require(callable(function), f"{name!r} is not a function")
    return function


def source_digest(name: str) -> str | None:
    """Changes when a plug-in's source file does."""
    source = inspect.getsourcefile(import_function(name)) if ":" in name else None
    return file_digest(Path(source)) if source else None


def parameters(function: Function) -> dict[str, inspect.Parameter]:
    """All but the first, which takes the data."""
    declared = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
    return {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def check_params(function: Function, params: Mapping[str, Any], offered: Collection[str]) -> dict[str, Any]:
    """The config's `params`, converted to the types that the function declares."""
    own = {name: p for name, p in parameters(function).items() if name not in offered}
    for name in params:
        require(name in own, f"params: {unknown('parameter', name, own)}")
    for name, parameter in own.items():
        require(name in params or parameter.default is not parameter.empty, f"params: {name} is required")
    kinds: dict[str, Any] = {name: Any if p.annotation is p.empty else p.annotation for name, p in own.items()}
    return {name: validate(kinds[name], value, f"params.{name}") for name, value in params.items()}


def call(function: Function, first: Any, offers: object, params: Mapping[str, Any]) -> Any:
    """Any further parameter named like an attribute of `offers` is given that attribute."""
    offered = [name for name in parameters(function) if name in offered_by(type(offers))]
    given = check_params(function, params, offered)
    return function(first, **{name: getattr(offers, name) for name in offered}, **given)


def offered_by(kind: type) -> set[str]:
    """The public fields and properties of a class."""
    names = {name for base in kind.__mro__ for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}
