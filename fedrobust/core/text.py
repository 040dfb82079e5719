"""Results as text. Users' names stay text, whatever they look like."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "*": "{*}",
    "ε": r"$\varepsilon$",
    "†": r"$^\dagger$",
    "±": r"$\pm$",
}


def shown(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def site_label(number: str, name: str) -> str:
    return number if name == number else f"{number} ({name})"


def say(line: str) -> None:
    print(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", line))


def one_line(text: str, most: int) -> str:
    """A stranger's text as one printable line of at most that length, so that it cannot pass for the program's own."""
    printable = "".join(character if character.isprintable() else " " for character in text[: 4 * most])
    return " ".join(printable.split())[:most]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Never cut to the terminal's width: a figure that wraps is better than one that is missing."""
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    say(f"\n{title}")
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(markdown_text, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def latex_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are LaTeX already."""
    first, *body = (" & ".join(cells) + r" \\" for cells in (header, *rows))
    opening = [
        f"% {' '.join(title.split())}. Needs the booktabs package.",
        rf"\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}",
    ]
    return "\n".join([*opening, r"\toprule", first, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
