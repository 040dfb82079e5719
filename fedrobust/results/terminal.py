"""What a run says in the terminal: its result in a few plain lines. The run's page has the rest."""

from collections.abc import Iterator
from pathlib import Path

from fedrobust.core.notes import NoteType
from fedrobust.core.text import say
from fedrobust.results.headlines import headlines
from fedrobust.results.outputs import REPORT_FILE
from fedrobust.results.rates import ESCAPES, FALSE_ALARMS, honest_sites, images_behind
from fedrobust.results.summary import Summary
from fedrobust.results.verdict import CANNOT_TELL

_MOST_SITES = 12
_MOST_ROUTINE_NOTES = 2
_ROUTINE = (NoteType.THRESHOLD, NoteType.TEACHING, NoteType.DATA, NoteType.SITE_MODELS)
_ARMS = {"federated": "federated", "local": "alone", "centralized": "pooled"}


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


def _rejected(site: Summary, arm: str, rate: str) -> int:
    """How many of the site's good test images that model rejects, or for `ESCAPES` of its defective ones."""
    wrong = site[arm][rate]
    if wrong is None:
        return 0
    return round(images_behind(site, rate) * (1 - wrong if rate == ESCAPES else wrong))


def _site_line(site: Summary) -> str:
    def counts(rate: str) -> str:
        alone = "no threshold" if site["local"]["threshold"] is None else _rejected(site, "local", rate)
        return f"federated {_rejected(site, 'federated', rate)} of {images_behind(site, rate)}, alone {alone}"

    line = f"{site['name']}: defects caught: {counts(ESCAPES)}; false alarms: {counts(FALSE_ALARMS)}"
    return line + ("; it has no threshold, and so decides nothing" if site["federated"]["threshold"] is None else "")


def _auroc_lines(category: Summary) -> Iterator[str]:
    found = {label: category[arm]["image_auroc"] for arm, label in _ARMS.items()}
    if None in found.values():
        return
    if len(category["clients"]) == 1:
        yield f"Image AUROC, where 1 is perfect: {found['federated']:.3f}"
    else:
        yield "Image AUROC, where 1 is perfect: " + ", ".join(f"{value:.3f} {label}" for label, value in found.items())


def _detail_lines(category: Summary) -> Iterator[str]:
    judged = [site for site in honest_sites(category) if site["has_own_test"] and site["test_images"]]
    if 1 < len(judged) <= _MOST_SITES:
        yield from map(_site_line, judged)
    yield from _auroc_lines(category)
    left_out = [site["name"] for site in category["clients"].values() if site["left_out_because"]]
    if left_out:
        yield f"These sites were left out: {', '.join(left_out[:_MOST_SITES])}"
    privacy = category["privacy"]
    if privacy:
        yield f"Privacy, at epsilon {privacy['epsilon']:g} for one {privacy['unit']}, covers only the folder 'share'"


def _note_lines(category: Summary) -> Iterator[str]:
    """Most runs have several routine notes, and those are left to the page. Any other is always given."""
    notes = list(zip(category["note_types"], category["notes"], strict=True))
    routine = [note for wanted in _ROUTINE for kind, note in notes if kind == wanted]
    for note in [*(note for kind, note in notes if kind not in _ROUTINE), *routine[:_MOST_ROUTINE_NOTES]]:
        yield f"note: {note}"
    if len(routine) > _MOST_ROUTINE_NOTES:
        yield f"note: the page has {len(routine) - _MOST_ROUTINE_NOTES} more"


def print_result(summary: Summary, folder: Path) -> None:
    categories = summary["categories"]
    for name, category in categories.items():
        say(f"\n{name}" if len(categories) > 1 else "")
        for headline in headlines(category):
            say(f"{headline.question} {headline.answer}. {headline.evidence}")
    say(f"The page with all figures, and with the images that the model got wrong, is {folder / REPORT_FILE}")
    for name, category in categories.items():
        say(f"\n{name}" if len(categories) > 1 else "")
        say("\n".join([*_detail_lines(category), *_note_lines(category)]))
