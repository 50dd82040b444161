"""Measures the estimate of accuracy on the suite, and fits its one constant.

    python -m benchmarks.suite.estimate TASKS [--folds FOLDER]

Each cut is adapted on half of its images, by networks that were trained without its data set. The truth is
the adapted head's accuracy on the other half.
"""

import argparse
from pathlib import Path
from statistics import fmean, median

from audoformer.core import accuracy as estimating
from audoformer.core.adapter import fit_of
from audoformer.core.evidence import NO_LABEL, Evidence
from benchmarks.suite import folds, score
from benchmarks.suite.cuts import accuracy, cuts, read_tasks

CUTS = ("whole", "long tail", "half the classes", "one class")
MOST_IMAGES = 600


def estimate_and_truth(target, evidence):
    half = len(target.labels) // 2
    seen, later = target.rows(slice(min(half, MOST_IMAGES))), target.rows(slice(half, None))
    adapter, scored = score.fit(seen, evidence)
    fit = fit_of(adapter)
    logits = fit.head.apply(seen.embeddings, seen.logits)
    belief = estimating.belief_on_later_images(fit, logits)
    given = Evidence(seen.embeddings, seen.logits, seen.labels.where(~scored, NO_LABEL))
    estimate = estimating.corrected_by_labels(
        estimating.estimate_accuracy(belief, logits), belief, adapter, given
    )
    return belief, estimate, accuracy(fit.head.apply(later.embeddings, later.logits), later.labels) / 100


def measure(task_folder, evidence, fold_folder):
    """For whole targets and for skewed ones: each target's belief, estimate and true accuracy."""
    results = {"whole": [], "skewed": []}
    for name, whole in read_tasks(task_folder):
        if evidence == "guide" and name == name.guide:
            continue
        with folds.networks_without(name.dataset, fold_folder):
            for cut_name, (target, _) in cuts(whole, seed=str(name)).items():
                if cut_name in CUTS and len(target.labels) >= 2 * score.FEWEST_IMAGES[evidence]:
                    results["whole" if cut_name == "whole" else "skewed"].append(
                        estimate_and_truth(target, evidence)
                    )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--evidence", nargs="+", default=["none", "guide", "labels"])
    parser.add_argument("--folds", type=Path, default=folds.COMMITTED)
    arguments = parser.parse_args()
    print("evidence  targets  count  mean error  in range  width  fitted optimism")
    for evidence in arguments.evidence:
        for kind, rows in measure(arguments.tasks, evidence, arguments.folds).items():
            error = fmean(abs(estimate.accuracy - truth) for _, estimate, truth in rows)
            covered = fmean(estimate.low <= truth <= estimate.high for _, estimate, truth in rows)
            width = fmean(estimate.high - estimate.low for _, estimate, _ in rows)
            optimism = median(
                estimating.log_odds(belief) - estimating.log_odds(truth) for belief, _, truth in rows
            )
            print(
                f"{evidence:9} {kind:8} {len(rows):5} {100 * error:11.1f} {covered:9.0%} {100 * width:6.0f} "
                f"{optimism:16.2f}"
            )


if __name__ == "__main__":
    main()
