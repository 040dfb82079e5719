"""AUC-sPRO by method and object, for the documented scripts: from metrics.json files, or from a study."""

from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.core.progress import log
from fedrobust.evaluation.spro import MAX_FPRS
from fedrobust.evaluation.tables import read_experiments
from fedrobust.methods.registry import DEFAULT_METHOD
from fedrobust.report.groups import Group, Metric, arrange, name_data
from fedrobust.study.results import MANIFEST, read_results

Methods = dict[str, dict[str, dict[str, float]]]  # method, object, FPR limit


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
    return f"{group.method}, under {group.threat}" if group.attacked else group.method


def _from_study(folder: Path, limit: float) -> Methods:
    """Means over seeds. Where several settings fit one name, such as several attacks, the worst stands for it."""
    datasets = arrange(read_results(folder))
    methods = Methods()
    if any(dataset.reference.config.attack.set_aside for dataset in datasets):
        log.warning(
            "%s: planted defects are left out of all test sets, so do not compare with published figures", folder
        )
    cells = [dataset.reference.cells[0] for dataset in datasets]
    names = name_data(cells, ignored=("federated.partitioning",))
    if len(set(names)) == len({cell.category for cell in cells}):
        names = [cell.category for cell in cells]
    for dataset, item in zip(datasets, names, strict=True):
        ranked = sorted(dataset.groups, key=lambda group: -group.mean(Metric("auc_spro", limit)))
        arms = [(_documented_name(group) or _own_name(group), group, "federated") for group in ranked]
        if item not in methods.get("centralized", {}) or dataset.reference.config.federated.partitioning == "iid":
            arms.insert(0, ("centralized", dataset.reference, "centralized"))
        for method, group, arm in arms:
            areas = {str(x): group.mean(Metric("auc_spro", x), arm) for x in MAX_FPRS}
            if areas[str(limit)] >= 0:
                methods.setdefault(method, {})[item] = areas
    return methods


def read_methods(folder: Path, limit: float) -> Methods:
    if (folder / MANIFEST).exists():
        methods = _from_study(folder, limit)
    else:
        methods = {}
        for method, results in read_experiments(folder).items():
            for item, metrics in results.items():
                areas = {key: area for key, area in metrics.localization.auc_spro.items() if area is not None}
                if str(limit) in areas:
                    methods.setdefault(method, {})[item] = areas
    require(methods, f"{folder}: holds no AUC-sPRO at the limit {limit}")
    return methods
