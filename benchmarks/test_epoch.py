"""One adaptation epoch with every block training, on random weights and generated photographs.

A GPU runs ViT-B at 224. A CPU runs a model small enough to finish, through the same code.
"""

import copy
import itertools
import statistics
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from audoformer.data.image_set import ImageSet
from audoformer.data.loaders import dali_installed, open_loader
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sampling import centre_crops, even_batches
from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.model.architecture import Architecture
from audoformer.model.network import AudoFormer
from audoformer.model.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.distributed import World
from audoformer.settings import resolve
from audoformer.training.placing import open_feed
from audoformer.training.prepare import prepare_training
from benchmarks.harness.memory import can_measure_memory, peak_mib
from benchmarks.harness.timing import finished, median_seconds
from benchmarks.timm_baseline import TimmTrainer

BATCH = 64
ROUNDS = 3
# Every side runs the ADM in each step, as the paper does, so that all do the same work.
PAPERS_STEP = {"adm_loss": True, "pseudo_labels": "centroids", "class_shares": "equal", "refit": False}


@dataclass(frozen=True)
class Scale:
    name: str
    timm_name: str
    image_size: int
    images: int

    def __str__(self):
        return f"{self.images:,} images, {self.name} at {self.image_size}, batch {BATCH}"


SCALES = {
    "cuda": Scale("ViT-B", "vit_base_patch16_224", 224, 24 * BATCH),
    "cpu": Scale("ViT-Ti", "vit_tiny_patch16_224", 96, 3 * BATCH),
}


@pytest.fixture
def case(device, tmp_path):
    device, scale, random = hardware.choose_device(device.type), SCALES[device.type], np.random.default_rng(0)
    paths = [tmp_path / f"{number}.jpg" for number in range(scale.images)]
    for path in paths:  # 300 pixels square, as Office-31's amazon is
        Image.fromarray(random.integers(0, 256, (20, 20, 3), dtype=np.uint8)).resize((300, 300)).save(path)
    torch.manual_seed(0)
    architecture = Architecture(scale.timm_name, {"img_size": scale.image_size})
    preprocessing = Preprocessing(scale.image_size, (0.5,) * 3, (0.5,) * 3)
    classes = [str(number) for number in range(31)]
    vit = timm.create_model(architecture.name, num_classes=0, **architecture.arguments)
    model = AudoFormer(ViTBackbone(vit, architecture, 0.99), preprocessing, classes, adm=True)
    return device, scale, model, paths


class Ours:
    def __init__(self, model, paths, device, **chosen):
        method = AudoFormerMethod(copy.deepcopy(model), resolve(PAPERS_STEP | chosen), device, len(paths))
        self.lines, self.epochs = [], itertools.count()
        place = (World(device), Reporter(quiet=True))
        images = ImageSet(paths, [], torch.full((len(paths),), -1), model.classes, list(range(len(paths))))
        self.loop, _ = prepare_training(method, open_feed(method, images, *place), *place, self.lines.append)
        self.loop.start()
        self.first_logits = self.loop.before.logits

    def epoch(self):
        list(self.loop.epoch(next(self.epochs)))

    def latest(self, figure):
        return statistics.median([line[figure] for line in self.lines if figure in line][-ROUNDS:])


def epoch_seconds(trainer, device, rounds=ROUNDS):
    trainer.epoch()  # compiles, and starts the workers
    return median_seconds(finished(trainer.epoch, device), rounds)


def step_flops(model, size, device):
    model = copy.deepcopy(model).to(device)
    model.adm.eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        model.encode(torch.zeros(2, 3, size, size, device=device), False, None).sum().backward()
    return counter.get_total_flops() * BATCH / 2


def product_rate(device, dtype):
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / median_seconds(finished(lambda: matrix @ matrix, device))


def test_an_epoch(case, record):
    device, scale, model, paths = case
    on_gpu = device.type == "cuda"
    dtype = hardware.DTYPES[hardware.choose_precision("auto", device)]
    reference = Ours(model, paths, device, reference=True)
    expected = reference.first_logits
    close = {"rtol": 0, "atol": (1e-3 if dtype == torch.float32 else 5e-2) * expected.abs().max().item()}
    reference_seconds = epoch_seconds(reference, device, 1 if on_gpu else ROUNDS)
    del reference

    def record_epoch(name, baseline, their_seconds, goal):
        row = {"ours": seconds[name], "baseline": baseline, "theirs": their_seconds}
        goal = goal if on_gpu and name == "compiled" else None
        record(device=device, table="epoch", case=f"{scale}, {name}", goal=goal, **row)

    hopper, seconds = on_gpu and torch.cuda.get_device_capability(device) >= (9, 0), {}
    for name in ("eager", "compiled"):
        ours = Ours(model, paths, device, compile=name == "compiled")
        torch.testing.assert_close(ours.first_logits, expected, **close)
        seconds[name] = epoch_seconds(ours, device)
        record_epoch(name, "`--reference`", reference_seconds, 5 if hopper else 3.5)

    flops, rate = step_flops(model, scale.image_size, device), product_rate(device, dtype)
    step = {"device": device, "table": "step", "case": f"a compiled step, {scale.name} at {scale.image_size}"}
    record(
        **step,
        ours=BATCH / ours.latest("images_per_second"),
        baseline="torch's matrix-product rate",
        theirs=flops / rate,
        goal=0.6 if on_gpu else None,
        note=f"{flops / 1e9:,.0f} GFLOP; the rate is {rate / 1e9:,.0f} GFLOPS",
    )
    record(**step, ours=100 * ours.latest("data_wait"), unit="% waiting for data", limit=2)
    del ours

    peer = TimmTrainer(copy.deepcopy(model), paths, resolve(PAPERS_STEP), device, dtype)
    torch.testing.assert_close(peer.observe().logits, expected, **close)
    timm_seconds = epoch_seconds(peer, device)
    for name in seconds:
        record_epoch(name, "timm, autocast and `torch.compile`", timm_seconds, 1.4)


def test_the_loaders(case, record):
    device, scale, model, paths = case
    batches, crops = (
        even_batches(torch.arange(len(paths)), BATCH),
        centre_crops(len(paths), model.preprocessing.margin),
    )
    names = ["torch", "memory"] + ["dali"] * dali_installed()
    loaders = {
        name: open_loader(name, paths, model.preprocessing, device, 0, Reporter(quiet=True)) for name in names
    }

    def one_pass(name):
        return deque(loaders[name].load(batches, crops), maxlen=1)[0]

    row = {"device": device, "table": "loaders", "baseline": "`torch`"}
    baseline = median_seconds(finished(lambda: one_pass("torch"), device))
    for name in names[1:]:
        assert (one_pass(name) - one_pass("torch")).abs().mean() < 2 / 255
        seconds = median_seconds(finished(partial(one_pass, name), device))
        record(
            **row,
            case=f"`{name}`, a pass over {len(paths):,} JPEGs at {scale.image_size}",
            ours=seconds,
            theirs=baseline,
        )


def test_memory_with_gradient_checkpointing(case, record):
    device, scale, model, paths = case
    if not can_measure_memory(device):
        pytest.skip("cannot measure memory here")
    peaks, losses = [], []
    for checkpointed in (True, False):
        trainer = Ours(model, paths[:BATCH], device, compile=False, grad_checkpoint=checkpointed)
        peaks.append(peak_mib(trainer.epoch, device))
        losses.append(trainer.latest("loss"))
        del trainer
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    case = f"memory of a step with `--grad-checkpoint`, {scale.name} at {scale.image_size}"
    record(
        device=device, table="step", case=case, ours=peaks[0], baseline="without", theirs=peaks[1], unit="MiB"
    )
