"""Writes report.html, and beside it the same as Markdown, CSV, LaTeX and figure files."""

import base64
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import yaml
from matplotlib.figure import Figure
from matplotlib.text import Text

from fedrobust.core.files import atomic, read_versioned, write_csv, write_json, write_text
from fedrobust.core.text import latex_table, latex_text, markdown_table, markdown_text
from fedrobust.report import charts
from fedrobust.report.words import Glossary

_FILE_LIST = ".report_files.json"
_ABOUT_INTERVALS = ", with half the 95% interval over seeds"


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[str]]

    def as_latex(self) -> str:
        header, *rows = ([latex_text(text) for text in row] for row in (self.header, *self.rows))
        has_intervals = any("±" in text for row in self.rows for text in row)
        return latex_table(self.title + (_ABOUT_INTERVALS if has_intervals else ""), header, rows)


@dataclass(frozen=True)
class Chart:
    name: str
    figure: Figure


Item = Table | Chart


@dataclass
class Section:
    title: str
    text: str
    items: list[Item] = field(default_factory=list)
    is_open: bool = False  # its tables are shown with no click


@dataclass(frozen=True)
class Page:
    title: str
    lead: str
    findings: dict[str, dict[str, str]]  # by card, then by question
    caveats: list[str]
    sections: list[Section]
    config: dict[str, Any]


def rendered(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("fedrobust.report")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(template).render(values)


def _uri(image: bytes, kind: str) -> str:
    return f"data:image/{'svg+xml' if kind == 'svg' else kind};base64,{base64.b64encode(image).decode()}"


@dataclass(frozen=True)
class Drawn:
    """A chart as a page shows it. `narrow` is the address of its layout for a phone, if it has one."""

    title: str
    image: bytes
    uri: str
    narrow: str
    is_wide: bool


def draw(figure: Figure, kind: str) -> Drawn:
    """Render a figure, inside `charts.styled()`. This leaves it laid out for a phone."""
    image = charts.render(figure, kind)
    title = re.sub(r"\s+", " ", figure.get_suptitle())
    is_wide = figure.get_figwidth() > 1.2 * charts.WIDTH
    narrow = _uri(charts.render(figure, kind), kind) if charts.narrowed(figure) else ""
    return Drawn(title, image, _uri(image, kind), narrow, is_wide)


def _words(section: Section) -> Iterator[str]:
    for item in section.items:
        if isinstance(item, Table):
            yield from (item.title, *item.header, *{text for row in item.rows for text in row})
        else:
            yield from (text.get_text() for text in item.figure.findobj(Text))


def _explained(terms: dict[str, str]) -> list[str]:
    lines = [f"- *{markdown_text(term)}*: {markdown_text(text)}." for term, text in terms.items()]
    return ["\n".join(lines)] if lines else []


def _write_items(
    section: Section, out: Path, kind: str, used: Counter[str], markdown: list[str], glossary: Glossary
) -> dict[str, Any]:
    """Each chart and table as a file and as Markdown. Returns what the page needs."""
    drawn = []
    terms = glossary.new_in(_words(section))
    markdown += [f"## {markdown_text(section.title)}", markdown_text(section.text), *_explained(terms)]
    for item in section.items:
        folder = "figures" if isinstance(item, Chart) else "tables"
        used[f"{folder}/{item.name}"] += 1
        name = f"{folder}/{item.name}_{used[f'{folder}/{item.name}']}"
        if isinstance(item, Table):
            write_csv(out / f"{name}.csv", ["table", *item.header], [[item.title, *row] for row in item.rows])
            write_text(out / f"{name}.tex", item.as_latex())
            markdown += [f"### {markdown_text(item.title)}", markdown_table(item.header, item.rows)]
            continue
        chart = draw(item.figure, kind)
        with atomic(out / f"{name}.{kind}") as file:
            file.write(chart.image)
        markdown.append(f"![{markdown_text(chart.title)}]({name}.{kind})")
        drawn.append(chart)
    tables = [item for item in section.items if isinstance(item, Table)]
    return vars(section) | {"terms": terms, "charts": drawn, "tables": tables}


def write_page(page: Page, out: Path, figure_format: str = "png") -> None:
    """Call it inside `charts.styled()`."""
    markdown = [f"# {markdown_text(page.title)}", page.lead, "## Findings"]
    for name, answers in page.findings.items():
        markdown += [
            f"### {markdown_text(name)}",
            "\n".join(f"- **{q}** {markdown_text(a)}" for q, a in answers.items()),
        ]
    glossary = Glossary()
    terms = glossary.new_in(
        [page.lead, *(text for answers in page.findings.values() for pair in answers.items() for text in pair)]
    )
    markdown += [
        *_explained(terms),
        "### Before you rely on this",
        "\n".join(f"- {markdown_text(caveat)}" for caveat in page.caveats),
    ]
    if (out / _FILE_LIST).exists():  # an earlier report's numbered files would pass for this one's
        listed = read_versioned(out / _FILE_LIST, 1)["files"]
        for path in [*out.glob("figures/*"), *out.glob("tables/*")]:
            if f"{path.parent.name}/{path.stem}" in listed:
                path.unlink()
    used: Counter[str] = Counter()
    sections = [_write_items(section, out, figure_format, used, markdown, glossary) for section in page.sections]
    parts = {"sections": sections, "terms": terms, "config": yaml.safe_dump(page.config, allow_unicode=True)}
    html = rendered("page.html.j2", **vars(page) | parts)
    files = [f"{name}_{number + 1}" for name, count in used.items() for number in range(count)]
    write_json(out / _FILE_LIST, {"format_version": 1, "files": files})
    write_text(out / "report.md", "\n\n".join(markdown) + "\n")
    write_text(out / "report.html", html)
