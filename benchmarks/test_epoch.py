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
from audoformer.settings import PRESETS, resolve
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
SCALES = {"cuda": VIT_B(24 * BATCH), "cpu": VIT_B(BATCH)}


def model_and_images(scale, folder, of_the_paper=False):
    """Unless it is `of_the_paper`, the model has the form of a published classifier: no neck and no ADM."""
    paths = generated_jpegs(folder, scale.images, distinct=BATCH)
    torch.manual_seed(0)
    architecture = Architecture(scale.timm_name, {"img_size": scale.image_size})
    preprocessing = Preprocessing(scale.image_size, (0.5,) * 3, (0.5,) * 3)
    classes = [str(number) for number in range(31)]
    vit = timm.create_model(architecture.name, num_classes=0, **architecture.arguments)
    backbone = ViTBackbone(vit, architecture, PRESETS["paper"]["attention_decay"])
    return AudoFormer(backbone, preprocessing, classes, neck=of_the_paper, adm=of_the_paper), paths


@pytest.fixture
def case(device, tmp_path):
    scale = SCALES[device.type]
    return hardware.choose_device(device.type), scale, *model_and_images(scale, tmp_path, of_the_paper=True)


class Ours:
    def __init__(self, model, paths, device, **chosen):
        model, settings, everyone = copy.deepcopy(model), resolve(chosen), torch.arange(len(paths))
        method = default_method(model, len(paths), device)
        self.device, self.lines, self.epochs = device, [], itertools.count()
        place = (Processes(device), Reporter(quiet=True))
        images = ImageSet(
            paths, [], torch.full((len(paths),), -1), model.classes, list(range(len(paths))), everyone
        )
        feed = open_feed(model, images, settings, *place, 2, runs_adm=bool(model.adm))
        self.trainer = Trainer(
            model,
            method,
            feed,
            settings,
            *place,
            epochs=2,
            train_indices=everyone,
            eval_indices=everyone,
            adm_use=model.adm_use,
            log=self.lines.append,
        )
        self.trainer.start()

    def epoch(self):
        list(self.trainer.epoch(next(self.epochs)))

    def median(self, figure):
        """Of the epochs after the first, if there are any."""
        figures = [line[figure] for line in self.lines if figure in line]
        return statistics.median(figures[1:] or figures)


def test_an_epoch_of_the_paper(case, record):
    """Each epoch is a pass that labels the images, and then the training steps."""
    device, scale, model, paths = case
    on_gpu = device.type == "cuda"
    precision = hardware.choose_precision("auto", device)
    # A run of the paper's length is compiled on a card, and not on a CPU.
    ours = Ours(model, paths, device, preset="paper", compile=on_gpu)
    peers = {
        name: TimmTrainer(copy.deepcopy(model), paths, device, hardware.DTYPES[precision], compiled)
        for name, compiled in (("eager timm", False), ("compiled timm", True))
    }
    expected, found = peers["eager timm"].observe(), ours.trainer.before
    for part in ("logits", "aux_features"):
        error = (getattr(found, part) - getattr(expected, part)).abs().max() / getattr(
            expected, part
        ).abs().max()
        assert error < (1e-3 if precision == "fp32" else 5e-2)
    seconds = in_turns({"ours": ours.epoch} | {name: peer.epoch for name, peer in peers.items()}, device)
    for name in peers:
        record(
            device=device,
            table="epoch",
            case=f"{scale}, {precision}",
            ours=seconds["ours"],
            baseline=name,
            theirs=seconds[name],
            goal=2 if on_gpu else 1.3,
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
