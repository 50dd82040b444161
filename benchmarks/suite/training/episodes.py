"""Draws episodes: random targets that are skewed, partial, small or open, with or without evidence.

Each of the five kinds is a function from a whole target to a `Scenario`. `general` is the broadest. The
others each add a case in which the networks would otherwise do harm.
"""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.features import LabellingInputs, labelling_inputs, logit_scale
from audoformer.core.space import NEIGHBOURS, EmbeddingSpace, principal_axes
from audoformer.core.suggestions import facility_location
from benchmarks.suite.cuts import NO_CLASS, Target, cuts
from benchmarks.suite.training.tasks import (
    SYNTHETIC,
    TargetPool,
    draw_weighted,
    synthetic_target,
    with_backgrounds,
)

DATASET_CHANCES = {"office": 3, "pacs": 3, SYNTHETIC: 3, "imagenet": 1.3, "shapes": 1.3}
"""How often a data set is drawn. Those that are not named have a chance of 2."""
_LATER_IMAGES = 256


class Scenario(NamedTuple):
    """What a user would give to the `Adapter`."""

    seen: Target
    """The images to adapt on. Without a guide, its two fields are None."""
    domain: Target
    label_count: int = 0
    labels_are_suggested: bool = False
    stated_prior: Tensor | None = None
    prior_is_wrong: bool = False


class Episode(NamedTuple):
    """A scenario as the networks read it, with the truth."""

    dataset: str
    inputs: LabellingInputs
    truth: Tensor
    later_coordinates: Tensor
    """Of a sample of the whole domain, which the model meets later."""
    later_logits: Tensor
    later_truth: Tensor
    prior_is_wrong: bool

    @property
    def scored(self):
        """True for the images that have a class, and whose label was not given."""
        return (self.truth != NO_CLASS) & (self.inputs.labels == NO_CLASS)

    def to(self, dtype):
        """The episode with its large tensors in `dtype`. It is stored in half precision."""
        spaces = [
            EmbeddingSpace(space.coordinates.to(dtype), space.variances, space.neighbours, space.similarities)
            for space in self.inputs.spaces
        ]
        return self._replace(
            inputs=self.inputs._replace(spaces=spaces, features=self.inputs.features.to(dtype)),
            later_coordinates=self.later_coordinates.to(dtype),
            later_logits=self.later_logits.to(dtype),
        )


def write_episodes(out, task_folder, encoded, kind, count, seed):
    random.seed(seed)
    torch.manual_seed(random.getrandbits(32))
    pool = TargetPool(task_folder, encoded)
    chances = {dataset: DATASET_CHANCES.get(dataset, 2) for dataset in pool.datasets}
    if kind == "collapsed":
        chances[SYNTHETIC] = 20

    episodes = []
    while len(episodes) < count:
        dataset = draw_weighted(chances)
        if kind == "collapsed" and dataset == SYNTHETIC:  # easy targets, which only the collapse spoils
            target = synthetic_target(ease=random.choice([1, 3, 10]), most_classes=8)
        else:
            target = pool.draw(dataset)
        scenario = KINDS[kind](target)
        if scenario is not None and _has_enough_to_score(scenario):
            episodes.append(_as_episode(dataset, scenario).to(torch.float16))
    torch.save(episodes, out)


def read_episodes(files):
    """The files are mapped into memory, not read into it."""
    with torch.serialization.safe_globals([Episode, LabellingInputs, EmbeddingSpace]):
        return [episode for file in files for episode in torch.load(file, mmap=True)]


def general(target):
    """Any classes, shares, size and evidence."""
    domain = _with_random_classes(target)
    classes = domain.logits.shape[1]
    if random.random() < 0.15:
        bias = 0.7 * random.random() * domain.logits.std() * torch.randn(classes)
        domain = domain._replace(logits=domain.logits + bias)
    label_count = draw_weighted({0: 14, 5: 1, 12: 1, 30: 4, 100: 1})
    sizes = [1200, 700, 500, 500, 300, 150]
    if label_count < 30:
        sizes += [3 * classes, 40]
    shares = _random_shares(classes)
    seen = _sample(domain, shares, random.choice(sizes))
    seen = _with_random_guide(seen) if random.random() < 0.36 else _without_guide(seen)
    scenario = Scenario(seen, domain, label_count)

    stated = draw_weighted({"nothing": 90, "about the true shares": 8, "equal shares": 2})
    if stated == "about the true shares":
        counts = seen.labels[seen.labels != NO_CLASS].bincount(minlength=classes)
        prior = (counts + 1) * (shares > 0) * (0.1 * torch.randn(classes)).exp()
        # Whoever states the shares expects them of later images too.
        later = _sample(domain, shares / shares.max(), len(domain.labels))
        if (later.labels == NO_CLASS).all():
            return None
        return scenario._replace(stated_prior=F.normalize(prior, p=1, dim=0), domain=later)
    if stated == "equal shares":
        prior = torch.full((classes,), 1 / classes)
        return scenario._replace(stated_prior=prior, prior_is_wrong=bool(shares.min() < 0.4))
    return scenario


def collapsed(target):
    """A shift so strong that one class takes most of the predictions."""
    domain = _with_random_classes(target)
    logits = domain.logits - domain.logits.mean(dim=0)
    logits[:, 0] += random.uniform(1.5, 5) * logits.std()
    domain = domain._replace(logits=_centred(logits))
    classes = logits.shape[1]
    shares = _random_shares(classes) if random.random() < 0.4 else torch.ones(classes)
    seen = _sample(domain.rows(domain.labels != NO_CLASS), shares, random.choice([40, 100, 300]))
    seen = _with_random_guide(seen) if random.random() < 0.2 else _without_guide(seen)
    return Scenario(seen, domain, label_count=draw_weighted({0: 4, 10: 1}))


def wrong_names(target):
    """A model that has exchanged some classes, with true labels; or a guide whose names are no help."""
    domain = _with_random_classes(target)
    classes = domain.logits.shape[1]
    shares = _random_shares(classes) if random.random() < 0.5 else torch.ones(classes)
    size = random.choice([600, 300, 150])
    label_count = random.choice([10, 15, 30, 30])

    if random.random() < 0.35:
        order = torch.arange(classes)
        exchanged = torch.randperm(classes)[: random.choice([2, 2, 3, classes])]
        order[exchanged] = exchanged.roll(1)
        domain = domain._replace(logits=domain.logits[:, order])
        seen = _sample(domain, shares, size)
        return Scenario(seen if random.random() < 0.23 else _without_guide(seen), domain, label_count)

    seen = _sample(domain, shares, size)
    arbitrary = seen.guide_embeddings @ torch.randn(seen.guide_embeddings.shape[1], classes)
    guide_logits = random.choice([None, None, arbitrary, seen.guide_logits.roll(1, dims=1)])
    return Scenario(
        seen._replace(guide_logits=guide_logits), domain, label_count if random.random() < 0.11 else 0
    )


def suite_cut(target):
    """One of the suite's cuts, which keep the whole head while most classes are absent."""
    cut = _random_cut(target, most_images=900, chances=[1, 1, 2.5, 1.5, 0.5, 1.2, 0.7, 1.5])
    if cut is None:
        return None
    evidence = draw_weighted({"guide": 30, "labels": 32, "none": 38})
    seen = cut.seen if evidence == "guide" else _without_guide(cut.seen)
    return Scenario(
        seen, cut.domain, label_count=30 if evidence == "labels" and len(seen.labels) >= 60 else 0
    )


def misleading(target):
    """Neighbours that share only a background, labels that were suggested, or a handful of images."""
    has_backgrounds = random.random() < 0.35
    if has_backgrounds:
        target = with_backgrounds(target)
    cut = _random_cut(target, most_images=800, chances=[3, 1.2, 2.5, 0.8, 0.3, 1.5, 0.5, 0.8])
    if cut is None:
        return None
    seen = cut.seen
    label_count = draw_weighted({0: 6 if has_backgrounds else 2, 12: 1, 30: 3, 60: 1})
    if not label_count and not has_backgrounds and random.random() < 0.4:
        seen = seen.rows(slice(random.randint(5, 30)))
    if random.random() >= (0.15 if label_count else 0.4):
        seen = _without_guide(seen)
    return Scenario(seen, cut.domain, label_count, labels_are_suggested=random.random() < 0.55)


KINDS = {
    "general": general,
    "collapsed": collapsed,
    "wrong names": wrong_names,
    "suite cut": suite_cut,
    "misleading": misleading,
}


def _with_random_classes(target):
    """A head with some of the classes, perhaps merged into broader ones.

    One time in four, images of some other classes stay in the target, as `NO_CLASS`.
    """
    present = target.labels.unique()
    most = len(present) if random.random() < 0.4 else min(len(present), 40)
    choices = {"most": most, "two": 2, "some": random.randint(2, min(most, 24))}
    classes = choices[draw_weighted({"most": 50, "two": 18, "some": 32})]
    merged = 1
    unknown_classes = 0
    if random.random() < 0.25 and len(present) > 2:
        classes = max(2, min(classes, round(len(present) * random.uniform(0.6, 0.85)), len(present) - 1))
        unknown_classes = max(1, round(classes * random.uniform(0.1, 0.6)))
    elif 3 * classes <= len(present) and random.random() < 0.25:
        merged = random.randint(2, 3)

    order = present[torch.randperm(len(present))]
    groups = order[: classes * merged].view(classes, merged)
    new_label = torch.full((target.logits.shape[1],), NO_CLASS)
    new_label[groups] = torch.arange(classes)[:, None]
    target = target.rows(torch.isin(target.labels, order[: classes * merged + unknown_classes]))
    return target._replace(
        logits=_centred(target.logits[:, groups].amax(dim=2)),
        guide_logits=target.guide_logits[:, groups].amax(dim=2),
        labels=new_label[target.labels],
    )


def _random_shares(classes):
    """For each class, the share of its images that is kept."""
    rank = torch.randperm(classes)
    match draw_weighted({"equal": 42, "uneven": 8, "long tail": 22, "some absent": 18, "one class": 10}):
        case "equal":
            return torch.ones(classes)
        case "uneven":
            return 0.4 + 0.6 * torch.rand(classes)
        case "long tail":
            return random.choice([4, 10, 20, 50]) ** -(rank / (classes - 1))
        case "some absent":
            return (rank < random.randint(1, classes - 1)).float()
        case "one class":
            return (rank == 0).float()


def _sample(target, shares, most_images):
    """Keep each image with its class's share, in random order. Images of no class get the mean share."""
    chances = shares[target.labels].where(target.labels != NO_CLASS, shares.mean())
    rows = (torch.rand(len(chances)) < chances).nonzero()[:, 0]
    return target.rows(rows[torch.randperm(len(rows))[:most_images]])


def _random_cut(target, most_images, chances):
    """One of the suite's cuts, with `chances` in their order. None if the target has under three classes."""
    whole = target.rows(torch.randperm(len(target.labels))[:most_images])
    if len(whole.labels.unique()) < 3:
        return None
    cut = random.choices(list(cuts(whole, seed=str(random.random())).values()), chances)[0]
    return cut._replace(domain=cut.domain._replace(logits=_centred(cut.domain.logits)))


def _with_random_guide(target):
    """Most guides stay as they are. Some know no names, some the wrong ones, and some are noise."""
    embeddings = target.guide_embeddings
    logits = target.guide_logits
    match draw_weighted({"as it is": 68, "no names": 18, "wrong names": 6, "noise": 4, "only logits": 4}):
        case "no names":
            logits = None
        case "wrong names":
            logits = logits.roll(random.randint(1, logits.shape[1] - 1), dims=1)
        case "noise":
            embeddings = torch.randn(len(logits), 64)
            logits = random.choice([None, torch.randn_like(logits)])
        case "only logits":
            embeddings = logits
    return target._replace(guide_embeddings=embeddings, guide_logits=logits)


def _without_guide(target):
    return target._replace(guide_embeddings=None, guide_logits=None)


def _centred(logits):
    return logits - logits.mean(dim=1, keepdim=True)


def _first_labels(scenario):
    """The labels of the first images, and of at most a third of them."""
    truth = scenario.seen.labels
    count = min(scenario.label_count, len(truth) // 3)
    return truth.where(torch.arange(len(truth)) < count, NO_CLASS)


def _has_enough_to_score(scenario):
    return ((scenario.seen.labels != NO_CLASS) & (_first_labels(scenario) == NO_CLASS)).sum() >= 4


def _suggested_labels(space, truth, count):
    """The labels of the images that `Adapter.suggest` would choose, which are no random sample."""
    similarities = space.points @ space.points[:512].T
    rows = torch.tensor(facility_location(similarities, torch.zeros(len(truth)), count))
    return torch.full_like(truth, NO_CLASS).index_copy(0, rows, truth[rows])


def _space(embeddings, axes):
    return EmbeddingSpace.of(axes.coordinates(embeddings), axes.variances, NEIGHBOURS, "torch")


def _as_episode(dataset, scenario):
    seen = scenario.seen
    axes = principal_axes(seen.embeddings)
    spaces = [_space(seen.embeddings, axes)]
    if seen.guide_embeddings is not None:
        spaces.append(_space(seen.guide_embeddings, principal_axes(seen.guide_embeddings)))

    labels = _first_labels(scenario)
    label_count = int((labels != NO_CLASS).sum())
    if scenario.labels_are_suggested and label_count:
        labels = _suggested_labels(spaces[0], seen.labels, label_count)

    domain = scenario.domain
    later = (domain.labels != NO_CLASS).nonzero()[:, 0]
    later = later[torch.randperm(len(later))[:_LATER_IMAGES]]
    return Episode(
        dataset=dataset,
        inputs=labelling_inputs(spaces, seen.logits, seen.guide_logits, labels, scenario.stated_prior),
        truth=seen.labels,
        later_coordinates=axes.coordinates(domain.embeddings[later]),
        later_logits=domain.logits[later] / logit_scale(seen.logits),
        later_truth=domain.labels[later],
        prior_is_wrong=scenario.prior_is_wrong,
    )
