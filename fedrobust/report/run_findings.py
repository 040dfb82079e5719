"""What a run's page says first, in plain words, and its tables."""

from collections import Counter
from collections.abc import Iterator

from fedrobust.core.text import shown, site_label
from fedrobust.data.truth import GOOD
from fedrobust.evaluation.intervals import interval
from fedrobust.report.page import Table
from fedrobust.report.run_folder import CategoryRun
from fedrobust.report.words import plain
from fedrobust.results.summary import ARMS, Summary
from fedrobust.results.verdict import CANNOT_TELL, DONT, FEDERATE

_ANSWERS = {FEDERATE: "Yes", DONT: "No", CANNOT_TELL: "Cannot tell yet"}
_RATES = ("escape_rate", "false_alarm_rate", "escapes_at_false_alarm_rate")
_METRICS = ("image_auroc", "average_precision", "f1_max", "aupimo")


def verdict_of(site: Summary) -> Summary | None:
    found: Summary | None = site["verdict"] or site.get("verdict_on_common_test")
    return found


def _what_would_settle(verdict: Summary) -> str:
    counts = {"defective": verdict["caught"], "good": verdict["false_alarms"]}
    more = [
        f"{n:,} more {kind} parts or lots" for kind, found in counts.items() if (n := found.get("more_groups_needed"))
    ]
    return f" Roughly {' and '.join(more)} would settle it." * bool(more and verdict["verdict"] == CANNOT_TELL)


def _should_federate(run: CategoryRun) -> tuple[str, str]:
    if whole := run.summary.get("verdict"):
        return _ANSWERS[whole["verdict"]], f"Over all sites together, {whole['reason']}.{_what_would_settle(whole)}"
    verdicts = [verdict for site in run.honest if (verdict := verdict_of(site))]
    if not verdicts:
        return "Cannot tell", "This run holds no image-by-image comparison with going alone."
    ((reason, count),) = Counter(verdict["reason"] for verdict in verdicts).most_common(1)
    usual, sites = next(verdict for verdict in verdicts if verdict["reason"] == reason), len(run.honest)
    agreed = sum(verdict["verdict"] == usual["verdict"] for verdict in verdicts)
    answer = _ANSWERS[usual["verdict"]] + f", for {agreed} of {sites} sites" * (agreed < sites)
    return answer, f"At {count} of {sites} sites, {reason}.{_what_would_settle(usual)}"


def _evidence(run: CategoryRun, defective: bool) -> tuple[float, int] | None:
    """The rate of mistakes, and the independent parts behind it. Sites that share a test set add none."""
    if (rate := run.summary["federated"][_RATES[not defective]]) is None:
        return None
    key = "caught" if defective else "false_alarms"
    if whole := run.summary.get("verdict"):
        rejected = whole[key]["federated"]["count"] / whole[key]["images"]
        return 1 - rejected if defective else rejected, whole[key]["groups"]
    if verdict := run.honest[0].get("verdict_on_common_test"):
        return rate, verdict[key]["groups"]
    counts = [sum(n for kind, n in site["test_images"].items() if (kind != GOOD) == defective) for site in run.honest]
    return rate, sum(counts) if all(site["verdict"] for site in run.honest) else max(counts)


def _alone(run: CategoryRun, defective: bool) -> float | None:
    if not (whole := run.summary.get("verdict")):
        rate: float | None = run.summary["local"][_RATES[not defective]]
        return rate
    counts = whole["caught" if defective else "false_alarms"]
    rejected = counts["local"]["count"] / counts["images"]
    return float(1 - rejected if defective else rejected)


def headlines(run: CategoryRun) -> Iterator[tuple[str, str, str]]:
    """Each a question, its short answer, and how sure that is."""
    yield "Should we federate?", *_should_federate(run)
    for question, defective in (("How many defects pass?", True), ("How many good parts are rejected?", False)):
        parts = "defective" if defective else "good"
        if not (found := _evidence(run, defective)):
            yield question, "Not measured", f"It takes {parts} test images, and a threshold."
            continue
        rate, groups = found
        low, high = interval(rate * groups, groups)
        sure = "Over all sites' test images together. " * bool(run.summary.get("verdict"))
        sure += f"From {groups:,} independent {parts} parts or lots, so with 95% confidence {low:.0%} to {high:.0%}."
        yield question, f"{rate:.1%}", f"{sure} Going alone: {shown(_alone(run, defective), '.1%')}."


def cautions(run: CategoryRun) -> Iterator[str]:
    """Those that a reader must not miss."""
    summary = run.summary
    if privacy := summary["privacy"]:
        yield (
            f"The privacy guarantee (epsilon {privacy['epsilon']:g}) does not cover this page. It shows the sites' "
            "images and exact figures. Only the folder 'share' is covered."
        )
    if summary["synthetic"]:
        yield "These parts are generated, so the figures say nothing about real ones."
    if summary["federated"].get("estimated_images"):
        yield "The figures are estimates: a defect that taught a lesson is scored by the model made again without it."
    if suspects := sum(site.get("suspects", 0) for site in run.honest):
        counted = "1 photo" if suspects == 1 else f"{suspects} photos"
        yield f"The check of labels left out {counted} filed as good. See 'Photos whose label is in doubt' below."
    if undecided := [site["name"] for site in run.honest if site["federated"]["threshold"] is None]:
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
    if attackers := ", ".join(name(str(number)) for number in summary["attackers"]):
        yield f"These sites were made to attack, and no figure here is theirs: {attackers}."


def site_rows(run: CategoryRun) -> Iterator[dict[str, object]]:
    for site in run.honest:
        changes = []
        for label, rate in (("defects that pass", "escape_rate"), ("good parts rejected", "false_alarm_rate")):
            alone, federated = site["local"][rate], site["federated"][rate]
            if alone is not None and federated is not None:
                changes.append({"label": label, "alone": alone, "federated": federated})
        verdict, ranked = verdict_of(site), (shown(site[arm]["image_auroc"]) for arm in ("local", "federated"))
        yield {
            "name": site["name"],
            "changes": changes,
            "auroc": "{} alone, {} federated".format(*ranked)
            + f" ({shown(site['gain_over_local']['image_auroc'], '+.3f')})",
            "verdict": f"Federate? {_ANSWERS[verdict['verdict']]}." if verdict else "",
        }


def by_kind(run: CategoryRun) -> Table:
    rows, covered = [], run.summary["federated"]["per_defect_type"] or {}
    for kind in sorted({row.kind for row in run.rows} - {GOOD}):
        decided = [row.decided for row in run.rows if row.kind == kind]
        known, images = [each for each in decided if each.threshold is not None], len({each.image for each in decided})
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
