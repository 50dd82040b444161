"""What a backbone costs: its chunks, its arithmetic, and the memory that it keeps."""

import platform
import subprocess
import sys

import pytest
import timm
import torch

from audoformer.data.preprocessing import Preprocessing
from audoformer.models import heap
from audoformer.models.architecture import Architecture
from audoformer.models.module_backbone import ModuleBackbone
from audoformer.models.network import AudoFormer
from tests.models.test_network import with_gradients
from tests.support import CLASSES, tiny_model


def resnet(size):
    module = timm.create_model("resnet18", num_classes=0)
    return ModuleBackbone(module, Architecture("resnet18"), [], (3, size, size), 512)


@pytest.mark.parametrize("kind", ["vit", "vit and adm", "resnet"])
def test_chunks_change_neither_outputs_nor_gradients(backbone, monkeypatch, kind):
    if kind == "resnet":
        model, values = AudoFormer(resnet(32), Preprocessing(32, (0.5,) * 3, (0.5,) * 3), CLASSES), 24 * 32**2
    else:
        model, values = tiny_model(backbone).train(), 17 * 128
        model.adm_use = "always" if "adm" in kind else "never"
    images = torch.randn(7, 3, 32, 32)
    whole = with_gradients([model.encode(images, False, None)], model.backbone)
    monkeypatch.setattr(heap, "_LARGEST_REUSED", 4096 + 3 * 4 * values)
    assert list(map(len, model.backbone.chunks(images))) == [3, 2, 2]
    chunked = with_gradients([model.encode(images, False, None)], model.backbone)
    torch.testing.assert_close(chunked, whole, rtol=1e-3, atol=1e-3)
    model.backbone.reference = True
    assert len(model.backbone.chunks(images)) == 1


class Viewed(torch.nn.Sequential):
    def forward(self, images):
        return super().forward(images).view(len(images), -1)


@pytest.mark.parametrize(("kind", "last"), [(torch.nn.Sequential, True), (Viewed, False)])
def test_convolutions_get_channels_last_if_they_can_take_it(kind, last):
    module, images = kind(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 2, 3)), torch.randn(3, 3, 8, 8)
    backbone = ModuleBackbone(module, Architecture("two convolutions"), [], (3, 8, 8), 32)
    with torch.autocast("cpu", torch.bfloat16):  # whose rounding must not decide it
        (chunk,) = backbone.chunks(images)
    assert chunk.is_contiguous(memory_format=torch.channels_last) == last
    torch.testing.assert_close(backbone.embed(chunk), module(images).flatten(1))


def test_a_convolution_counts_once_for_each_position():
    backbone = resnet(224)
    assert backbone.training_flops() == pytest.approx(6 * 1.814e9, rel=0.01)  # torchvision's figure, in MACs
    backbone.train_last(1)
    last_stage = 7 * 7 * 512 * (9 * 256 + 3 * 9 * 512 + 256)
    assert backbone.training_flops() == 6 * last_stage


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_command_reuses_freed_memory_and_the_library_leaves_the_allocator_alone():
    script = """
import resource
import audoformer.jobs
from audoformer.cli.allocator import spare_page_faults
for prepare in (int, spare_page_faults):
    prepare()
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [bytearray(b"x") * (16 << 20) for _ in range(8)]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    plain, tuned = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert tuned < plain / 2
