from dataclasses import replace

import pytest

from benchmarks import draw
from benchmarks.harness.results import Row, load_rows, save_rows

ROW = Row(table="t", case="small", hardware="Chip A", ours=0.002, baseline="plain", theirs=0.01, goal=4)


def test_saving_replaces_rows_of_the_same_key_and_keeps_the_rest(tmp_path):
    other_case, other_chip = replace(ROW, case="large"), replace(ROW, hardware="Chip B")
    save_rows([ROW, other_case, other_chip], tmp_path)
    save_rows([replace(ROW, ours=0.003)], tmp_path)
    assert load_rows(tmp_path) == [replace(ROW, ours=0.003), other_case, other_chip]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chip-a.json", "chip-b.json"]


def test_tables_say_what_is_met_short_and_unmeasured():
    page = "<!-- table: t -->\nstale\n<!-- end -->\nprose\n<!-- table: u -->\n<!-- end -->"
    filled = draw.fill_tables(page, [ROW, replace(ROW, case="large", ours=0.005)])
    assert all(
        text in filled for text in ("Chip A", "5x", "4x: met", "4x: **short**", "prose", "Unmeasured.")
    )
    assert "stale" not in filled
    with pytest.raises(ValueError, match="marker for v"):
        draw.fill_tables(page, [replace(ROW, table="v")])


def test_the_performance_page_shows_the_saved_results():
    page = draw.PAGE.read_text()
    assert draw.fill_tables(page, load_rows()) == page, "run `python -m benchmarks.draw`"
