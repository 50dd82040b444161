"""Draws the tables and the plot of docs/performance.md from the saved results: `python -m benchmarks.draw`.

The rows of table NAME go between the lines `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.results import Row, load_rows
from benchmarks.harness.tables import ratio_text, tables_by_hardware

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
PLOT = PAGE.with_suffix(".svg")

_MARKED_TABLE = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def fill_tables(page: str, rows: Sequence[Row]) -> str:
    homeless = {row.table for row in rows} - {match[2] for match in _MARKED_TABLE.finditer(page)}
    if homeless:
        raise ValueError(
            f"{PAGE.name} has no `<!-- table: NAME -->` marker for {', '.join(sorted(homeless))}"
        )

    def filled(match: re.Match[str]) -> str:
        tables = tables_by_hardware([row for row in rows if row.table == match[2]])
        return f"{match[1]}\n{tables or 'Unmeasured.'}\n\n{match[3]}"

    return _MARKED_TABLE.sub(filled, page)


def plot_speed_ups(rows: Sequence[Row], path: Path) -> None:
    """A bar for each timing whose goal is a speed-up, and a panel for each kind of hardware."""
    panels: dict[str, list[Row]] = {}
    for row in rows:
        if row.unit == "s" and row.ratio is not None and (row.goal or 0) >= 1:
            panels.setdefault(row.hardware, []).append(row)
    heights = [1 + 0.5 * len(panel) for panel in panels.values()]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (hardware, panel) in zip(all_axes, panels.items(), strict=True):
        places = range(len(panel))
        colours = ["#6baed6" if row.meets_goal else "#fdae6b" for row in panel]
        bars = axes.barh(places, [(row.ratio or 1) - 1 for row in panel], left=1, height=0.6, color=colours)
        axes.bar_label(bars, [ratio_text(row.ratio) for row in panel], padding=6, fontsize=9)
        axes.scatter([row.goal for row in panel], places, marker="|", s=400, color="black", label="goal")
        axes.set_yticks(places, [f"{row.case}\nagainst {row.baseline}".replace("`", "") for row in panel])
        axes.tick_params(labelsize=8)
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.set(xscale="log", xmargin=0.12, title=hardware, xlabel="baseline's time / our time")
        axes.invert_yaxis()
        axes.legend(loc="lower right", markerscale=0.5)
    # Fixed ids and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "audoformer", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    rows = load_rows()
    PAGE.write_text(fill_tables(PAGE.read_text(), rows))
    plot_speed_ups(rows, PLOT)


if __name__ == "__main__":
    main()
