"""Reads the suite's tasks, and cuts each into eight targets that are skewed, partial or small, as users' are.

A task is a file DATASET.SOURCE-TARGET.MODEL.safetensors, as `benchmarks.suite.build` writes it.
"""

import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

NO_CLASS = -1
_LEAST_LOSS = 2  # in points, and in images


class Target(NamedTuple):
    """Images as a model and its guide see them, with their true classes."""

    embeddings: Tensor
    logits: Tensor
    labels: Tensor
    guide_embeddings: Tensor
    guide_logits: Tensor

    def rows(self, chosen):
        return Target._make(part[chosen] for part in self)

    def with_classes(self, kept):
        """Both heads lose the other classes, whose images become `NO_CLASS`."""
        new_label = torch.full((self.logits.shape[1],), NO_CLASS)
        new_label[kept] = torch.arange(len(kept))
        return self._replace(
            logits=self.logits[:, kept],
            guide_logits=self.guide_logits[:, kept],
            labels=new_label[self.labels],
        )


class Cut(NamedTuple):
    seen: Target
    """The images to adapt on."""
    domain: Target
    """All the images that the adapted model may meet later."""


class TaskName(NamedTuple):
    dataset: str
    source: str
    target: str
    model: str

    @classmethod
    def parse(cls, text):
        dataset, domains, model = text.split(".")
        source, target = domains.split("-")
        return cls(dataset, source, target, model)

    def __str__(self):
        return f"{self.dataset}.{self.source}-{self.target}.{self.model}"

    @property
    def guide(self):
        """The task that holds SigLIP's zero-shot outputs for the same images."""
        return self._replace(source="names", model="siglip")


def read_tasks(folder):
    """Each task's name and whole target. A SigLIP task is its own guide."""
    files = sorted(Path(folder).glob("*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no task files. benchmarks.suite.build makes them.")
    for file in files:
        name = TaskName.parse(file.stem)
        embeddings, logits, labels = _read_outputs(file)
        guide_embeddings, guide_logits, guide_labels = _read_outputs(file.with_stem(str(name.guide)))
        if not torch.equal(labels, guide_labels):
            raise ValueError(f"{file} and its guide {name.guide} hold different images. Build both again.")
        yield name, Target(embeddings, logits, labels, guide_embeddings, guide_logits)


def _read_outputs(file):
    stored = load_file(file)
    embeddings = stored["embeddings"].float()
    logits = embeddings @ stored["weight"].float().T + stored["bias"].float()
    return embeddings, logits, stored["labels"].long()


def cuts(whole, seed):
    """The eight cuts of a target, by name. `seed` is text, and sets the order in which classes are taken."""
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    present = whole.labels.unique()
    classes = present[torch.randperm(len(present), generator=generator)]
    largest = int(whole.labels.bincount().max())

    tail = [max(1, round(largest * 20 ** (-rank / (len(classes) - 1)))) for rank in range(len(classes))]
    half = [largest] * max(2, len(classes) // 2)
    most_classes = whole.with_classes(classes[: round(0.75 * len(classes))].sort().values)
    pair = whole.with_classes(classes[-2:].sort().values)
    majority = int((pair.labels == 0).sum())
    return {
        "whole": Cut(whole, whole),
        "long tail": Cut(_first_images(whole, classes, tail), whole),
        "half the classes": Cut(_first_images(whole, classes, half), whole),
        "one class": Cut(_first_images(whole, classes, [largest]), whole),
        "three a class": Cut(_first_images(whole, classes, [3] * len(classes)), whole),
        "some unknown": Cut(most_classes, most_classes),
        "two-class head": Cut(pair.rows(pair.labels != NO_CLASS), pair),
        "two-class head, 9 to 1": Cut(_first_images(pair, [0, 1], [majority, max(1, majority // 9)]), pair),
    }


def _first_images(target, classes, counts):
    """The first `counts[i]` images of `classes[i]`. Classes beyond the counts are left out."""
    chosen = torch.zeros(len(target.labels), dtype=torch.bool)
    for label, count in zip(classes, counts, strict=False):
        chosen[(target.labels == label).nonzero()[:count, 0]] = True
    return target.rows(chosen)


def accuracy(scores, labels):
    """The percent of the images with a class whose top score is at that class."""
    has_class = labels != NO_CLASS
    return 100 * float((scores.argmax(dim=1) == labels)[has_class].double().mean())


def is_loss(gain, images, domain_gain):
    """A loss is over two points on the domain, or over two points and two images on the adapted ones."""
    lost_images = round(-gain * images / 100)
    return (gain < -_LEAST_LOSS - 1e-3 and lost_images > _LEAST_LOSS) or domain_gain < -_LEAST_LOSS - 1e-3
