"""Measures what thirty suggested labels gain over thirty random ones, on the suite's whole domains.

    python -m benchmarks.suite.suggest TASKS [--seeds 6] [--folds FOLDER]

Each data set is scored by networks that were trained without it, on the rows that neither way labelled.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch

from audoformer import Adapter
from benchmarks.suite import folds
from benchmarks.suite.cuts import accuracy, read_tasks
from benchmarks.suite.score import LABELS


def advantage(target, seed):
    """The accuracy with suggested labels less that with random ones, in points."""
    count = len(target.labels)
    suggested = Adapter(seed=seed).fit(target.embeddings, target.logits).suggest(LABELS)
    drawn = torch.randperm(count, generator=torch.Generator().manual_seed(seed))[:LABELS]
    scored = target.rows(~torch.isin(torch.arange(count), torch.cat([suggested, drawn])))

    def accuracy_with(rows):
        labels = torch.full_like(target.labels, -1)
        labels[rows] = target.labels[rows]
        adapter = Adapter(seed=seed).fit(target.embeddings, target.logits, labels=labels)
        return accuracy(adapter.predict_proba(scored.embeddings, scored.logits), scored.labels)

    return accuracy_with(suggested) - accuracy_with(drawn)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path, help="the folder of task files")
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument(
        "--folds", type=Path, default=folds.COMMITTED, help="the folder of the folds' weights"
    )
    given = parser.parse_args()

    by_dataset = defaultdict(list)
    for name, whole in read_tasks(given.tasks):
        with folds.networks_without(name.dataset, given.folds):
            by_dataset[name.dataset].append([advantage(whole, seed) for seed in range(given.seeds)])
    by_dataset["all"] = [task for tasks in by_dataset.values() for task in tasks]
    for dataset, tasks in by_dataset.items():
        by_seed = [fmean(advantages) for advantages in zip(*tasks, strict=True)]
        shown = " ".join(f"{mean:+.1f}" for mean in by_seed)
        print(f"{dataset:10}{len(tasks):3} tasks {fmean(by_seed):+6.2f}  by seed {shown}")


if __name__ == "__main__":
    main()
