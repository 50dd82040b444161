"""Rows as a Markdown table, aligned so that it also reads in a terminal."""

from collections.abc import Sequence

from .results import Row


def markdown_table(rows: Sequence[Row]) -> str:
    """Leaves out any column that is empty in every row."""
    cells = [_cells(row) for row in rows]
    columns = [name for name in cells[0] if any(line[name] for line in cells)]
    widths = [max(len(name), *(len(line[name]) for line in cells)) for name in columns]
    lines = [
        columns,
        ["-" * width for width in widths],
        *([line[name] for name in columns] for line in cells),
    ]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def tables_by_hardware(rows: Sequence[Row]) -> str:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(", ".join(filter(None, [row.hardware, row.software])), []).append(row)
    return "\n\n".join(f"{machine}:\n\n{markdown_table(group)}" for machine, group in groups.items())


def ratio_text(ratio: float | None) -> str:
    return "" if ratio is None else f"{_three_digits(ratio)}x"


def _cells(row: Row) -> dict[str, str]:
    goal = ratio_text(row.goal) if row.limit is None else f"under {_quantity(row.limit, row.unit)}"
    return {
        "case": row.case,
        "ours": _quantity(row.ours, row.unit),
        "baseline": row.baseline,
        "theirs": _quantity(row.theirs, row.unit),
        "ratio": ratio_text(row.ratio),
        "goal": {None: "", True: f"{goal}: met", False: f"{goal}: **short**"}[row.meets_goal],
        "note": row.note,
    }


def _quantity(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{_three_digits(value)} {unit}"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
