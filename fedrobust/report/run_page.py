"""A run's report.html, which the dashboard shows too. It is made from the run's folder alone."""

import base64
import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from fedrobust.core.errors import FedRobustError
from fedrobust.core.files import write_text
from fedrobust.core.folder import refuse_shared
from fedrobust.report import run_findings
from fedrobust.report.page import rendered
from fedrobust.report.run_folder import CategoryRun, read_run
from fedrobust.report.words import Glossary
from fedrobust.results.headlines import headlines
from fedrobust.results.outputs import REPORT_FILE, SUMMARY_FILE
from fedrobust.results.wrong_images import Decided, worst_first

_BYTES_OF_PICTURES = 6_000_000  # on a page, over all its categories
_MOST_DOUBTFUL = 120  # pictures, likewise


def _sites(run: CategoryRun) -> list[dict[str, Any]]:
    """What the page's script needs to count the mistakes at any threshold."""
    found = dict[str, dict[str, Any]]()
    for _, decided in run.rows:
        if decided.threshold is not None and decided.threshold <= 0:
            continue
        if decided.site not in found:
            target = run.folder / "calibrated" / Path(decided.site).name
            paths = (shlex.quote(str(path.absolute())) for path in (run.model_of(decided.site), target))
            found[decided.site] = {
                "name": decided.site,
                "threshold": decided.threshold,
                "command": "fedrobust calibrate --model {} --output_dir {} --overwrite --threshold ".format(*paths),
                "good": [],
                "defective": [],
            }
        found[decided.site]["defective" if decided.defective else "good"].append(decided.score)
    return list(found.values())


def _what_happened(decided: Decided) -> str:
    part = f"Defect ({decided.kind})" if decided.defective else "Good part"
    if decided.threshold is None:
        return part
    if decided.defective:
        return f"{part}, {'passed' if decided.wrong else 'caught'}"
    return f"{part}, {'rejected' if decided.wrong else 'passed'}"


def _uri(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


class _WrongImages:
    """The gallery of one category. Its entries name sites and kinds by their places in `sites` and `kinds`."""

    def __init__(self, run: CategoryRun, picture_bytes: int) -> None:
        self._run = run
        self._picture_bytes = picture_bytes
        self._decided = [row.decided for row in run.rows]
        self.sites = {name: at for at, name in enumerate(dict.fromkeys(each.site for each in self._decided))}
        self.kinds = {name: at for at, name in enumerate(sorted({each.kind for each in self._decided}))}
        self.names = self._names()
        self.pictures = list(self._pictures())

    def _entry(self, decided: Decided, sites: list[str]) -> dict[str, Any]:
        where = f" at site {decided.site}" + (f" and {len(sites) - 1} more" if len(sites) > 1 else "")
        against = f", threshold {decided.threshold:.3g}" if decided.threshold is not None else ""
        return {
            "what": _what_happened(decided) + ("" if self._run.summary["sites_are_alike"] else where),
            "score": f"score {decided.score:.3g}{against}",
            "path": decided.image,
            "name": Path(decided.image).name,
            "wrong": decided.wrong,
            "sites": " ".join(str(self.sites[site]) for site in sites),
            "kind": self.kinds[decided.kind],
        }

    def _names(self) -> list[dict[str, Any]]:
        """Each image that any site got wrong, once."""
        by_image = defaultdict[str, list[Decided]](list)
        for decided in (self._decided[at] for at in worst_first(self._decided)):
            if decided.wrong:
                by_image[decided.image].append(decided)
        return [self._entry(rows[0], [row.site for row in rows]) for rows in by_image.values()]

    def _pictures(self) -> Iterator[dict[str, Any]]:
        room = self._picture_bytes
        for decided, jpeg in self._run.pictures():
            yield self._entry(decided, [decided.site]) | {"uri": _uri(jpeg)}
            room -= len(jpeg)
            if room <= 0:
                return


def _doubtful(run: CategoryRun, pictures: int) -> list[dict[str, Any]]:
    return [
        row | {"name": Path(row["path"]).name, "uri": _uri(jpeg) if jpeg and at < pictures else None}
        for at, (row, jpeg) in enumerate(run.doubtful_photos())
    ]


def _category(title: str, run: CategoryRun, categories: int) -> dict[str, Any]:
    return {
        "title": title if run.name == "default" else f"{title}: {run.name}",
        "headlines": headlines(run.summary),
        "cautions": list(run_findings.cautions(run)),
        "site_rows": list(run_findings.site_rows(run)),
        "sites": _sites(run),
        "kinds": run_findings.by_kind(run),
        "left_out": list(run_findings.left_out(run)),
        "gallery": _WrongImages(run, _BYTES_OF_PICTURES // categories),
        "doubtful": _doubtful(run, _MOST_DOUBTFUL // categories),
        "figures": run_findings.all_figures(run),
        "stated": run_findings.stated_false_alarms(run),
        "tables": [run_findings.fairness(run), run_findings.certificate(run)],
        "notes": run.summary["notes"],
    }


def _categories(folder: Path, title: str) -> list[dict[str, Any]]:
    try:
        runs = read_run(folder)
        return [_category(title, run, len(runs)) for run in runs]
    except (LookupError, TypeError, AttributeError) as error:
        raise FedRobustError(f"{folder / SUMMARY_FILE}: is not as a run wrote it ({error!r})") from error


def run_page(*folders: Path) -> str:
    """One run's page, or that of several side by side, with each section at one height."""
    names = [folder.resolve().name for folder in folders]
    titles = names if len(set(names)) == len(names) else list(map(str, folders))
    columns = list(map(_categories, folders, titles))
    return rendered("run.html.j2", title=" beside ".join(titles), rows=list(zip_longest(*columns)), glossary=Glossary())


def write_run_page(folder: Path, out: Path | None = None) -> Path:
    refuse_shared(out or folder)
    path = (out or folder) / REPORT_FILE
    write_text(path, run_page(folder))
    return path
