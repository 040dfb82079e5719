"""A study's cells arranged by data, method and threat, each group holding its seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.methods.registry import DEFAULT_METHOD, is_private_form
from fedrobust.report.metrics import MISTAKES, Metric
from fedrobust.study.results import BaselineResult, Result, Results

NO_ATTACK = "no attack"
FEDERATED = "federated"
ALONE = "local"
POOLED = "centralized"
_NO_BETTER_THAN_CHANCE = 0.95  # escapes and false alarms together, which are 1 for any guess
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


@dataclass
class Group:
    """Cells that differ only in their seed.

    Attributes:
        sites: Those that are honest in every group on this data.
        arm: Which of each cell's models it stands for.
    """

    data: str
    method: str
    threat: str
    cells: list[Result] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)
    arm: str = FEDERATED

    def in_arm(self, arm: str, method: str = "") -> Self:
        """Another of the same cells' models, under that name."""
        return replace(self, arm=arm, method=method or self.method)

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
        """For a whole image. It is infinite without privacy, and 0 for going alone, which shares nothing."""
        if self.arm == ALONE:
            return 0
        privacy = self.cells[0].summary["privacy"]
        return privacy.get("image_epsilon", privacy["epsilon"]) if privacy else np.inf

    def by_site(self, metric: Metric, sites: Sequence[str] | None = None) -> np.ndarray:
        """`[seeds, sites]`."""
        clients = [cell.summary["clients"] for cell in self.cells]
        return np.array(
            [[metric.of(found[site].get(self.arm)) for site in sites or self.sites] for found in clients], float
        )

    def values(self, metric: Metric) -> np.ndarray:
        """For each seed, the mean over the sites that have the metric."""
        return np.ma.masked_invalid(self.by_site(metric)).mean(1).filled(np.nan)

    def mean(self, metric: Metric) -> float:
        return float(self.values(metric).mean())

    def merit(self, metric: Metric) -> float:
        """The mean, turned so that higher is better. A figure that is missing is the worst."""
        return float(np.nan_to_num(metric.sign * self.mean(metric), nan=-np.inf))

    @property
    def is_blind(self) -> bool:
        """Whether its decisions are no better than chance, as when it passes every defect."""
        return self.mean(MISTAKES) >= _NO_BETTER_THAN_CHANCE

    def site_name(self, site: str) -> str:
        return str(self.cells[0].summary["clients"][site]["name"])

    @property
    def honest_sites(self) -> list[str]:
        """All of this group's, which may be more than `sites`."""
        return [s for s in self.cells[0].summary["clients"] if all(s in c.summary["clients"] for c in self.cells)]


def _departures(group: Group) -> tuple[bool, ...]:
    """The ways in which a setting departs from plain PatchCore, the weightiest first."""
    config = group.config
    is_plain_union = config.aggregation.strategy == "federated_coreset" and config.aggregation.client_scoring == "none"
    return group.attacked, bool(config.privacy), config.model.detector != DEFAULT_METHOD, not is_plain_union


@dataclass
class Dataset:
    """All groups that were measured on the same data, so that they can be compared."""

    name: str
    groups: list[Group]
    unfinished: dict[tuple[str, str], str]  # by (method, threat): why there is no group
    baselines: list[Group] = field(default_factory=list)  # other libraries' models

    @property
    def clean(self) -> list[Group]:
        return [group for group in self.groups if not group.attacked]

    @property
    def reference(self) -> Group:
        """The plainest setting: no attack, no privacy, no defence, as far as the study has one."""
        return min(self.groups, key=_departures)

    @property
    def plainest_by_kind(self) -> dict[str, Group]:
        """For each kind of model that the study asks for, its plainest setting."""
        kinds = dict.fromkeys(group.config.model.detector for group in self.groups)
        of_kind = {kind: [g for g in self.groups if g.config.model.detector == kind] for kind in kinds}
        return {kind: min(groups, key=_departures) for kind, groups in of_kind.items()}

    def judge(self, metric: Metric) -> Metric:
        """What settings are ranked by: their escapes and false alarms, or without thresholds the metric."""
        return MISTAKES if any(not np.isnan(group.mean(MISTAKES)) for group in self.groups) else metric

    def alone(self, metric: Metric) -> Group:
        """The one meaning of going alone: each site by itself, with the kind of model that serves it best."""
        kinds = self.plainest_by_kind
        judge = self.judge(metric)
        kind = max(kinds, key=lambda name: kinds[name].in_arm(ALONE).merit(judge))
        name = "going alone" if len(kinds) == 1 else f"going alone with {kind}"
        return replace(kinds[kind], arm=ALONE, method=name, threat=NO_ATTACK)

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
        return min(groups, key=lambda group: group.merit(metric), default=None)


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
    """Its label on a grid's axis `method`, or else its settings in short."""
    if "method" in cell.labels:
        return cell.labels["method"]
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


def _as_cell(baseline: BaselineResult, cell: Result, arm: str) -> Result:
    """The cell with the baseline's figures in place of its own."""
    assert baseline.record
    clients = {
        number: {"name": site["name"], arm: baseline.record["clients"][number]}
        for number, site in cell.summary["clients"].items()
    }
    record = {"summary": cell.summary | {"clients": clients}}
    return replace(cell, record=record, seconds=baseline.record["seconds"])


def _baseline_groups(dataset: Dataset, baselines: Sequence[BaselineResult]) -> list[Group]:
    cells = {cell.key: cell for group in dataset.groups for cell in group.cells}
    groups = dict[str, Group]()
    for baseline in baselines:
        cell = next((cells[key] for key in baseline.cells if key in cells), None)
        if baseline.record and cell:
            arm = POOLED if baseline.trained == "pooled" else ALONE
            name = f"{baseline.name}, {baseline.trained}"
            group = groups.setdefault(name, Group(dataset.name, name, NO_ATTACK, [], dataset.reference.sites, arm))
            if cell.config.seed not in {each.config.seed for each in group.cells}:
                group.cells.append(_as_cell(baseline, cell, arm))
    return list(groups.values())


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
        dataset.baselines = _baseline_groups(dataset, results.baselines)
    return [dataset for dataset in datasets.values() if dataset.groups]
