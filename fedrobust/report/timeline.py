"""The page of a timeline: each site's two kinds of mistake at every step, beside going alone."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import PercentFormatter

from fedrobust.report import charts
from fedrobust.report.page import Chart, Page, Section, Table, write_page

_MISTAKES = {"escapes": "defects that pass", "false_alarms": "good parts rejected"}
_ARMS = {"federated": "federated", "local": "alone"}
HEADER = ["step", "version on the line", *(f"{m}, {arm}" for m in _MISTAKES.values() for arm in _ARMS.values())]

Steps = dict[int, dict[str, Any]]  # one site's figures, by step


def _count(pair: list[int]) -> str:
    return f"{pair[0]} of {pair[1]}" if pair[1] else "-"


def by_site(record: dict[str, Any]) -> dict[str, Steps]:
    found: dict[str, Steps] = {}
    for step in record["steps"]:
        for name, figures in step["sites"].items():
            found.setdefault(name, {})[step["step"]] = figures
    return found


def rows(steps: Steps) -> list[list[str]]:
    def version(figures: dict[str, Any]) -> str:
        why = ""
        if not figures["gate"]:
            why = " (was sent none)"
        elif figures["gate"]["objection"]:
            why = " (refused the new one)"
        return f"{figures['version'] or 'its own'}{why}"

    return [[str(n), version(f), *(_count(f[arm][m]) for m in _MISTAKES for arm in _ARMS)] for n, f in steps.items()]


def _chart(name: str, steps: Steps, mistake: str, last: int) -> Chart:
    def shares(arm: str) -> list[float]:
        pairs = (steps[n][arm][mistake] if n in steps else (0, 0) for n in range(1, last + 1))
        return [wrong / images if images else float("nan") for wrong, images in pairs]

    lines = {label: (range(1, last + 1), shares(arm)) for arm, label in _ARMS.items()}
    figure = charts.curves(f"Site {name}: {_MISTAKES[mistake]}", lines, "step", _MISTAKES[mistake])
    figure.set_figheight(2.8)
    (axes,) = figure.axes
    top = max(0.25, *(1.1 * share for arm in _ARMS for share in shares(arm)))
    axes.set(xticks=range(1, last + 1, 1 + last // 20), xlim=(0.7, last + 0.3), ylim=(-0.04 * top, min(top, 1.02)))
    axes.lines[0].set_markersize(9)  # so that it shows where the other lies on it
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    return Chart(mistake, figure)


def _section(name: str, steps: Steps, last: int) -> Section:
    kinds = sorted({kind for figures in steps.values() for kind in figures["local"]["escapes_by_kind"]})
    header = ["step", *(f"{kind}, {arm}" for kind in kinds for arm in _ARMS.values())]
    by_kind = [[str(n), *(_count(f[a]["escapes_by_kind"][k]) for k in kinds for a in _ARMS)] for n, f in steps.items()]
    return Section(
        f"Site {name}",
        "Each model is at its own threshold, and is tested on the same images at every step. Lower is better.",
        [
            *(_chart(name, steps, mistake, last) for mistake in _MISTAKES),
            Table("site", f"Site {name}: the counts", HEADER, rows(steps)),
            *([Table("kinds", f"Site {name}: defects that pass, by kind", header, by_kind)] if len(kinds) > 1 else []),
        ],
    )


def _ending(steps: Steps) -> dict[str, str]:
    first = min(steps)
    last = max(steps)
    return {
        f"{words.capitalize()}, at step {last}": f"{_count(steps[last]['federated'][mistake])}, against "
        f"{_count(steps[last]['local'][mistake])} alone"
        + (f" and {_count(steps[first]['federated'][mistake])} at step {first}" if first < last else "")
        + "."
        for mistake, words in _MISTAKES.items()
    }


def write_timeline_page(record: dict[str, Any], out: Path) -> None:
    steps = record["steps"]
    sites = by_site(record)
    events = [
        [
            str(s["step"]),
            s["events"],
            ", ".join(s["holds"]),
            "; ".join(f"{n}: {why}" for n, why in s["left_out"].items()) or "-",
        ]
        for s in steps
    ]
    caveats = [
        "These are the counts of one run. A difference of an image or two can be chance.",
        *(
            ["A site's gate sees the defects that it is tested on, which flatters a step at which it refused a model."]
            if record["real_sites"]
            else []
        ),
        *(["The privacy guarantee does not cover this folder."] if record["private"] else []),
        *dict.fromkeys([*record["notes"], *(note for step in steps for note in step["notes"])]),
    ]
    with charts.styled():
        what = Table("steps", "The steps", ["step", "what happens", "the model holds", "left out"], events)
        sections = [Section("What happens", "One round follows each step. A hostile site is no longer shown.", [what])]
        sections += [_section(name, found, len(steps)) for name, found in sites.items()]
        lead = "What the model on each site's line gets wrong, beside the model that the site could have made alone."
        findings = {f"Site {name}": _ending(found) for name, found in sites.items()}
        write_page(Page(f"{record['category']} over time", lead, findings, caveats, sections, record["config"]), out)
