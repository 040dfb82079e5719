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

    @property
    def summary(self) -> dict[str, Any]:
        assert self.record is not None
        return self.record["summary"]


@dataclass(frozen=True)
class Results:
    folder: Path
    manifest: dict[str, Any]
    cells: list[Result]

    @property
    def finished(self) -> list[Result]:
        return [cell for cell in self.cells if cell.record]


def read_results(folder: Path) -> Results:
    require((folder / MANIFEST).exists(), f"{folder}: holds no {MANIFEST}, so it is not the output of a study")
    manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    cells = []
    for entry in manifest["cells"]:
        record = None
        status = f"failed: {entry['failure']}" if entry["failure"] else "not run yet"
        path = cell_path(folder, entry["key"])
        if path.exists():
            try:
                record = read_versioned(path, FORMAT_VERSION)
                status = "finished"
            except DamagedFile as error:
                status = f"damaged: {error}"
        status = f"not applicable: {entry['impossible']}" if entry["impossible"] else status
        config = validate(Config, entry["config"], folder / MANIFEST, context=STORED)
        hashes = entry["data_sha256"], entry["weights_sha256"]
        cells.append(Result(entry["key"], entry["labels"], entry["category"], config, *hashes, status, record))
    return Results(folder, manifest, cells)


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
