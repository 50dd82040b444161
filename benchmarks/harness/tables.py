"""Rows as Markdown tables: in full for the terminal, and without goals for the manual."""

from collections.abc import Callable, Sequence

from .results import Row


def tables_by_hardware(rows: Sequence[Row]) -> str:
    """A table for each kind of hardware, with every field, for the terminal."""
    groups: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        groups.setdefault(", ".join(filter(None, [row.hardware, row.software])), []).append(_cells(row))
    return "\n\n".join(f"{machine}:\n\n{_markdown(group)}" for machine, group in groups.items())


def side_by_side(rows: Sequence[Row], cell: Callable[[Row], str]) -> str:
    """A table with a line for each case and baseline, and a column for each kind of hardware."""
    has_one_hardware = len({row.hardware for row in rows}) == 1

    def heading_of(row: Row) -> str:
        if row.column and has_one_hardware:
            return row.column
        return ", ".join(filter(None, [row.column, row.hardware]))

    empty = dict.fromkeys(map(heading_of, rows), "")
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        line = lines.setdefault(
            (row.case, row.baseline), {"case": row.case, "baseline": row.baseline} | empty
        )
        line[heading_of(row)] = ", ".join(filter(None, [line[heading_of(row)], cell(row)]))
    baselines = {row.baseline for row in rows} - {""}
    if len(lines) > 1 and len(baselines) == 1:  # A shared baseline is named once, in the heading.
        heading = f"against {baselines.pop()}"
        return _markdown(
            [{heading: line["case"]} | {name: line[name] for name in empty} for line in lines.values()]
        )
    return _markdown(list(lines.values()))


def figure_and_ratio(row: Row) -> str:
    return _quantity(row.ours, row.unit) + ("" if row.ratio is None else f" ({ratio_text(row.ratio)})")


def ratio_text(ratio: float | None) -> str:
    return "" if ratio is None else f"{_three_digits(ratio)}x"


def _markdown(cells: Sequence[dict[str, str]]) -> str:
    """An aligned Markdown table. A column that is empty in every line is left out."""
    columns = [name for name in cells[0] if any(line[name] for line in cells)]
    widths = [max(len(name), *(len(line[name]) for line in cells)) for name in columns]
    lines = [
        columns,
        ["-" * width for width in widths],
        *([line[name] for name in columns] for line in cells),
    ]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(row: Row) -> dict[str, str]:
    goal = ratio_text(row.goal) if row.limit is None else f"under {_quantity(row.limit, row.unit)}"
    return {
        "case": ", ".join(filter(None, [row.column, row.case])),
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
