"""Scores `Adapter` on the suite. Each data set is scored by networks that were trained without it.

    python -m benchmarks.suite.score TASKS [--evidence none guide labels] [--folds FOLDER] [--out FOLDER]

It prints a summary, and writes each target's figures to suite-EVIDENCE.csv.
"""

import argparse
import csv
from pathlib import Path
from statistics import fmean

import torch

from audoformer import Adapter
from audoformer.core.adapter import fit_of
from audoformer.core.evidence import NO_LABEL, NONE_OF_THE_CLASSES
from benchmarks.suite import folds
from benchmarks.suite.cuts import NO_CLASS, accuracy, cuts, is_loss, read_tasks

RESULTS = Path(__file__).parents[1] / "results"
FEWEST_IMAGES = {"none": 6, "guide": 6, "labels": 96}
"""For each kind of evidence, the size of the smallest target that is scored."""
LABELS = 30
ASSURED = "no sign of harm"
COLUMNS = (
    "task",
    "cut",
    "images",
    "gain",
    "domain gain",
    "calibration error",
    "verdict",
    "H-score",
    "cost of unknown",
    "later gain",
    "later accuracy",
    "later confidence",
    "holdout agreement",
    "labels' accuracy",
    "later with guide",
)


def measure(task_folder, evidence, fold_folder=folds.COMMITTED):
    """A row of figures for each cut of each task."""
    rows = []
    for name, whole in read_tasks(task_folder):
        if evidence == "guide" and name == name.guide:
            continue
        with folds.networks_without(name.dataset, fold_folder):
            for cut_name, (seen, domain) in cuts(whole, seed=str(name)).items():
                if len(seen.labels) < FEWEST_IMAGES[evidence]:
                    continue
                row = {"task": str(name), "cut": cut_name} | on_the_cut(seen, domain, evidence)
                if cut_name in ("whole", "some unknown"):
                    row |= with_unknown(seen, evidence)
                if cut_name == "whole":
                    row |= on_later_images(whole, evidence)
                rows.append(row)
    return rows


def guide_of(target):
    return {"guide_embeddings": target.guide_embeddings, "guide_logits": target.guide_logits}


def fit(target, evidence, **options):
    """The fitted adapter, and which rows may be scored: not those whose labels it was given."""
    scored = torch.ones(len(target.labels), dtype=torch.bool)
    given = {}
    if evidence == "guide":
        given = guide_of(target)
    if evidence == "labels":
        scored[:LABELS] = False  # a task's rows are in random order
        answers = target.labels.where(target.labels != NO_CLASS, NONE_OF_THE_CLASSES)
        given = {"labels": answers.where(~scored, NO_LABEL)}
    return Adapter(**options).fit(target.embeddings, target.logits, **given), scored


def gain(adapter, target):
    probs = adapter.predict_proba(target.embeddings, target.logits)
    return accuracy(probs, target.labels) - accuracy(target.logits, target.labels)


def on_the_cut(seen, domain, evidence):
    adapter, scored = fit(seen, evidence)
    seen = seen.rows(scored & (seen.labels != NO_CLASS))
    return {
        "images": len(seen.labels),
        "gain": gain(adapter, seen),
        "domain gain": gain(adapter, domain),
        "calibration error": calibration_error(
            adapter.predict_proba(seen.embeddings, seen.logits), seen.labels
        ),
        "verdict": adapter.health_["verdict"],
    }


def calibration_error(probs, labels):
    """The expected calibration error, over bins of confidence that are a tenth wide."""
    confidence, predicted = probs.max(dim=1)
    excess = confidence - (predicted == labels).float()
    by_bin = torch.bincount((10 * confidence).long(), weights=excess)
    return float(by_bin.abs().sum()) / len(labels)


def with_unknown(seen, evidence):
    """With `unknown=True`: the H-score if some images have no class, and else the accuracy that it costs."""
    adapter, scored = fit(seen, evidence, unknown=True)
    seen = seen.rows(scored)
    is_right = (adapter.predict(seen.embeddings, seen.logits) == seen.labels).float()
    has_class = seen.labels != NO_CLASS
    on_known = 100 * float(is_right[has_class].mean())
    if has_class.all():
        never_rejecting = accuracy(adapter.predict_proba(seen.embeddings, seen.logits), seen.labels)
        return {"cost of unknown": never_rejecting - on_known}
    on_unknown = 100 * float(is_right[~has_class].mean())
    return {"H-score": 2 * on_known * on_unknown / (on_known + on_unknown + 1e-9)}


def on_later_images(whole, evidence):
    """Adapt to one half of the domain, and score the other half."""
    half = len(whole.labels) // 2
    seen = whole.rows(slice(half))
    later = whole.rows(slice(half, None))
    adapter, scored = fit(seen, evidence)
    probs = adapter.predict_proba(later.embeddings, later.logits)
    figures = {
        "later gain": gain(adapter, later),
        "later accuracy": accuracy(probs, later.labels),
        "later confidence": 100 * float(probs.amax(dim=1).mean()),
        "holdout agreement": fit_of(adapter).holdout.agreement,
        "labels' accuracy": accuracy(adapter.probabilities_[scored], seen.labels[scored]),
    }
    if evidence == "guide":
        together = adapter.predict_proba(later.embeddings, later.logits, **guide_of(later))
        figures["later with guide"] = accuracy(together, later.labels)
    return figures


def summary(rows):
    """The figures of docs/results.md, by name."""

    def column(name, among=rows):
        return [row[name] for row in among if name in row]

    def lost(row):
        return is_loss(row["gain"], row["images"], row["domain gain"])

    def worst(among):
        return min((min(row["gain"], row["domain gain"]) for row in among if lost(row)), default=0)

    whole = [row for row in rows if row["cut"] == "whole"]
    assured = [row for row in rows if row["verdict"] == ASSURED]
    large_gains = [row for row in rows if row["gain"] > 5]
    assured_gains = [row for row in large_gains if row["verdict"] == ASSURED]
    well_labelled = [row for row in whole if row["labels' accuracy"] > 95]
    close = [row for row in well_labelled if abs(row["holdout agreement"] - row["later accuracy"]) <= 5]
    figures = {
        "targets": len(rows),
        "mean gain on whole domains": fmean(column("gain", whole)),
        "losses": sum(map(lost, rows)),
        "the worst loss": worst(rows),
        f"losses among {ASSURED!r}": f"{sum(map(lost, assured))} of {len(assured)}",
        "the worst of those": worst(assured),
        "gains over 5 with that verdict": f"{len(assured_gains)} of {len(large_gains)}",
        "holdout agreement within 5, with labels 95% right": f"{len(close)} of {len(well_labelled)}",
        "the largest cost of unknown": max(column("cost of unknown")),
    }
    for name in COLUMNS:
        if name not in ("task", "cut", "images", "verdict") and column(name):
            figures[f"mean {name}"] = fmean(column(name))
    return figures


def rounded(figures):
    return {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path, help="the folder of task files")
    parser.add_argument("--evidence", nargs="+", choices=FEWEST_IMAGES, default=list(FEWEST_IMAGES))
    parser.add_argument(
        "--folds", type=Path, default=folds.COMMITTED, help="the folder of the folds' weights"
    )
    parser.add_argument("--out", type=Path, default=RESULTS, help="where to write the CSV files")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for evidence in given.evidence:
        rows = measure(given.tasks, evidence, given.folds)
        if not rows:
            print(f"Evidence: {evidence}. No task can be scored with it.")
            continue
        with (given.out / f"suite-{evidence}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows(map(rounded, rows))
        print(f"Evidence: {evidence}")
        for name, figure in rounded(summary(rows)).items():
            print(f"  {name:52}{figure}", flush=True)


if __name__ == "__main__":
    main()
