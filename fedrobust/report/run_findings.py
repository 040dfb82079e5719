"""The cautions and the tables of a run's page."""

from collections.abc import Iterator
from typing import Any

from fedrobust.core.text import shown, site_label
from fedrobust.data.truth import GOOD
from fedrobust.report.page import Table
from fedrobust.report.run_folder import CategoryRun
from fedrobust.report.words import plain
from fedrobust.results.headlines import ANSWERS, verdict_of
from fedrobust.results.rates import EQUAL_ESCAPES, ESCAPES, FALSE_ALARMS, rate_over_images
from fedrobust.results.summary import ARMS

_RATES = (ESCAPES, FALSE_ALARMS, EQUAL_ESCAPES)
_ACROSS = {"client": "sites", "defect_type": "kinds of defect"}
_METRICS = ("image_auroc", "pixel_auroc", "average_precision", "f1_max", "aupimo")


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
        yield "The figures are estimates: a defect that taught the model is scored by one that has not seen it."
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
    outvoted = {
        number: rounds for number, site in summary["clients"].items() if (rounds := site.get("rounds_outvoted"))
    }
    for number, rounds in outvoted.items():
        counted = "1 round" if rounds == 1 else f"{rounds} rounds"
        yield f"Site {name(number)}'s weights pointed against the others', and were left out of {counted} of training."
    if not reasons and not outvoted:
        yield "No site was left out."
    attackers = ", ".join(name(str(number)) for number in summary["attackers"])
    if attackers:
        yield f"These sites were made to attack, and no figure here is theirs: {attackers}."


def learned_from_others(site: dict[str, Any]) -> Iterator[str]:
    """For each kind of defect that only other sites have photos of, what became of this site's test images of it."""
    for kind in site.get("kinds_from_others", ()):
        alone, federated = (site[arm]["escape_rate_by_kind"].get(kind) for arm in ("local", "federated"))
        if alone is None or federated is None:
            yield f"{kind} (not tested here)"
        else:
            yield f"{kind} ({alone:.0%} pass alone, {federated:.0%} federated)"


def _holdings(site: dict[str, Any]) -> str:
    """What the site learned from."""
    text = f"{site['images']} good photos, and {site['held_out']} held out."
    lessons = site.get("lessons")
    if not lessons:
        return text
    offered = len(lessons["adopted"]) + len(lessons["declined"])
    return f"{text} {lessons['defects']} defective ones. It took {len(lessons['adopted'])} of {offered} lessons."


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
            "learned": list(learned_from_others(site)),
            "auroc": "{} alone, {} federated".format(*ranked)
            + f" ({shown(site['gain_over_local']['image_auroc'], '+.3f')})",
            "verdict": f"Federate? {ANSWERS[verdict['verdict']]}: {verdict['reason']}." if verdict else "",
            "holds": _holdings(site),
        }


def _escapes_alone(run: CategoryRun, kind: str) -> float | None:
    """Over all honest sites' test images of that kind."""
    tested = [site for site in run.honest if kind in site["local"]["escape_rate_by_kind"]]
    images = sum(site["test_images"][kind] for site in tested)
    passed = sum(site["test_images"][kind] * site["local"]["escape_rate_by_kind"][kind] for site in tested)
    return passed / images if images else None


def by_kind(run: CategoryRun) -> Table:
    rows = []
    covered = run.summary["federated"].get("auc_spro_by_kind") or {}
    for kind in sorted({row.decided.kind for row in run.rows} - {GOOD}):
        decided = [row.decided for row in run.rows if row.decided.kind == kind]
        known = [each for each in decided if each.threshold is not None]
        images = len({each.image for each in decided})
        rate = sum(each.wrong for each in known) / len(known) if known else None
        rows.append([kind, str(images), shown(rate, ".0%")])
    header = ["kind of defect", "test images", "escapes"]
    if "escape_rate_by_kind" in run.summary["local"]:
        header.append("escapes alone")
        rows = [[*row, shown(_escapes_alone(run, row[0]), ".0%")] for row in rows]
    if covered:
        header.append("AUC-sPRO@0.3")
        rows = [[*row, shown((covered.get(row[0]) or {}).get("0.3"))] for row in rows]
    return Table("kinds", "By kind of defect", header, rows)


def all_figures(run: CategoryRun) -> Table:
    """Columns that no model has a figure for are left out."""
    arms = {label: figures for arm, label in ARMS.items() if (figures := run.summary.get(arm))}
    names = [arm for arm in ARMS if run.summary.get(arm)]
    columns = {plain(key): [shown(rate_over_images(run.summary, arm, key), ".1%") for arm in names] for key in _RATES}
    columns |= {plain(key): [shown(m.get(key)) for m in arms.values()] for key in _METRICS}
    columns["AUC-sPRO@0.3"] = [shown(m["auc_spro"]["0.3"]) for m in arms.values()]
    columns = {"model": list(arms)} | {name: values for name, values in columns.items() if set(values) != {"-"}}
    return Table("figures", "All figures", list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def stated_false_alarms(run: CategoryRun) -> str:
    stated = run.summary["federated"]
    if stated.get("false_alarm_limit") is None:
        return ""
    over_sites = "" if run.summary["sites_are_alike"] else " Both are means over the sites."
    return (
        f"On new good parts, expect {stated['expected_false_alarm_rate']:.1%} false alarms from the federated model, "
        f"and at most {stated['false_alarm_limit']:.0%} at 95% confidence.{over_sites}"
    )


def fairness(run: CategoryRun) -> Table:
    """Runs of earlier releases judged each kind of defect at other thresholds, so those indices are not shown."""
    rows = []
    for across, indices in run.fairness.items():
        if "metric" in indices and (across == "client" or "auc_spro_by_kind" in run.summary["federated"]):
            name = _ACROSS[across] + (", each on its own part of the test" if "tested_on" in indices else "")
            values = (shown(indices.get(key)) for key in ("jains_index", "performance_gap", "worst_case"))
            rows.append([name, plain(indices["metric"].replace("@", "_")), *values])
    return Table("fairness", "Fairness", ["across", "by", "Jain's index", "best less worst", "worst"], rows)


def certificate(run: CategoryRun) -> Table:
    by_liars = run.summary["certificate"] or {}
    rows = [[liars, *(shown(rate, ".1%") for rate in rates.values())] for liars, rates in by_liars.items()]
    header = ["lying sites", "defects certified caught", "good parts certified passed", "open"]
    return Table("certificate", "Certified, whatever that many sites had sent", header, rows)
