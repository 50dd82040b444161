"""How often `check`'s interval holds the true gain, and how many random labels its thirty replace.

    python -m benchmarks.review STORED

STORED has the tasks of `benchmarks.tasks.stored`. Each is adapted once, and labelled 10,000 times.
"""

import sys

import numpy as np

from audoformer import Adapter
from audoformer.reports.interval import Tally, gain_interval
from audoformer.runs.review import FIRST_DRAW
from benchmarks.tasks import stored

DRAWS = 10_000


def drawn_intervals(counts, labelled, draws):
    """`counts` are of the images that only the new model gets right, only the old one, and the rest."""
    tallies = np.random.default_rng(0).multivariate_hypergeometric(counts, labelled, draws)
    return np.array([gain_interval(Tally(new, old, labelled, sum(counts)))[1:] for new, old, _ in tallies]).T


def main(folder):
    print("task | changed | gain | covered | width | random labels for that width")
    for task in stored(folder):
        old = task.logits.argmax(dim=1)
        new = (
            Adapter()
            .fit(task.embeddings, task.logits)
            .predict_proba(task.embeddings, task.logits)
            .argmax(dim=1)
        )
        won, lost = (int(((part == task.labels) & (old != new)).sum()) for part in (new, old))
        changed, total = int((old != new).sum()), len(old)
        low, high = drawn_intervals([won, lost, changed - won - lost], min(FIRST_DRAW, changed), DRAWS)
        width = np.mean(high - low)
        among_all = (
            np.diff(drawn_intervals([won, lost, total - won - lost], n, 200), axis=0)
            for n in range(1, total + 1)
        )
        replaced = next(n for n, widths in enumerate(among_all, 1) if widths.mean() <= width)
        covered = np.mean((low <= won - lost) & (won - lost <= high))
        shares = (f"{100 * images / total:.1f}" for images in (changed, won - lost))
        print(task.name, *shares, f"{100 * covered:.1f}", f"{100 * width / total:.1f}", replaced, sep=" | ")


if __name__ == "__main__":
    main(sys.argv[1])
