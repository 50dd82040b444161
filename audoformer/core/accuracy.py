"""Estimates a model's accuracy on later images, with few labels or none.

The labelling gives each image a probability for every class, from its neighbours and the class centroids as
well as from the model's logits. The mean probability of the classes that a model predicts is the labelling's
belief in that model. The estimate is a logistic regression on that belief and, with less weight, on the
model's own confidence. `python -m benchmarks.suite.estimate` fits its three constants.

It cannot see a whole group of images that has the wrong name, since such a group looks just as tidy.
"""

import math

import torch
from torch import Tensor

from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.evidence import NO_LABEL, Evidence
from audoformer.core.fitting import Fit
from audoformer.core.judge import effective_classes
from audoformer.core.memory import capacity
from audoformer.core.verdict import Estimate

# All these are on the scale of log-odds.
_WEIGHT_OF_BELIEF = 0.8
_WEIGHT_OF_CONFIDENCE = 0.4
_INTERCEPT = -0.5
_RANGE_BELOW = 1.1
_RANGE_ABOVE = 0.8

_MOST_CONFIDENCE = 0.92  # more than this comes from long training, and tells nothing of the accuracy
_WIDENING_BY_SKEW = 3.0  # the accuracy on a few classes is far less sure than the mean over all
_WORTH_IN_LABELS = 15  # so many random labels measure the accuracy about as well as the estimate does
_LABEL_FOLDS = 3


def belief_in(fit: Fit, logits: Tensor) -> float:
    """The labelling's mean probability of the classes that `logits` predict, for images with no given label.

    `logits` has a row for each row of the fit.
    """
    sample = fit.sample
    predicted = sample.of_nodes(logits).argmax(dim=1, keepdim=True)
    beliefs = sample.labelling.probs.gather(1, predicted)[:, 0]
    weights = sample.labelling.known[:, 0]
    is_unlabelled = sample.evidence.labels == NO_LABEL
    if is_unlabelled.any():
        weights = weights * is_unlabelled
    return float(beliefs @ weights / weights.sum().clamp(min=1e-12))


def belief_on_later_images(fit: Fit, logits: Tensor) -> float:
    """For a model that was fitted to the labelling, and so agrees with it more here than it will later."""
    return min(belief_in(fit, logits), fit.holdout.expected_accuracy)


def mean_confidence(logits: Tensor) -> float:
    return min(float(logits.softmax(dim=1).amax(dim=1).mean()), _MOST_CONFIDENCE)


def estimate_accuracy(
    belief: float,
    confidence: float,
    logits: Tensor,
    stated_shares: Tensor | None = None,
    can_see: bool = False,
) -> Estimate:
    """The estimate for a model that gives these `logits`, from the labelling's `belief` in it.

    `confidence` is the model's `mean_confidence` from before any training on these images, which inflates it.
    `can_see` says that the images are known to fit the model's normalisation statistics.
    """
    count, classes = logits.shape
    # Beyond ten, more classes say nothing more about whether the model tells images apart.
    expected_classes: float = min(classes, count, 10)
    if stated_shares is not None:
        expected_classes = min(expected_classes, float(effective_classes(stated_shares)))
    predicted_classes = float(effective_classes(logits.argmax(dim=1).bincount()))
    diversity = 1.0
    if expected_classes > 1:
        diversity = min(math.log(predicted_classes) / math.log(expected_classes), 1.0)

    centre = _WEIGHT_OF_BELIEF * log_odds(belief) + _WEIGHT_OF_CONFIDENCE * log_odds(confidence) + _INTERCEPT
    widening = 1 + _WIDENING_BY_SKEW * (1 - diversity) ** 2
    accuracy = _share(centre)
    low = _share(centre - widening * _RANGE_BELOW)
    high = _share(centre + widening * _RANGE_ABOVE)

    # Images that all get one class may all be of that class, or the model may be blind to them and right only
    # by chance. Nothing in its outputs tells which, so in that limit the estimate lies halfway between.
    doubt = 0.0 if can_see else max(1 - 3 * diversity, 0.0)
    chance = 1 / classes
    accuracy -= doubt * max(accuracy - chance, 0.0) / 2
    low -= min(2 * doubt, 1.0) * max(low - chance, 0.0)
    return Estimate(accuracy, min(low, accuracy), high, may_be_blind=doubt >= 0.5)


def bounded_by(other: Estimate, changed: float, estimate: Estimate) -> Estimate:
    """Lower the `estimate` of a model that changes this share of an `other` model's predictions.

    At best, it mends all the other's mistakes, and each further change breaks a right answer. So a model
    that departs far from a good one is bad, however tidy its own clusters are.
    """
    least_right = other.low if other.may_be_blind else other.accuracy
    accuracy = min(estimate.accuracy, 2 - least_right - changed)
    high = min(estimate.high, 2 - other.low - changed)
    low = estimate.low if accuracy == estimate.accuracy else max(other.low - changed, 0.0)
    return Estimate(accuracy, min(low, accuracy), high, estimate.may_be_blind)


def corrected_by_labels(estimate: Estimate, belief: float, adapter: Adapter, evidence: Evidence) -> Estimate:
    """Move an estimate towards what cross-validation on the given labels shows.

    Labels are seldom a random sample, so their plain accuracy would mislead. What counts is how far the
    `belief` was wrong on them: each fold's labels are hidden from a new fit, and then score its beliefs.
    """
    evidence = evidence.rows(bounded_rows(evidence))
    labelled = (evidence.labels >= 0).nonzero()[:, 0]
    errors = []
    for fold in range(min(_LABEL_FOLDS, len(labelled))):
        hidden = labelled[fold::_LABEL_FOLDS]
        fit = fit_again(adapter, evidence._replace(labels=evidence.labels.index_fill(0, hidden, NO_LABEL)))
        predicted = fit.head.apply(evidence.embeddings[hidden], evidence.logits[hidden]).argmax(dim=1)
        believed = fit.probs[hidden].gather(1, predicted[:, None])[:, 0]
        errors.append((predicted == evidence.labels[hidden]).float() - believed)
    if not errors:
        return estimate

    measured = min(max(belief + float(torch.cat(errors).mean()), 0.0), 1.0)
    prior_weight = _WORTH_IN_LABELS / (_WORTH_IN_LABELS + len(labelled))
    accuracy = prior_weight * estimate.accuracy + (1 - prior_weight) * measured
    narrowing = prior_weight**0.25  # for a random sample it would be the square root
    low = max(accuracy - narrowing * (estimate.accuracy - estimate.low), 0.0)
    high = min(accuracy + narrowing * (estimate.high - estimate.accuracy), 1.0)
    return Estimate(accuracy, low, high, estimate.may_be_blind and prior_weight > 0.5)


def bounded_rows(evidence: Evidence) -> Tensor:
    """Enough rows for a further fit: the first ones, which must be a fair sample, and labelled ones."""
    most = capacity(evidence.logits.shape[1])
    is_chosen = torch.arange(len(evidence.labels), device=evidence.labels.device) < most
    is_chosen[(evidence.labels != NO_LABEL).nonzero()[:most, 0]] = True
    return is_chosen.nonzero()[:, 0]


def fit_again(adapter: Adapter, evidence: Evidence) -> Fit:
    """The fit of another adapter with the same parameters."""
    return fit_of(Adapter(**adapter.get_params()).fit(**evidence._asdict()))


def log_odds(share: float) -> float:
    """A little is added to both sides, since no estimate without labels is sure to within a point."""
    return math.log((share + 0.01) / (1.01 - share))


def _share(odds: float) -> float:
    """The inverse of `log_odds`."""
    return min(max(1.02 / (1 + math.exp(-odds)) - 0.01, 0.0), 1.0)
