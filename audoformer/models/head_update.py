"""Put a fitted change to the logits into a model's own layers."""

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
    """The neck takes the change, and the classifier only where there is no neck. It takes the scale."""
    position = {name: at for at, name in enumerate(model.classes)}
    rows = [position[name] for name in model.rows]
    with _running_statistics(model):
        _add_to_logits(model, update.weight[:, rows], update.bias[rows], embeddings)
    for name, weight in model.classifier.named_parameters():
        if name != "direction":
            weight.mul_(update.scale)


def head_inputs(model: AudoFormer, outputs: Outputs) -> Tensor:
    """What a change to the head reads: the embeddings, unless the neck is too narrow to pass it on."""
    return outputs.embeddings if reachable_logits(model) is None else model.masks(outputs.features).detach()


@torch.no_grad()
def absorb_exactly(model: AudoFormer, update: HeadUpdate, embeddings: Tensor) -> None:
    """Of an `update` that reads the `head_inputs`."""
    if reachable_logits(model) is None:
        return absorb(model, update, embeddings)
    classifier = model.classifier
    assert isinstance(classifier, WeightNormLinear)
    classifier.direction.copy_(classifier.magnitude * F.normalize(classifier.direction) + update.weight.T)
    classifier.magnitude.copy_(update.scale * classifier.direction.norm(dim=1, keepdim=True))
    classifier.bias.add_(update.bias).mul_(update.scale)


@torch.no_grad()
def refit(model: AudoFormer, outputs: Outputs, targets: Tensor, scale: float = 1.0) -> None:
    """Move the head towards the [N, classes] `targets`. Rows that are all 0 take no part."""
    rows = targets.any(dim=1)
    if rows.any():
        logits = through_head(model, outputs).logits[rows]
        update = fit_probe(outputs.embeddings[rows], scale * logits, targets[rows], reachable_logits(model))
        absorb(model, update.times(1 / scale)._replace(scale=scale), outputs.embeddings)


@torch.no_grad()
def fit_afresh(model: AudoFormer, embeddings: Tensor, targets: Tensor) -> None:
    """Replace the head's function by the one that fits the [N, classes] `targets`."""
    fitted = fit_probe(embeddings, torch.zeros_like(targets), targets, reachable_logits(model))
    with _running_statistics(model):
        basis = F.pad(torch.eye(embeddings.shape[1], device=embeddings.device), (0, 0, 0, 1))
        logits = model.classify(basis)[1]
    absorb(
        model, HeadUpdate(fitted.weight - (logits[:-1] - logits[-1]), fitted.bias - logits[-1]), embeddings
    )


@torch.no_grad()
def head_outputs(model: AudoFormer, embeddings: Tensor) -> Outputs:
    """What the head gives in eval mode."""
    with _running_statistics(model):
        return Outputs(*model.classify(embeddings), None, None, embeddings)


def through_head(model: AudoFormer, outputs: Outputs) -> Outputs:
    """`outputs`, with the f and z that the head gives now."""
    features, logits, *_ = head_outputs(model, outputs.embeddings)
    return outputs._replace(features=features, logits=logits)


@torch.no_grad()
def reachable_logits(model: AudoFormer) -> Tensor | None:
    """A basis of the changes that the neck can make, where that is not every change."""
    if not len(model.neck) or model.rows != model.classes:
        return None
    _, strengths, directions = torch.linalg.svd(_classifier_weight(model), full_matrices=False)
    strong: Tensor = directions[strengths > _WEAKEST_DIRECTION * strengths[0]].T
    return strong if strong.shape[1] < len(model.rows) else None


@contextmanager
def _running_statistics(model: AudoFormer) -> Iterator[None]:
    training = model.neck.training
    model.neck.eval()
    yield
    model.neck.train(training)


def _classifier_weight(model: AudoFormer) -> Tensor:
    """[features, rows], with the masks and the weight normalisation applied."""
    basis = torch.eye(model.feature_width, device=model.classifier.bias.device)
    weight: Tensor = model.classifier(model.masks(basis)) - model.classifier.bias
    return weight


def _constant_direction(embeddings: Tensor) -> Tensor:
    """The direction whose product with every embedding is nearest to 1."""
    moments = embeddings.T @ embeddings / len(embeddings)
    ridge = 1e-3 * moments.diagonal().mean() * torch.eye(len(moments), device=moments.device)
    direction: Tensor = torch.linalg.solve(moments + ridge, embeddings.mean(dim=0))
    return direction


def _add_to_logits(model: AudoFormer, weight: Tensor, bias: Tensor, embeddings: Tensor) -> None:
    if isinstance(model.classifier, nn.Linear):
        if not all(head["bias"] for head in getattr(model.backbone, "heads", ())):
            # The original has no bias to export one into, so the embeddings' common part stands in for it.
            weight, bias = weight + _constant_direction(embeddings)[:, None] * bias, 0 * bias
        model.classifier.weight.add_(weight.T)
        model.classifier.bias.add_(bias)
        return
    linear, norm = model.neck
    assert isinstance(linear, nn.Linear) and isinstance(norm, nn.BatchNorm1d)
    assert norm.running_mean is not None and norm.running_var is not None
    to_features = torch.linalg.pinv(_classifier_weight(model), rtol=_WEAKEST_DIRECTION)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    linear.weight.add_((weight @ to_features / gain).T)
    # The same function, through the embeddings' own statistics: a training batch then sees what eval does.
    variance, mean = torch.var_mean(linear(embeddings), dim=0)
    norm.bias.add_(bias @ to_features + gain * (mean - norm.running_mean))
    norm.weight.copy_(gain * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
