"""Runs an audit's parts and writes its folder."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fedrobust.audit import parts
from fedrobust.audit.evasions import EVASIONS, applicable
from fedrobust.audit.parts import Audit, Tables
from fedrobust.audit.settings import AuditConfig
from fedrobust.core.errors import require, unknown
from fedrobust.core.files import write_csv, write_json
from fedrobust.core.folder import publish, refuse_finished, settle
from fedrobust.core.precision import full_precision
from fedrobust.core.progress import log
from fedrobust.report.audit_record import AUDIT_FILE, AuditRecord, read_audit
from fedrobust.report.audits import write_audit_report

Part = Callable[[Audit], Tables]
SHARED_PARTS: dict[str, Part] = {
    "shifts": parts.shifts,
    "adversarial": parts.adversarial,
    "dar": parts.dar,
    "explanations": parts.explanation_stability,
}
_REPORT = ("report.html", "report.md", "figures", "tables")


def check_attacks(config: AuditConfig, logits: bool) -> None:
    settings = config.adversarial
    known = [name for name, evasion in EVASIONS.items() if logits or not evasion.needs_logits]
    for name in settings.attacks:
        require(name in known, f"adversarial.attacks: {unknown('attack', name, known)}")
    for norm in settings.norms:
        require(
            applicable(config, norm, surrogate=not logits or bool(settings.surrogate)),
            f"adversarial.attacks: none of {', '.join(settings.attacks)} can run in {norm}; "
            "bpda needs a defence section, and transfer a surrogate",
        )


def refuse_to_replace(out: Path, overwrite: bool) -> None:
    settle(out)
    if (out / AUDIT_FILE).exists():
        refuse_finished([out / AUDIT_FILE], overwrite)
        return
    for path in [*(out / name for name in _REPORT), *out.glob("*.csv")]:
        require(not path.exists(), f"{path}: could be replaced, and is not from an audit; choose another --output_dir")


def _write(record: AuditRecord, out: Path, staged: Path) -> None:
    for name, rows in record.tables.items():
        write_csv(
            staged / f"{name}.csv", record.columns[name], [list(map(row.get, record.columns[name])) for row in rows]
        )
    write_audit_report(record, staged)
    write_json(staged / AUDIT_FILE, record.model_dump(mode="json"))
    stale = [f"{Path(name).name}.csv" for name in read_audit(out).tables] if (out / AUDIT_FILE).exists() else []
    publish(staged, out, [*_REPORT, *stale])


def run_audit(audit: Audit, chosen: Sequence[Part], facts: Mapping[str, Any], out: Path, scratch: Path) -> AuditRecord:
    """If a part fails or is interrupted, those before it are kept, unless they would replace a whole earlier audit."""

    def record() -> AuditRecord:
        return AuditRecord(
            **facts,
            settings=audit.config.model_dump(mode="json"),
            notes=list(dict.fromkeys(audit.notes)),
            warnings=list(audit.warnings),
            tables={name: rows for name, rows in tables.items() if rows},
            columns={name: list({key: None for row in rows for key in row}) for name, rows in tables.items() if rows},
            pictures=audit.pictures,
        )

    torch.manual_seed(audit.config.seed)
    for subject in audit.subjects:
        subject.notice_randomness(audit.examples.images[0])
    tables: Tables = {}
    try:
        with full_precision("cuda" if torch.cuda.is_available() else "cpu"):
            for part in (parts.clean, *chosen):
                tables |= part(audit)
    except BaseException:
        if len(tables) > 1 and not (out / AUDIT_FILE).exists():
            audit.warnings["this audit ended early, so some parts are missing"] = None
            _write(record(), out, scratch / "staged")
            log.warning("the parts that had finished are in %s", out)
        raise
    found = record()
    _write(found, out, scratch / "staged")
    return found
