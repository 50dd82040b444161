"""Fit the head to labels on banked tokens.

The logits are a linear function of the pooled token, so this is a ridge-regularised logistic regression. It
does in a fraction of a second what SGD needs hundreds of passes through the backbone for.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.model.network import AudoFormer

_ITERATIONS = 25
_RIDGE = 0.1  # of the tokens' mean variance
_FLOOR = 0.01  # of their mean square, for tokens that hardly vary
_CLASSES_AT_FULL_RIDGE = 31  # with more, each has fewer of the images to outweigh it
_WEAKEST_DIRECTION = 0.02  # of the classifier's strongest; the neck cannot steer the logits through less


@torch.no_grad()
def refit_head(model: AudoFormer, tokens: Tensor, targets: Tensor, afresh: bool = False) -> None:
    """Move the logits of `tokens` towards the [N, classes] `targets`: from where they are, or from zero.

    The neck takes the change, and the classifier only where there is no neck.
    """
    with _running_statistics(model):
        logits = model.classify(tokens)[1]
        reach = _reachable_logits(model)
        weight, bias = _regression(tokens, torch.zeros_like(logits) if afresh else logits, targets, reach)
        if afresh:
            old_weight, old_bias = _linear_map(model, tokens.shape[1], tokens.device)
            weight, bias = weight - old_weight, bias - old_bias
        position = {name: at for at, name in enumerate(model.classes)}
        rows = [position[name] for name in model.rows]
        _add_to_logits(model, weight[:, rows], bias[rows], tokens)


@torch.no_grad()
def head_outputs(model: AudoFormer, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """f and z, as in eval mode."""
    with _running_statistics(model):
        return model.classify(tokens)


@contextmanager
def _running_statistics(model: AudoFormer) -> Iterator[None]:
    training = model.neck.training
    model.neck.eval()
    yield
    model.neck.train(training)


def _regression(
    tokens: Tensor, start: Tensor, targets: Tensor, reach: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weight and bias to add to `start`, by accelerated steps under one fixed bound on the curvature."""
    mean = tokens.mean(dim=0)
    centred = tokens - mean
    covariance = centred.T @ centred / len(tokens)
    strength = _RIDGE * min(1, _CLASSES_AT_FULL_RIDGE / targets.shape[1])
    ridge = strength * (covariance.diagonal().mean() + _FLOOR * tokens.square().mean()) + 1e-12
    inverse = torch.linalg.inv(covariance / 4 + ridge * torch.eye(len(mean), device=mean.device))
    weight = last_weight = tokens.new_zeros(len(mean), targets.shape[1])
    bias = last_bias = tokens.new_zeros(targets.shape[1])
    for iteration in range(_ITERATIONS):
        ahead = 1 + iteration / (iteration + 3)
        trial_weight, trial_bias = last_weight.lerp(weight, ahead), last_bias.lerp(bias, ahead)
        last_weight, last_bias = weight, bias
        errors = targets - (start + centred @ trial_weight + trial_bias).softmax(dim=1)
        errors = errors if reach is None else errors @ reach @ reach.T
        weight = trial_weight + inverse @ (centred.T @ errors / len(tokens) - ridge * trial_weight)
        bias = trial_bias + 2 * errors.mean(dim=0)
    return weight, bias - mean @ weight


def _linear_map(model: AudoFormer, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    logits = model.classify(F.pad(torch.eye(width, device=device), (0, 0, 0, 1)))[1]
    return logits[:-1] - logits[-1], logits[-1]


def _classifier_weight(model: AudoFormer) -> Tensor:
    """[features, rows], with the masks and the weight normalisation applied."""
    basis = torch.eye(model.feature_width, device=model.classifier.bias.device)
    weight: Tensor = model.classifier(model.masks(basis)) - model.classifier.bias
    return weight


def _reachable_logits(model: AudoFormer) -> Tensor | None:
    """A basis of the changes that the neck can make, where that is not every change."""
    if not len(model.neck) or model.rows != model.classes:
        return None
    _, strengths, directions = torch.linalg.svd(_classifier_weight(model), full_matrices=False)
    strong: Tensor = directions[strengths > _WEAKEST_DIRECTION * strengths[0]].T
    return strong if strong.shape[1] < len(model.rows) else None


def _add_to_logits(model: AudoFormer, weight: Tensor, bias: Tensor, tokens: Tensor) -> None:
    if isinstance(model.classifier, nn.Linear):
        model.classifier.weight.add_(weight.T)
        model.classifier.bias.add_(bias)
        return
    linear, norm = model.neck
    assert isinstance(linear, nn.Linear) and isinstance(norm, nn.BatchNorm1d)
    assert norm.running_mean is not None and norm.running_var is not None
    to_features = torch.linalg.pinv(_classifier_weight(model), rtol=_WEAKEST_DIRECTION)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    linear.weight.add_((weight @ to_features / gain).T)
    # The same function, through the tokens' own statistics: a training batch then sees what eval mode does.
    variance, mean = torch.var_mean(linear(tokens), dim=0)
    norm.bias.add_(bias @ to_features + gain * (mean - norm.running_mean))
    norm.weight.copy_(gain * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
