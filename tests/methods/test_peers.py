"""Each peer's loss on a case small enough to work out with the `math` module."""

import math
from types import SimpleNamespace

import pytest
import torch

import audoformer
from audoformer import InputError
from audoformer.core.outputs import Outputs
from audoformer.settings import SETTINGS, Settings
from audoformer.training.methods import ADAPTATIONS
from audoformer.training.methods.gsfda import MaskedSourceTraining
from audoformer.training.methods.shot_plus_plus import confident_labels, mixmatch_targets, mixmatch_terms
from audoformer.training.methods.source import SourceTraining
from tests.support import QUICK, at_angles, logged, outputs_of, started, step_on, tiny_model, weights

# Each image's chance of class 0. Their nearest other images are 1, 0, 3, 2, and the next 2, 2, 1, 1.
PROBS = [0.9, 0.4, 0.3, 0.1]
ANGLES = (0.0, 20, 70, 100)


def logits_of(probs):
    return torch.tensor([[chance, 1 - chance] for chance in probs]).log()


OUTPUTS = outputs_of(at_angles(*ANGLES), logits_of(PROBS), at_angles(*ANGLES), logits_of(PROBS))


def entropy(chance):
    return -chance * math.log(chance) - (1 - chance) * math.log(1 - chance)


def dot(first, second):
    return PROBS[first] * PROBS[second] + (1 - PROBS[first]) * (1 - PROBS[second])


IM = sum(map(entropy, PROBS)) / 4 - entropy(sum(PROBS) / 4)
# The second image lies with the first, so its centroid label overrules its own prediction.
SHOT = IM - 0.3 * math.log(0.9 * 0.4 * 0.7 * 0.9) / 4


def refreshed(name, model=None, **settings):
    method = started(ADAPTATIONS[name](), model, **settings)
    method.refresh(0, OUTPUTS)
    return method


def loss(method, progress=0.0):
    terms = method.losses(step_on(OUTPUTS, progress=progress))
    return (terms["loss"] if isinstance(terms, dict) else terms).item()


def test_the_help_names_every_method():
    assert sorted(ADAPTATIONS) == [
        "aad",
        "adabn",
        "audoformer",
        "gsfda",
        "im",
        "nrc",
        "shot",
        "shot++",
        "tent",
    ]
    assert all(name in SETTINGS["method"].metadata["help"] for name in ADAPTATIONS)


def test_im():
    assert loss(refreshed("im")) == pytest.approx(IM, abs=1e-6)


def test_shot():
    method = refreshed("shot")
    assert method.labels.tolist() == [0, 0, 1, 1]
    assert loss(method) == pytest.approx(SHOT, abs=1e-6)


def test_aad():
    attraction = (dot(0, 1) + dot(1, 0) + dot(2, 3) + dot(3, 2)) / 4
    overlap = sum(dot(a, b) for a in range(4) for b in range(4) if a != b) / 4
    assert loss(refreshed("aad", neighbours=1), progress=0.3) == pytest.approx(
        overlap / 4 - attraction, abs=1e-6
    )


@pytest.fixture
def masked(backbone):
    """A model whose source mask is the first 64 channels, and whose target mask is channels 32 to 127."""
    model = tiny_model(backbone)
    training = started(MaskedSourceTraining(model, Settings(), torch.arange(4) % 3), model)
    embeddings = model.masks.embeddings.data.fill_(-1)
    embeddings[0, :64] = embeddings[1, 32:128] = 1
    return model, training


def test_gsfda(masked):
    pairs = [(0, 1), (0, 2), (1, 0), (1, 2), (2, 3), (2, 1), (3, 2), (3, 1)]
    expected = -sum(math.log(dot(*pair)) for pair in pairs) / 4 - entropy(sum(PROBS) / 4)
    assert loss(refreshed("gsfda", masked[0])) == pytest.approx(expected, abs=1e-6)


def test_gsfdas_source_stage_adds_the_masked_classifier_and_sparsity(masked):
    model, training = masked
    labels, outputs = torch.arange(4) % 3, model.head(model.encode(torch.randn(4, 3, 32, 32), False, None))
    usual = started(SourceTraining(model, Settings(), labels), model).losses(step_on(outputs))["loss"]
    through_source = model.classifier(outputs.features * (torch.arange(256) < 64))
    extra = torch.nn.functional.cross_entropy(through_source, labels, label_smoothing=0.1)
    torch.testing.assert_close(
        training.losses(step_on(outputs))["loss"], usual + extra + 0.75 * (64 / 256 + 64 / 192)
    )


def test_gsfda_gives_the_sources_channels_no_gradient(masked):
    model, _ = masked
    refreshed("gsfda", model)
    model(torch.randn(4, 3, 32, 32)).square().sum().backward()
    for gradient in (model.neck[0].weight.grad, model.neck[1].weight.grad, model.classifier.direction.grad.T):
        assert gradient[:64].abs().max() < 1e-30 < gradient[64:128].abs().min()


def test_shot_plus_plus_tells_the_rotation_from_the_pair_of_features():
    images = torch.zeros(4, 1, 2, 2)
    images[:, 0, 0, 0] = 1
    upright = torch.nn.functional.pad(OUTPUTS.features, (0, 254)).requires_grad_()

    def forward(turned=None):
        # The lit corner moves anticlockwise, so these four channels are the one-hot number of turns.
        features = (
            upright
            if turned is None
            else torch.nn.functional.pad(turned.flatten(1)[:, [0, 2, 3, 1]], (0, 252))
        )
        return OUTPUTS._replace(features=features)

    method = refreshed("shot++", SimpleNamespace(feature_width=256), epochs=2)
    method.rotation_weight.data[:, 256:260] = math.log(7) * torch.eye(4)
    total = method.losses(step_on(OUTPUTS, forward=forward, pixels=lambda: images))["loss"]
    assert total.item() == pytest.approx(SHOT - 0.6 * math.log(7 / 10), abs=1e-6)
    total.backward()
    assert upright.grad is None


def test_mixmatch_labels_the_same_share_of_each_class():
    # Four of the eight are below the mean entropy, all of class 0; each class still keeps its surer half.
    logits = logits_of([0.99, 0.999, 0.98, 0.97, 0.3, 0.45, 0.2, 0.4])
    assert confident_labels(logits).tolist() == [0, 0, -1, -1, 1, -1, 1, -1]


def test_mixmatchs_targets_and_terms():
    targets = mixmatch_targets(torch.tensor([1, -1]), [logits_of([0.9, 0.8]), logits_of([0.9, 0.4])])
    torch.testing.assert_close(targets, torch.tensor([[0, 1], [0.36 / 0.52, 0.16 / 0.52]]))
    terms = mixmatch_terms(logits_of([0.2, 0.5]), targets, torch.tensor([True, False]))
    assert [term.item() for term in terms] == pytest.approx([-math.log(0.8), (0.36 / 0.52 - 0.5) ** 2])


def test_mixmatch_mixes_images_and_targets_alike(monkeypatch):
    images, seen = torch.tensor([1.0, 0.0])[:, None, None, None].expand(2, 1, 8, 8), []

    def forward(mixed):
        seen.append(mixed)
        return Outputs(*(part[:2] for part in OUTPUTS))._replace(logits=logits_of([0.8, 0.4]))

    method = refreshed("shot++", SimpleNamespace(feature_width=256), epochs=2)
    method.labels = torch.tensor([0, -1])
    draws = SimpleNamespace(
        integers=lambda *_, **__: torch.tensor([0, 0]),
        permutation=lambda _: torch.tensor([1, 0]).numpy(),
        beta=lambda *_: 0.75,
    )
    monkeypatch.setattr("audoformer.training.methods.shot_plus_plus.generator", lambda *_: draws)
    total = method.losses(step_on(OUTPUTS, [0, 1], 0.75, forward=forward, pixels=lambda: images))["loss"]
    assert seen[-1][:, 0, 0, 0].tolist() == [0.75, 0.25]
    guess = 0.16 / 0.52
    first, second = 0.75 + 0.25 * guess, 0.25 + 0.75 * guess
    expected = -first * math.log(0.8) - (1 - first) * math.log(0.2) + 50 * (0.4 - second) ** 2
    assert total.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["im", "shot", "shot++", "gsfda", "aad"])
def test_each_method_repairs_a_shifted_domain(tmp_path, backbone, source_images, target_images, name):
    settings = {"backbone": backbone, "image_size": 32, "train_blocks": 1, "source_epochs": 4, "epochs": 7}
    result = audoformer.run(source_images, target_images, tmp_path, method=name, **settings, **QUICK)
    assert result.adapted.accuracy_before < 70 and result.adapted.accuracy_after > 90
    assert audoformer.evaluate(tmp_path, target_images, **QUICK).accuracy == result.adapted.accuracy_after
    old, new = weights(tmp_path / "source"), weights(tmp_path / "adapted")
    assert torch.equal(old["classifier.direction"], new["classifier.direction"]) == (name != "gsfda")
    assert all("nuclear_norm" in line for line in logged(tmp_path / "adapted", "refresh"))
    if name == "shot++":
        assert ["rotation" in line for line in logged(tmp_path / "adapted")] == [True] * 4 + [False] * 3


def test_a_method_refuses_what_it_cannot_use(tmp_path, backbone, source_images, source_model, target_images):
    with pytest.raises(InputError, match="--temperature has no effect without --pseudo-labels centroids"):
        audoformer.adapt(source_model, target_images, tmp_path, temperature=1)
    with pytest.raises(InputError, match=r"--beta has no effect on --method shot"):
        audoformer.adapt(source_model, target_images, tmp_path / "a", method="shot", beta=1)
    with pytest.raises(InputError, match="source --method gsfda"):
        audoformer.adapt(source_model, target_images, tmp_path / "a", method="gsfda")
    audoformer.train_source(
        source_images, tmp_path / "s", backbone=backbone, image_size=32, epochs=1, adm=False
    )
    assert not any(key.startswith("adm.") for key in weights(tmp_path / "s"))
    assert not (tmp_path / "a").exists()
    audoformer.adapt(tmp_path / "s", target_images, tmp_path / "a", adm_loss=True, **QUICK)
    assert logged(tmp_path / "a", "distil")
