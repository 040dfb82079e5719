"""A run's report.html, which the dashboard shows too. It is made from the run's folder alone."""

import base64
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from fedrobust.core.errors import FedRobustError
from fedrobust.core.files import write_text
from fedrobust.core.folder import refuse_shared
from fedrobust.report import run_findings
from fedrobust.report.page import rendered
from fedrobust.report.run_folder import CategoryRun, Row, read_run
from fedrobust.report.words import Glossary
from fedrobust.results.headlines import headlines
from fedrobust.results.outputs import REPORT_FILE, SUMMARY_FILE
from fedrobust.results.wrong_images import MOST_SHOWN, worst_first

_MOST_PICTURES = 240  # on a page, over all its categories


def _sites(run: CategoryRun) -> list[dict[str, Any]]:
    """What the page's script needs to count the mistakes at any threshold."""
    found = dict[str, dict[str, Any]]()
    for row in run.rows:
        if row.decided.threshold is None or row.decided.threshold > 0:
            if row.site not in found:
                target = run.folder / "calibrated" / Path(row.site).name
                paths = (shlex.quote(str(path.absolute())) for path in (run.model_of(row.site), target))
                command = "fedrobust calibrate --model {} --output_dir {} --threshold ".format(*paths)
                found[row.site] = {"name": row.site, "threshold": row.decided.threshold, "command": command}
                found[row.site] |= {"good": [], "defective": []}
            found[row.site]["defective" if row.decided.defective else "good"].append(row.decided.score)
    return list(found.values())


def _described(row: Row, sites: list[str], alike: bool) -> dict[str, Any]:
    decided = row.decided
    what = ("Good part, rejected" if decided.wrong else "Good part, passed") if not decided.defective else None
    what = what or f"Defect ({row.kind}), {'passed' if decided.wrong else 'caught'}"
    where = "" if alike else f" at site {row.site}" + (f" and {len(sites) - 1} more" if len(sites) > 1 else "")
    if decided.threshold is None:
        what = f"Defect ({row.kind})" if decided.defective else "Good part"
        where = ""
    against = f", threshold {decided.threshold:.3g}" if decided.threshold is not None else ""
    return {
        "what": what + where,
        "score": f"score {decided.score:.3g}{against}",
        "path": row.path,
        "name": Path(row.path).name,
        "wrong": decided.wrong,
    }


def _uri(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _doubtful(run: CategoryRun, pictures: int) -> list[dict[str, Any]]:
    return [
        row | {"name": Path(row["path"]).name, "uri": _uri(jpeg) if jpeg and at < pictures else None}
        for at, (row, jpeg) in enumerate(run.doubtful_photos())
    ]


def _category(run: CategoryRun, pictures: int) -> dict[str, Any]:
    erring = defaultdict[str, list[str]](list)
    alike = run.summary["sites_are_alike"]
    for row in (row for row in run.rows if row.decided.wrong):
        erring[row.path].append(row.site)
    ordered = (run.rows[at] for at in worst_first([row.decided for row in run.rows]))
    return {
        "name": run.name,
        "headlines": headlines(run.summary),
        "cautions": list(run_findings.cautions(run)),
        "site_rows": list(run_findings.site_rows(run)),
        "sites": _sites(run),
        "kinds": run_findings.by_kind(run),
        "left_out": list(run_findings.left_out(run)),
        "wrong": [_described(row, erring[row.path], alike) for row in ordered if row.decided.wrong],
        "pictures": [
            _described(row, erring[row.path], alike) | {"uri": _uri(jpeg)} for row, jpeg in run.pictures(pictures)
        ],
        "doubtful": _doubtful(run, pictures // 2),
        "figures": run_findings.all_figures(run),
        "notes": run.summary["notes"],
    }


def run_page(folder: Path) -> str:
    try:
        runs = read_run(folder)
        most = min(MOST_SHOWN, _MOST_PICTURES // max(1, len(runs)))
        categories = [_category(run, most) for run in runs]
    except (LookupError, TypeError, AttributeError) as error:
        raise FedRobustError(f"{folder / SUMMARY_FILE}: is not as a run wrote it ({error!r})") from error
    return rendered("run.html.j2", title=folder.resolve().name, categories=categories, most=most, glossary=Glossary())


def write_run_page(folder: Path, out: Path | None = None) -> Path:
    refuse_shared(out or folder)
    path = (out or folder) / REPORT_FILE
    write_text(path, run_page(folder))
    return path
