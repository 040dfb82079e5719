"""The table of methods. Other packages add theirs as entry points, so a name in a file can import nothing else."""

import math
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from fedrobust.core import plugins
from fedrobust.core.errors import require, unknown
from fedrobust.methods.base import Method
from fedrobust.methods.classifier import ImageClassifier
from fedrobust.methods.from_kind import KindInputs, KindMethod, method_of_kind
from fedrobust.methods.gaussian import Gaussian
from fedrobust.methods.head import Head
from fedrobust.methods.lessons import Lessons
from fedrobust.methods.patchcore import PatchCore
from fedrobust.methods.private_lesson import PrivateLesson
from fedrobust.methods.settings import Settings
from fedrobust.models.base import NO_SITE, Arrays, Model
from fedrobust.models.kind import Kind
from fedrobust.models.nearest_site import CENTRES, NearestSite
from fedrobust.models.own_bank import WithOwnBank
from fedrobust.robustness import attacks
from fedrobust.robustness.attacks import Attack
from fedrobust.updates import PerImageVectors, Rows, Weights
from fedrobust.updates.base import DEFECTIVE, GOOD, LEAST_SHARE
from fedrobust.updates.messages import ROWS, SCORES

DEFAULT_METHOD = "patchcore"
METHODS: dict[str, type[Method]] = {
    DEFAULT_METHOD: PatchCore,
    "gaussian": Gaussian,
    "lessons": Lessons,
    "head": Head,
    "private_lesson": PrivateLesson,
    "classifier": ImageClassifier,
}
ATTACKS = attacks.ATTACKS | {name: attack for each in METHODS.values() for name, attack in each.own_attacks.items()}
_GROUP = "fedrobust.detectors"


def _entry_point(name: str) -> str:
    installed = entry_points(group=_GROUP)
    require(
        name in installed.names,
        f"{unknown('kind of model', name, [*METHODS, *installed.names])}. Any other comes from an installed package, "
        f"as an entry point in {_GROUP}",
    )
    return installed[name].value


@cache
def find_method(name: str) -> type[Method]:
    if name in METHODS:
        return METHODS[name]
    found: Any = plugins.import_function(_entry_point(name))
    require(
        isinstance(found, type) and issubclass(found, Method | Kind),
        f"{name!r} is not a subclass of fedrobust.models.Kind or of fedrobust.methods.Method",
    )
    require(not found.__abstractmethods__, f"{name!r} lacks {', '.join(sorted(found.__abstractmethods__))}")
    return method_of_kind(found) if issubclass(found, Kind) else found


def source_digest(name: str) -> str | None:
    """A value that changes when the source file of another package's method does."""
    return None if name in METHODS else plugins.source_digest(_entry_point(name))


def in_private_runs(name: str) -> str:
    """The name of the method that runs in place of this one, where privacy protects whole images."""
    return (name in METHODS and METHODS[name].when_private) or name


def is_private_form(name: str, asked: str) -> bool:
    """Whether a method that stands in for the one that was `asked` for builds on it, and so takes its params."""
    return name == asked or issubclass(METHODS[name], METHODS[asked])


def check_params(name: str, params: Mapping[str, Any]) -> None:
    method = find_method(name)
    if issubclass(method, KindMethod):
        plugins.check_params(method.kind_class, params, plugins.offered_by(KindInputs))
    else:
        plugins.check_params(method, params, ())


def make_method(name: str, settings: Settings, params: Mapping[str, Any]) -> Method:
    method = find_method(name)
    if issubclass(method, KindMethod):
        return method(settings, params)
    made = method(settings, **plugins.check_params(method, params, ()))
    made.settings = settings
    require(hasattr(made, "rounds"), f"model.detector: {name} needs rounds")
    return made


def check_rounds(name: str, method: Method) -> None:
    """Refuse rounds that the coordinator could not tell apart, or that would overspend a privacy budget."""
    rounds = method.rounds
    require(
        all(isinstance(round, Rows | PerImageVectors | Weights) for round in rounds),
        f"model.detector: each round of {name} must be Rows, PerImageVectors or Weights",
    )
    vectors = [round for round in rounds if isinstance(round, PerImageVectors | Weights)]
    are_named_well = all(round.name not in (ROWS, SCORES) for round in vectors)
    are_bounded = all(round.share >= LEAST_SHARE and 0 < round.bound < math.inf for round in vectors)
    are_alike = len({round.name for round in vectors}) == len({(type(r), r.name, r.bound) for r in vectors})
    spent = max(math.fsum(r.share for r in vectors if photos in r.photo_sets) for photos in (GOOD, DEFECTIVE))
    can_overspend = method.settings.private or isinstance(method, KindMethod)
    require(
        rounds and are_named_well and are_bounded and are_alike and not (can_overspend and spent > 1 + 1e-12),
        f"model.detector: {name} needs steps, each a Step, with shares of at least {LEAST_SHARE} that add up to at "
        f"most 1, one positive bound for each name, and other names than {ROWS} and {SCORES}"
        if isinstance(method, KindMethod)
        else f"model.detector: {name} needs rounds with one positive bound for each name, other names than {ROWS} and "
        f"{SCORES}, and for privacy shares of at least {LEAST_SHARE} that add up to at most 1",
    )
    require(
        not method.trains_weights or hasattr(method, "num_weights"),
        f"model.detector: {name} trains weights, and so needs num_weights",
    )


def load_stored_model(name: str, arrays: Arrays) -> Model:
    """A saved model of that method, which may keep an own bank, or be the models of several sites as one."""
    if CENTRES in arrays:
        return NearestSite.load(arrays, lambda own: load_stored_model(name, own))
    own_rows = arrays.pop("own_bank", None)
    own_sites = arrays.pop("own_sites", [NO_SITE])
    shared = find_method(name).load(arrays)
    if own_rows is None:
        return shared
    return WithOwnBank(shared, shared.own_bank(own_rows.astype(np.float32, casting="same_kind"), int(own_sites[0])))


def find_attack(name: str) -> Attack:
    if ":" in name:
        return Attack(plugins.import_function(name))
    require(name in ATTACKS, unknown("attack", name, ["none", *ATTACKS, "package.module:function"]))
    return ATTACKS[name]
