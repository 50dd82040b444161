"""The labelling network: label propagation and clustering, unrolled, with a small learnt update.

Each round takes the last round's soft labels and computes votes for every image's candidate classes: from its
neighbours, from the class centroids and from the true labels. The network then predicts how to weigh those
votes against the logits. A cell is one image with one candidate class. The network sees each cell beside the
means over its image, its class and the whole target, so it can tell a biased model from a skewed target.

docs/learnt-core.md says how it is trained.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.core.features import (
    EXCLUDED,
    FEATURES,
    SCORE_FEATURES,
    LabellingInputs,
    one_hot,
    ridge_from_labelled,
    with_true_labels,
)
from audoformer.core.head import HeadPenalty
from audoformer.core.space import EmbeddingSpace, centroid_cosines

ROUNDS = 5
_WIDTH = 32
_ENCODERS = ("model", "guide")

_SCORE_VOTES = ("distant_neighbours", "centroid_margin", "label_residual")
_VOTES = (
    *_SCORE_VOTES,
    "neighbours",
    "neighbours_known",
    "centroid_cosine",
    "whitened_centroid_cosine",
    "centroid_cosine_over_usual",
    "centroid_probability",
)
ROUND_INPUTS = (
    *(f"{encoder}.{vote}" for encoder in _ENCODERS for vote in _VOTES),
    "belief",
    "log_belief",
    "image_known",
    "class_excess",
    "class_presence",
)
"""What the network reads of each cell in each round, beside its `FEATURES`."""
SCORE_TERMS = (
    "constant",
    *(f"{encoder}.{feature}" for encoder in _ENCODERS for feature in SCORE_FEATURES),
    *(f"{encoder}.{vote}" for encoder in _ENCODERS for vote in _SCORE_VOTES),
)
"""A cell's score is its starting score plus a sum of these, with weights that the network predicts."""


class Labelling(NamedTuple):
    scores: list[Tensor]
    """Each round's [N, K] logits for the candidate classes. A labelled image's do not use its own label."""
    unknown: list[Tensor]
    """Each round's [N] logits for being of no class."""
    probs: Tensor
    """[N, classes]: the final probabilities, supposing that the image has a class."""
    known: Tensor
    """[N, 1]: the probability that the image has a class."""
    targets: Tensor
    """[N, classes]: what to fit the head to. A row sums to its `known`."""
    penalty: HeadPenalty
    """How closely that fit should keep to the original head."""


class _Beliefs(NamedTuple):
    """The soft labels that a round starts from."""

    candidate_probs: Tensor
    """[N, K], before the true labels are put in."""
    known: Tensor
    """[N, 1]"""
    memberships: Tensor
    """[N, classes]: the probabilities with the true labels put in, times `known`."""
    class_sizes: Tensor
    class_excess: Tensor
    """Half the logarithm of a class's size over the size that the prior expects."""


class _Summaries(NamedTuple):
    """The network's hidden state, pooled over each image, each class and the whole target."""

    images: Tensor
    classes: Tensor
    target: Tensor


class Propagation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = _perceptron(len(FEATURES), _WIDTH)
        self.votes = nn.Linear(len(ROUND_INPUTS) + _WIDTH, _WIDTH)
        self.rounds = nn.Parameter(torch.zeros(ROUNDS, _WIDTH))
        self.target = nn.Sequential(nn.Linear(3 * _WIDTH, _WIDTH), nn.GELU())
        self.classes = _perceptron(3 * _WIDTH, _WIDTH + 3)  # the last three outputs set the head's penalty
        self.images = _perceptron(2 * _WIDTH, _WIDTH + 1)  # the last output is the unknown score
        self.cells = nn.Linear(_WIDTH, _WIDTH)
        self.mixture = nn.Linear(_WIDTH, len(SCORE_TERMS))
        self.target_mixture = nn.Linear(_WIDTH, len(SCORE_TERMS))
        self.penalty = nn.Linear(_WIDTH, 3)

    def forward(self, inputs: LabellingInputs) -> Labelling:
        features = dict(zip(FEATURES, inputs.features.unbind(dim=2), strict=True))
        start = 3 * (features["model.logit_margin"] + features["guide.logit_margin"])
        start = start + EXCLUDED * (inputs.prior[inputs.candidates] == 0)
        embedded_features = self.features(inputs.features)

        hidden = torch.zeros_like(embedded_features)
        scores = [start]
        unknown = [start.new_full((len(start),), -3.0)]
        for round_embedding in self.rounds:
            # No gradient reaches the last round's labels: each round learns to do its best with them.
            beliefs = _beliefs(inputs, scores[-1].detach(), unknown[-1].detach())
            named = features | _round_inputs(inputs, beliefs) | {"constant": torch.ones_like(start)}
            round_inputs = torch.stack([named[name] for name in ROUND_INPUTS], dim=2)
            terms = 4 * torch.stack([named[name] for name in SCORE_TERMS], dim=2)

            cells = self.votes(torch.cat([round_inputs, hidden], dim=2))
            cells = F.gelu(cells + embedded_features + round_embedding)
            summaries = self._summarise(cells, inputs, beliefs)
            of_class = (
                summaries.classes[:, :_WIDTH].index_select(0, inputs.candidates.flatten()).view_as(cells)
            )
            of_image = summaries.images[:, None, :_WIDTH]
            hidden = F.gelu(self.cells(cells) + of_class + of_image)

            scores.append(start + (terms * self.mixture(hidden)).sum(dim=2))
            unknown.append(3 * summaries.images[:, _WIDTH] - 2)

        known = _known_probability(unknown[-1].detach(), inputs.labels)
        target_scores = scores[-1] + (terms * self.target_mixture(hidden)).sum(dim=2)
        return Labelling(
            scores=scores[1:],
            unknown=unknown[1:],
            probs=_class_probabilities(inputs, scores[-1]),
            known=known,
            targets=_class_probabilities(inputs, target_scores) * known,
            penalty=self._head_penalty(summaries, beliefs),
        )

    def _summarise(self, cells: Tensor, inputs: LabellingInputs, beliefs: _Beliefs) -> _Summaries:
        count, classes = inputs.logits.shape
        memberships = beliefs.memberships.gather(1, inputs.candidates)
        image_means = (beliefs.candidate_probs[:, :, None] * cells).sum(dim=1)
        member_sums = _class_sums(memberships[:, :, None] * cells, inputs.candidates, classes)
        member_means = member_sums / (beliefs.class_sizes[:, None] + 0.5)
        candidate_means = _class_sums(cells, inputs.candidates, classes) / count
        # The cells of the true labels show how far to trust each vote.
        is_true = (inputs.candidates == inputs.labels[:, None]).float().flatten()
        true_mean = is_true @ cells.flatten(0, 1) / (is_true.sum() + 3)

        target = self.target(torch.cat([image_means.mean(dim=0), member_means.mean(dim=0), true_mean]))
        return _Summaries(
            images=self.images(torch.cat([image_means, target.expand(count, -1)], dim=1)),
            classes=self.classes(
                torch.cat([member_means, candidate_means, target.expand(classes, -1)], dim=1)
            ),
            target=target,
        )

    def _head_penalty(self, summaries: _Summaries, beliefs: _Beliefs) -> HeadPenalty:
        sharpness, weight_ridge, bias_ridge = self.penalty(summaries.target)
        class_weight_ridge, class_bias_ridge, class_offset = summaries.classes[:, _WIDTH:].unbind(dim=1)
        return HeadPenalty(
            sharpness=2 * _soft_clip(sharpness, 3).exp(),
            weight_ridge=0.2 * _soft_clip(2 * weight_ridge + class_weight_ridge, 7).exp(),
            bias_ridge=0.1 * _soft_clip(2 * bias_ridge + class_bias_ridge, 7).exp(),
            offset=_soft_clip(class_offset + beliefs.class_excess, 6),
        )


def _perceptron(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, outputs))


def _beliefs(inputs: LabellingInputs, scores: Tensor, unknown: Tensor) -> _Beliefs:
    known = _known_probability(unknown, inputs.labels)
    memberships = _class_probabilities(inputs, scores) * known
    class_sizes = memberships.sum(dim=0)
    class_excess = ((class_sizes + 0.5) / (len(scores) * inputs.prior + 0.5)).log() / 2
    return _Beliefs(scores.softmax(dim=1), known, memberships, class_sizes, class_excess)


def _round_inputs(inputs: LabellingInputs, beliefs: _Beliefs) -> dict[str, Tensor]:
    """The `ROUND_INPUTS`, each [N, K]. Without a guide, the guide's are 0."""
    probs = beliefs.candidate_probs
    named = dict.fromkeys(ROUND_INPUTS, torch.zeros_like(probs))
    named["belief"] = probs
    named["log_belief"] = (probs + 1e-3).log() / 4
    named["image_known"] = beliefs.known.expand_as(probs)
    named["class_excess"] = beliefs.class_excess[inputs.candidates]
    named["class_presence"] = (beliefs.class_sizes / (beliefs.class_sizes + 5))[inputs.candidates]

    residuals = one_hot(inputs.labels, len(inputs.prior)).scatter_add_(1, inputs.candidates, -probs)
    for encoder, space in zip(_ENCODERS, inputs.spaces, strict=False):
        for vote, values in _votes(space, inputs, beliefs.memberships, residuals).items():
            named[f"{encoder}.{vote}"] = values
    return named


def _votes(
    space: EmbeddingSpace, inputs: LabellingInputs, memberships: Tensor, residuals: Tensor
) -> dict[str, Tensor]:
    """The `_VOTES` in one space. An image's own label reaches its votes only by way of its neighbours."""

    def at_candidates(values: Tensor) -> Tensor:
        return values.gather(1, inputs.candidates)

    neighbours = space.from_neighbours(memberships)
    cosines = at_candidates(centroid_cosines(space.whitened, memberships))
    usual_cosine = (at_candidates(memberships) * cosines).sum() / (memberships.sum() + 1)
    return {
        "distant_neighbours": at_candidates(space.from_neighbours(space.propagate(memberships, 3))),
        "centroid_margin": 5 * (cosines - cosines.amax(dim=1, keepdim=True)),
        "label_residual": at_candidates(ridge_from_labelled(space, inputs.labels, residuals)),
        "neighbours": at_candidates(neighbours),
        "neighbours_known": neighbours.sum(dim=1, keepdim=True).expand_as(cosines),
        "centroid_cosine": 2 * at_candidates(centroid_cosines(space.points, memberships)),
        "whitened_centroid_cosine": 4 * cosines,
        "centroid_cosine_over_usual": 8 * (cosines - usual_cosine),
        "centroid_probability": (30 * cosines).softmax(dim=1),
    }


def _class_probabilities(inputs: LabellingInputs, scores: Tensor) -> Tensor:
    """[N, classes] probabilities from the candidates' [N, K] scores, with the true labels put in."""
    probs = torch.zeros_like(inputs.logits).scatter(1, inputs.candidates, scores.softmax(dim=1))
    return with_true_labels(probs, inputs.labels)


def _known_probability(unknown: Tensor, labels: Tensor) -> Tensor:
    """[N, 1]: the probability that each image has a class, which is 1 for a labelled image.

    The `unknown` logits suppose that unknown images are as common as known ones. They are rarer, hence 1.5.
    """
    return (1.5 - unknown).sigmoid().where(labels < 0, 1.0)[:, None]


def _class_sums(cells: Tensor, candidates: Tensor, classes: int) -> Tensor:
    """[classes, width]: the sum of each class's cells."""
    sums = cells.new_zeros(classes, _WIDTH)
    if cells.is_cpu:
        return sums.index_add(0, candidates.flatten(), cells.flatten(0, 1))
    # On a GPU, index_add's sums differ from run to run.
    return sums.index_put((candidates.flatten(),), cells.flatten(0, 1), accumulate=True)


def _soft_clip(values: Tensor, limit: float) -> Tensor:
    return limit * (values / limit).tanh()
