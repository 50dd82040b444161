"""Labelled targets to draw episodes from: the suite's, new heads on stored embeddings, and synthetic ones."""

import math
import random
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from benchmarks.suite.cuts import Target, read_tasks

SYNTHETIC = "synthetic"


class EncodedDomain(NamedTuple):
    """One domain's images, embedded by several frozen encoders."""

    name: str
    labels: Tensor
    embeddings: dict[str, Tensor]


class TargetPool:
    """Draws random targets of a data set. `encoded` maps DATASET.DOMAIN.LOOK to a file of `encode`."""

    def __init__(self, task_folder, encoded):
        self._tasks = dict(read_tasks(task_folder))
        self._domains = defaultdict(list)
        frozen = {}
        for name, target in self._tasks.items():
            domain = frozen.setdefault(
                (name.dataset, name.target), EncodedDomain(name.target, target.labels, {})
            )
            # A fine-tuned ResNet differs from source to source, so its embeddings cannot take a new head.
            if name.model != "resnet18":
                domain.embeddings[f"suite-{name.model}"] = target.embeddings
        for (dataset, _), domain in frozen.items():
            self._domains[dataset].append(domain)
        for key, file in encoded.items():
            dataset, domain_name, _ = key.split(".")
            embeddings = load_file(file)
            labels = embeddings.pop("labels")
            self._domains[dataset].append(EncodedDomain(domain_name, labels, embeddings))

    @property
    def datasets(self):
        return [*self._domains, SYNTHETIC]

    def draw(self, dataset):
        if dataset == SYNTHETIC:
            return synthetic_target()
        names = [name for name in self._tasks if name.dataset == dataset]
        domains = self._domains[dataset]
        # With few domains, new heads give little variety.
        share_of_suite_tasks = 0.45 if len(domains) > 2 else 0.75
        if names and random.random() < share_of_suite_tasks:
            return self._suite_task(random.choice(names))
        return _with_new_heads(domains)

    def _suite_task(self, name):
        """A SigLIP task gets another model of the same images as its guide."""
        guided_by_it = [other for other in self._tasks if other.guide == name and other != name]
        if not guided_by_it:
            return self._tasks[name]
        guide = self._tasks[random.choice(guided_by_it)]
        return self._tasks[name]._replace(guide_embeddings=guide.embeddings, guide_logits=guide.logits)


def _with_new_heads(domains):
    """A model and a guide that are probes on two encoders, trained on one domain and applied to another."""
    target = random.choice(domains)
    source = random.choice(
        [domain for domain in domains if domain.embeddings.keys() == target.embeddings.keys()]
    )
    source_rows = torch.randperm(len(source.labels))
    target_rows = torch.arange(len(target.labels))
    if source.name == target.name:  # the same images, perhaps in another look, so they are split
        source_rows, target_rows = source_rows.tensor_split([len(source_rows) // 3])
    classes = int(max(source.labels.max(), target.labels.max())) + 1
    source_rows = source_rows[: max(4 * classes, random.choice([60, 400, 400]))]

    def outputs(encoder):
        head = _random_probe(
            source.embeddings[encoder][source_rows].float(), source.labels[source_rows], classes
        )
        embeddings = target.embeddings[encoder][target_rows].float()
        return embeddings, head(embeddings)

    chances = {encoder: 1 if "middle" in encoder else 3 for encoder in target.embeddings}
    model = draw_weighted(chances)
    del chances[model]
    guide = draw_weighted(chances) if chances else model
    return Target(*outputs(model), target.labels[target_rows], *outputs(guide))


def _random_probe(embeddings, labels, classes):
    """A linear classifier as someone might train it, from near the class means to near convergence."""
    mean = embeddings.mean(dim=0)
    centred = embeddings - mean
    standardises_columns = random.random() < 0.3
    scale = centred.std(dim=0) + 0.1 * centred.std() if standardises_columns else centred.std()
    scale = scale * math.sqrt(embeddings.shape[1])
    rows = centred / scale

    # Gradient descent with momentum, on one weight for each row, since there are fewer rows than columns.
    intercept = 0.05
    kernel = rows @ rows.T + intercept
    targets = F.one_hot(labels, classes).float()
    rate = 2 / torch.linalg.matrix_norm(kernel)
    dual = velocity = torch.zeros_like(targets)
    for _ in range(random.choice([3, 20, 60, 60, 120])):
        velocity = 0.93 * velocity + rate * (targets - (kernel @ dual).softmax(dim=1))
        dual = dual + velocity
    weight = rows.T @ dual
    bias = intercept * dual.sum(dim=0)
    return lambda others: (others - mean) / scale @ weight + bias


def with_backgrounds(target):
    """Mix a second image into each, which stands for a site, a texture or a camera's style.

    Images then have neighbours that share only this background. The embeddings may follow it far more than
    the logits do.
    """
    count = len(target.labels)
    scenes = torch.randperm(count)[: random.choice([4, 12, 40, count])]
    backgrounds = scenes[torch.randint(len(scenes), (count,))]
    if random.random() < 0.3:  # each class is often seen at the same three sites
        usual = scenes[(3 * target.labels + torch.randint(3, (count,))) % len(scenes)]
        backgrounds = usual.where(torch.rand(count) < random.uniform(0.3, 0.8), backgrounds)
    in_embeddings = _log_uniform(0.6, 2.5)
    in_logits = random.uniform(0.1, 1.0)

    def mixed(embeddings, logits):
        background = in_embeddings * _log_uniform(0.7, 1.4) * embeddings[backgrounds]
        bias = in_logits * (logits[backgrounds] - logits.mean(dim=0))
        return torch.cat([embeddings, background], dim=1), logits + bias

    model = mixed(target.embeddings, target.logits)
    guide = mixed(target.guide_embeddings, target.guide_logits)
    return Target(*model, target.labels, *guide)


def synthetic_target(ease=1.0, most_classes=60):
    """Classes that are Gaussian mixtures, with styles that say nothing of the class, and a shifted head."""
    classes = round(_log_uniform(2.5, most_classes))
    count = min(round(classes * _log_uniform(10, 200)), 1200)
    labels = torch.arange(count) % classes
    modes = random.choice([1, 1, 2, 4])
    mode = torch.randint(modes, (count,))

    def outputs(ease):
        width = round(_log_uniform(6, 96))
        means = torch.randn(classes, width)
        mode_offsets = random.random() * torch.randn(classes, modes, width)
        noise = _log_uniform(0.04, 0.4) * width**0.5 / ease
        content = means[labels] + mode_offsets[labels, mode] + noise * torch.randn(count, width)
        style = noise * _log_uniform(0.3, 3) * torch.randn(count, random.choice([1, 4, 16]))

        weight = means + _log_uniform(0.03, 0.5) * width**0.5 / ease * torch.randn(classes, width)
        style_weight = random.random() * torch.randn(style.shape[1], classes)
        bias = -random.random() * means.square().sum(dim=1) / 2
        shift = _log_uniform(0.1, 3) * torch.randn(width)
        logits = (content + shift) @ weight.T + style @ style_weight + bias

        embeddings = F.pad(torch.cat([content, style], dim=1), (0, random.choice([0, 32, 200])))
        return embeddings + noise * _log_uniform(0.02, 0.7) * torch.randn_like(embeddings), logits

    return Target(*outputs(ease), labels, *outputs(1.5 * ease))


def draw_weighted(chances):
    """One key of a dict, drawn in proportion to its value."""
    return random.choices(list(chances), list(chances.values()))[0]


def _log_uniform(low, high):
    return math.exp(random.uniform(math.log(low), math.log(high)))
