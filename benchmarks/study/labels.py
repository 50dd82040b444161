"""Ways to make a second view, and the split into easy and hard images, improve the default's labels.

    python -m benchmarks.study.labels DATA WORK

It reads the banks that the row "ADM and MMD" of `benchmarks.study.default` left in WORK, and DATA/embeddings
for the guide. A rule is scored by the head that is fitted to its labels. It writes
results/study-labels.jsonl anew.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from audoformer import Adapter
from audoformer.core.centroids import assign_to_centroids
from audoformer.core.evidence import Evidence
from audoformer.core.graph import on_principal_axes
from audoformer.core.head import fit_head
from audoformer.core.labelling import NEIGHBOURS, Labeller
from audoformer.core.propagation import centroid_cosines
from audoformer.settings import Settings, resolve
from audoformer_kernels import knn_vote
from benchmarks import tasks
from benchmarks.study import cells, default
from benchmarks.study.cells import accuracy, percent

MIDDLE_BLOCK = 6


def middle_layer(data, work, task):
    """The mean of the patches after a block that the source stage leaves as it was."""
    file = work / f"middle-{task.split('-')[-1]}.safetensors"
    if not file.exists():
        _, target, chosen = default.domains(data, work, task)
        settings, means = resolve(chosen | {"adm": False}), []
        model = cells.untrained(settings, target)
        model.backbone.vit.blocks[MIDDLE_BLOCK].norm1.register_forward_pre_hook(
            lambda _, given: means.append(F.layer_norm(given[0], given[0].shape[-1:])[:, 1:].mean(dim=1))
        )
        cells.outputs_of(model, settings, cells.images_in(target, model.preprocessing))
        save_file({"middle": torch.cat(means).cpu()}, file)
    return load_file(file)["middle"]


class Target:
    def __init__(self, embeddings, logits, truth, neighbours=NEIGHBOURS):
        self.evidence, self.truth, self.neighbours = Evidence(embeddings, logits), truth, neighbours
        self.first = self.labelled()

    def labelled(self, **views):
        return Labeller("auto", self.neighbours, "torch")(self.evidence, **views)

    def scored(self, head):
        return accuracy(head.apply(self.evidence.embeddings, self.evidence.logits), self.truth)

    def with_view(self, **views):
        return {"accuracy": self.scored(self.labelled(**views).head)}

    def with_split(self, second_opinion):
        """Easy where `second_opinion` agrees with the default's label. Three ways to treat the rest."""
        embeddings, logits = self.evidence.embeddings, self.evidence.logits
        labels, targets = self.first.labels, self.first.targets
        easy, points = second_opinion == labels, on_principal_axes(embeddings).points
        votes = knn_vote(
            points,
            points,
            labels.where(easy, -1),
            logits.shape[1],
            k=NEIGHBOURS,
            temperature=Settings.temperature,
        )
        voted = targets.where(easy[:, None], F.one_hot(votes, logits.shape[1]).float())
        fitted, right = partial(fit_head, embeddings, logits), labels == self.truth
        return {
            "easy_share": percent(easy),
            "easy_purity": percent(right[easy]),
            "hard_unvoted": percent(right[~easy]),
            "hard_voted": percent((votes == self.truth)[~easy]),
            "accuracy": self.scored(fitted(voted)),
            "vote and own label": self.scored(fitted(voted.lerp(targets, 0.5))),
            "easy alone": self.scored(fitted(targets, None, easy.float())),
        }


def rules(banks, middle, neighbours):
    embeddings, logits, aux_logits = banks["embeddings"], banks["logits"], banks["aux_logits"]
    target = Target(embeddings, logits, banks["labels"], neighbours)
    yield "source only", {"accuracy": accuracy(logits, target.truth)}
    yield "ADM alone", {"accuracy": accuracy(aux_logits, target.truth)}
    yield "default", target.with_view()
    yield "z_a averaged with z", target.with_view(logits=(logits + aux_logits) / 2)
    yield "f_a in the graph", target.with_view(spaces=[embeddings, banks["aux_features"]])
    yield "middle layer in the graph", target.with_view(spaces=[embeddings, middle])
    for name, features, scores in (("ADM", "aux_features", aux_logits), ("f", "features", logits)):
        yield (
            f"split by {name}",
            target.with_split(assign_to_centroids(F.normalize(banks[features]), scores)[0]),
        )
    cosines = centroid_cosines(on_principal_axes(middle).whitened, target.first.probs)
    yield "split by middle layer", target.with_split(cosines.argmax(dim=1))


def guided_rules(task):
    target = Target(task.embeddings, task.logits, task.labels)
    yield "default", target.with_view()
    yield "split by guide", target.with_split(task.guide_logits.argmax(dim=1))
    probs = (
        Adapter().fit(task.embeddings, task.logits, **task.guide).predict_proba(task.embeddings, task.logits)
    )
    yield "--guide", {"accuracy": accuracy(probs, task.labels)}


def main(data, work):
    results = cells.Results("labels")
    results.file.unlink(missing_ok=True)
    for task in default.TASKS:
        neighbours = default.domains(data, work, task)[2].get("neighbours", NEIGHBOURS)
        for file in sorted(work.glob(f"banks-{task}-*.safetensors")):
            for row, figures in rules(load_file(file), middle_layer(data, work, task), neighbours):
                results.add({"task": task, "seed": int(file.stem.split("-")[-1]), "row": row, **figures})
    for task in tasks.stored(data / "embeddings"):
        for row, figures in guided_rules(task):
            results.add({"task": task.name, "seed": 0, "row": row, **figures})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
