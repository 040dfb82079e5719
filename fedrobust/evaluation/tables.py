"""Reading metrics.json files, ours or the original evaluator's, and printing them as tables."""

from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from fedrobust.core.errors import require
from fedrobust.core.files import read_json
from fedrobust.core.schema import validate
from fedrobust.core.text import print_table, say, shown

_LOCO = ["structural_anomalies", "logical_anomalies"]
Scores = dict[str, float | None]


class _Classification(BaseModel):
    auc_roc: Scores = {}


class _Localization(BaseModel):
    auc_spro: Scores
    per_defect_type: dict[str, Scores] = {}


class Metrics(BaseModel):
    classification: _Classification = _Classification()
    localization: _Localization
    object_name: str | None = None

    def by_folder(self, limit: str | None) -> Scores:
        """AUC-sPRO at `limit`, or with none AUC-ROC."""
        if limit is None:
            return {name: value for name, value in self.classification.auc_roc.items() if name != "mean"}
        return {name: areas.get(limit) for name, areas in self.localization.per_defect_type.items()}


Experiments = dict[str, dict[str, Metrics]]


def read_experiments(folder: Path) -> Experiments:
    """By experiment and object: `<experiment>/<object>/metrics.json`, or the same with levels left out."""
    experiments: Experiments = {}
    for path in sorted(folder.glob("**/metrics.json")):
        *parents, _ = path.relative_to(folder).parts
        if any(part.startswith(".") for part in parents):
            continue
        metrics = validate(Metrics, read_json(path), path)
        name = metrics.object_name or path.resolve().parent.name
        if len(parents) > 1 or parents == [name]:
            name = parents.pop()
        experiments.setdefault("/".join(parents) or folder.resolve().name, {})[name] = metrics
    require(experiments, f"{folder}: holds no metrics.json")
    return experiments


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def print_experiments(experiments: Experiments, limit: str | None) -> None:
    objects = sorted({name for results in experiments.values() for name in results})
    found = {f for results in experiments.values() for metrics in results.values() for f in metrics.by_folder(limit)}
    loco = bool(found) and found <= set(_LOCO)

    def table(title: str, value: Callable[[Metrics], float | None]) -> None:
        rows = {e: [value(r[name]) if name in r else None for name in objects] for e, r in experiments.items()}
        print_table(
            f"{f'AUC-sPRO up to FPR {limit}' if limit else 'AUC-ROC'}: {title}",
            ["experiment", *objects, "mean"],
            [[name, *(shown(v, ".4f") for v in (*values, _mean(values)))] for name, values in rows.items()],
        )
        if len({tuple(value is None for value in values) for values in rows.values()}) > 1:
            say("(the means cover different objects, so they cannot be compared)")

    for folder in _LOCO if loco else sorted(found):
        table(folder, lambda metrics, folder=folder: metrics.by_folder(limit).get(folder))  # type: ignore[misc]
    table("mean over folders", lambda metrics: _mean(metrics.by_folder(limit).values()))
    if limit and not loco:
        table("all images", lambda metrics: metrics.localization.auc_spro.get(limit))


def print_object(metrics: dict[str, Any]) -> None:
    spro = metrics["localization"]
    classification = metrics["classification"]
    rows = [(name, areas, classification["auc_roc"].get(name)) for name, areas in spro["per_defect_type"].items()]
    rows.append(("all images", spro["auc_spro"], classification["image_auroc"]))
    print_table(
        f"{metrics['object_name']}: {metrics['num_images']} images, {metrics['num_defects']} of them defective",
        ["folder", *(f"AUC-sPRO@{limit}" for limit in spro["auc_spro"]), "AUC-ROC"],
        [[name, *(shown(v, ".4f") for v in (*areas.values(), roc))] for name, areas, roc in rows],
    )
    figures = {"F1-max": classification["f1_max"], "average precision": classification["average_precision"]}
    figures |= {
        "escapes at 5% false alarms": classification["escapes_at_false_alarm_rate"]["0.05"],
        "AUPIMO": spro["aupimo"],
    }
    say(", ".join(f"{name} {shown(value, '.4f')}" for name, value in figures.items()))
