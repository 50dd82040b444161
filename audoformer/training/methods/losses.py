"""The losses that are not kernels."""

import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs

_RAREST = 0.01  # of an equal share
_NEVER = -1e4  # a log-probability that is as good as minus infinity, and keeps gradients finite


def entropy(logits: Tensor) -> Tensor:
    """Of each row's softmax."""
    log_p = logits.log_softmax(dim=-1)
    return -(log_p.exp() * log_p).sum(dim=-1)


def mean_of(values: Tensor, rows: Tensor | None) -> Tensor:
    """Over the `rows` that a mask keeps, or over all, without a shape that depends on the mask."""
    return values.mean(dim=0) if rows is None else rows.to(values) @ values / rows.sum().clamp(min=1)


def entropy_of_mean(logits: Tensor, rows: Tensor | None = None) -> Tensor:
    log_probs = logits.log_softmax(dim=1)
    return entropy((log_probs if rows is None else log_probs.where(rows[:, None], _NEVER)).logsumexp(dim=0))


def information_maximisation(
    logits: Tensor, class_prior: Tensor | None = None, rows: Tensor | None = None
) -> Tensor:
    """Sure of each image, and diverse over the batch (Equation 10): uniformly, or as `class_prior` is."""
    loss = mean_of(entropy(logits), rows) - entropy_of_mean(logits, rows)
    if class_prior is None:
        return loss
    # With this term the second is the divergence of the batch's mean from the prior, less a constant.
    surprise = (class_prior * len(class_prior)).clamp(min=_RAREST).log()
    return loss - mean_of(logits.softmax(dim=1), rows) @ surprise


def both_cross_entropies(outputs: Outputs, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Of the classifier and of the ADM (Equation 6)."""
    return F.cross_entropy(outputs.logits, labels, label_smoothing=smoothing) + F.cross_entropy(
        outputs.auxiliary[1], labels, label_smoothing=smoothing
    )


def self_distillation(outputs: Outputs) -> Tensor:
    """Pulls the ADM's feature and prediction towards the classifier's (Equation 4)."""
    aux_features, aux_logits = outputs.auxiliary
    distance = (aux_features - outputs.features.detach()).norm(dim=1).mean()
    teacher = outputs.logits.detach().log_softmax(dim=1)
    student = aux_logits.log_softmax(dim=1)
    return distance + F.kl_div(student, teacher, reduction="batchmean", log_target=True)
