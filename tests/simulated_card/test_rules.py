"""The card allows and refuses what PyTorch does. Where there is a real one, these tests check that claim."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import load, load_file, save, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import audoformer_kernels
from tests.simulated_card import simulated_card

MIXED = "same device"

# Each takes a 3 x 3 tensor on the card, `c`, and one on the host, `h`.
REFUSED = {
    "add": (lambda c, h: c + h, MIXED),
    "matmul": (lambda c, h: h @ c, MIXED),
    "linear": (lambda c, h: F.linear(c, h), MIXED),
    "cat": (lambda c, h: torch.cat([c, h]), MIXED),
    "stacked scalars": (lambda c, h: torch.stack([c.sum(), h.sum()]), MIXED),
    "card scalar": (lambda c, h: h * c.sum(), MIXED),
    "into a host scalar": (lambda c, h: h.sum().add_(c.sum()), MIXED),
    "factory": (lambda c, h: c + torch.arange(3), MIXED),
    "from numpy": (lambda c, h: c + torch.from_numpy(np.ones(3)), MIXED),
    "view": (lambda c, h: c[0].detach().T.data + h[0], MIXED),
    "card index": (lambda c, h: h[c.argmax(dim=1)], "indices should be"),
    "index_select": (lambda c, h: c.index_select(0, h.argmax(dim=1)), MIXED),
    "index_put": (lambda c, h: c.index_put((c.argmax(dim=1),), h), MIXED),
    "labels": (lambda c, h: F.cross_entropy(c, h.argmax(dim=1)), MIXED),
    "one_hot": (lambda c, h: F.one_hot(h.argmax(dim=1), 3) * c, MIXED),
    "sparse": (lambda c, h: c.to_sparse() @ h, "device"),
    "host generator": (lambda c, h: torch.rand(3, device=c.device, generator=torch.Generator()), "generator"),
    "drawing in place": (lambda c, h: c.normal_(generator=torch.Generator()), "generator"),
    "pinning": (lambda c, h: c.pin_memory(), "cannot pin"),
    "numpy": (lambda c, h: c.numpy(), "to numpy"),
    "asarray": (lambda c, h: np.asarray(c), "to numpy"),
    "thread": (lambda c, h: ThreadPoolExecutor(1).submit(torch.add, c, h).result(), MIXED),
}
STAY_ON_THE_CARD = {
    "host scalar": lambda c, h: h.sum() * c,
    "host index": lambda c, h: c[h.argmax(dim=1)],
    "host mask": lambda c, h: c[h > 0],
    "list index": lambda c, h: c[[0, 2]],
    "copy_": lambda c, h: c.copy_(h),
    "to": lambda c, h: h.to(c),
    "type_as": lambda c, h: h.type_as(c),
    "cast": lambda c, h: c.half().to(torch.float64),
    "pinned": lambda c, h: h.pin_memory().to("cuda", non_blocking=True),
    "like": lambda c, h: torch.zeros_like(c) + c.new_ones(3) + c.new_tensor([1, 2, 3]),
    "factories": lambda c, h: torch.eye(3, device=c.device) + torch.tensor([1, 2, 3], device="cuda"),
    "as_tensor": lambda c, h: torch.as_tensor(h.numpy(), device=c.device),
    "one_hot": lambda c, h: F.one_hot(c.argmax(dim=1), 3),
    "where": lambda c, h: torch.where(c > 0, 1.0, 0.0),
    "deepcopy": lambda c, h: copy.deepcopy(c),
    "sparse": lambda c, h: c.to_sparse_csr() @ c,
    "built sparse": lambda c, h: torch.sparse_coo_tensor(c.argsort()[:2], c[0], (3, 3)).coalesce() @ c,
    "linalg": lambda c, h: torch.linalg.solve(c @ c.T, torch.linalg.eigh(c @ c.T)[1]) + torch.cdist(c, c),
    "lowrank": lambda c, h: torch.pca_lowrank(c, 2)[2].sum() + c.quantile(0.3) + c.T.cov(),
    "generator": lambda c, h: torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(0)),
}


@pytest.fixture
def pair(card):
    host = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
    return host.to(card), host


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_refuses(name, pair):
    call, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(*pair)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", STAY_ON_THE_CARD)
def test_allows(name, pair, card):
    result = STAY_ON_THE_CARD[name](*pair)
    assert (result.device, result.is_cuda, result.is_cpu) == (card, True, False)
    assert pair[1].is_cpu


def test_values_come_back_to_the_host(pair, tmp_path):
    on_card, on_host = pair
    assert on_card.tolist() == on_card.cpu().numpy().tolist() == on_host.tolist()
    assert torch.equal(torch.empty(3, 3).copy_(on_card), on_host)
    assert torch.equal(load(save({"x": on_card}))["x"], on_host)
    save_file({"x": on_card}, tmp_path / "file")
    assert torch.equal(load_file(tmp_path / "file", device="cuda:0")["x"], on_card)
    torch.save(on_card, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), on_host)
    assert "cuda:0" in repr(on_card)


def test_gradients_return_to_their_side_and_backward_is_under_the_rules(pair):
    on_card, on_host = (tensor.requires_grad_() for tensor in pair)
    (on_host.cuda()[1:] * on_card[0]).sum().backward()
    assert on_host.grad.is_cpu and on_card.grad.is_cuda
    on_card.register_hook(lambda gradient: gradient * torch.ones(3))
    with pytest.raises(RuntimeError, match=MIXED):
        on_card.sum().backward()


@pytest.mark.parametrize("wait", ["cpu", "tolist", "nonzero", "unique"])
def test_a_wait_for_the_card_can_be_forbidden(pair, wait):
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            getattr(pair[0], wait)()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def from_transformers(kind, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, num_labels=3, **sizes)
    return transformers.AutoModelForImageClassification.from_config(config)


def tiny_torchvision_vit():
    model = torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 16, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


SWIN = {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 1), "window_size": 4}
MODELS = {
    "timm resnet": lambda: timm.create_model("test_resnet", num_classes=3),
    "timm swin": lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=32, **SWIN),
    "fx": lambda: torch.fx.symbolic_trace(timm.create_model("test_convnext", num_classes=3)),
    "torchvision vit": tiny_torchvision_vit,
    "transformers swin": lambda: from_transformers("swin", image_size=32, **SWIN),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_ordinary_model_trains_in_mixed_precision(name, card):
    torch.manual_seed(0)
    original = MODELS[name]().to(card)
    model, seen = copy.deepcopy(original), []
    last = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    last.register_forward_hook(lambda layer, inputs, logits: seen.append((logits.device, logits.dtype)))
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
    scaler, images = torch.amp.GradScaler("cuda", init_scale=8), torch.randn(2, 3, 32, 32)
    with torch.autocast("cuda", torch.float16):
        outputs = checkpoint(model, images.to(card), use_reentrant=False)
    scaler.scale(getattr(outputs, "logits", outputs).float().square().mean()).backward()
    scaler.step(optimiser)
    scaler.update()
    assert seen[0] == (card, torch.float16)
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    assert not all(map(torch.equal, model.parameters(), original.parameters()))
    with pytest.raises(RuntimeError, match=f"{MIXED}|should be the same"):
        model(images)


def test_the_ops_pass_their_self_checks_and_agree_with_the_host(card_with_triton):
    for op in (audoformer_kernels.mmd, audoformer_kernels.ema_norm):
        assert op.resolve_backend(card_with_triton) == "triton"

    def results(device):
        rows = torch.randn(3, 6, 8, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
        (x, y, z), labels = rows, torch.arange(6, device=device) % 2
        values = [
            audoformer_kernels.mk_mmd(x, y),
            audoformer_kernels.cmk_mmd(x, labels, y, labels),
            *audoformer_kernels.add_ema_norm(x, y, z, z[0], z[1], 0.9, 1e-6),
        ]
        values += torch.autograd.grad(sum(value.square().sum() for value in values), rows)
        values.append(audoformer_kernels.knn_vote(x.detach(), y.detach(), labels, 2, k=3))
        assert {value.device for value in values} == {device}
        return [value.cpu() for value in values]

    torch.testing.assert_close(results(card_with_triton), results(torch.device("cpu")), rtol=1e-4, atol=1e-4)


def test_nothing_is_left_patched():
    def state():
        return torch.zeros, torch.Tensor.to, torch.Tensor.device, torch.Generator, torch.cuda.is_available

    before = state()
    with pytest.raises(KeyError), simulated_card():
        raise KeyError
    assert state() == before
    assert torch._C._len_torch_dispatch_stack() == 0
