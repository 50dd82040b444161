"""NRC and Tent against their papers' equations, written out a sample at a time."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import audoformer
from audoformer import InputError
from audoformer.training.methods import ADAPTATIONS
from audoformer.training.methods.banks import as_bank_rows
from tests.support import QUICK, outputs_of, started, step_on, tiny_model, weights


def nrc_by_the_paper(features, stored, batch, probs, k, m, r=0.1):
    def nearest(row, count):
        others = [other for other in range(len(features)) if other != row]
        return sorted(others, key=lambda other: -F.cosine_similarity(features[row], features[other], 0))[
            :count
        ]

    terms, affinities = dict.fromkeys(("neighbours", "expanded", "self"), 0), set()
    for i, p in zip(batch, probs, strict=True):
        terms["self"] -= stored[i] @ p / len(batch)
        for j in nearest(i, k):
            affinities.add(affinity := 1 if i in nearest(j, m) else r)
            terms["neighbours"] -= affinity * stored[j] @ p / len(batch)
            terms["expanded"] -= sum(r * stored[e] @ p for e in nearest(j, m) if e != i) / len(batch)
    assert affinities == {1, r}
    terms["diversity"] = sum(share * (share * probs.shape[1]).log() for share in probs.mean(dim=0))
    return terms | {"loss": sum(terms.values())}


@pytest.mark.parametrize(
    ("chosen", "k", "m"), [({}, 3, 2), ({"neighbours": 5, "expanded_neighbours": 3}, 5, 3)]
)
def test_nrc(backbone, chosen, k, m):
    draws, batch = torch.Generator().manual_seed(0), [7, 0, 12, 3, 18]
    features, logits = torch.randn(20, 4, generator=draws), torch.randn(20, 3, generator=draws)
    method, live = (
        started(ADAPTATIONS["nrc"](), tiny_model(backbone), **chosen),
        logits[batch].requires_grad_(),
    )
    bank = as_bank_rows(outputs_of(features, logits))
    actual = method.losses(step_on(outputs_of(features[batch], live), batch, bank=bank))
    expected = nrc_by_the_paper(features, logits.softmax(1), batch, live.softmax(1), k, m)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(terms["loss"], live) for terms in (actual, expected)))


def test_tents_loss_is_the_mean_entropy(backbone):
    method = started(ADAPTATIONS["tent"](), tiny_model(backbone))
    probs = [[0.7, 0.2, 0.1], [0.3, 0.3, 0.4]]
    outputs = outputs_of(torch.eye(2), torch.tensor(probs).log().requires_grad_())
    expected = -sum(p * math.log(p) for row in probs for p in row) / 2
    assert method.losses(step_on(outputs)).item() == pytest.approx(expected)


def test_what_each_trains(tmp_path, source_model, target_images):
    def changed(method):
        audoformer.adapt(
            source_model, target_images, tmp_path / method, method=method, train_blocks=1, **QUICK
        )
        before, after = weights(source_model), weights(tmp_path / method)
        return {key.rpartition(".")[0] for key in before if not torch.equal(before[key], after[key])}

    vit = {key.split("blocks.")[-1].removeprefix("backbone.").removeprefix("vit.") for key in changed("tent")}
    assert vit == {"2.norm1", "2.norm2", "norm", "neck.1"}
    assert {"classifier", "neck.0"} < changed("nrc")


def small_convnet(norm):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), norm, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_tent_steps_as_in_its_paper(tmp_path, target_images, monkeypatch, checkpointed):
    """One step on the whole set: batch statistics, and a gradient step on the scales and shifts alone."""
    torch.manual_seed(0)
    module, seen = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval(), []
    guest = ADAPTATIONS["tent"]
    losses = guest.losses
    monkeypatch.setattr(ADAPTATIONS["tent"], "needs_pixels", True)
    monkeypatch.setattr(
        "audoformer.models.heap._LARGEST_REUSED", 2**20
    )  # which would cut the batch in chunks
    monkeypatch.setattr(guest, "losses", lambda self, step: seen.append(step.pixels()) or losses(self, step))
    settings = {"image_size": 32, "batch_size": 64, "epochs": 1, "weight_decay": 0, "lr": 1.0}
    audoformer.adapt(
        module,
        target_images,
        tmp_path / "run",
        method="tent",
        grad_checkpoint=checkpointed,
        **QUICK | settings,
    )

    norms = [layer.train() for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    affine = [weight for norm in norms for weight in norm.parameters()]
    probs = module(seen[0]).softmax(dim=1)
    (-(probs * probs.log()).sum(dim=1).mean()).backward()
    torch.optim.SGD(affine, lr=0.1, momentum=0.9, nesterov=True).step()
    torch.testing.assert_close(audoformer.load(tmp_path / "run")(seen[0]), module.eval()(seen[0]))


def test_tent_on_a_module_of_ones_own(tmp_path, target_images):
    settings = QUICK | {"method": "tent", "image_size": 32}
    audoformer.adapt(small_convnet(nn.BatchNorm2d(8)), target_images, tmp_path / "with", **settings)
    (mean,) = (value for key, value in weights(tmp_path / "with").items() if key.endswith("running_mean"))
    assert mean.any()
    with pytest.raises(InputError, match="normalisation layers"):
        audoformer.adapt(small_convnet(nn.Identity()), target_images, tmp_path / "without", **settings)
