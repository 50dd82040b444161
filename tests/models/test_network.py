import copy

import pytest
import torch

from audoformer.models import vit_backbone
from audoformer.models.adm import AuxiliaryDomainModule, Shard, ShardedBatchNorm
from audoformer.models.attention import attend_by_products, has_plain_attention, products_are_faster
from tests.support import tiny_model, write_backbone

FAMILIES = {
    "vit": ("vit_tiny_patch16_224", {}),
    "distilled deit": ("deit_tiny_distilled_patch16_224", {}),
    "dinov2 with registers": ("vit_small_patch14_reg4_dinov2", {"init_values": 0.5}),
    "normed keys": ("vit_tiny_patch16_224", {"qk_norm": True, "qkv_bias": False}),
    "pooled patches": ("vit_tiny_patch16_224", {"global_pool": "avg"}),
}


@pytest.fixture(params=FAMILIES)
def family(request, tmp_path):
    name, arguments = FAMILIES[request.param]
    return write_backbone(tmp_path / "vit", name, depth=6, **arguments)


def by_hooks(vit, images, decay):
    """timm's own forward pass, and the weighted mean of the attention branches of blocks 3 to 6."""
    branches = []
    hooks = [b.ls1.register_forward_hook(lambda _, __, out: branches.append(out)) for b in vit.blocks[2:]]
    pooled = vit.forward_head(vit.forward_features(images), pre_logits=True)
    for hook in hooks:
        hook.remove()
    shares = torch.tensor([decay**3, decay**2, decay, 1.0])
    mean = torch.einsum("l,lbtd->bdt", shares / shares.sum(), torch.stack(branches))
    return pooled, mean[:, :, -16:].unflatten(2, (4, 4))


def with_gradients(outputs, module):
    torch.manual_seed(1)
    loss = sum((output * torch.randn(output.shape)).sum() for output in outputs)
    return outputs, torch.autograd.grad(loss, [w for w in module.parameters() if w.requires_grad])


@pytest.mark.parametrize("decay", [0.01, 0.99])
@pytest.mark.parametrize("switch", [None, "reference", "grad_checkpoint"])
def test_the_backbone_equals_timm_with_hooks(family, decay, switch):
    backbone, images = tiny_model(family, attention_decay=decay).backbone, torch.randn(3, 3, 32, 32)
    if switch:
        setattr(backbone, switch, True)
    expected = with_gradients(by_hooks(backbone.vit, images, decay), backbone)
    torch.testing.assert_close(with_gradients(backbone(images), backbone), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("switch", [None, "reference", "grad_checkpoint"])
def test_the_pooled_token_alone_is_timms(family, switch):
    backbone, images = tiny_model(family).backbone, torch.randn(3, 3, 32, 32)
    if switch:
        setattr(backbone, switch, True)
    expected = with_gradients(by_hooks(backbone.vit, images, 0.5)[:1], backbone)
    actual = with_gradients((backbone.embed(images),), backbone)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("blocks", [0, 1, 4, 5])
def test_going_through_the_frozen_state_changes_nothing(family, blocks):
    backbone, images = tiny_model(family).backbone, torch.randn(3, 3, 32, 32)
    backbone.train_last(blocks)
    state = backbone.frozen_state(images)
    assert state.shape[1:] == backbone.state_shape
    assert not state.requires_grad
    torch.testing.assert_close(backbone(state, from_state=True), backbone(images))
    torch.testing.assert_close(backbone.embed(state, from_state=True), backbone(images)[0])


def test_the_last_mlp_sees_only_the_tokens_that_the_head_reads(backbone):
    backbone, seen = tiny_model(backbone).backbone, []
    backbone.vit.blocks[-1].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    backbone(torch.randn(2, 3, 32, 32))
    assert seen == [1]


def test_the_encoder_is_one_graph_that_serves_a_short_batch(family):
    model, graphs = tiny_model(family).train(), []
    torch.compiler.reset()
    encode = torch.compile(
        model.encode, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for count in (4, 3):
        shard = Shard(torch.arange(4) < count, torch.clone)
        encode(torch.randn(4, 3, 32, 32), False, shard).sum().backward()
    assert len(graphs) == 1


def test_the_adm_has_the_papers_shape():
    adm = AuxiliaryDomainModule(768, 31)
    shapes = [tuple(weight.shape) for weight in adm.parameters() if weight.ndim > 1]
    assert shapes == [(512, 768, 3, 3), (256, 512, 3, 3), (256, 256, 3, 3), (256, 256), (31, 256)]
    assert adm.conv1(torch.zeros(2, 768, 14, 14)).shape[2:] == (7, 7)


def test_padding_leaves_no_trace_in_the_adm():
    torch.manual_seed(0)
    plain, attention = AuxiliaryDomainModule(8, 3).train(), torch.randn(5, 8, 4, 4)
    padded = copy.deepcopy(plain)
    outputs = padded(torch.cat([attention, 9 + attention[:2]]), Shard(torch.arange(7) < 5, torch.clone))
    actual = with_gradients([output[:5] for output in outputs], padded)
    torch.testing.assert_close(actual, with_gradients(list(plain(attention)), plain), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(padded.state_dict(), plain.state_dict())


def test_the_adms_batch_norm_is_torchs_and_forgets_its_start_at_once():
    torch.manual_seed(0)
    ours, theirs = ShardedBatchNorm(3), torch.nn.BatchNorm2d(3, momentum=None)
    for batch in 0.01 * torch.randn(12, 5, 3, 2, 2):
        theirs.momentum = 0.1 if theirs.num_batches_tracked >= 10 else None
        torch.testing.assert_close(ours(batch), theirs(batch))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_attention_by_products_equals_timms(family, monkeypatch):
    backbone, images = tiny_model(family).backbone, torch.randn(3, 3, 32, 32)

    def both_passes():
        return with_gradients([*backbone(images), backbone.embed(images)], backbone)

    fused = both_passes()
    monkeypatch.setattr(vit_backbone, "products_are_faster", lambda module, _: has_plain_attention(module))
    torch.testing.assert_close(both_passes(), fused, rtol=1e-3, atol=1e-3)


def test_attention_by_products_serves_bf16_on_a_cpu_and_errs_no_more(backbone):
    attention = tiny_model(backbone).backbone.vit.blocks[0].attn
    tokens = 1 + torch.randn(3, 17, attention.qkv.in_features, generator=torch.Generator().manual_seed(0))
    exact = attention(tokens)
    assert not products_are_faster(attention, tokens)
    with torch.autocast("cpu", torch.bfloat16):
        assert products_are_faster(attention, tokens)
        ours, fused = attend_by_products(attention, tokens), attention(tokens)
    assert (ours - exact).norm() < 1.5 * (fused - exact).norm()
