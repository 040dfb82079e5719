"""The cautions and the tables of a run's page."""

from collections.abc import Iterator

from fedrobust.core.text import shown, site_label
from fedrobust.data.truth import GOOD
from fedrobust.report.page import Table
from fedrobust.report.run_folder import CategoryRun
from fedrobust.report.words import plain
from fedrobust.results.headlines import ANSWERS, verdict_of
from fedrobust.results.summary import ARMS

_RATES = ("escape_rate", "false_alarm_rate", "escapes_at_false_alarm_rate")
_METRICS = ("image_auroc", "average_precision", "f1_max", "aupimo")


def cautions(run: CategoryRun) -> Iterator[str]:
    """Those that a reader must not miss."""
    summary = run.summary
    privacy = summary["privacy"]
    if privacy:
        yield (
            f"The privacy guarantee (epsilon {privacy['epsilon']:g}) does not cover this page. It shows the sites' "
            "images and exact figures. Only the folder 'share' is covered."
        )
    if summary["synthetic"]:
        yield "These parts are generated, so the figures say nothing about real ones."
    if summary["federated"].get("estimated_images"):
        yield "The figures are estimates: a defect that taught a lesson is scored by the model made again without it."
    suspects = sum(site.get("suspects", 0) for site in run.honest)
    if suspects:
        counted = "1 photo" if suspects == 1 else f"{suspects} photos"
        yield f"The check of labels left out {counted} filed as good. See 'Photos whose label is in doubt' below."
    undecided = [site["name"] for site in run.honest if site["federated"]["threshold"] is None]
    if undecided:
        yield f"These sites have no threshold, so their models decide nothing: {', '.join(undecided[:10])}."
    if run.problem:
        yield f"No scores or images are shown: {run.problem}."


def left_out(run: CategoryRun) -> Iterator[str]:
    summary = run.summary
    reasons = dict.fromkeys(map(str, summary["flagged_clients"]), "it was flagged") | summary["dropped_clients"]
    reasons |= {number: why for number, site in summary["clients"].items() if (why := site["left_out_because"])}

    def name(number: str) -> str:
        return site_label(number, summary["clients"].get(number, {"name": number})["name"])

    for number in sorted(reasons, key=int):
        yield f"Site {name(number)} was left out: {reasons[number]}."
    if not reasons:
        yield "No site was left out."
    attackers = ", ".join(name(str(number)) for number in summary["attackers"])
    if attackers:
        yield f"These sites were made to attack, and no figure here is theirs: {attackers}."


def site_rows(run: CategoryRun) -> Iterator[dict[str, object]]:
    for site in run.honest:
        changes = []
        for label, rate in (("defects that pass", "escape_rate"), ("good parts rejected", "false_alarm_rate")):
            alone = site["local"][rate]
            federated = site["federated"][rate]
            if alone is not None and federated is not None:
                changes.append({"label": label, "alone": alone, "federated": federated})
        verdict = verdict_of(site)
        ranked = (shown(site[arm]["image_auroc"]) for arm in ("local", "federated"))
        yield {
            "name": site["name"],
            "changes": changes,
            "auroc": "{} alone, {} federated".format(*ranked)
            + f" ({shown(site['gain_over_local']['image_auroc'], '+.3f')})",
            "verdict": f"Federate? {ANSWERS[verdict['verdict']]}." if verdict else "",
        }


def by_kind(run: CategoryRun) -> Table:
    rows = []
    covered = run.summary["federated"]["per_defect_type"] or {}
    for kind in sorted({row.kind for row in run.rows} - {GOOD}):
        decided = [row.decided for row in run.rows if row.kind == kind]
        known = [each for each in decided if each.threshold is not None]
        images = len({each.image for each in decided})
        rate = sum(each.wrong for each in known) / len(known) if known else None
        rows.append([kind, str(images), shown(rate, ".0%"), shown((covered.get(kind) or {}).get("0.3"))])
    header = ["kind of defect", "test images", "escapes", "AUC-sPRO@0.3"][: 3 + bool(covered)]
    return Table("kinds", "By kind of defect", header, [row[: len(header)] for row in rows])


def all_figures(run: CategoryRun) -> Table:
    """Columns that no model has a figure for are left out."""
    arms = {label: figures for arm, label in ARMS.items() if (figures := run.summary.get(arm))}
    columns = {plain(key): [shown(m.get(key), ".1%") for m in arms.values()] for key in _RATES}
    columns |= {plain(key): [shown(m.get(key)) for m in arms.values()] for key in _METRICS}
    columns["AUC-sPRO@0.3"] = [shown(m["auc_spro"]["0.3"]) for m in arms.values()]
    columns = {"model": list(arms)} | {name: values for name, values in columns.items() if set(values) != {"-"}}
    return Table("figures", "All figures", list(columns), [list(row) for row in zip(*columns.values(), strict=True)])
