"""A study's cells arranged by data, method and threat, each group holding its seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.evaluation.spro import MAX_FPRS
from fedrobust.methods.registry import DEFAULT_METHOD, is_private_form
from fedrobust.report.words import plain
from fedrobust.study.results import Result, Results

NO_ATTACK = "no attack"
_DATA_KEYS = ("data.hash", "data.synthetic", "data.test_", "model", "preprocessing", "federated")
_METHOD_KEYS = (
    "model.detector",
    "model.params",
    "aggregation",
    "differential_privacy",
    "inference",
    "federated.num_rounds",
    "training",
    "fairness",
)


@dataclass(frozen=True)
class Metric:
    """A figure of the summary, such as image AUROC, or AUC-sPRO up to `limit`."""

    key: str
    limit: float = 0.3

    def __post_init__(self) -> None:
        assert self.limit in MAX_FPRS

    @property
    def name(self) -> str:
        return plain(f"auc_spro_{self.limit:g}" if self.key == "auc_spro" else self.key)

    def of(self, figures: Mapping[str, Any] | None) -> float:
        if not figures:  # not every kind of model has every arm
            return np.nan
        value = figures[self.key][str(self.limit)] if self.key == "auc_spro" else figures.get(self.key)
        return np.nan if value is None else value


AUROC = Metric("image_auroc")
FALSE_ALARMS = Metric("false_alarm_rate")
ESCAPES = Metric("escape_rate")
OTHER_METRICS = tuple(map(Metric, ("escapes_at_false_alarm_rate", "average_precision", "f1_max", "aupimo")))


@dataclass
class Group:
    """Cells that differ only in their seed. `sites` are those that are honest in every group on this data."""

    data: str
    method: str
    threat: str
    cells: list[Result] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)

    @property
    def config(self) -> Config:
        return self.cells[0].config

    @property
    def attacked(self) -> bool:
        return self.threat != NO_ATTACK

    @property
    def attackers(self) -> int:
        return len(self.cells[0].summary["attackers"])

    @property
    def epsilon(self) -> float:
        """For a whole image; infinite without privacy."""
        privacy = self.cells[0].summary["privacy"]
        return privacy.get("image_epsilon", privacy["epsilon"]) if privacy else np.inf

    def by_site(self, metric: Metric, arm: str = "federated", sites: Sequence[str] | None = None) -> np.ndarray:
        """`[seeds, sites]`."""
        clients = [cell.summary["clients"] for cell in self.cells]
        return np.array([[metric.of(found[site].get(arm)) for site in sites or self.sites] for found in clients])

    def values(self, metric: Metric, arm: str = "federated") -> np.ndarray:
        """For each seed, the mean over the sites whose test sets give the metric."""
        return np.ma.masked_invalid(self.by_site(metric, arm)).mean(1).filled(np.nan)

    def mean(self, metric: Metric, arm: str = "federated") -> float:
        return float(self.values(metric, arm).mean())

    @property
    def honest_sites(self) -> list[str]:
        """All of this group's, which may be more than `sites`."""
        return [s for s in self.cells[0].summary["clients"] if all(s in c.summary["clients"] for c in self.cells)]


@dataclass
class Dataset:
    """All groups that were measured on the same data, so that they can be compared."""

    name: str
    groups: list[Group]
    unfinished: dict[tuple[str, str], str]  # by (method, threat): why there is no group

    @property
    def clean(self) -> list[Group]:
        return [group for group in self.groups if not group.attacked]

    @property
    def reference(self) -> Group:
        """The plainest setting: no attack, no privacy, no defence, as far as the study has one."""

        def fancy(group: Group) -> tuple[bool, ...]:
            aggregation = group.config.aggregation
            plain_union = aggregation.strategy == "federated_coreset" and aggregation.client_scoring == "none"
            return (
                group.attacked,
                bool(group.config.privacy),
                group.config.model.detector != DEFAULT_METHOD,
                not plain_union,
            )

        return min(self.groups, key=fancy)

    def without_privacy(self, private: Group) -> Group | None:
        """The setting that differs from it least but for the noise. Another kind of model is no measure of its cost."""
        ours = private.config
        kinds = {ours.detector, *([ours.model.detector] if is_private_form(ours.detector, ours.model.detector) else [])}
        alike = [g for g in self.clean if not g.config.privacy and g.config.detector in kinds]
        return min(
            alike, key=lambda g: (g.config.aggregation != ours.aggregation, g.config.model != ours.model), default=None
        )

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys([*(g.method for g in self.groups), *(method for method, _ in self.unfinished)]))

    @property
    def threats(self) -> list[str]:
        return sorted(dict.fromkeys(group.threat for group in self.groups), key=lambda name: name != NO_ATTACK)

    def seeds(self, method: str) -> int:
        return max((len(group.cells) for group in self.groups if group.method == method), default=0)

    def find(self, method: str, threat: str = NO_ATTACK) -> Group | None:
        return next((g for g in self.groups if (g.method, g.threat) == (method, threat)), None)

    def worst(self, method: str, metric: Metric, attackers: float = np.inf) -> Group | None:
        """The method's worst group among those with up to that many attackers."""
        groups = [g for g in self.groups if g.method == method and g.attackers <= attackers]
        return min(groups, key=lambda group: group.mean(metric), default=None)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value)


def _settings(cell: Result) -> Iterator[tuple[str, str]]:
    yield from _flat(cell.config.model_dump(mode="json"))
    if not cell.category.startswith("synthetic_"):  # generated parts differ from seed to seed
        yield "data.hash", cell.data_sha256[:6]


def _name_data(cell: Result) -> str:
    synthetic = " (synthetic)" if cell.category.startswith("synthetic_") else ""
    return f"{cell.category}{synthetic}, {cell.config.model.backbone}"


def _name_method(cell: Result) -> str:
    aggregation = cell.config.aggregation
    privacy = cell.config.privacy
    extras = {
        "zscore": aggregation.client_scoring == "zscore",
        "mixing": aggregation.nearest_neighbor_mixing,
        "own bank": aggregation.keep_own_bank,
    }
    name = " + ".join([aggregation.strategy, *(extra for extra, on in extras.items() if on)])
    if cell.config.model.detector != DEFAULT_METHOD:
        name = cell.config.model.detector + (f", {name}" if name != "federated_coreset" else "")
    if not privacy:
        return name
    kind = "per patch" if privacy.unit == "patch" else f"{privacy.noise} noise"
    spare = f" ({privacy.dropouts} out, {privacy.colluders} colluding)" if privacy.dropouts or privacy.colluders else ""
    private = f"ε={privacy.epsilon:g} {kind}{spare}"
    return private if name == "federated_coreset" else f"{name}, {private}"


def _name_threat(cell: Result) -> str:
    attack = cell.config.attack
    return (
        NO_ATTACK
        if attack.type == "none"
        else attack.type + (" (the tested defects)" if attack.plant_test_defects else "")
    )


def _named(
    cells: Sequence[Result], name: Callable[[Result], str], belongs: Callable[[str], bool], scopes: Sequence[str]
) -> list[str]:
    """Each cell's plain name, with every setting that differs among cells of that name and scope."""
    settings = [{key: value for key, value in _settings(cell) if belongs(key)} for cell in cells]
    kinds = [(scope, name(cell)) for scope, cell in zip(scopes, cells, strict=True)]
    first: dict[tuple[str, str], dict[str, str]] = {}
    varying: dict[tuple[str, str], set[str]] = {}
    for kind, own in zip(kinds, settings, strict=True):
        varying.setdefault(kind, set()).update(key for key, _ in own.items() ^ first.setdefault(kind, own).items())
    return [
        ", ".join([kind[1], *(f"{key.rsplit('.', 1)[1]} {own[key]}" for key in sorted(varying[kind] & own.keys()))])
        for kind, own in zip(kinds, settings, strict=True)
    ]


def name_data(cells: Sequence[Result], ignored: tuple[str, ...] = ()) -> list[str]:
    ignored = (*_METHOD_KEYS, *ignored)
    return _named(
        cells, _name_data, lambda k: k.startswith(_DATA_KEYS) and not k.startswith(ignored), [""] * len(cells)
    )


def _mark_fewer_seeds(dataset: Dataset) -> None:
    """A mean over fewer seeds is not like the others, so the setting's name says so wherever it is shown."""
    seeds = {method: dataset.seeds(method) for method in dataset.methods}
    most = max(seeds.values())
    names = {method: f"{method} ({n} of {most} seeds)" if 0 < n < most else method for method, n in seeds.items()}
    for group in dataset.groups:
        group.method = names[group.method]
    dataset.unfinished = {(names[method], threat): why for (method, threat), why in dataset.unfinished.items()}


def arrange(results: Results) -> list[Dataset]:
    cells = results.cells
    data = name_data(cells)
    methods = _named(cells, _name_method, lambda key: key.startswith(_METHOD_KEYS), data)
    threats = _named(cells, _name_threat, lambda key: key.startswith("attack."), data)
    datasets = {name: Dataset(name, [], {}) for name in data}
    groups: dict[tuple[str, str, str], Group] = {}
    for cell, key in zip(cells, zip(data, methods, threats, strict=True), strict=True):
        if not cell.record:
            datasets[key[0]].unfinished[key[1:]] = cell.status
        elif key in groups:
            groups[key].cells.append(cell)
        else:
            groups[key] = Group(*key, [cell])
            datasets[key[0]].groups.append(groups[key])
    for dataset in datasets.values():
        _mark_fewer_seeds(dataset)
        honest = [group.honest_sites for group in dataset.groups]
        for group in dataset.groups:
            group.sites = [s for s in group.honest_sites if all(s in sites for sites in honest)] or group.honest_sites
    return [dataset for dataset in datasets.values() if dataset.groups]
