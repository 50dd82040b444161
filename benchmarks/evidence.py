"""What each kind of evidence buys, on embeddings.

    python -m benchmarks.evidence STORED ENCODED [PART ...]

The folders are those of `benchmarks.tasks`. The parts are the keys of `PARTS`. Each
figure is a mean over seeds, is printed, and replaces its row in results/evidence.csv.
"""

import csv
import sys
import warnings
from collections import defaultdict
from itertools import permutations
from pathlib import Path
from statistics import mean

import torch
from sklearn.linear_model import LogisticRegression

from audoformer import Adapter
from audoformer.core.evidence import Evidence
from audoformer.core.fitter import Fitter
from audoformer.core.labelling import NEIGHBOURS
from audoformer.core.outputs import Outputs
from benchmarks.tasks import DOMAINS, encoded, stored, transfer

RESULTS = Path(__file__).parent / "results" / "evidence.csv"
SEEDS = range(3)
LABELS = 30
TRANSFERS = [
    ("dinov2", "photo", "art_painting"),
    ("dinov2", "art_painting", "sketch"),
    ("dinov2", "amazon", "webcam"),
    ("resnet18", "sketch", "art_painting"),
    ("resnet18", "photo", "sketch"),
    ("resnet18", "amazon", "dslr"),
]
CHAINS = [
    ("dinov2", "photo", "art_painting", "sketch"),
    ("resnet18", "photo", "sketch", "art_painting"),
    ("dinov2", "dslr", "webcam", "amazon"),
    ("resnet18", "amazon", "dslr", "webcam"),
]


def accuracy(predicted, labels):
    predicted = predicted.argmax(dim=1) if predicted.ndim == 2 else predicted
    return 100 * float((predicted == labels).float().mean())


def h_score(predicted, labels):
    """The harmonic mean of the known classes' mean accuracy and the share of the strangers found."""
    strangers, *known = (accuracy(predicted[labels == label], label) for label in labels.unique())
    return 2 * mean(known) * strangers / (mean(known) + strangers + 1e-9)


def shuffled(count, seed):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def fitted(task, unknown=False, **evidence):
    return Adapter(unknown=unknown).fit(task.embeddings, task.logits, **evidence)


def score(task, unknown=False, **evidence):
    return accuracy(fitted(task, unknown, **evidence).labels_, task.labels)


def head_score(adapter, task):
    return accuracy(adapter.predict_proba(task.embeddings, task.logits), task.labels)


def guide(tasks, folder):
    for task in tasks:
        count, classes = task.logits.shape
        yield task, "model", accuracy(task.logits, task.labels)
        yield task, "guide", accuracy(task.guide_logits, task.labels)
        yield task, "adapted", score(task)
        yield task, "both", score(task, **task.guide)
        yield task, "guide's embeddings", score(task, guide_embeddings=task.guide_embeddings)
        swapped = task._replace(embeddings=task.guide_embeddings, logits=task.guide_logits)
        yield task, "swapped", score(swapped, guide_embeddings=task.embeddings, guide_logits=task.logits)
        noise = torch.randn(count, classes + 64, generator=torch.Generator().manual_seed(0))
        yield task, "noise", score(task, guide_embeddings=noise[:, classes:], guide_logits=noise[:, :classes])
        for seed in SEEDS:
            names = {"guide_logits": task.guide_logits[:, shuffled(classes, seed)]}
            yield task, "shuffled names", score(task, **task.guide | names)
            seen, unseen = map(task.rows, shuffled(count, seed).chunk(2))
            yield task, "unseen half", head_score(fitted(seen), unseen)
            yield task, "unseen half, guided", head_score(fitted(seen, **seen.guide), unseen)


def labels(tasks, folder):
    for task in tasks:
        adapted = fitted(task).labels_
        for seed in SEEDS:
            order = shuffled(len(adapted), seed)
            changed = order[(adapted != task.logits.argmax(dim=1))[order]]
            for drawn, rows in (("random", order[:LABELS]), ("changed", changed[:LABELS])):
                given = torch.full_like(adapted, -1).index_copy(0, rows, task.labels[rows])
                probe = LogisticRegression(max_iter=1000).fit(task.embeddings[rows], task.labels[rows])
                for arm, predicted in {
                    "adapted": adapted,
                    "probe": torch.from_numpy(probe.predict(task.embeddings)),
                    "both": fitted(task, labels=given).labels_,
                }.items():
                    yield task, f"{drawn}: {arm}", accuracy(predicted[given < 0], task.labels[given < 0])


def unknown(tasks, folder):
    for task in tasks:
        yield task, "cost", score(task) - score(task, unknown=True)
        yield task, "cost, guided", score(task, **task.guide) - score(task, unknown=True, **task.guide)
        for seed in SEEDS:
            classes = task.logits.shape[1]
            cut = task.only_classes(shuffled(classes, seed)[round(classes / 4) :].sort().values)
            yield task, "H", h_score(fitted(cut, True).labels_, cut.labels)
            yield task, "H, guided", h_score(fitted(cut, True, **cut.guide).labels_, cut.labels)
        seen, unseen = map(cut.rows, shuffled(len(cut.labels), 0).chunk(2))
        predicted = fitted(seen, True, **seen.guide).predict(unseen.embeddings, unseen.logits)
        yield task, "H, guided, unseen half", h_score(predicted, unseen.labels)


def open_set(tasks, folder):
    """Office-31: the first ten classes are known, the last eleven are strangers, the rest are left out."""
    domains = [name for name in DOMAINS["office31"] if Path(folder, f"vit-{name}.safetensors").exists()]
    for source, target in permutations(domains, 2):
        task = transfer(folder, "vit", source, target, known=tuple(range(10)))
        task = task.rows((task.labels >= 0) | (transfer(folder, "vit", source, target).labels >= 20))
        known = task.rows(task.labels >= 0)
        yield task, "H", h_score(fitted(task, True).labels_, task.labels)
        yield task, "cost", score(known) - score(known, unknown=True)


def office31(tasks, folder):
    for task in encoded(folder, ["vit"], ["office31"]):
        if task.guide_logits is not None:
            yield task, "model", accuracy(task.logits, task.labels)
            yield task, "guide", accuracy(task.guide_logits, task.labels)
            yield task, "adapted", score(task)
            yield task, "both", score(task, **task.guide)


def stream(tasks, folder):
    for task in [*tasks, transfer(folder, "dinov2", "webcam", "amazon")]:  # the last outgrows the memory
        yield task, "one fit", head_score(fitted(task), task)
        orders = {"shuffled": shuffled(len(task.labels), 0), "sorted": task.labels.argsort(stable=True)}
        for name, order in orders.items():
            adapter = Adapter()
            for batch in map(task.rows, order.split(8)):
                adapter.partial_fit(batch.embeddings, batch.logits)
            yield task, name, head_score(adapter, task)


def chain(tasks, folder):
    """Each week starts from the original head and the memory. Two weeks of each of two domains."""
    for encoder, source, *targets in CHAINS:
        home, first, second = (transfer(folder, encoder, source, domain) for domain in (source, *targets))
        weeks = [
            task.rows(rows) for task in (first, second) for rows in shuffled(len(task.labels), 0).chunk(2)
        ]
        name, memory = first._replace(name=f"{first.name}-{targets[1]}"), None

        yield name, "source, before", accuracy(home.logits, home.labels)
        yield name, "first, before", accuracy(first.logits, first.labels)
        for number, week in enumerate(weeks, start=1):
            fitter, evidence = Fitter("auto", NEIGHBOURS, "torch", {}, memory=memory), Evidence(*week[2:4])
            head = fitter(evidence, calibrated=True).head
            before, after = (
                Outputs(week.embeddings, logits, None, None, week.embeddings)
                for logits in (week.logits, head.apply(week.embeddings, week.logits))
            )
            memory = fitter.conclude(evidence, before, after).memory
            scored = {2: {"first": first}, 4: {"source": home, "first": first, "second": second}}
            for domain, task in scored.get(number, {}).items():
                predicted = head.apply(task.embeddings, task.logits)
                yield name, f"{domain}, week {number}", accuracy(predicted, task.labels)
        yield name, "second, one fit", head_score(fitted(second), second)


PARTS = {part.__name__: part for part in (guide, labels, unknown, open_set, office31, stream, chain)}


def measure(part, tasks, folder):
    """Prints a table, and returns its cells as rows of the results file."""
    figures = defaultdict(lambda: defaultdict(list))
    for task, arm, value in PARTS[part](tasks, folder):
        figures[task.name][arm].append(value)
    table = {name: {arm: mean(values) for arm, values in arms.items()} for name, arms in figures.items()}
    arms = list(next(iter(table.values())))
    means = {arm: mean(row[arm] for row in table.values()) for arm in arms}
    print(f"\n{part:36}", *(f"{arm:>6}" for arm in arms), sep="  ")
    for name, row in (table | {"mean": means}).items():
        print(f"{name:36}", *(f"{row[arm]:{max(len(arm), 6)}.1f}" for arm in arms), sep="  ", flush=True)
    return [[part, name, arm, f"{value:.1f}"] for name, row in table.items() for arm, value in row.items()]


def main(stored_folder, folder, *parts):
    warnings.filterwarnings("ignore", "The number of unique classes")  # 30 labels for 31 classes
    tasks = stored(stored_folder) + [transfer(folder, *each) for each in TRANSFERS]
    for part in parts or PARTS:
        rows = measure(part, tasks, folder)
        earlier = list(csv.reader(RESULTS.read_text().splitlines()))[1:] if RESULTS.exists() else []
        rows = sorted([row for row in earlier if row[0] != part] + rows, key=lambda row: row[0])
        with RESULTS.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([["part", "task", "arm", "value"], *rows])


if __name__ == "__main__":
    main(*sys.argv[1:])
