"""A measured row, and the files that hold rows: one for each kind of hardware."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

RESULTS_FOLDER = Path(__file__).parent.parent / "results"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One measurement: our figure for a case, and perhaps a baseline's."""

    table: str
    """The table of docs/performance.md that shows it."""
    case: str
    hardware: str
    column: str = ""
    """Its column's heading, in a table that has several for each kind of hardware."""
    ours: float
    unit: str = "s"
    """The unit of `ours`, `theirs` and `limit`. Less is better."""
    baseline: str = ""
    theirs: float | None = None
    goal: float | None = None
    """The least `ratio` wanted."""
    limit: float | None = None
    """The most `ours` may be."""
    note: str = ""
    software: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return self.table, self.case, self.column, self.baseline, self.unit, self.hardware

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None or self.ours <= 0 else self.theirs / self.ours

    @property
    def meets_goal(self) -> bool | None:
        if self.goal is not None and self.ratio is not None:
            return self.ratio >= self.goal
        return None if self.limit is None else self.ours <= self.limit


def results_file(hardware: str, folder: Path = RESULTS_FOLDER) -> Path:
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', hardware.lower()).strip('-')}.json"


def load_rows(folder: Path = RESULTS_FOLDER) -> list[Row]:
    return [Row(**row) for path in sorted(folder.glob("*.json")) for row in _read(path).get("rows", [])]


def save_rows(rows: Iterable[Row], folder: Path = RESULTS_FOLDER) -> None:
    """Replaces saved rows of the same key and keeps the others, so that a subset can be run again."""
    for row in rows:
        path = results_file(row.hardware, folder)
        saved = {Row(**fields).key: fields for fields in _read(path).get("rows", [])}
        update_file(path, rows=list((saved | {row.key: asdict(row)}).values()))


def update_file(path: Path, **entries: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(_read(path) | entries, indent=1) + "\n")


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}
