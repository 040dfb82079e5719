"""Reading a study's folder. Needs neither Flower nor the data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrobust.config.keys import STORED, Config
from fedrobust.core.errors import DamagedFile, require
from fedrobust.core.files import read_versioned, write_csv
from fedrobust.core.schema import validate
from fedrobust.evaluation.spro import MAX_FPRS

FORMAT_VERSION = 1
MANIFEST = "study.json"
_ARMS = {"federated": "", "local": "local_", "centralized": "centralized_"}
_FIGURES = ("image_auroc", "pixel_auroc", "false_alarm_rate", "escape_rate")
_LATER_FIGURES = ("f1_max", "average_precision", "escapes_at_false_alarm_rate", "aupimo")  # older cells lack them


def cell_path(folder: Path, key: str) -> Path:
    return folder / "cells" / f"{key}.json"


def timing_path(folder: Path, key: str) -> Path:
    return folder / "timings" / f"{key}.json"


def baseline_path(folder: Path, key: str) -> Path:
    return folder / "baselines" / f"{key}.json"


@dataclass(frozen=True)
class BaselineResult:
    """A model of anomalib, pooled or alone, on the images of those `cells`. `status` says why there is no `record`."""

    name: str
    trained: str
    cells: list[str]
    status: str
    record: dict[str, Any] | None


@dataclass(frozen=True)
class Result:
    """One cell. `record` is None if it is impossible, failed or has not run; `status` says which."""

    key: str
    labels: dict[str, str]
    category: str
    config: Config
    data_sha256: str
    weights_sha256: str | None
    status: str
    record: dict[str, Any] | None
    seconds: float | None = None

    @property
    def summary(self) -> dict[str, Any]:
        assert self.record is not None
        return self.record["summary"]


@dataclass(frozen=True)
class Results:
    folder: Path
    manifest: dict[str, Any]
    cells: list[Result]
    baselines: list[BaselineResult]

    @property
    def finished(self) -> list[Result]:
        return [cell for cell in self.cells if cell.record]


def _stored(path: Path, failure: str = "") -> tuple[str, dict[str, Any] | None]:
    """How far that piece of work has got, and its record if it is finished."""
    if not path.exists():
        return f"failed: {failure}" if failure else "not run yet", None
    try:
        return "finished", read_versioned(path, FORMAT_VERSION)
    except DamagedFile as error:
        return f"damaged: {error}", None


def _read_cell(folder: Path, entry: dict[str, Any]) -> Result:
    status, record = _stored(cell_path(folder, entry["key"]), entry["failure"])
    _, timing = _stored(timing_path(folder, entry["key"]))
    return Result(
        key=entry["key"],
        labels=entry["labels"],
        category=entry["category"],
        config=validate(Config, entry["config"], folder / MANIFEST, context=STORED),
        data_sha256=entry["data_sha256"],
        weights_sha256=entry["weights_sha256"],
        status=f"not applicable: {entry['impossible']}" if entry["impossible"] else status,
        record=record,
        seconds=timing["seconds"] if timing else None,
    )


def _read_baseline(folder: Path, entry: dict[str, Any]) -> BaselineResult:
    status, record = _stored(baseline_path(folder, entry["key"]), entry["failure"])
    return BaselineResult(entry["name"], entry["trained"], entry["cells"], status, record)


def read_results(folder: Path) -> Results:
    require((folder / MANIFEST).exists(), f"{folder}: holds no {MANIFEST}, so it is not the output of a study")
    manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    cells = [_read_cell(folder, entry) for entry in manifest["cells"]]
    baselines = [_read_baseline(folder, entry) for entry in manifest.get("baselines", ())]
    return Results(folder, manifest, cells, baselines)


def _settings(cell: Result) -> dict[str, Any]:
    config = cell.config
    privacy = cell.config.privacy
    return {
        "cell": cell.key,
        "labels": "; ".join(f"{axis}={label}" for axis, label in cell.labels.items()),
        "category": cell.category,
        "backbone": config.model.backbone,
        "partitioning": config.federated.partitioning,
        "strategy": config.aggregation.strategy,
        "client_scoring": config.aggregation.client_scoring,
        "keep_own_bank": cell.summary["keep_own_bank"],
        "attack": config.attack.type,
        "malicious_fraction": 0.0 if config.attack.type == "none" else config.attack.malicious_fraction,
        "epsilon": privacy and privacy.epsilon,
        "unit": privacy and privacy.unit,
        "noise": privacy and privacy.noise,
        "seed": config.seed,
    }


def write_results_csv(results: Results) -> None:
    """A row for each cell, seed and honest site. The baselines' figures are further columns."""
    rows = []
    for cell in results.finished:
        for number, site in cell.summary["clients"].items():
            row = _settings(cell) | {"site": number, "site_name": site["name"], "images": site["images"]}
            row["flagged"] = int(number) in cell.summary["flagged_clients"]
            for arm, prefix in _ARMS.items():
                row |= {prefix + name: site[arm][name] for name in _FIGURES}
                row |= {f"{prefix}auc_spro_{limit}": site[arm]["auc_spro"][str(limit)] for limit in MAX_FPRS}
            row["detector"] = cell.summary.get("detector", cell.config.detector)
            rows.append(
                row | {prefix + name: site[arm].get(name) for arm, prefix in _ARMS.items() for name in _LATER_FIGURES}
            )
    write_csv(results.folder / "results.csv", list(rows[0]) if rows else [], [list(row.values()) for row in rows])
