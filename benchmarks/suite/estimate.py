"""Measures the estimate of accuracy on the suite, and fits its constants.

    python -m benchmarks.suite.estimate TASKS [--folds FOLDER]

Each cut is adapted on half of its images, by networks that were trained without its data set. The truth is
the adapted head's accuracy on the other half.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from sklearn.linear_model import LogisticRegression

from audoformer.core import accuracy as estimating
from audoformer.core.adapter import fit_of
from audoformer.core.evidence import NO_LABEL, Evidence
from audoformer.core.verdict import Estimate
from benchmarks.suite import folds, score
from benchmarks.suite.cuts import accuracy, cuts, read_tasks

CUTS = ("whole", "long tail", "half the classes", "one class")
MOST_IMAGES = 600


class Trial(NamedTuple):
    belief: float
    confidence: float
    estimate: Estimate
    truth: float


def estimate_and_truth(target, evidence):
    half = len(target.labels) // 2
    seen, later = target.rows(slice(min(half, MOST_IMAGES))), target.rows(slice(half, None))
    adapter, scored = score.fit(seen, evidence)
    fit = fit_of(adapter)
    logits = fit.head.apply(seen.embeddings, seen.logits)
    belief = estimating.belief_on_later_images(fit, logits)
    given = Evidence(seen.embeddings, seen.logits, seen.labels.where(~scored, NO_LABEL))
    confidence = estimating.mean_confidence(seen.logits)
    estimate = estimating.estimate_accuracy(belief, confidence, logits)
    estimate = estimating.corrected_by_labels(estimate, belief, adapter, given)
    truth = accuracy(fit.head.apply(later.embeddings, later.logits), later.labels) / 100
    return Trial(belief, confidence, estimate, truth)


def fitted_constants(trials):
    """The weights of the belief and of the confidence, and the intercept. An image is right or wrong."""
    inputs = [[estimating.log_odds(trial.belief), estimating.log_odds(trial.confidence)] for trial in trials]
    outcomes = [1] * len(trials) + [0] * len(trials)
    shares = [trial.truth for trial in trials] + [1 - trial.truth for trial in trials]
    regression = LogisticRegression(C=1e4).fit(2 * inputs, outcomes, sample_weight=shares)
    return [*regression.coef_[0], regression.intercept_[0]]


def measure(task_folder, evidence, fold_folder):
    """For whole targets and for skewed ones: a `Trial` for each."""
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
    print("evidence  targets  count  mean error  in range  width  fitted constants")
    for evidence in arguments.evidence:
        for kind, rows in measure(arguments.tasks, evidence, arguments.folds).items():
            error = fmean(abs(trial.estimate.accuracy - trial.truth) for trial in rows)
            covered = fmean(trial.estimate.low <= trial.truth <= trial.estimate.high for trial in rows)
            width = fmean(trial.estimate.high - trial.estimate.low for trial in rows)
            constants = " ".join(f"{constant:.2f}" for constant in fitted_constants(rows))
            print(
                f"{evidence:9} {kind:8} {len(rows):5} {100 * error:11.1f} {covered:9.0%} {100 * width:6.0f}",
                constants,
            )


if __name__ == "__main__":
    main()
