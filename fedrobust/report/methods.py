"""AUC-sPRO by method and object, for the documented scripts: from metrics.json files, or from a study."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.evaluation.spro import MAX_FPRS
from fedrobust.evaluation.tables import read_experiments
from fedrobust.methods.registry import DEFAULT_METHOD
from fedrobust.report.groups import ALONE, FEDERATED, POOLED, Dataset, Group, arrange, name_data
from fedrobust.report.metrics import Metric
from fedrobust.study.results import MANIFEST, read_results

CENTRALIZED = "centralized"
_PRIVATE = re.compile(r"federated_dp_eps(\d+(?:\.\d+)?)")


@dataclass
class ScoredMethod:
    """A method's facts are None where its name does not tell them.

    Attributes:
        areas: AUC-sPRO by object, and then by FPR limit.
    """

    label: str
    epsilon: float | None = None
    robust: bool | None = None
    under_attack: bool | None = None
    areas: dict[str, dict[str, float]] = field(default_factory=dict)


Methods = dict[str, ScoredMethod]


def _by_name(name: str) -> ScoredMethod:
    """What the name of a method's folder says of it."""
    private = _PRIVATE.fullmatch(name)
    if private:
        return ScoredMethod(f"Federated + DP (ε={float(private[1])})", float(private[1]), False, False)
    documented = {
        CENTRALIZED: ScoredMethod("Centralized", None, False, False),
        "federated_iid": ScoredMethod("Federated (IID)", None, False, False),
        "federated_robust_clean": ScoredMethod("Federated + Robust", None, True, False),
        "federated_robust_attack": ScoredMethod("Federated + Robust (under attack)", None, True, True),
    }
    return documented.get(name, ScoredMethod(name))


def _documented_name(group: Group) -> str | None:
    config = group.config
    privacy = group.config.privacy
    strategy = config.aggregation.strategy
    partition = config.federated.partitioning
    if config.model.detector != DEFAULT_METHOD:
        return None
    if strategy == "robust" and partition == "iid" and not privacy:
        return "federated_robust_attack" if group.attacked else "federated_robust_clean"
    if strategy != "federated_coreset" or config.rule.is_defended or config.method.keeps_own_bank or group.attacked:
        return None
    if not privacy:
        return f"federated_{partition}"
    return f"federated_dp_eps{privacy.epsilon:g}" if partition == "iid" and privacy.unit == "image" else None


def _own_name(group: Group) -> str:
    name = f"{group.method}, under {group.threat}" if group.attacked else group.method
    partition = group.config.federated.partitioning
    return name if partition == "iid" else f"{name}, {partition} sites"


def _of_group(name: str, group: Group) -> ScoredMethod:
    label = _by_name(name).label
    if group.arm != FEDERATED:
        return ScoredMethod(label, None, False, False)
    privacy = group.config.privacy
    return ScoredMethod(label, privacy.epsilon if privacy else None, group.config.rule.is_defended, group.attacked)


def _named_groups(dataset: Dataset, metric: Metric) -> dict[str, Group]:
    """Every setting. Where several fit one documented name, the worst stands for that, and each has its own too."""
    by_documented_name = defaultdict[str | None, list[Group]](list)
    for group in dataset.groups:
        by_documented_name[_documented_name(group)].append(group)
    alone = dataset.reference.in_arm(ALONE, "alone")
    named = {_own_name(group): group for group in (alone, *dataset.baselines) if not group.attacked}
    for name, groups in by_documented_name.items():
        if name:
            named[name] = min(groups, key=lambda group: group.merit(metric))
        if not name or len(groups) > 1:
            named |= {_own_name(group): group for group in groups}
    return named


def _from_study(folder: Path, limit: float) -> Methods:
    """Means over seeds."""
    datasets = arrange(read_results(folder))
    methods = Methods()
    if any(dataset.reference.config.attack.set_aside for dataset in datasets):
        log.warning(
            "%s: planted defects are left out of all test sets, so do not compare with published figures", folder
        )
    cells = [dataset.reference.cells[0] for dataset in datasets]
    objects = name_data(cells, ignored=("federated.partitioning",))
    if len(set(objects)) == len({cell.category for cell in cells}):
        objects = [cell.category for cell in cells]
    for dataset, item in zip(datasets, objects, strict=True):
        named = _named_groups(dataset, Metric("auc_spro", limit))
        has_pooled = CENTRALIZED in methods and item in methods[CENTRALIZED].areas
        if not has_pooled or dataset.reference.config.federated.partitioning == "iid":
            named = {CENTRALIZED: dataset.reference.in_arm(POOLED)} | named
        for name, group in named.items():
            areas = {str(each): group.mean(Metric("auc_spro", each)) for each in MAX_FPRS}
            if areas[str(limit)] >= 0:
                methods.setdefault(name, _of_group(name, group)).areas[item] = areas
    return methods


def _from_files(folder: Path, limit: float) -> Methods:
    methods = Methods()
    for name, results in read_experiments(folder).items():
        for item, metrics in results.items():
            areas = {key: area for key, area in metrics.localization.auc_spro.items() if area is not None}
            if str(limit) in areas:
                methods.setdefault(name, _by_name(name)).areas[item] = areas
    return methods


def read_methods(folder: Path, limit: float) -> Methods:
    methods = _from_study(folder, limit) if (folder / MANIFEST).exists() else _from_files(folder, limit)
    require(methods, f"{folder}: holds no AUC-sPRO at the limit {limit}")
    return methods
