"""The sample of a target that is labelled together, and against whose labels any model can be judged."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core import copies, later_images, one_sided_labels
from audoformer.core.evidence import NO_LABEL, NONE_OF_THE_CLASSES, Evidence, unlabelled
from audoformer.core.features import LabellingInputs, labelling_inputs, one_hot, standardised
from audoformer.core.judge import Forecast, effective_classes
from audoformer.core.memory import Memory
from audoformer.core.names import exchanged_columns, trusted_guide_logits
from audoformer.core.propagation import Labelling
from audoformer.core.space import Axes, EmbeddingSpace, principal_axes
from audoformer.core.verdict import Verdict, verdict_on
from audoformer.core.weights import load_networks

# The size of the sample.
_ROWS_A_CLASS = 128
_FEWEST_ROWS = 3000
_MOST_ROWS = 65_536

_MANY_COPIES = 0.7  # below this share, an image still has enough neighbours that are not its copies
_FEW_IMAGES = 3  # a class with fewer is not shown
_FEW_CLASSES = 0.1  # the share of the classes that may go unshown


class Options(NamedTuple):
    """The checked parameters of an `Adapter`."""

    prior: Tensor | None
    """The class prior, if it was stated."""
    unknown: bool
    seed: int
    neighbours: int
    knn: str


@dataclass
class Sample:
    """Rows of a target as the nodes of a neighbour graph, with their labelling. Near copies share a node."""

    rows: Tensor
    nodes: Tensor
    """The node of each of `rows`."""
    evidence: Evidence
    """With a row for each node."""
    axes: list[Axes]
    """The principal axes of the model's embeddings, and perhaps of the guide's."""
    inputs: LabellingInputs
    """As the judge reads them."""
    labelling: Labelling

    def of_nodes(self, values: Tensor) -> Tensor:
        """Each node's mean of `values`, which have a row for every image of the target."""
        return copies.group_means(values[self.rows], self.nodes)

    def forecast(self, node_logits: Tensor) -> Forecast:
        """The judge's forecast for a model that gives the nodes these logits."""
        return load_networks(node_logits.device).judge.forecast(self.inputs, self.labelling, node_logits)

    def gain_held_back(self, whole: Tensor, limited: Tensor) -> float:
        """The points of expected gain that are lost by using the logits `limited` in place of `whole`.

        Both have a row for every image of the target.
        """
        return self.forecast(self.of_nodes(whole)).gain - self.forecast(self.of_nodes(limited)).gain

    def verdict_on(self, logits: Tensor) -> Verdict:
        """On any model's `logits` for all the rows, in place of the original's."""
        logits, probs = self.of_nodes(logits), self.labelling.probs
        forecast = load_networks(logits.device).judge.forecast(self.inputs, self.labelling, logits)
        old, new = (part.argmax(dim=1, keepdim=True) for part in (self.inputs.logits, logits))
        in_use = [effective_classes(part) for part in (old[:, 0].bincount(), probs.sum(dim=0))]
        collapsed = (
            2 * effective_classes(new[:, 0].bincount()) < min(in_use)
            or 2 * probs.gather(1, new).sum() < probs.gather(1, old).sum()
        )
        return verdict_on(forecast, bool(collapsed))

    def agreement_with(self, logits: Tensor) -> float:
        """How often, in percent, a cross-fitted head on the original embeddings agrees with `logits`."""
        space = self.inputs.spaces[0]
        original = self.inputs.logits
        labels = self.of_nodes(logits).argmax(dim=1)
        targets = one_hot(labels, logits.shape[1])
        penalty = later_images.weak_penalty(original, 1.0)
        folds = later_images.folds_of(self.evidence.embeddings, 0)
        heads = [later_images.fit_head_without(fold, space, original, targets, penalty) for fold in folds]
        predicted = later_images.cross_fitted(folds, heads, space, original).argmax(dim=1)
        return 100 * float((predicted == labels[torch.cat(folds)]).float().mean())

    @property
    def shows_every_class(self) -> bool:
        """Whether nearly every class that the user still wants is the label of a few different images."""
        counts = self.labelling.probs.argmax(dim=1).bincount(minlength=len(self.inputs.prior))
        is_scarce = counts[self.inputs.prior > 0] < _FEW_IMAGES
        return float(is_scarce.float().mean()) < _FEW_CLASSES


class _Graphs(NamedTuple):
    """The nodes' evidence, and the axes and the neighbour graph of each encoder."""

    evidence: Evidence
    axes: list[Axes]
    spaces: list[EmbeddingSpace]


def labelled_samples(memory: Memory, options: Options) -> tuple[Sample, Sample | None]:
    """Draw a sample and label it. If there are true labels, also return it as labelled without them."""
    classes = memory.evidence.logits.shape[1]
    rows = memory.lowest(min(max(_ROWS_A_CLASS * classes, _FEWEST_ROWS), _MOST_ROWS))
    nodes, graphs = _merge_copies(_build_graphs(memory.evidence.rows(rows), options), options)

    def label(true_labels: Tensor) -> Sample:
        return Sample(rows, nodes, graphs.evidence, graphs.axes, *_label(graphs, true_labels, options.prior))

    sample = label(graphs.evidence.labels)
    if not (graphs.evidence.labels >= 0).any():
        return sample, None

    label_free = label(unlabelled(graphs.evidence.logits))
    coverage = one_sided_labels.coverage_if_one_sided(sample.inputs, label_free.labelling)
    if coverage is not None:
        # The judge, too, would take the labels for a random sample, so its inputs leave them out.
        labelling = one_sided_labels.blended(sample.labelling, label_free.labelling, coverage)
        sample = replace(label_free, labelling=labelling)
    return sample, label_free


def _build_graphs(evidence: Evidence, options: Options) -> _Graphs:
    graphs = _Graphs(evidence, [], [])
    for embeddings in evidence.spaces:
        axes = principal_axes(embeddings)
        coordinates = axes.coordinates(embeddings)
        graphs.axes.append(axes)
        graphs.spaces.append(EmbeddingSpace.of(coordinates, axes.variances, options.neighbours, options.knn))
    return graphs


def _merge_copies(graphs: _Graphs, options: Options) -> tuple[Tensor, _Graphs]:
    """Each row's node, and the graphs of the nodes. Unless near copies abound, each row is its own node."""
    evidence = graphs.evidence
    count, classes = evidence.logits.shape
    own_nodes = torch.arange(count, device=evidence.logits.device)
    if copies.share_of_copies(graphs.spaces[0]) <= _MANY_COPIES:
        return own_nodes, graphs

    nodes = copies.groups_of_copies(graphs.spaces[0], classes)
    # A node takes the label of any of its rows, and a class wins over "none of the classes".
    labelled = evidence.labels != NO_LABEL
    labels = torch.full_like(nodes.bincount(), NO_LABEL)
    labels.scatter_reduce_(0, nodes[labelled], evidence.labels[labelled], "amax", include_self=False)
    means = evidence.map(lambda part: copies.group_means(part, nodes) if part.ndim == 2 else labels)
    merged = _build_graphs(means, options)

    # In embeddings with few degrees of freedom all images are close, and merging leaves them so.
    if copies.share_of_copies(merged.spaces[0]) >= _MANY_COPIES / 2:
        return own_nodes, graphs
    return nodes, merged


def _label(graphs: _Graphs, true_labels: Tensor, prior: Tensor | None) -> tuple[LabellingInputs, Labelling]:
    """Run the labelling network, which is shown only `true_labels`."""
    original = graphs.evidence.logits
    order = exchanged_columns(original, true_labels)
    logits = original if order is None else original[:, order]
    guide_logits = trusted_guide_logits(graphs.evidence._replace(logits=logits, labels=true_labels))

    inputs = labelling_inputs(graphs.spaces, logits, guide_logits, true_labels, prior)
    labelling = load_networks(logits.device).propagation(inputs)
    if order is not None:  # the head starts from the original columns, and must be free to exchange them
        inputs = inputs._replace(logits=standardised(original))
        labelling = labelling._replace(penalty=later_images.weak_penalty(original, 0.5))

    has_class = (graphs.evidence.labels != NONE_OF_THE_CLASSES)[:, None]
    return inputs, labelling._replace(
        known=labelling.known * has_class, targets=labelling.targets * has_class
    )
