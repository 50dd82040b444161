"""Random targets as users' are: skewed, partial, small or open, and with any evidence."""

import random
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.features import LabellingInputs, labelling_inputs, logit_scale
from audoformer.core.space import NEIGHBOURS, EmbeddingSpace, principal_axes
from audoformer.core.suggestions import facility_location
from benchmarks.suite.tasks import Model, Task, Tasks, synthetic, with_backgrounds

FREQUENCY = {"office": 3, "pacs": 3, "synthetic": 3, "imagenet": 1.3, "shapes": 1.3}
"""Of a data set's episodes; the others have 2."""


class Episode(NamedTuple):
    dataset: str
    inputs: LabellingInputs
    truth: Tensor
    """-1 for an image of no class."""
    domain: tuple[Tensor, Tensor, Tensor]
    """The coordinates, logits and classes of a sample of the whole domain, which the model meets later."""
    misstated: bool
    """Whether equal shares were stated of a skewed target."""


def narrowed(task):
    """Some of the classes, perhaps merged into broader ones. The others' images get the label -1."""
    present, draw = task.labels.unique(), random.random()
    most = len(present) if random.random() < 0.4 else min(len(present), 40)
    count = most if draw < 0.5 else 2 if draw < 0.68 else random.randint(2, min(most, 24))
    is_open = random.random() < 0.25 and len(present) > 2
    if is_open:
        count = max(2, min(count, round(len(present) * random.uniform(0.6, 0.85)), len(present) - 1))
    width = (
        random.randint(2, 3) if not is_open and 3 * count <= len(present) and random.random() < 0.25 else 1
    )
    order = present[torch.randperm(len(present))]
    groups = order[: count * width].view(count, width)
    position = torch.full((task.model.logits.shape[1],), -1)
    position[groups] = torch.arange(count)[:, None]
    others = order[count * width :][: max(1, round(count * random.uniform(0.1, 0.6))) * is_open]
    rows = (position[task.labels] >= 0) | torch.isin(task.labels, others)
    models = (Model(part.embeddings[rows], part.logits[rows][:, groups].amax(dim=2)) for part in task[:2])
    return Task(*models, position[task.labels[rows]])


def drawn_shares(classes):
    draw, rank = random.random(), torch.randperm(classes)
    if draw < 0.42:
        return torch.ones(classes)
    if draw < 0.5:
        return 0.4 + 0.6 * torch.rand(classes)
    if draw < 0.72:
        return random.choice([4, 10, 20, 50]) ** -(rank / (classes - 1))
    return (rank < (random.randint(1, classes - 1) if draw < 0.9 else 1)).float()


def drawn_guide(guide, rows):
    """Its embeddings and logits. Some know no names, some the wrong ones, and some are noise."""
    embeddings, logits, draw = guide.embeddings[rows], guide.logits[rows], random.random()
    if draw < 0.18:
        return embeddings, None
    if draw < 0.24:
        return embeddings, logits.roll(random.randint(1, logits.shape[1] - 1), dims=1)
    if draw < 0.28:
        return torch.randn(len(rows), 64), random.choice([None, torch.randn_like(logits)])
    return logits if draw < 0.32 else embeddings, logits


def suggested_labels(space, truth, count):
    """On the images that `Adapter.suggest` would choose, which are no random sample."""
    rows = torch.tensor(facility_location(space.points @ space.points[:512].T, 0.0 * truth, count))
    return torch.full_like(truth, -1).index_copy(0, rows, truth[rows])


def described(dataset, seen, given, domain, guide=None, stated=None, misstated=False, suggested=False):
    """`seen` and `domain` are each embeddings, logits and true classes. `guide` is for the rows of `seen`."""
    embeddings, logits, truth = seen
    if ((truth >= 0) & (given < 0)).sum() < 4:
        return None

    def space(rows):
        axes = principal_axes(rows)
        return axes, EmbeddingSpace.of(axes.coordinates(rows), axes.variances, NEIGHBOURS, "torch")

    axes, own = space(embeddings)
    if suggested and (given >= 0).any():
        given = suggested_labels(own, truth, int((given >= 0).sum()))
    spaces, guide_logits = ([own, space(guide[0])[1]], guide[1]) if guide else ([own], None)
    later = (domain[2] >= 0).nonzero()[:, 0]
    later = later[torch.randperm(len(later))[:256]]
    domain = axes.coordinates(domain[0][later]), domain[1][later] / logit_scale(logits), domain[2][later]
    return Episode(
        dataset, labelling_inputs(spaces, logits, guide_logits, given, stated), truth, domain, misstated
    )


def first_labels(truth, count):
    return truth.where(torch.arange(len(truth)) < min(count, len(truth) // 3), -1)


def at_random(dataset, task):
    model, guide, labels = narrowed(task)
    classes = model.logits.shape[1]
    logits = model.logits - model.logits.mean(dim=1, keepdim=True)
    if random.random() < 0.15:
        logits = logits + 0.7 * random.random() * logits.std() * torch.randn(classes)
    given_count, shares = random.choice([0] * 14 + [5, 12, 30, 30, 30, 30, 100]), drawn_shares(classes)
    chances = F.pad(shares, (0, 1), value=float(shares.mean()))[labels]
    rows = (torch.rand(len(labels)) < chances).nonzero()[:, 0]
    sizes = [1200, 700, 500, 500, 300, 150] + [3 * classes, 40] * (given_count < 30)
    rows = rows[torch.randperm(len(rows))[: random.choice(sizes)]]
    truth, later, stated, misstated = labels[rows], labels, None, False
    if (draw := random.random()) < 0.08:
        counts = truth[truth >= 0].bincount(minlength=classes)
        stated = F.normalize((counts + 1) * (shares > 0) * (0.1 * torch.randn(classes)).exp(), p=1, dim=0)
        later = labels.where(torch.rand(len(labels)) < chances / shares.max(), -1).index_copy(0, rows, truth)
    elif draw < 0.1:
        stated, misstated = torch.full((classes,), 1 / classes), bool(shares.min() < 0.4)
    seen, guide = (
        (model.embeddings[rows], logits[rows], truth),
        random.random() < 0.36 and drawn_guide(guide, rows),
    )
    domain = model.embeddings, logits, later
    return described(dataset, seen, first_labels(truth, given_count), domain, guide, stated, misstated)


def collapsed(dataset, task):
    """A shift so strong that one class takes most of the predictions."""
    task = synthetic(ease=random.choice([1, 3, 10]), most_classes=8) if dataset == "synthetic" else task
    model, guide, labels = narrowed(task)
    logits = model.logits - model.logits.mean(dim=1, keepdim=True)
    logits = logits - logits.mean(dim=0)
    logits[:, 0] += random.uniform(1.5, 5) * logits.std()
    shares = drawn_shares(logits.shape[1]) if random.random() < 0.4 else torch.ones(logits.shape[1])
    rows = (torch.rand(len(labels)) < F.pad(shares, (0, 1))[labels]).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))[: random.choice([40, 100, 300])]]
    logits = logits - logits.mean(dim=1, keepdim=True)
    guide = random.random() < 0.2 and drawn_guide(guide, rows)
    given = first_labels(labels[rows], random.choice([0, 0, 0, 0, 10]))
    return described(
        dataset,
        (model.embeddings[rows], logits[rows], labels[rows]),
        given,
        (model.embeddings, logits, labels),
        guide,
    )


def with_wrong_names(dataset, task):
    """A guide whose names say nothing or mislead, or true labels for a model that has exchanged classes."""
    model, guide, labels = narrowed(task)
    (count, classes), draw = model.logits.shape, random.random()
    shares = drawn_shares(classes) if random.random() < 0.5 else torch.ones(classes)
    rows = (torch.rand(count) < F.pad(shares, (0, 1), value=float(shares.mean()))[labels]).nonzero()[:, 0]
    rows, order = rows[torch.randperm(len(rows))[: random.choice([600, 300, 150])]], torch.arange(classes)
    if draw < 0.35:
        moved = torch.randperm(classes)[: random.choice([2, 2, 3, classes])]
        order[moved] = moved.roll(1)
    logits = (model.logits - model.logits.mean(dim=1, keepdim=True))[:, order]
    arbitrary = guide.embeddings[rows] @ torch.randn(guide.embeddings.shape[1], classes)
    names = (
        [None, None, arbitrary, guide.logits[rows].roll(1, dims=1)] if draw >= 0.35 else [guide.logits[rows]]
    )
    guide = (draw < 0.08 or draw >= 0.35) and (guide.embeddings[rows], random.choice(names))
    given = first_labels(labels[rows], random.choice([10, 15, 30, 30]) * (draw < 0.42))
    seen = model.embeddings[rows], logits[rows], labels[rows]
    return described(dataset, seen, given, (model.embeddings, logits, labels), guide)


def drawn_cut(task, suite, most_images, frequencies):
    """One of the suite's own cuts, and its domain as `described` takes it. None under three classes."""
    rows = torch.randperm(len(task.labels))[:most_images]
    whole = suite.Target(*task.model, task.labels, *task.guide).rows(rows)
    if len(whole.labels.unique()) < 3:
        return None
    ((_, seen, domain),) = random.choices(list(suite.cuts(str(random.random()), whole)), frequencies)
    return seen, (domain.embeddings, domain.logits - domain.logits.mean(dim=1, keepdim=True), domain.labels)


def as_the_suite_cuts(dataset, task, suite):
    """These keep the whole head while most classes are absent, which `at_random` seldom does."""
    if not (cut := drawn_cut(task, suite, 900, [1, 1, 2.5, 1.5, 0.5, 1.2, 0.7, 1.5])):
        return None
    (seen, domain), draw = cut, random.random()
    guide = draw < 0.3 and (seen.guide_embeddings, seen.guide_logits)
    given = first_labels(seen.labels, 30 * (draw > 0.68 and len(seen.labels) >= 60))
    return described(dataset, seen[:3], given, domain, guide)


def misleading(dataset, task, suite):
    """Neighbours that share a background, labels that were suggested, and a handful of images."""
    backgrounds = random.random() < 0.35
    task = with_backgrounds(task) if backgrounds else task
    if not (cut := drawn_cut(task, suite, 800, [3, 1.2, 2.5, 0.8, 0.3, 1.5, 0.5, 0.8])):
        return None
    seen, domain = cut
    count = random.choice([0] * (6 if backgrounds else 2) + [12, 30, 30, 30, 60])
    if not count and not backgrounds and random.random() < 0.4:
        seen = seen.rows(slice(random.randint(5, 30)))
    guide = random.random() < (0.15 if count else 0.4) and (seen.guide_embeddings, seen.guide_logits)
    given = first_labels(seen.labels, count)
    return described(dataset, seen[:3], given, domain, guide, suggested=random.random() < 0.55)


def converted(episode, dtype):
    """Episodes wait in half precision."""

    def convert(*parts):
        return [part.to(dtype) if part.is_floating_point() else part for part in parts]

    spaces = [
        EmbeddingSpace(*convert(space.coordinates), space.variances, space.neighbours, space.similarities)
        for space in episode.inputs.spaces
    ]
    inputs = episode.inputs._replace(spaces=spaces, features=episode.inputs.features.to(dtype))
    return episode._replace(inputs=inputs, domain=tuple(convert(*episode.domain)))


def load(work, *names):
    with torch.serialization.safe_globals([Episode, LabellingInputs, EmbeddingSpace]):
        return [one for name in names for one in torch.load(Path(work, f"episodes-{name}.pt"), mmap=True)]


def write(folder, work, name, count):
    random.seed(name)
    torch.manual_seed(random.getrandbits(32))
    tasks, found = Tasks(Path(folder, "tasks"), Path(work, "encoded")), []
    suite = SimpleNamespace(**runpy.run_path(str(Path(folder, "score.py"))))
    cut = {
        "cuts": partial(as_the_suite_cuts, suite=suite),
        "misleading": partial(misleading, suite=suite),
        "names": with_wrong_names,
        "collapsed": collapsed,
    }.get(name, at_random)
    frequency = FREQUENCY | {"synthetic": 20} if name == "collapsed" else FREQUENCY
    while len(found) < count:
        (dataset,) = random.choices(tasks.datasets, [frequency.get(name, 2) for name in tasks.datasets])
        if one := cut(dataset, tasks.draw(dataset)):
            found.append(converted(one, torch.float16))
    torch.save(found, Path(work, f"episodes-{name}.pt"))
