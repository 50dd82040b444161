"""Draws the tables and the plot of docs/performance.md from the saved results: `python -m benchmarks.draw`.

The rows of table NAME go between the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.results import Row, load_rows
from benchmarks.harness.tables import figure_and_ratio, ratio_text, side_by_side

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
PLOT = PAGE.with_suffix(".svg")

_MARKED_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_PLOTTED = ("encoding", "mmd", "knn", "ops")


def _with_note(row: Row) -> str:
    return "; ".join(filter(None, [figure_and_ratio(row), row.note]))


def _as_percent(row: Row) -> str:
    return f"{row.ratio:.0%}"


# The tables whose cells are not `figure_and_ratio`.
_CELLS: dict[str, Callable[[Row], str]] = {
    "int8": _with_note,
    "simulation": _with_note,
    "time-to-accuracy": _with_note,
    "rate": _as_percent,
    "h100-rate": _as_percent,
}


def fill_tables(page: str, rows: Sequence[Row]) -> str:
    unmarked = {row.table for row in rows} - {match[2] for match in _MARKED_TABLE.finditer(page)}
    if unmarked:
        raise ValueError(
            f"{PAGE.name} has no `<!-- table: NAME -->` marker for {', '.join(sorted(unmarked))}"
        )

    def filled(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        table_rows = [row for row in rows if row.table == name]
        if not table_rows:
            return opening + closing
        table = side_by_side(table_rows, _CELLS.get(name, figure_and_ratio))
        return f"{opening}\n{table}\n\n{closing}"

    return _MARKED_TABLE.sub(filled, page)


def plot_speed_ups(rows: Sequence[Row], path: Path) -> None:
    """Plots each timing's ratio to its baseline as a bar, in a panel for each kind of hardware."""
    panels: dict[str, list[Row]] = {}
    for row in rows:
        if row.unit == "s" and row.ratio is not None and row.table in _PLOTTED:
            panels.setdefault(row.hardware, []).append(row)
    heights = [1 + 0.33 * len(panel) for panel in panels.values()]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (hardware, panel) in zip(all_axes, panels.items(), strict=True):
        places = range(len(panel))
        colours = ["#6baed6" if (row.ratio or 1) >= 1 else "#fdae6b" for row in panel]
        bars = axes.barh(places, [(row.ratio or 1) - 1 for row in panel], left=1, height=0.6, color=colours)
        axes.bar_label(bars, [ratio_text(row.ratio) for row in panel], padding=6, fontsize=9)
        axes.set_yticks(places, [_label(row) for row in panel])
        axes.tick_params(labelsize=8)
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.set(xscale="log", xmargin=0.2, title=hardware, xlabel="baseline's time / our time")
        axes.invert_yaxis()
    # Fixed ids and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "audoformer", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _label(row: Row) -> str:
    case = f"encoding {row.case}" if row.table == "encoding" else row.case
    return f"{case}\nagainst {row.baseline}".replace("`", "")


def main() -> None:
    rows = load_rows()
    PAGE.write_text(fill_tables(PAGE.read_text(), rows))
    plot_speed_ups(rows, PLOT)


if __name__ == "__main__":
    main()
