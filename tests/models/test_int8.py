"""`--precision int8` stays near fp32, and touches only what is frozen."""

import pytest
import torch
import torch.nn.functional as F

import audoformer
from audoformer.models import int8
from audoformer.runtime import hardware
from tests.support import QUICK, weights

pytestmark = pytest.mark.skipif(not hardware.has_int8_kernels(), reason="needs an x86 processor with AVX2")


def approximate(x, weight, bias=None):
    with int8.Int8Linears([weight]):
        return F.linear(x, weight, bias)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: F.gelu(x - 2), lambda x: -x.abs(), lambda x: x + 3])
def test_each_token_is_near_the_exact_product_whatever_the_others_are(form):
    torch.manual_seed(0)
    weight, x = torch.randn(50, 100), form(torch.randn(3, 17, 100)) * torch.logspace(-4, 4, 17)[:, None]
    actual, expected = approximate(x, weight), F.linear(x, weight)
    errors = (actual - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.min() > 0 and errors.max() < 0.03
    bias = torch.randn(50)
    torch.testing.assert_close(approximate(x[:1], weight, bias), actual[:1] + bias)


def test_the_largest_levels_do_not_saturate_and_zeros_and_nan_survive():
    weight, x = torch.ones(8, 64), torch.ones(1, 16, 64)
    weight[0], x[0, 0], x[0, 1, 0] = 0, 0, torch.nan
    expected = F.linear(x, weight)
    torch.testing.assert_close(approximate(x, weight), expected, equal_nan=True)


def test_what_needs_a_gradient_or_reads_one_token_is_exact():
    weight = torch.randn(8, 8)
    for x in (torch.randn(2, 16, 8, requires_grad=True), torch.randn(32, 1, 8), torch.randn(32, 8)):
        assert torch.equal(approximate(x, weight), F.linear(x, weight))


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [
        ({"epochs": 0}, 2),
        ({"epochs": 2, "train_blocks": 2}, 1),
        ({"epochs": 2, "train_blocks": 2, "cached_views": 0}, 1),
        ({"lr": 0.01}, 0),
    ],
    ids=str,
)
def test_a_run_rounds_its_frozen_blocks_and_saves_them_whole(
    tmp_path, source_model, confusing_images, monkeypatch, settings, blocks
):
    packed, pack = set(), int8._Packed
    monkeypatch.setattr(int8, "_Packed", lambda weight: packed.add(weight) or pack(weight))
    settings = QUICK | {"precision": "int8", "epochs": 1, "train_blocks": "all"} | settings
    summary = audoformer.adapt(source_model, confusing_images, tmp_path / "run", **settings)
    assert len(packed) == 4 * blocks  # the last block reads only the class token
    assert any("int8" in warning for warning in summary.warnings) == (blocks == 0)
    key = "backbone.vit.blocks.0.mlp.fc1.weight"
    assert torch.equal(weights(tmp_path / "run")[key], weights(source_model)[key]) == (blocks > 0)


def test_it_is_refused_where_it_cannot_run(tmp_path, source_model, confusing_images):
    with pytest.raises(audoformer.InputError, match="--device cpu"):
        hardware.choose_precision("int8", torch.device("cuda"))
    with pytest.raises(audoformer.InputError, match="--compile"):
        audoformer.adapt(
            source_model, confusing_images, tmp_path, precision="int8", compile=True, device="cpu"
        )
