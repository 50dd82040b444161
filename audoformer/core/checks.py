"""What can be measured of an adaptation beyond the graph that its labels were made to agree with."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core import propagation
from audoformer.core.graph import Graph
from audoformer.core.tiles import class_sums, is_large, product

_SPLITS = 2  # into halves, at random; their mean varies by about 0.02, as one does in a large sample


class Replication(NamedTuple):
    agreement: float
    """How often a fit that never saw an image gives it its new class."""
    predictions: Tensor
    """One such fit's, for each image."""


def replicate(
    graph: Graph, logits: Tensor, new: Tensor, prior: Tensor | None, given: Tensor | None, seed: int
) -> Replication:
    """Label each half of the images on a graph of its own, and let its centroids classify the other half."""
    if len(new) < 2:
        return Replication(0.0, new)
    random, agreement, predictions = torch.Generator().manual_seed(seed), 0.0, torch.empty_like(new)
    splits = 1 if is_large(new) else _SPLITS
    for _ in range(splits):
        halves = torch.randperm(len(new), generator=random).to(new.device).chunk(2)
        for seen, unseen in (halves, halves[::-1]):
            half, known = graph.among(seen), None if given is None else given[seen]
            if prior is None:
                probs = propagation.cautious_probs(half, logits[seen], known)
            else:
                probs = propagation.clustered_probs(half, logits[seen], prior, known)
            centroids = F.normalize(probs.T @ half.whitened)
            predictions[unseen] = product(graph.whitened[unseen], centroids.T).argmax(dim=1)
        agreement += float((predictions == new).float().mean()) / splits
    return Replication(agreement, predictions)


def naming_margin(logits: Tensor, new: Tensor) -> float:
    """By how many standard deviations the debiased `logits` prefer each new class's name to any other.

    The logits are averaged over the class first, which cancels their noise and leaves their mistakes.
    """
    sizes = new.bincount(minlength=logits.shape[1])
    means = class_sums(standardised(logits), new, len(sizes)) / sizes.clamp(min=1)[:, None]
    rivals = means.diagonal_scatter(torch.full_like(means[0], -torch.inf)).amax(dim=1)
    return float((means.diagonal() - rivals)[new].mean())


def standardised(logits: Tensor) -> Tensor:
    """Less each class's mean and each image's, at a standard deviation of 1."""
    centred = logits - logits.mean(dim=0)
    centred = centred - centred.mean(dim=1, keepdim=True)
    return centred / (centred.square().mean().sqrt() + 1e-12)
