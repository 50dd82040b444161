"""What the studies share: samples of a domain, the loop without a run folder, and a results file."""

import copy
import json
import shutil
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

from audoformer.data.checking import Reading
from audoformer.data.image_set import open_images
from audoformer.reporting import Reporter
from audoformer.runs.opening import open_backbone
from audoformer.runtime.checks import check_machine
from audoformer.runtime.distributed import World
from audoformer.runtime.hardware import choose_precision
from audoformer.settings import resolve
from audoformer.training.feeds import PixelFeed
from audoformer.training.placing import loader_for, open_feed, place
from audoformer.training.prepare import prepare_training
from audoformer.training.runner import Runner

QUIET = Reporter(True)
RESULTS = Path(__file__).parent.parent / "results"


class Results:
    """A line of JSON for each finished cell, so that a study goes on from where it stopped."""

    def __init__(self, name):
        self.file = RESULTS / f"study-{name}.jsonl"

    def read(self):
        return [json.loads(line) for line in self.file.read_text().splitlines()] if self.file.exists() else []

    def has(self, cell):
        return any(cell.items() <= row.items() for row in self.read())

    def add(self, row):
        print(json.dumps(row), flush=True)
        with self.file.open("a") as file:
            file.write(json.dumps(row) + "\n")


def sample(domain, work, seed=0, part=slice(None), classes=None):
    """A folder with this `part` of each class's images, in an order that the seed draws."""
    name = f"{domain.name}-{seed}-{part.start}-{part.stop}-{len(classes or ())}"
    for members in [domain / label for label in classes] if classes else sorted(domain.iterdir()):
        files, kept = sorted(members.iterdir()), work / "samples" / name / members.name
        kept.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng([seed, zlib.crc32(members.name.encode())])
        for at in random.permutation(len(files))[part]:
            shutil.copyfile(files[at], kept / files[at].name)
    return work / "samples" / name


@cache
def images_in(folder, preprocessing):
    return open_images(folder, None, False, QUIET, reading=Reading(lambda: preprocessing))


@cache
def _pretrained(backbone, image_size):
    return open_backbone({"backbone": backbone, "image_size": image_size})


def untrained(settings, folder):
    """The pretrained backbone under new heads for the classes of `folder`."""
    pretrained = copy.deepcopy(_pretrained(settings.backbone, settings.image_size))._replace(
        settings=settings
    )
    pretrained.backbone.decay = settings.attention_decay
    return pretrained.with_heads(images_in(folder, pretrained.preprocessing).classes)


def world():
    return World.join(check_machine(resolve({}), QUIET))


def train(method, images):
    """The outputs from before and from after."""
    feed = open_feed(method, images, world(), QUIET)
    loop, _ = prepare_training(method, feed, world(), QUIET, lambda line: None)
    after = loop.run(lambda *offer: None)
    return loop.before, after


def outputs_of(model, settings, images):
    """With the ADM's, if the model has one."""
    device = world().device
    place(model, settings, device, QUIET)
    model.adm_use = "never" if model.adm is None else "always"
    feed = PixelFeed(loader_for(model, images, settings, world(), QUIET), settings)
    runner = Runner(model, feed, world(), choose_precision(settings.precision, device))
    return runner.observe(torch.arange(len(images)), QUIET).map(torch.Tensor.cpu)


def percent(right):
    """None for no images."""
    return round(100 * float(right.float().mean()), 1) if len(right) else None


def accuracy(logits, labels):
    return percent(logits.argmax(dim=1).cpu() == labels)
