"""Targets as the core sees them, for benchmarks that take seconds.

`stored` reads SOURCE-TARGET.safetensors files, which hold a whole task. `encoded` builds tasks from the
ENCODER-DOMAIN.safetensors files of `benchmarks.embeddings`, with a linear head fitted on the source domain.
"""

from functools import cache
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from audoformer.core.head import fit_head

DOMAINS = {
    "office31": ("webcam", "dslr", "amazon"),
    "pacs": ("photo", "art_painting", "sketch"),
    "digits": ("printed", "handwritten"),
}
STORED = {"photo-sketch": "pacs", "webcam-amazon": "office31", "aerial-near-far": "aerial"}
SMOOTHING = 0.1


class Task(NamedTuple):
    name: str
    dataset: str
    embeddings: Tensor
    logits: Tensor
    labels: Tensor
    """For scoring. -1 is an image of none of the head's classes."""
    guide_embeddings: Tensor | None = None
    guide_logits: Tensor | None = None

    def rows(self, chosen):
        """Some of the images, by a mask, indices or a slice."""
        return Task(*(part[chosen] if isinstance(part, Tensor) else part for part in self))

    def only_classes(self, known):
        """The other classes are cut from both heads, and their images become strangers."""
        known = torch.as_tensor(known)
        position = torch.full((self.logits.shape[1],), -1).index_copy(0, known, torch.arange(len(known)))
        return self._replace(
            logits=self.logits[:, known],
            labels=position[self.labels],
            guide_logits=None if self.guide_logits is None else self.guide_logits[:, known],
        )

    @property
    def guide(self):
        """Keywords for `Adapter.fit`."""
        return {"guide_embeddings": self.guide_embeddings, "guide_logits": self.guide_logits}


def stored(folder):
    """The tasks of `STORED` that are in `folder`."""
    files = {name: Path(folder, f"{name}.safetensors") for name in STORED}
    return [Task(name, STORED[name], **_read(file)) for name, file in files.items() if file.exists()]


def encoded(folder, encoders=("dinov2", "resnet18", "vit"), datasets=tuple(DOMAINS), guide="siglip"):
    """Every source-to-target task that the files in `folder` allow, with the guide where it has a file."""
    return [
        transfer(folder, encoder, source, target, guide=guide)
        for encoder in encoders
        for dataset in datasets
        for source, target in permutations(DOMAINS[dataset], 2)
        if all(_file(folder, encoder, domain).exists() for domain in (source, target))
    ]


def transfer(folder, encoder, source, target, known=None, guide="siglip"):
    """One task. With `known`, a tuple of classes, the head never meets the others, which are strangers."""
    domain = _read(_file(folder, encoder, target))
    second = _read(file) if (file := _file(folder, guide, target)).exists() else {}
    embeddings, labels = domain["embeddings"], domain["labels"]
    dataset = next(name for name, domains in DOMAINS.items() if target in domains)
    blank = torch.zeros(len(labels), int(labels.max()) + 1)
    # An encoder's logits may be for other classes, as ImageNet's are.
    named = "logits" in second and second["logits"].shape == blank.shape
    task = Task(
        f"{encoder}:{source}-{target}",
        dataset,
        embeddings,
        blank,
        labels,
        second.get("embeddings"),
        second["logits"] if named else None,
    )
    task = task if known is None else task.only_classes(known)
    return task._replace(logits=_head(_file(folder, encoder, source), known).apply(embeddings, task.logits))


@cache
def _head(file, known):
    domain = _read(file)
    targets = F.one_hot(domain["labels"]).float()
    targets = targets if known is None else targets[:, known]
    rows = targets.any(dim=1)
    targets = targets[rows] * (1 - SMOOTHING) + SMOOTHING / targets.shape[1]
    return fit_head(domain["embeddings"][rows], torch.zeros_like(targets), targets)


def _file(folder, encoder, domain):
    return Path(folder, f"{encoder}-{domain}.safetensors")


@cache
def _read(file):
    return {key: part.float() if part.is_floating_point() else part for key, part in load_file(file).items()}
