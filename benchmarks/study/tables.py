"""Prints the studies' saved results as the tables of docs/results.md: `python -m benchmarks.study.tables`."""

from collections import defaultdict

import numpy as np
from scipy import stats

from benchmarks.study.cells import Results

_DIAGNOSTICS = "adm", "labels", "easy_share", "easy_purity", "hard_unvoted", "hard_voted"


def cells_of(rows, name, figure="accuracy"):
    return {(row["task"], row["seed"]): row[figure] for row in rows if row["row"] == name}


def task_means(cells):
    by_task = defaultdict(list)
    for (task, _), value in cells.items():
        by_task[task].append(value)
    return {task: np.mean(values) for task, values in by_task.items()}


def paired_gain(cells, base):
    """With Student's 95% interval, over the pairs of a task and a seed that both have."""
    gains = [cells[pair] - base[pair] for pair in cells if pair in base]
    return f"{np.mean(gains):+.1f} ± {stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains):.1f}"


def show(*cells):
    print("|", " | ".join(cell if isinstance(cell, str) else f"{cell:.1f}" for cell in cells), "|")


def compare(rows, base, figure="accuracy", names=None):
    against = cells_of(rows, base, figure if names else "accuracy")
    print()
    show(figure, *task_means(against), "mean", f"against {base}")
    for name in names or dict.fromkeys(row["row"] for row in rows if figure in row):
        cells = cells_of(rows, name, figure)
        means = task_means(cells).values()
        show(name, *means, np.mean(list(means)), paired_gain(cells, against))


def diagnose(rows):
    """Of the `paper` row: each figure at the first and the last refresh."""
    rows = [row for row in rows if row["row"] == "paper"]
    for task in dict.fromkeys(row["task"] for row in rows):
        print(f"\n{task}")
        seeds = [row for row in rows if row["task"] == task]
        for figure in _DIAGNOSTICS:
            show(figure, *(np.mean([row[figure][at] for row in seeds]) for at in (0, -1)))
        show("by epoch", *np.mean([row["by_epoch"] for row in seeds], axis=0))
        norms = {term: np.array([row[f"gradient_{term}"] for row in seeds]) for term in ("im", "cst", "cmk")}
        show("MMD's gradient, % of L_im's", *100 * (norms["cmk"] / norms["im"]).mean(axis=0))
        show("L_cst's gradient, % of L_im's", *100 * (norms["cst"] / norms["im"]).mean(axis=0))


def main():
    recipe, default, labels = (Results(name).read() for name in ("recipe", "default", "labels"))
    for figure in ("source", "accuracy"):
        compare(recipe, "source, no ADM", figure, ["source, no ADM", "source"])
    for base in ("im", "no MMD", "shot", "shot++"):
        compare(recipe, base)
    diagnose(recipe)
    for base in ("no ADM", "shot", "shot, refit"):
        compare(default, base)
    guided = {row["task"] for row in labels if row["row"] == "--guide"}
    for rows in ([row for row in labels if (row["task"] in guided) == wanted] for wanted in (False, True)):
        for figure in ("accuracy", "vote and own label", "easy alone"):
            compare(rows, "default", figure)


if __name__ == "__main__":
    main()
