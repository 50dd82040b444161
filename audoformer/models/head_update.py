"""Writes a fitted change to the logits into a model's own layers.

A model from another library has one linear classifier, which takes the change. The paper's network has a neck
(a linear layer and BatchNorm) before its classifier, and there the neck takes it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.core.head import HeadUpdate
from audoformer.core.outputs import Outputs
from audoformer.models.network import AudoFormer, WeightNormLinear
from audoformer.models.probe import fit_probe

_WEAKEST_DIRECTION = 0.02  # of the classifier's strongest; the neck cannot steer the logits through less


@torch.no_grad()
def absorb(model: AudoFormer, update: HeadUpdate, embeddings: Tensor) -> None:
    """Apply an `update` that reads the embeddings. The classifier takes its scale."""
    # Where classes were merged, several rows of the classifier have the same class.
    position = {name: index for index, name in enumerate(model.classes)}
    rows = [position[name] for name in model.rows]
    if isinstance(model.classifier, nn.Linear):
        _add_to_classifier(model, update.weight[:, rows], update.bias[rows], embeddings)
    else:
        _add_to_neck(model, update.weight[:, rows], update.bias[rows], embeddings)
    for name, weight in model.classifier.named_parameters():
        if name != "direction":  # a weight-normalised layer has its scale in its magnitude
            weight.mul_(update.scale)


def head_inputs(model: AudoFormer, outputs: Outputs) -> Tensor:
    """What an update should read: the embeddings, or the features if the neck cannot make every change."""
    if reachable_logits(model) is None:
        return outputs.embeddings
    features: Tensor = model.masks(outputs.features).detach()
    return features


@torch.no_grad()
def absorb_exactly(model: AudoFormer, update: HeadUpdate, embeddings: Tensor) -> None:
    """Apply an `update` that reads the `head_inputs`, so that the model gives exactly the updated logits."""
    if reachable_logits(model) is None:
        absorb(model, update, embeddings)
        return
    classifier = model.classifier
    assert isinstance(classifier, WeightNormLinear)
    classifier.direction.copy_(classifier.magnitude * F.normalize(classifier.direction) + update.weight.T)
    classifier.magnitude.copy_(update.scale * classifier.direction.norm(dim=1, keepdim=True))
    classifier.bias.add_(update.bias).mul_(update.scale)


@torch.no_grad()
def refit(model: AudoFormer, outputs: Outputs, targets: Tensor, scale: float = 1.0) -> None:
    """Move the head towards the [N, classes] `targets`, after multiplying its logits by `scale`.

    Rows of `targets` that are all 0 take no part.
    """
    rows = targets.any(dim=1)
    if rows.any():
        logits = through_head(model, outputs).logits[rows]
        update = fit_probe(outputs.embeddings[rows], scale * logits, targets[rows], reachable_logits(model))
        absorb(model, update.times(1 / scale)._replace(scale=scale), outputs.embeddings)


@torch.no_grad()
def fit_afresh(model: AudoFormer, embeddings: Tensor, targets: Tensor) -> None:
    """Replace the head's function by the one that fits the [N, classes] `targets`."""
    fitted = fit_probe(embeddings, torch.zeros_like(targets), targets, reachable_logits(model))
    # The head is affine, so its logits at 0 and at the unit vectors give its present weights.
    unit_vectors = torch.eye(embeddings.shape[1], device=embeddings.device)
    bias = head_outputs(model, torch.zeros_like(unit_vectors[:1])).logits[0]
    weight = head_outputs(model, unit_vectors).logits - bias
    absorb(model, HeadUpdate(fitted.weight - weight, fitted.bias - bias), embeddings)


@torch.no_grad()
def head_outputs(model: AudoFormer, embeddings: Tensor) -> Outputs:
    """The features and logits that the head gives for `embeddings`, in eval mode."""
    with _neck_in_eval_mode(model):
        return Outputs(*model.classify(embeddings), None, None, embeddings)


def through_head(model: AudoFormer, outputs: Outputs) -> Outputs:
    """`outputs`, with the features and logits that the head gives now."""
    features, logits, *_ = head_outputs(model, outputs.embeddings)
    return outputs._replace(features=features, logits=logits)


@torch.no_grad()
def reachable_logits(model: AudoFormer) -> Tensor | None:
    """A basis of the changes to the logits that the neck can make. None if it can make them all."""
    if not len(model.neck) or model.rows != model.classes:
        return None
    _, strengths, directions = torch.linalg.svd(_classifier_weight(model), full_matrices=False)
    strong: Tensor = directions[strengths > _WEAKEST_DIRECTION * strengths[0]].T
    return strong if strong.shape[1] < len(model.rows) else None


@contextmanager
def _neck_in_eval_mode(model: AudoFormer) -> Iterator[None]:
    training = model.neck.training
    model.neck.eval()
    yield
    model.neck.train(training)


def _classifier_weight(model: AudoFormer) -> Tensor:
    """The classifier's [features, rows] matrix, with the masks and the weight normalisation applied."""
    basis = torch.eye(model.feature_width, device=model.classifier.bias.device)
    weight: Tensor = model.classifier(model.masks(basis)) - model.classifier.bias
    return weight


def _constant_direction(embeddings: Tensor) -> Tensor:
    """The direction whose product with every embedding is nearest to 1."""
    moments = embeddings.T @ embeddings / len(embeddings)
    ridge = 1e-3 * moments.diagonal().mean() * torch.eye(len(moments), device=moments.device)
    direction: Tensor = torch.linalg.solve(moments + ridge, embeddings.mean(dim=0))
    return direction


def _add_to_classifier(model: AudoFormer, weight: Tensor, bias: Tensor, embeddings: Tensor) -> None:
    assert isinstance(model.classifier, nn.Linear)
    if all(head["bias"] for head in getattr(model.backbone, "heads", ())):
        model.classifier.bias.add_(bias)
    else:
        # The original has no bias to export one into, so the embeddings' common part stands in for it.
        weight = weight + _constant_direction(embeddings)[:, None] * bias
    model.classifier.weight.add_(weight.T)


def _add_to_neck(model: AudoFormer, weight: Tensor, bias: Tensor, embeddings: Tensor) -> None:
    linear, norm = model.neck
    assert isinstance(linear, nn.Linear) and isinstance(norm, nn.BatchNorm1d)
    assert norm.running_mean is not None and norm.running_var is not None
    to_features = torch.linalg.pinv(_classifier_weight(model), rtol=_WEAKEST_DIRECTION)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    linear.weight.add_((weight @ to_features / gain).T)
    # BatchNorm takes these embeddings' statistics, and its own weights make up for that, so that the model
    # gives the same logits in training mode as in eval mode.
    variance, mean = torch.var_mean(linear(embeddings), dim=0)
    norm.bias.add_(bias @ to_features + gain * (mean - norm.running_mean))
    norm.weight.copy_(gain * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
