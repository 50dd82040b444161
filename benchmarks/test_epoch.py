"""An adaptation epoch and a step, with every block training, on random weights and generated photographs."""

import copy
import itertools
import statistics
from dataclasses import dataclass
from functools import partial

import pytest
import timm
import torch

from audoformer.data.image_set import ImageSet
from audoformer.data.preprocessing import Preprocessing
from audoformer.models.architecture import Architecture
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.processes import Processes
from audoformer.settings import resolve
from audoformer.training.placing import open_feed
from audoformer.training.trainer import Trainer
from benchmarks.harness.arithmetic import beside_the_product_rate, counted_flops
from benchmarks.harness.memory import can_measure_memory, peak_mib
from benchmarks.harness.timing import in_turns
from benchmarks.photographs import generated_jpegs
from benchmarks.timm_baseline import TimmTrainer
from tests.support import default_method

BATCH = 64


@dataclass(frozen=True)
class Scale:
    name: str
    timm_name: str
    image_size: int
    images: int

    def __str__(self):
        return f"{self.images:,} images, {self.name} at {self.image_size}, batch {BATCH}"


VIT_B = partial(Scale, "ViT-B", "vit_base_patch16_224", 224)
# A CPU's epoch is of a model small enough to finish, through the same code.
SCALES = {"cuda": VIT_B(24 * BATCH), "cpu": Scale("ViT-Ti", "vit_tiny_patch16_224", 96, 3 * BATCH)}


def model_and_images(scale, folder):
    """The model has the form of a published classifier: no neck and no ADM."""
    paths = generated_jpegs(folder, scale.images)
    torch.manual_seed(0)
    architecture = Architecture(scale.timm_name, {"img_size": scale.image_size})
    preprocessing = Preprocessing(scale.image_size, (0.5,) * 3, (0.5,) * 3)
    classes = [str(number) for number in range(31)]
    vit = timm.create_model(architecture.name, num_classes=0, **architecture.arguments)
    return AudoFormer(ViTBackbone(vit, architecture, 0.99), preprocessing, classes, neck=False), paths


@pytest.fixture
def case(device, tmp_path):
    scale = SCALES[device.type]
    return hardware.choose_device(device.type), scale, *model_and_images(scale, tmp_path)


class Ours:
    def __init__(self, model, paths, device, **chosen):
        model, settings, everyone = copy.deepcopy(model), resolve(chosen), torch.arange(len(paths))
        method = default_method(model, len(paths), device)
        self.device, self.lines, self.epochs = device, [], itertools.count()
        place = (Processes(device), Reporter(quiet=True))
        images = ImageSet(
            paths, [], torch.full((len(paths),), -1), model.classes, list(range(len(paths))), everyone
        )
        feed = open_feed(model, images, settings, *place, 2)
        self.trainer = Trainer(
            model,
            method,
            feed,
            settings,
            *place,
            epochs=2,
            train_indices=everyone,
            eval_indices=everyone,
            log=self.lines.append,
        )
        self.trainer.start()

    def epoch(self):
        list(self.trainer.epoch(next(self.epochs)))

    def median(self, figure):
        """Of the epochs after the first, if there are any."""
        figures = [line[figure] for line in self.lines if figure in line]
        return statistics.median(figures[1:] or figures)


def test_an_epoch(case, record):
    device, scale, model, paths = case
    on_gpu = device.type == "cuda"
    dtype = hardware.DTYPES[hardware.choose_precision("auto", device)]
    # Without live banks, we pay for the same labelling pass as the peers.
    forms = {"eager": False} | ({"compiled": True} if on_gpu else {})
    ours = {name: Ours(model, paths, device, live_banks=False, compile=on) for name, on in forms.items()}
    peers = {
        name: TimmTrainer(copy.deepcopy(model), paths, resolve({"lr": 0.01}), device, dtype, compiled)
        for name, compiled in (("eager timm", False), ("compiled timm", True))
    }
    expected = peers["eager timm"].observe().logits
    for one in ours.values():
        error = (one.trainer.before.logits - expected).abs().max() / expected.abs().max()
        assert error < (1e-3 if dtype == torch.float32 else 5e-2)
    seconds = in_turns({name: trainer.epoch for name, trainer in (ours | peers).items()}, device)
    for name, peer in itertools.product(ours, peers):
        record(
            device=device,
            table="epoch",
            case=f"{scale}, {name}",
            ours=seconds[name],
            baseline=peer,
            theirs=seconds[peer],
            goal=1.4 if name == "compiled" else None,
        )


def test_steps_beside_the_product_rate(device, record, tmp_path):
    device, on_gpu = hardware.choose_device(device.type), device.type == "cuda"
    precision, (steps, batch) = hardware.choose_precision("auto", device), (24, BATCH) if on_gpu else (1, 26)
    model, paths = model_and_images(VIT_B(steps * batch), tmp_path)
    ours = Ours(model, paths, device, batch_size=batch, compile=on_gpu)
    image = torch.zeros(1, 3, 224, 224)
    flops = len(paths) * counted_flops(lambda: model.encode(image, False, None).sum().backward())
    row = beside_the_product_rate(ours.epoch, flops, device, hardware.DTYPES[precision])
    row["note"] += f"; {ours.median('data_wait'):.1%} waiting for data"
    case = f"training on {len(paths):,} images, batch {batch}, {precision}"
    record(device=device, table="rate", case=case, goal=0.75, **row)


def test_memory_with_gradient_checkpointing(case, record):
    device, scale, model, paths = case
    if not can_measure_memory(device):
        pytest.skip("cannot measure memory here")
    peaks, losses = [], []
    for checkpointed in (True, False):
        trainer = Ours(model, paths[:BATCH], device, compile=False, grad_checkpoint=checkpointed)
        peaks.append(peak_mib(trainer.epoch, device))
        losses.append(trainer.median("loss"))
        del trainer
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    case = f"a step with `--grad-checkpoint`, {scale.name} at {scale.image_size}"
    record(
        device=device,
        table="step-memory",
        case=case,
        ours=peaks[0],
        baseline="without",
        theirs=peaks[1],
        unit="MiB",
    )
