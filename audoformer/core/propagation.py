"""Label propagation and clustering, unrolled, with a small learnt update.

Each round takes the last round's soft labels and asks the neighbours, the class centroids and the true labels
what they say of each image. A network weighs those votes against the logits. It sees each image and candidate
class, beside the means over that image, that class and the whole target, so it can tell a biased model from a
skewed target. `benchmarks/suite` trains it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.core.features import (
    EXCLUDED,
    LOGITS,
    OF_A_MODEL,
    SHARED,
    LabellingInputs,
    one_hot,
    ridge_from_labelled,
    with_true_labels,
)
from audoformer.core.head import HeadPenalty
from audoformer.core.space import EmbeddingSpace, centroid_cosines

ROUNDS = 5
_WIDTH = 32
_VOTES, _WEIGHED_VOTES, _STATE = 9, 3, 5
_TERMS = 1 + 2 * (LOGITS + _WEIGHED_VOTES)


class Labelling(NamedTuple):
    scores: list[Tensor]
    """Each round's [N, K] logits for the candidates."""
    unknown: list[Tensor]
    """Each round's [N] logits for being of no class."""
    probs: Tensor
    """[N, classes], supposing that the image has a class."""
    known: Tensor
    """[N, 1]: the probability that it has one."""
    targets: Tensor
    """What to fit the head to. An image that may be of no class counts for less."""
    penalty: HeadPenalty


class Propagation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Linear(2 * OF_A_MODEL + SHARED, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH)
        )
        self.votes = nn.Linear(2 * _VOTES + _STATE + _WIDTH, _WIDTH)
        self.rounds = nn.Parameter(torch.zeros(ROUNDS, _WIDTH))
        self.target = nn.Sequential(nn.Linear(3 * _WIDTH, _WIDTH), nn.GELU())
        self.classes = nn.Sequential(nn.Linear(3 * _WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH + 3))
        self.images = nn.Sequential(nn.Linear(2 * _WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH + 1))
        self.cells = nn.Linear(_WIDTH, _WIDTH)
        self.mixture = nn.Linear(_WIDTH, _TERMS)
        self.target_mixture = nn.Linear(_WIDTH, _TERMS)
        self.anchor = nn.Linear(_WIDTH, 3)

    def forward(self, inputs: LabellingInputs) -> Labelling:
        spaces, logits, labels, prior, candidates, features = inputs
        (count, classes), labelled = logits.shape, labels >= 0
        truth, flat = one_hot(labels, classes), candidates.flatten()
        is_true = truth.gather(1, candidates)
        own = torch.cat([features[..., :LOGITS], features[..., OF_A_MODEL : OF_A_MODEL + LOGITS]], dim=2)
        start = 3 * own[..., ::LOGITS].sum(dim=2) + EXCLUDED * (prior[candidates] == 0)

        def for_all_classes(scores: Tensor) -> Tensor:
            return with_true_labels(
                torch.zeros_like(logits).scatter(1, candidates, scores.softmax(dim=1)), labels
            )

        def class_sums(values: Tensor) -> Tensor:
            # Not index_add, whose sums on a GPU differ from run to run.
            sums = values.new_zeros(classes, _WIDTH)
            rows = values.flatten(0, 1)
            return sums.index_add(0, flat, rows) if rows.is_cpu else sums.index_put((flat,), rows, True)

        described = self.features(features)
        hidden, scores, unknown = torch.zeros_like(described), [start], [start.new_full((count,), -3.0)]
        for this_round in self.rounds:
            with torch.no_grad():  # each round learns to do its best with what the last one left
                known = _known(unknown[-1], labelled)
                believed, probs = scores[-1].softmax(dim=1), for_all_classes(scores[-1]) * known
                mass, members = probs.sum(dim=0), probs.gather(1, candidates)
                residuals = truth - torch.zeros_like(logits).scatter_(1, candidates, believed)
                votes = [_votes(space, probs, residuals, inputs) for space in spaces]
                votes += [torch.zeros_like(votes[0])] * (2 - len(votes))
                crowding = ((mass + 0.5) / (count * prior + 0.5)).log() / 2
                state = [believed, (believed + 1e-3).log() / 4, known.expand_as(believed)]
                state += [crowding[candidates], (mass / (mass + 5))[candidates]]
                round_inputs = torch.cat([*votes, torch.stack(state, dim=2)], dim=2)
                weighed = [vote[..., :_WEIGHED_VOTES] for vote in votes]
                terms = 4 * torch.cat([torch.ones_like(own[..., :1]), own, *weighed], dim=2)

            cells = F.gelu(self.votes(torch.cat([round_inputs, hidden], dim=2)) + described + this_round)
            by_image = (believed[:, None] @ cells)[:, 0]
            by_class = class_sums(members[..., None] * cells) / (mass[:, None] + 0.5)
            # How the votes fare on the labelled images shows how far to trust each.
            checked = is_true.flatten() @ cells.flatten(0, 1) / (is_true.sum() + 3)
            whole = self.target(torch.cat([by_image.mean(dim=0), by_class.mean(dim=0), checked]))
            by_class = torch.cat([by_class, class_sums(cells) / count, whole.expand(classes, -1)], dim=1)
            by_class, of_classes = self.classes(by_class).split(_WIDTH, dim=1)
            by_image = torch.cat([by_image, whole.expand(count, -1)], dim=1)
            by_image, of_images = self.images(by_image).split(_WIDTH, dim=1)
            context = by_class.index_select(0, flat).view_as(cells) + by_image[:, None]
            hidden = F.gelu(self.cells(cells) + context)
            scores.append(start + (terms * self.mixture(hidden)).sum(dim=2))
            unknown.append(3 * of_images[:, 0] - 2)

        known = _known(unknown[-1].detach(), labelled)
        targets = for_all_classes(scores[-1] + (terms * self.target_mixture(hidden)).sum(dim=2)) * known
        sharpness, weight_ridge, bias_ridge = self.anchor(whole)
        penalty = HeadPenalty(
            sharpness=2 * _bounded(sharpness, 3).exp(),
            weight_ridge=0.2 * _bounded(2 * weight_ridge + of_classes[:, 0], 7).exp(),
            bias_ridge=0.1 * _bounded(2 * bias_ridge + of_classes[:, 1], 7).exp(),
            offset=_bounded(of_classes[:, 2] + crowding, 6),
        )
        return Labelling(scores[1:], unknown[1:], for_all_classes(scores[-1]), known, targets, penalty)


def _votes(space: EmbeddingSpace, probs: Tensor, residuals: Tensor, inputs: LabellingInputs) -> Tensor:
    """[N, K, _VOTES]. None reads the image's own label, but for what its neighbours pass back."""

    def at_candidates(values: Tensor) -> Tensor:
        return values.gather(1, inputs.candidates)

    near = space.from_neighbours(probs)
    far = at_candidates(space.from_neighbours(space.propagate(probs, 3)))
    plain, whitened = (
        at_candidates(centroid_cosines(rows, probs)) for rows in (space.points, space.whitened)
    )
    usual = (at_candidates(probs) * whitened).sum() / (probs.sum() + 1)
    votes = [
        far,
        5 * (whitened - whitened.amax(dim=1, keepdim=True)),
        at_candidates(ridge_from_labelled(space, inputs.labels, residuals)),
        at_candidates(near),
        near.sum(dim=1, keepdim=True).expand_as(far),
        2 * plain,
        4 * whitened,
        8 * (whitened - usual),
        (30 * whitened).softmax(dim=1),
    ]
    return torch.stack(votes, dim=2)


def _known(unknown: Tensor, labelled: Tensor) -> Tensor:
    """[N, 1] probabilities. The logits suppose that unknown images are as common as known ones; few are."""
    return (1.5 - unknown).sigmoid().where(~labelled, 1.0)[:, None]


def _bounded(values: Tensor, limit: float) -> Tensor:
    return limit * (values / limit).tanh()
