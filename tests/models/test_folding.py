"""Folding BatchNorm into convolutions changes only the rounding, whatever the module's shape."""

import pytest
import timm
import torch
from torch import nn
from torch.profiler import profile

from audoformer.models.architecture import Architecture
from audoformer.models.folding import folded_convolutions
from audoformer.models.module_backbone import ModuleBackbone


def with_trained_norms(module):
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.running_var, layer.weight):
                values.data.uniform_(0.5, 1.5)
            for values in (layer.running_mean, layer.bias):
                values.data.normal_(0, 0.3)
    return module.eval()


def small(*between):
    layers = (
        nn.Conv2d(3, 4, 3),
        *between,
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 2, 3, bias=False),
        nn.BatchNorm2d(2),
    )
    return nn.Sequential(*layers, nn.Flatten())


MODULES = {
    "resnet": (lambda: timm.create_model("test_resnet", num_classes=0), True),
    "depthwise": (lambda: timm.create_model("test_efficientnet", num_classes=0), True),
    "with a bias": (small, True),
    "pre-activation": (lambda: timm.create_model("resnetv2_18", num_classes=0), False),
    "changed in place first": (lambda: small(nn.ReLU(inplace=True)), False),
}


def batch_norm_calls(run):
    with profile() as seen:
        result = run()
    return result, sum(event.name == "aten::batch_norm" for event in seen.events())


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_folding_gives_the_embeddings_of_the_module(name):
    build, folds = MODULES[name]
    torch.manual_seed(0)
    module, images = with_trained_norms(build()), torch.randn(3, 3, 32, 32)
    expected = module(images)
    backbone = ModuleBackbone(module, Architecture(name), [], (3, 32, 32), expected.shape[1])
    with folded_convolutions(backbone):
        found, calls = batch_norm_calls(lambda: backbone.embed(images))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (calls == 0) == folds
    assert torch.equal(module(images), expected)


@torch.no_grad()
def test_a_folded_pass_in_bf16_errs_at_most_twice_as_much_as_autocast():
    torch.manual_seed(0)
    module = with_trained_norms(timm.create_model("test_resnet", num_classes=0))
    images = torch.randn(8, 3, 32, 32)
    exact = module(images)
    backbone = ModuleBackbone(module, Architecture("resnet"), [], (3, 32, 32), exact.shape[1])
    with folded_convolutions(backbone), torch.autocast("cpu", torch.bfloat16):
        folded = backbone.embed(images)
    with torch.autocast("cpu", torch.bfloat16):
        plain = module(images)
    assert (folded - exact).norm() <= 2 * (plain - exact).norm()
