"""What a reader of a study's report has to know before relying on it, and all that its runs noted."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from fedrobust.core.notes import NoteType
from fedrobust.report.groups import Dataset
from fedrobust.report.metrics import AUROC, ESCAPES
from fedrobust.report.page import Table
from fedrobust.study.results import Results

_MOST_SETTINGS = 4  # that are named beside a note
_FIGURES_AND_FILES = re.compile(r"\S*[\d/]\S*")
_SITE_NAMES = re.compile(r"^sites? .*?: ")
_OF_THRESHOLDS = (NoteType.THRESHOLD, NoteType.FALSE_ALARMS)


class Noted(NamedTuple):
    """Notes that differ only in their figures, files and sites. Those of the first release have no `kind`."""

    example: str
    kind: str
    runs: int
    settings: list[str]

    @property
    def where(self) -> str:
        more = len(self.settings) - _MOST_SETTINGS
        return "; ".join(self.settings[:_MOST_SETTINGS]) + (f"; and {more} more" if more > 0 else "")


def noted(datasets: Sequence[Dataset]) -> list[Noted]:
    examples = dict[str, tuple[str, str]]()
    runs = defaultdict[str, dict[str, str]](dict)  # each cell's setting
    for group in (group for dataset in datasets for group in dataset.groups):
        for cell in group.cells:
            kinds = cell.summary.get("note_types") or repeat("")
            for note, kind in zip(cell.summary["notes"], kinds, strict=False):
                wording = " ".join(_FIGURES_AND_FILES.sub("", _SITE_NAMES.sub("", note)).split())
                examples.setdefault(wording, (note, kind))
                runs[wording][cell.key] = group.method
    return [Noted(*examples[each], len(runs[each]), list(dict.fromkeys(runs[each].values()))) for each in examples]


def notes_table(datasets: Sequence[Dataset]) -> Table:
    rows = [[note.example, str(note.runs), note.where] for note in noted(datasets)]
    return Table("notes", "Each note, with one run's figures", ["note", "runs", "settings"], rows)


def _about_the_method(results: Results, datasets: Sequence[Dataset]) -> Iterator[str]:
    cells = results.finished
    configs = [cell.config for cell in cells]
    groups = [group for dataset in datasets for group in dataset.groups]
    parts = {config.data.test_part for config in configs}
    private = [config.privacy for config in configs if config.privacy]
    if any(cell.summary["synthetic"] for cell in cells):
        yield "Some parts are synthetic, and their figures say nothing about real ones."
    yield (
        "A difference is called clear only if its 95% intervals over seeds and over test images both leave out zero. "
        "They are not widened for the number of comparisons."
    )
    if any(len(group.cells) == 1 for group in groups):
        yield "Some settings ran with one seed, so no difference of theirs is called clear."
    if parts != {"tuning"}:
        yield (
            "Picking the best setting on the test set flatters it. Choose with data.test_part: tuning, then report "
            "that setting with data.test_part: final."
        )
    if "tuning" in parts:
        yield (
            "These figures are from the tuning part of the test set. Report the setting that you choose with "
            "data.test_part: final."
        )
    if private:
        yield (
            f"Every private run spends its own budget: releasing all {len(private)} would cost up to epsilon "
            f"{sum(privacy.epsilon for privacy in private):g}. This report itself is not private."
        )
    if any(config.attack.set_aside for config in configs):
        yield "Defects that attackers plant are left out of every setting's test set."
    compared = [*groups, *(dataset.alone(AUROC) for dataset in datasets)]
    undecided = [g.method for g in compared if (np.isnan(g.by_site(ESCAPES)) & ~np.isnan(g.by_site(AUROC))).any()]
    if undecided:
        settings = "; ".join(dict.fromkeys(undecided))
        yield f"Some sites have no threshold, and are left out of the escapes and false alarms of: {settings}."
    conditions = {privacy["condition"] for cell in cells if "condition" in (privacy := cell.summary["privacy"] or {})}
    yield from (f"With shared noise, {condition}." for condition in sorted(conditions))


def _unfinished(results: Results) -> Iterator[str]:
    for status, count in Counter(cell.status for cell in results.cells if not cell.record).items():
        yield f"No result for {count} of the runs; {status}."
    for name, status in dict.fromkeys((each.name, each.status) for each in results.baselines if not each.record):
        yield f"No result for the baseline {name}; {status}."


def caveats(results: Results, datasets: Sequence[Dataset]) -> list[str]:
    """The runs' notes on thresholds and leaks are among them, as the findings rest on those."""
    notes = noted(datasets)
    weighty = [note for note in notes if note.kind in (*_OF_THRESHOLDS, NoteType.LEAK, "")]
    rest = len(notes) - len(weighty)
    return [
        *_about_the_method(results, datasets),
        *_unfinished(results),
        *(f"{note.runs} of the runs noted something like this ({note.where}): {note.example}." for note in weighty),
        *([f"The runs made {rest} more kinds of note, which 'What the runs noted' lists."] if rest else []),
    ]
