"""Checks that the columns of the logits mean the classes that they are named for.

The labelling trusts logits that agree with the neighbour graph. Logits whose columns are in the wrong order
agree with it just as well, so they have to be caught beforehand.
"""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from audoformer.core.copies import group_means
from audoformer.core.evidence import Evidence
from audoformer.core.features import standardised
from audoformer.core.judge import effective_classes

_LEAST_SUPPORT = 1 / 3
_DEBIASING = 0.9  # the share of each class's mean logit that is removed; the rest tells of a one-class target
_CLEAR_LEAD = 2  # the guide must get more than this many labelled images right beyond the model's count
_CLEARLY_UNSURE = 2.5  # standard errors


def trusted_guide_logits(evidence: Evidence) -> Tensor | None:
    """The guide's logits, or None if the model contradicts them and the true labels do not back them."""
    if evidence.guide_logits is None:
        return None
    by_guide = evidence.guide_logits.argmax(dim=1)
    model_right = (evidence.logits.argmax(dim=1) == evidence.labels).sum()
    guide_right = (by_guide == evidence.labels).sum()
    if guide_right > model_right + _CLEAR_LEAD:
        return evidence.guide_logits
    # Where the guide sees one class, the model's bias cannot be told from its support, so less is required.
    required = _LEAST_SUPPORT * (1 - 1 / effective_classes(by_guide.bincount()))
    return evidence.guide_logits if _support_for(by_guide, evidence.logits) > required else None


def _support_for(by_guide: Tensor, logits: Tensor) -> float:
    """How far the model's `logits` back the guide's classes: 1 at most, and about 0 for shuffled names.

    The images are grouped by the guide's class. This is the model's score for each group's own class, as a
    share of its score for the class that it likes best for that group.
    """
    classes, groups, sizes = by_guide.unique(return_inverse=True, return_counts=True)
    debiased = standardised(logits - _DEBIASING * logits.mean(dim=0))
    scores = group_means(debiased, groups) * sizes[:, None]
    for_own_class = scores.gather(1, classes[:, None]).sum()
    return float(for_own_class / scores.amax(dim=1).sum().clamp(min=1e-12))


def exchanged_columns(logits: Tensor, labels: Tensor) -> Tensor | None:
    """The order of columns that undoes an exchange of classes, if the true labels plainly show one."""
    labelled = labels >= 0
    predictions = logits[labelled].argmax(dim=1)
    truths: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for predicted, label in zip(predictions.tolist(), labels[labelled].tolist(), strict=True):
        truths[predicted][label] += 1

    # A column means another class if it is never right, and repeatedly stands for that class.
    meanings = {}
    for column, counts in truths.items():
        commonest, count = counts.most_common(1)[0]
        if count >= 2 and counts[column] == 0:
            meanings[column] = commonest
    is_exchange = bool(meanings) and set(meanings) == set(meanings.values())
    if not is_exchange or _are_borderline(logits, labelled):
        return None
    order = torch.arange(logits.shape[1])
    order[list(meanings.values())] = torch.tensor(list(meanings))
    return order.to(logits.device)


def _are_borderline(logits: Tensor, chosen: Tensor) -> bool:
    """Whether the model is clearly less sure of the `chosen` rows than of a random sample (a rank test).

    That is so if a user has labelled only its mistakes, which look like an exchange of classes too.
    """
    first, second = logits.topk(2).values.unbind(dim=1)
    quantiles = ((first - second).argsort().argsort() + 0.5) / len(logits)
    standard_error = (12 * chosen.sum()).rsqrt()
    return bool(quantiles[chosen].mean() < 0.5 - _CLEARLY_UNSURE * standard_error)
