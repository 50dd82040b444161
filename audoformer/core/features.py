"""The labelling network's inputs: named features of each image and each of its likeliest classes.

No feature depends on the encoder, its width, the logits' scale or the order of the classes, so one small
network serves every model. An image keeps only `CANDIDATES` classes, so the network's cost does not grow with
the number of classes. The constants that scale and clip a feature bring it to a range of a few units. They
are part of what the network was trained on, so a change to one needs new weights.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.space import EmbeddingSpace, centroid_cosines

CANDIDATES = 10
EXCLUDED = -30.0
"""The score of a class whose stated share is 0."""
_MOST_LABELS = 100  # as in training; more labels are counted as that many, in the same proportions
_SHARPNESS = 3.0  # turns standardised logits into those of a typical classifier

SCORE_FEATURES = ("logit_margin", "debiased_logit_margin", "log_cluster_probability")
"""The features that are class scores in themselves, which the network may add to its output."""
MODEL_FEATURES = (
    # Of an image and a class.
    *SCORE_FEATURES,
    "probability",
    "smoothed_probability",
    "smoothed_debiased_probability",
    "cluster_probability",
    "second_cluster_probability",
    "debiased_probability",
    "logit",
    "debiased_logit",
    "uncentred_logit",
    "typicality_by_logits",
    "typicality_by_embeddings",
    # Of a class.
    "class_logit_spread",
    "class_top_logit",
    "class_size_over_prior",
    "class_neighbour_agreement",
    "class_mean_logit",
    "class_cluster_agreement",
    # Of an image.
    "image_typicality_by_logits",
    "image_typicality_by_embeddings",
    "image_neighbour_similarity",
    "image_mutual_neighbours",
    # Of the whole target.
    "target_logit_variance",
    "target_logit_smoothness",
    "target_coherence",
    "target_smoothed_coherence",
    "target_cluster_coherence",
    "target_neighbour_similarity",
    "target_cluster_tightness",
)
"""Computed for the model, and again for the guide. Without a guide, the guide's are 0."""
SHARED_FEATURES = (
    "label_regression",
    "class_label_count",
    "label_count",
    "class_labels_over_prior",
    "class_prior",
    "prior_is_stated",
    "guide_has_logits",
    "class_count",
    "images_per_class",
    "image_count",
)
FEATURES = (
    *(f"model.{name}" for name in MODEL_FEATURES),
    *(f"guide.{name}" for name in MODEL_FEATURES),
    *SHARED_FEATURES,
)


class LabellingInputs(NamedTuple):
    spaces: Sequence[EmbeddingSpace]
    """The model's, and the guide's if there is one."""
    logits: Tensor
    """[N, classes]: the model's, standardised."""
    labels: Tensor
    """[N]: the true class where it was given, and -1 elsewhere."""
    prior: Tensor
    """[classes]: the stated class shares, or else equal ones."""
    candidates: Tensor
    """[N, K]: each image's likeliest classes."""
    features: Tensor
    """[N, K, len(FEATURES)]"""


class BaselinePredictions(NamedTuple):
    """[N, classes] probabilities by five fixed rules, which rely more and more on the class prior."""

    plain: Tensor
    smoothed: Tensor
    """Averaged over the neighbour graph."""
    smoothed_debiased: Tensor
    """The same, after each class's mean logit is subtracted."""
    clusters: Tensor
    second_clusters: Tensor
    """Clustered from other starting logits, so that the two clusterings check each other."""


def labelling_inputs(
    spaces: Sequence[EmbeddingSpace],
    logits: Tensor,
    guide_logits: Tensor | None,
    labels: Tensor,
    stated_prior: Tensor | None,
) -> LabellingInputs:
    """Choose each image's candidate classes and compute their features.

    `spaces` are the model's and, if there is one, the guide's. A guide with no logits uses the model's.
    """
    count, classes = logits.shape
    prior = logits.new_full((classes,), 1 / classes) if stated_prior is None else stated_prior
    logits = standardised(logits)

    model_space = spaces[0]
    model_baselines = _baselines(model_space, logits, _whitened_logits(model_space, logits), labels, prior)
    encoders = {"model": (model_space, logits, model_baselines)}
    if len(spaces) > 1:
        guides_own = logits if guide_logits is None else guide_logits
        encoders["guide"] = (spaces[1], guides_own, _baselines(spaces[1], guides_own, logits, labels, prior))

    given = one_hot(labels, classes)
    regression = torch.stack([ridge_from_labelled(space, labels, given) for space in spaces]).mean(dim=0)

    # A given label is always a candidate. The others are the classes that the baselines support most.
    support = 100 * given + 3 * regression.clamp(min=0)
    for _, _, baselines in encoders.values():
        for probs in baselines:
            support += probs.sqrt()
    candidates = support.where(prior > 0, -1).topk(min(classes, CANDIDATES)).indices

    class_labels = given.sum(dim=0) * (_MOST_LABELS / given.sum()).clamp(max=1)
    label_count = class_labels.sum()
    features: dict[str, Tensor | float] = {
        "label_regression": 2 * regression.gather(1, candidates),
        "class_label_count": class_labels.log1p()[candidates],
        "label_count": label_count.log1p() / 3,
        "class_labels_over_prior": ((class_labels + 0.5) / (label_count * prior + 0.5)).log()[candidates],
        "class_prior": (prior * classes + 0.05).log()[candidates],
        "prior_is_stated": float(stated_prior is not None),
        "guide_has_logits": float(guide_logits is not None),
        "class_count": min(math.log(classes), 5.5) / 2 - 1,
        "images_per_class": min(max(math.log(count / classes), -2), 5) / 2 - 1,
        "image_count": min(math.log(count), 7.5) / 2 - 2.5,
    }
    for encoder, (space, own_logits, baselines) in encoders.items():
        for name, values in _model_features(space, own_logits, baselines, prior, candidates).items():
            features[f"{encoder}.{name}"] = values

    stacked = logits.new_zeros(*candidates.shape, len(FEATURES))
    for name, feature in features.items():
        stacked[:, :, FEATURES.index(name)] = feature
    return LabellingInputs(spaces, logits, labels, prior, candidates, stacked)


def logit_scale(logits: Tensor) -> Tensor:
    """The typical spread of one image's logits."""
    return logits.var(dim=1, correction=0).mean().sqrt() + 1e-12


def standardised(logits: Tensor) -> Tensor:
    """The logits with each row centred, and with a typical spread of 1."""
    return (logits - logits.mean(dim=1, keepdim=True)) / logit_scale(logits)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """[N, classes] floats. A label of -1 gives a row of zeros."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def with_true_labels(probs: Tensor, labels: Tensor) -> Tensor:
    """`probs`, with the rows that have a true label made certain of it."""
    rows = (labels >= 0).nonzero()[:, 0]
    if not len(rows):
        return probs
    return probs.index_copy(0, rows, one_hot(labels[rows], probs.shape[1]))


def ridge_from_labelled(space: EmbeddingSpace, labels: Tensor, values: Tensor) -> Tensor:
    """Predict every row's `values` by ridge regression on the labelled rows.

    The predictions for the labelled rows themselves are leave-one-out.
    """
    rows = (labels >= 0).nonzero()[:, 0]
    if not len(rows):
        return torch.zeros_like(values)
    points = F.pad(space.points + space.whitened, (0, 1), value=0.5)  # the last column is the intercept
    x, y = points[rows], values[rows]
    identity = torch.eye(min(x.shape), device=x.device)
    if len(x) < x.shape[1]:  # the smaller of two equivalent systems
        influence = torch.linalg.solve(x @ x.T + identity, x).T
    else:
        influence = torch.linalg.solve(x.T @ x + identity, x.T)
    predicted = points @ (influence @ y)
    leverage = (x * influence.T).sum(dim=1, keepdim=True)
    return predicted.index_copy_(0, rows, (predicted[rows] - leverage * y) / (1 - leverage))


def _debiased(logits: Tensor) -> Tensor:
    """Standardised logits, after each class's mean over the images is subtracted."""
    return standardised(logits - logits.mean(dim=0))


def _whitened_logits(space: EmbeddingSpace, logits: Tensor) -> Tensor:
    """The logits that the same head would give to the whitened embeddings, in which style counts for less."""
    weight = space.coordinates.T @ (logits - logits.mean(dim=0)) / (space.variances + 0.01)[:, None]
    return _debiased(space.whitened @ weight)


def _baselines(
    space: EmbeddingSpace, logits: Tensor, second_logits: Tensor, labels: Tensor, prior: Tensor
) -> BaselinePredictions:
    plain = standardised(logits)
    debiased = _debiased(logits)
    return BaselinePredictions(
        plain=(_SHARPNESS * plain).softmax(dim=1),
        smoothed=(_SHARPNESS * space.propagate(plain)).softmax(dim=1),
        smoothed_debiased=(_SHARPNESS * space.propagate(debiased)).softmax(dim=1),
        clusters=_soft_clusters(space, debiased, labels, prior),
        second_clusters=_soft_clusters(space, second_logits, labels, prior),
    )


def _soft_clusters(space: EmbeddingSpace, logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Soft class centroids, started from the logits, balanced towards the prior and smoothed on the graph."""
    scores = _SHARPNESS * logits
    for _ in range(5):
        probs = (scores + prior.log().clamp(min=EXCLUDED)).softmax(dim=1)
        for _ in range(5):  # Sinkhorn's steps, damped by the root so that a strong skew survives
            probs *= (prior / (probs.mean(dim=0) + 1e-6)).sqrt()
            probs = F.normalize(probs, p=1, eps=1e-30)
        probs = with_true_labels(probs, labels)
        probs = space.propagate(probs).lerp_(probs, 0.5)
        scores = centroid_cosines(space.whitened, probs).mul_(20).add_(logits, alpha=1.5)
    return probs


def _typicality(space: EmbeddingSpace, logits: Tensor) -> tuple[Tensor, Tensor]:
    """How typical each image is of each class, by the logits and by the embeddings.

    It is about 1 for a class's most typical images and 0 for those of other classes, so an image of no class
    is low in every column.
    """
    count, classes = logits.shape
    top = min(count, max(2, int(0.3 * count / classes)))
    smoothed = space.propagate(logits - logits.mean())
    members = torch.zeros_like(logits).scatter_(0, smoothed.topk(top, dim=0).indices, 1.0)
    # For each class, equal weights on the images that are typical of another class.
    others = F.normalize(members.amax(dim=1, keepdim=True) - members, p=1, dim=0)

    def rescaled(values: Tensor) -> Tensor:
        low = (values * others).sum(dim=0)
        height = values.topk(top, dim=0).values.mean(dim=0) - low
        return ((values - low) / (height + 1e-3 * height.abs().mean() + 1e-12)).clamp_(-1, 1.5)

    by_logits = rescaled(smoothed)
    for _ in range(2):
        by_embeddings = rescaled(space.propagate(centroid_cosines(space.whitened, members)))
        typicality, best_class = by_logits.lerp(by_embeddings, 0.5).max(dim=1, keepdim=True)
        members = torch.zeros_like(logits).scatter_(1, best_class, (typicality > 0.6).float())
    return by_logits, by_embeddings


def _model_features(
    space: EmbeddingSpace, logits: Tensor, baselines: BaselinePredictions, prior: Tensor, candidates: Tensor
) -> dict[str, Tensor]:
    """The `MODEL_FEATURES` of one encoder. Each has a shape that broadcasts to that of `candidates`."""

    def at_candidates(values: Tensor) -> Tensor:
        return values.gather(1, candidates)

    def margin(scores: Tensor) -> Tensor:
        return (at_candidates(scores) - scores.amax(dim=1, keepdim=True)).clamp(min=-6) / 2

    def clipped(scores: Tensor) -> Tensor:
        return scores.clamp(-4, 8) / 2

    def coherence(probs: Tensor) -> Tensor:
        return 3 * space.coherence(probs.argmax(dim=1)).clamp(min=0) - 2

    plain = standardised(logits)
    debiased = _debiased(logits)
    uncentred = (at_candidates(logits) - logits.mean()) / (logits.std(correction=0) + 1e-12)
    by_logits, by_embeddings = _typicality(space, logits)
    clusters = baselines.clusters
    cluster_sizes = clusters.sum(dim=0) + 1
    spread = plain.std(dim=0, correction=0)

    def cluster_mean(values: Tensor) -> Tensor:
        return ((clusters * values).sum(dim=0) / cluster_sizes)[candidates]

    return {
        "logit_margin": margin(plain),
        "debiased_logit_margin": margin(debiased),
        "log_cluster_probability": (at_candidates(clusters + baselines.second_clusters) + 2e-3).log() / 4,
        "probability": at_candidates(baselines.plain),
        "smoothed_probability": at_candidates(baselines.smoothed),
        "smoothed_debiased_probability": at_candidates(baselines.smoothed_debiased),
        "cluster_probability": at_candidates(clusters),
        "second_cluster_probability": at_candidates(baselines.second_clusters),
        "debiased_probability": at_candidates((_SHARPNESS * debiased).softmax(dim=1)),
        "logit": clipped(at_candidates(plain)),
        "debiased_logit": clipped(at_candidates(debiased)),
        "uncentred_logit": clipped(uncentred),
        "typicality_by_logits": at_candidates(by_logits),
        "typicality_by_embeddings": at_candidates(by_embeddings),
        "class_logit_spread": ((spread + 1e-3) / (spread.mean() + 1e-3)).log()[candidates],
        "class_top_logit": clipped(plain.amax(dim=0))[candidates],
        "class_size_over_prior": ((cluster_sizes + 1) / (len(logits) * prior + 2)).log()[candidates],
        "class_neighbour_agreement": 2 * cluster_mean(space.from_neighbours(clusters)) - 1,
        "class_mean_logit": cluster_mean(plain) / 2,
        "class_cluster_agreement": 2 * cluster_mean(baselines.second_clusters) - 1,
        "image_typicality_by_logits": 2 * by_logits.amax(dim=1, keepdim=True) - 1,
        "image_typicality_by_embeddings": 2 * by_embeddings.amax(dim=1, keepdim=True) - 1,
        "image_neighbour_similarity": 2 * space.similarities[:, :3].mean(dim=1, keepdim=True) - 1,
        "image_mutual_neighbours": 2 * space.mutual.mean(dim=1, keepdim=True) - 1,
        "target_logit_variance": 2 * spread.square().mean() - 1,
        "target_logit_smoothness": 2 * (space.from_neighbours(debiased) * debiased).mean() - 1,
        "target_coherence": coherence(baselines.plain),
        "target_smoothed_coherence": coherence(baselines.smoothed),
        "target_cluster_coherence": coherence(clusters),
        "target_neighbour_similarity": 2 * space.similarities.mean() - 1,
        "target_cluster_tightness": 4 * (clusters * centroid_cosines(space.whitened, clusters)).sum(1).mean()
        - 1,
    }
