"""One table as Markdown, CSV and LaTeX."""

import csv
import io
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runs.predictions import as_text

Cell = str | Sequence[float]
"""Text, or a number for each seed. With no numbers, the cell is blank."""

TABLE = "table"
"""The kind of command that writes tables, in a folder's ledger."""
_LATEX_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
}


def table_files(stem: str) -> list[str]:
    return [f"{stem}.md", f"{stem}.tex", f"{stem}.csv"]


@dataclass
class Table:
    title: str
    heading: list[str]
    rows: list[list[Cell]] = field(default_factory=list)

    def text_rows(self) -> list[list[str]]:
        return [[_with_spread(cell) for cell in row] for row in self.rows]

    def write(self, stem: Path, reporter: Reporter | None = None) -> None:
        """Write `stem`.md, `stem`.tex and `stem`.csv."""
        texts = [self._markdown(), self._latex(), self._csv()]
        files = {name: text.encode() for name, text in zip(table_files(stem.name), texts, strict=True)}
        Destination(stem.parent, TABLE, reporter=reporter).write(files)

    def _markdown(self) -> str:
        rule = ["---"] * len(self.heading)
        lines = [self.title, ""]
        for row in (self.heading, rule, *self.text_rows()):
            cells = [_markdown_escaped(cell) for cell in row]
            lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines) + "\n"

    def _latex(self) -> str:
        alignments = "".join("l" if isinstance(cell, str) else "r" for cell in self.rows[0])
        lines = [
            r"\begin{table}",
            rf"\caption{{{_latex_escaped(self.title)}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\hline",
            _latex_row(self.heading),
            r"\hline",
            *map(_latex_row, self.text_rows()),
            r"\hline",
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    def _csv(self) -> str:
        text = io.StringIO(newline="")
        writer = csv.writer(text)
        writer.writerow([as_text(title) for title in self.heading])
        for row in self.rows:
            writer.writerow([_csv_cell(cell) for cell in row])
        return text.getvalue()


def _with_spread(cell: Cell) -> str:
    """The cell as text: the mean of its numbers and, if there are several, their standard deviation."""
    if isinstance(cell, str):
        return cell
    if not cell:
        return ""
    if len(cell) == 1:
        return f"{cell[0]:.1f}"
    return f"{statistics.fmean(cell):.1f} ± {statistics.stdev(cell):.1f}"


def _csv_cell(cell: Cell) -> str:
    """The mean alone, so that a spreadsheet reads a number."""
    if isinstance(cell, str):
        return as_text(cell)
    return f"{statistics.fmean(cell):.2f}" if cell else ""


def _markdown_escaped(text: str) -> str:
    return re.sub(r"([\\|<*_`\[])", r"\\\1", text)


def _latex_row(cells: list[str]) -> str:
    return " & ".join(map(_latex_escaped, cells)) + r" \\"


def _latex_escaped(text: str) -> str:
    return re.sub(r"[\\~^±&%$#_{}]", lambda match: _LATEX_COMMANDS.get(match[0], "\\" + match[0]), text)
