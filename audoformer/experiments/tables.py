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
"""Text, or a figure for each seed."""

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
TABLE = "table"


def table_files(stem: str) -> list[str]:
    return [f"{stem}.{suffix}" for suffix in ("md", "tex", "csv")]


@dataclass
class Table:
    title: str
    heading: list[str]
    rows: list[list[Cell]] = field(default_factory=list)

    def text_rows(self) -> list[list[str]]:
        return [[_shown(cell) for cell in row] for row in self.rows]

    def write(self, stem: Path, reporter: Reporter | None = None) -> None:
        """The CSV holds plain means, so that a spreadsheet reads numbers."""
        rows = [map(as_text, self.heading), *(map(_plain, row) for row in self.rows)]
        csv.writer(plain := io.StringIO(newline="")).writerows(rows)
        contents = map(str.encode, (self._markdown(), self._latex(), plain.getvalue()))
        files = dict(zip(table_files(stem.name), contents, strict=True))
        Destination(stem.parent, TABLE, reporter=reporter).write(files)

    def _markdown(self) -> str:
        heading, *rows = (
            " | ".join(re.sub(r"([\\|<*_`\[])", r"\\\1", cell) for cell in row)
            for row in (self.heading, *self.text_rows())
        )
        lines = [heading, " | ".join("---" for _ in self.heading), *rows]
        return f"{self.title}\n\n" + "".join(f"| {line} |\n" for line in lines)

    def _latex(self) -> str:
        heading, *rows = (
            " & ".join(map(_escaped, row)) + r" \\" for row in (self.heading, *self.text_rows())
        )
        columns = "".join("l" if isinstance(cell, str) else "r" for cell in self.rows[0])
        lines = [r"\begin{table}", rf"\caption{{{_escaped(self.title)}}}", rf"\begin{{tabular}}{{{columns}}}"]
        lines += [r"\hline", heading, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""]
        return "\n".join(lines)


def _shown(cell: Cell) -> str:
    if isinstance(cell, str) or not cell:
        return str(cell or "")
    return f"{statistics.fmean(cell):.1f}" + (f" ± {statistics.stdev(cell):.1f}" if len(cell) > 1 else "")


def _plain(cell: Cell) -> str:
    return as_text(cell) if isinstance(cell, str) else f"{statistics.fmean(cell):.2f}" if cell else ""


def _escaped(text: str) -> str:
    return re.sub(r"[\\~^±&%$#_{}]", lambda match: _LATEX.get(match[0], "\\" + match[0]), text)
