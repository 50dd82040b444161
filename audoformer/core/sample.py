"""The images that are labelled together, against whose labels any model can then be judged."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core import copies, later_images
from audoformer.core.evidence import Evidence
from audoformer.core.features import LabellingInputs, labelling_inputs, one_hot, standardised
from audoformer.core.judge import effective_classes
from audoformer.core.memory import Memory
from audoformer.core.names import exchanged_columns, trusted_guide_logits
from audoformer.core.propagation import Labelling
from audoformer.core.space import Axes, EmbeddingSpace, principal_axes
from audoformer.core.verdict import Verdict, verdict_on
from audoformer.core.weights import load_networks

_ROWS_A_CLASS, _FEWEST_ROWS, _MOST_ROWS = 128, 3000, 65_536
_CROWDED = 0.7  # below it, an image still has enough neighbours that are not its copies
_FEW_IMAGES, _FEW_CLASSES = 3, 0.1


class Options(NamedTuple):
    prior: Tensor | None
    """The class prior, if it was stated."""
    unknown: bool
    seed: int
    neighbours: int
    knn: str


@dataclass
class Sample:
    """The rows that are labelled together, as the nodes of a graph."""

    rows: Tensor
    nodes: Tensor
    """Each of those rows' node."""
    evidence: Evidence
    """Of the nodes."""
    axes: list[Axes]
    inputs: LabellingInputs
    labelling: Labelling

    def of_nodes(self, values: Tensor) -> Tensor:
        """Each node's mean of `values`, which are for all the rows."""
        return copies.group_means(values[self.rows], self.nodes)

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
        """How often a head on the original embeddings, fitted without a row, agrees with `logits`."""
        space, original = self.inputs.spaces[0], self.inputs.logits
        labels = self.of_nodes(logits).argmax(dim=1)
        inputs = space, original, one_hot(labels, logits.shape[1]), later_images.weak_penalty(original, 1.0)
        folds = later_images.folds_of(self.evidence.embeddings, 0)
        heads = [later_images.fit_head_without(fold, *inputs) for fold in folds]
        predicted = later_images.cross_fitted(folds, heads, space, original).argmax(dim=1)
        return 100 * float((predicted == labels[torch.cat(folds)]).float().mean())

    @property
    def shows_every_class(self) -> bool:
        """Whether each class that the user still wants is the label of a few different images."""
        counts = self.labelling.probs.argmax(dim=1).bincount(minlength=len(self.inputs.prior))
        return float((counts < _FEW_IMAGES)[self.inputs.prior > 0].float().mean()) < _FEW_CLASSES


def labelled_sample(memory: Memory, options: Options) -> Sample:
    def with_graphs(nodes: Evidence) -> tuple[list[Axes], list[EmbeddingSpace]]:
        axes = [principal_axes(embeddings) for embeddings in nodes.spaces]
        return axes, [
            EmbeddingSpace.of(own.coordinates(embeddings), own.variances, options.neighbours, options.knn)
            for own, embeddings in zip(axes, nodes.spaces, strict=True)
        ]

    classes = memory.evidence.logits.shape[1]
    rows = memory.lowest(min(max(_ROWS_A_CLASS * classes, _FEWEST_ROWS), _MOST_ROWS))
    nodes, groups = memory.evidence.rows(rows), torch.arange(len(rows), device=rows.device)
    axes, spaces = with_graphs(nodes)
    if copies.share_of_copies(spaces[0]) > _CROWDED:
        found = copies.groups_of_copies(spaces[0], classes)
        labels = torch.full_like(found.bincount(), -1).scatter_reduce(0, found, nodes.labels, "amax")
        merged = nodes.map(lambda part: copies.group_means(part, found) if part.ndim == 2 else labels)
        graphs = with_graphs(merged)
        # In embeddings with few degrees of freedom all is close, and merging leaves it so.
        if copies.share_of_copies(graphs[1][0]) < _CROWDED / 2:
            nodes, groups, (axes, spaces) = merged, found, graphs
    order = exchanged_columns(nodes.logits, nodes.labels)
    renamed = nodes if order is None else nodes._replace(logits=nodes.logits[:, order])
    inputs = labelling_inputs(
        spaces, renamed.logits, trusted_guide_logits(renamed), nodes.labels, options.prior
    )
    labelling = load_networks(rows.device).propagation(inputs)
    if order is not None:  # the head has to make that exchange itself
        inputs = inputs._replace(logits=standardised(nodes.logits))
        labelling = labelling._replace(penalty=later_images.weak_penalty(nodes.logits, 0.5))
    return Sample(rows, groups, nodes, axes, inputs, labelling)
