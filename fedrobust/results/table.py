"""The closing tables of a run."""

from typing import Any

from fedrobust.core.text import print_table, say, shown, site_label
from fedrobust.results.headlines import headlines
from fedrobust.results.summary import ARMS, Summary
from fedrobust.results.verdict import CANNOT_TELL

ALL_SITES = "the federation as a whole"
_ESCAPES = "escapes_at_false_alarm_rate"


def _pair(figures: dict[str, Any]) -> str:
    return f"{shown(figures['image_auroc'])} / {shown(figures['auc_spro']['0.3'])}"


def _marks(number: str, category: Summary) -> str:
    marks = {
        "attacker": int(number) in category["attackers"],
        "flagged": int(number) in category["flagged_clients"],
        "dropped": number in category["dropped_clients"],
    }
    return ", ".join(mark for mark, holds in marks.items() if holds)


def _lessons_row(number: str, site: Summary, category: Summary) -> list[str]:
    def pair(figures: Summary, sign: str = "") -> str:
        return f"{shown(figures['image_auroc'], sign + '.3f')} / {shown(figures[_ESCAPES], sign + '.2f')}"

    lessons = site["lessons"]
    return [
        site_label(number, site["name"]),
        f"{site['images']}+{site['held_out']}",
        str(lessons["defects"]),
        pair(site.get("local_no_lessons") or site["local"]),
        pair(site["gain_from_own_defects"], "+"),
        pair(site["gain_over_local"], "+"),
        f"{len(lessons['adopted'])} of {len(lessons['adopted']) + len(lessons['declined'])}",
        _marks(number, category),
    ]


def _site_row(number: str, site: Summary, category: Summary) -> list[str]:
    gain = site["gain_over_local"]
    return [
        site_label(number, site["name"]),
        f"{site['images']}+{site['held_out']}",
        f"{'-' if site['rows_kept'] is None else site['rows_kept']}/{site['rows_sent']}",
        _pair(site["federated"]),
        _pair(site["local"]),
        f"{shown(gain['image_auroc'], '+.3f')} / {shown(gain['auc_spro']['0.3'], '+.3f')}",
        _marks(number, category),
    ]


def _rate(found: Summary, arm: str) -> str:
    low, high = found[arm]["interval"]
    return f"{found[arm]['count']} of {found['images']} ({low:.0%} to {high:.0%})"


def verdict_lines(name: str, verdict: Summary | None) -> list[str]:
    if not verdict:
        return [f"{name}: cannot tell: it has no test images of its own, or too few good ones for a threshold"]
    lines = [f"{name}: {verdict['verdict']}: {verdict['reason']}"]
    for key, label, kind in (("caught", "defects caught", "defective"), ("false_alarms", "false alarms", "good")):
        found = verdict[key]
        unit = "samples" if found["groups"] == found["images"] else "groups"
        lines.append(
            f"  {label}: federated {_rate(found, 'federated')}, alone {_rate(found, 'local')}; federated is better "
            f"on {found['only_federated_right']} and alone on {found['only_local_right']} of {found['groups']} {unit}"
        )
        if found["more_groups_needed"] and verdict["verdict"] == CANNOT_TELL:
            lines.append(f"    roughly {found['more_groups_needed']:,} more {kind} {unit} would settle this")
    return lines


def _print_category(name: str, category: Summary) -> None:
    width, height = category["input_size"]
    print_table(
        f"{name}: {category['detector']} by {category['rule']}, {category['backbone']} at {width} x {height}, "
        f"search on {category['search']}",
        [
            "mean over honest sites",
            "image AUROC",
            "pixel AUROC",
            "AUC-sPRO@0.3",
            "false alarms",
            "escapes",
            f"escapes at {100 * category['false_alarm_rate_asked']:g}%",
            "bank rows",
        ],
        [
            [
                label + (" (estimate)" if m.get("estimated_images") else ""),
                *(shown(value) for value in (m["image_auroc"], m["pixel_auroc"], m["auc_spro"]["0.3"])),
                *(shown(m[rate], ".1%") for rate in ("false_alarm_rate", "escape_rate", _ESCAPES)),
                shown(m["bank_rows"], ",.0f"),
            ]
            for arm, label in ARMS.items()
            if (m := category.get(arm))
        ],
    )
    stated = category["federated"]
    names = {"f1_max": "F1-max", "average_precision": "average precision", "aupimo": "AUPIMO"}
    say("Federated: " + ", ".join(f"{name} {shown(stated[key])}" for key, name in names.items()))
    if stated["false_alarm_limit"] is not None:
        say(
            f"On new good parts, expect {stated['expected_false_alarm_rate']:.1%} false alarms from the federated "
            f"model, and at most {stated['false_alarm_limit']:.0%} at 95% confidence"
            + ("" if category["sites_are_alike"] else " (means over the sites)")
        )
    has_lessons = all(site.get("lessons") for site in category["clients"].values())
    if has_lessons:
        print_table(
            f"{name} by site: image AUROC / escapes at {100 * category['false_alarm_rate_asked']:g}% false alarms",
            [
                "site",
                "good+held out",
                "defects",
                "alone, no lessons",
                "gain from own defects",
                "gain from federating",
                "lessons adopted",
                "",
            ],
            [_lessons_row(n, site, category) for n, site in category["clients"].items()],
        )
    else:
        print_table(
            f"{name} by site: image AUROC / AUC-sPRO@0.3",
            ["site", "images+held out", "rows kept/sent", "federated", "alone", "gain", ""],
            [_site_row(n, site, category) for n, site in category["clients"].items()],
        )
    for number, site in category["clients"].items():
        if site["left_out_because"]:
            say(f"site {site_label(number, site['name'])} was left out: {site['left_out_because']}")
    for site in category["clients"].values():
        if site.get("kinds_from_others"):
            say(
                f"site {site['name']} learned these kinds of defect from others: {', '.join(site['kinds_from_others'])}"
            )
    if any(site["verdict"] for site in category["clients"].values()):
        say(f"\n{name}: should each site federate? Rates with 95% intervals, in which a group counts once")
        for site in category["clients"].values():
            say("\n".join(verdict_lines(site["name"], site["verdict"])))
        if len(category["clients"]) > 1:
            say("\n".join(verdict_lines(ALL_SITES, category["verdict"])))
    if category["certificate"]:
        print_table(
            f"{name}: certified, whatever the others had taught and whatever else that many sites had sent"
            if has_lessons
            else f"{name}: certified, whatever rows and scores that many sites had sent",
            ["lying sites", "defects certified caught", "good parts certified passed", "open"],
            [[liars, *(shown(v, ".1%") for v in rates.values())] for liars, rates in category["certificate"].items()],
        )
    privacy = category["privacy"]
    if privacy:
        say(
            f"privacy: epsilon {privacy['epsilon']:g}, delta {privacy['delta']:g}, for one {privacy['unit']}, with "
            f"{privacy['noise']} noise. Only the folder 'share' is covered; the rest is the simulation's own knowledge"
        )
    for note in category["notes"]:
        say(f"note: {note}")
    say("")
    for headline in headlines(category):
        say(f"{headline.question} {headline.answer}. {headline.evidence}")


def _fairness_line(indices: Summary) -> str:
    values = ", ".join(f"{key} {value:.3f}" for key, value in indices.items() if isinstance(value, float))
    line = indices.get("note") or f"{values} (on {indices['metric']})"
    losers = ", ".join(map(str, indices.get("worse_than_alone", ())))
    return line + (f"; over 0.02 worse than alone: sites {losers}" if losers else "")


def print_summary(summary: Summary) -> None:
    fairness = summary["fairness"]
    for name, category in summary["categories"].items():
        _print_category(name, category)
        for dimension, label in (("client", "sites"), ("defect_type", "defect types")):
            if dimension in fairness:
                say(f"fairness across {label}: {_fairness_line(fairness[dimension][name])}")
    if "category" in fairness and len(summary["categories"]) > 1:
        say(f"\nfairness across categories: {_fairness_line(fairness['category'])}")
