"""The do-no-harm benchmark: whole, skewed, partial, tiny and spoilt targets, on stored embeddings.

    python -m benchmarks.targets STORED ENCODED tuning|held-out

STORED and ENCODED are the folders of `benchmarks.tasks`; ENCODED also holds what `benchmarks.altered` and
`benchmarks.fashion` write. `Adapter` is fitted to each target, and scored on every class of its domain.
The rows go to results/targets-SET.csv, and the totals are printed.
"""

import csv
import sys
import zlib
from itertools import groupby
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from audoformer import Adapter
from audoformer.core.head import fit_head
from benchmarks import tasks

RESULTS = Path(__file__).parent / "results"
OFFICE = [("webcam", "dslr"), ("webcam", "amazon"), ("amazon", "webcam")]
PACS = [(one, other) for one in tasks.DOMAINS["pacs"] for other in tasks.DOMAINS["pacs"] if one != other]
LOOKS = ("inverted", "tilted", "spoilt")
GOOD = "no sign of harm"


def tuning(stored, folder):
    """The core's constants were chosen with these in view."""
    pairs = [(encoder, *pair) for encoder in ("dinov2", "resnet18") for pair in OFFICE + PACS]
    for task in [*tasks.stored(stored), *(tasks.transfer(folder, *pair) for pair in pairs)]:
        yield from cuts(task)
    for file in sorted(Path(folder, "altered").glob("*.safetensors")):
        domain, kind = file.stem.split("-")
        for source in next(domains for domains in tasks.DOMAINS.values() if domain in domains):
            if source != domain:
                whole, altered = tasks.transfer(folder, "dinov2", source, domain), load_file(file)
                embeddings = altered["embeddings"].float()
                seen = whole.rows(altered["rows"])._replace(
                    embeddings=embeddings, logits=source_logits(folder, source, embeddings)
                )
                yield kind, seen, whole if kind == "film" else seen


def held_out(stored, folder):
    """Another data set, and models of other kinds. They chose nothing."""
    for source, target in [pair for look in LOOKS for pair in (("plain", look), (look, "plain"))]:
        embeddings, labels = read(folder, "dinov2", target, "embeddings", "labels")
        logits = source_logits(folder, source, embeddings)
        yield from cuts(tasks.Task(f"dinov2:{source}-{target}", "fashion", embeddings, logits, labels))
    for encoder, *pair in [
        ("vit", "dslr", "webcam"),
        ("siglip", "dslr", "webcam"),
        ("siglip", "sketch", "art_painting"),
        ("siglip", "art_painting", "sketch"),
    ]:
        yield from cuts(tasks.transfer(folder, encoder, *pair))
    for task in tasks.stored(stored):
        zero_shot = task.guide_embeddings, task.guide_logits, task.labels
        yield from cuts(tasks.Task(f"siglip:names-{task.name.split('-')[-1]}", task.dataset, *zero_shot))


def read(folder, encoder, domain, *keys):
    content = load_file(Path(folder, f"{encoder}-{domain}.safetensors"))
    return [content[key].float() if content[key].is_floating_point() else content[key] for key in keys]


def source_logits(folder, source, embeddings):
    known, labels = read(folder, "dinov2", source, "embeddings", "labels")
    targets = F.one_hot(labels) * (1 - tasks.SMOOTHING) + tasks.SMOOTHING / (labels.max() + 1)
    head = fit_head(known, torch.zeros_like(targets), targets)
    return embeddings @ head.weight + head.bias


def cuts(task):
    """Each kind of target: its name, the images to adapt on, and those to score."""
    random = torch.Generator().manual_seed(zlib.crc32(task.name.encode()))
    count, classes = task.logits.shape
    sample, most = task.rows(torch.randperm(count, generator=random)[:800]), 1000 // classes
    yield "whole", sample, task
    for kind, counts in {
        "long tail": [round(most * 20 ** (-rank / (classes - 1))) for rank in range(classes)],
        "half the classes": [most] * (classes // 2),
        "two classes": [60, 60],
        "one class": [60],
        "three a class": [3] * classes,
    }.items():
        yield kind, drawn(task, counts, random), task
    yield "five images", sample.rows(slice(5)), task
    order = torch.randperm(classes, generator=random)
    wide, narrow = (
        task.only_classes(order[:kept].sort().values) for kept in (round(0.75 * classes), (classes + 1) // 2)
    )
    shuffled = torch.randperm(count, generator=random)[:600]
    yield "some strangers", wide.rows(shuffled), wide
    yield "only strangers", narrow.rows(shuffled[narrow.labels[shuffled] < 0]), narrow


def drawn(task, counts, random):
    """At most `counts[i]` images of the i-th class, in a shuffled order of the classes."""
    order, chosen = torch.randperm(task.logits.shape[1], generator=random), []
    for label, count in zip(order, counts, strict=False):
        rows = (task.labels == label).nonzero()[:, 0]
        chosen.append(rows[torch.randperm(len(rows), generator=random)[:count]])
    return task.rows(torch.cat(chosen))


def scores(probs, labels):
    """Accuracy, expected calibration error in 15 bins, and the AUROC of confidence for being right."""
    confidence, predicted = probs[labels >= 0].max(dim=1)
    right = predicted == labels[labels >= 0]
    gaps = torch.zeros(16).index_add(0, (15 * confidence).long(), confidence - right.float())
    ranks = (confidence[right, None] - confidence[~right]).sign()
    figures = 100 * right.float().mean(), gaps.abs().sum() / len(right), (ranks.mean() + 1) / 2
    return [round(float(figure), 3) for figure in figures]


def measure(kind, seen, whole):
    adapter = Adapter().fit(seen.embeddings, seen.logits)
    before = scores(whole.logits.softmax(dim=1), whole.labels)
    after = scores(adapter.predict_proba(whole.embeddings, whole.logits), whole.labels)
    row = {"task": seen.name, "kind": kind, "images": len(seen.labels)}
    for name, *figures in zip(("accuracy", "ece", "auroc"), before, after, strict=True):
        row |= {f"{name}_before": figures[0], f"{name}_after": figures[1]}
    health = adapter.health_
    checks = {name: round(figure, 2) for name, figure in health["checks"].items()}
    return row | {"shares": health["assumed_shares"], **checks, "verdict": health["verdict"]}


def gain(row):
    return row["accuracy_after"] - row["accuracy_before"]


def print_totals(rows):
    for kind, group in groupby(sorted(rows, key=lambda row: row["kind"]), lambda row: row["kind"]):
        gains = [gain(row) for row in group]
        print(f"{kind:17} {len(gains):3} targets, mean gain {fmean(gains):5.1f}, worst {min(gains):5.1f}")
    for name, chosen in {
        "lost over 2": [row for row in rows if gain(row) < -2],
        "gained over 5": [row for row in rows if gain(row) > 5],
        "all": rows,
    }.items():
        verdicts = [row["verdict"] for row in chosen]
        print(name, len(chosen), {verdict: verdicts.count(verdict) for verdict in sorted(set(verdicts))})
    for name, chosen in {"whole": [row for row in rows if row["kind"] == "whole"], "all": rows}.items():
        keys = ("ece_before", "ece_after", "auroc_before", "auroc_after")
        print(name, *(f"{key} {torch.tensor([row[key] for row in chosen]).nanmean():.3f}" for key in keys))


def main(stored, folder, purpose):
    rows = [measure(*target) for target in {"tuning": tuning, "held-out": held_out}[purpose](stored, folder)]
    with (RESULTS / f"targets-{purpose}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print_totals(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
