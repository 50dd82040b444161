"""The logits are whatever the model's own forward pass says they are."""

import copy
import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune

import audoformer
from audoformer import InputError
from tests.models.libraries.support import assert_close, by_us
from tests.models.libraries.test_any_classifier import PIXELS, adapted
from tests.support import QUICK, predictions

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


class Net(nn.Module):
    """SHOT's three parts, and an `ending` that makes the output from the features and the logits."""

    def __init__(self, head=lambda: nn.Linear(12, 3), ending=lambda features, logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 16, 3, 2)
        self.bottleneck, self.head, self.ending = nn.Linear(16, 12), head(), ending

    def forward(self, images):
        features = self.bottleneck(self.conv2(self.conv1(images).relu()).relu().mean(dim=(2, 3)))
        return self.ending(features, self.head(features))


class NormalisesInput(nn.Linear):
    def forward(self, x):
        return super().forward(8 * F.normalize(x))


class Cosine(nn.Linear):
    def forward(self, x):
        return 10 * F.linear(F.normalize(x), F.normalize(self.weight))


class Matrix(nn.Module):
    def __init__(self, distances=False):
        super().__init__()
        self.matrix, self.distances = nn.Parameter(torch.randn((3, 12) if distances else (12, 3))), distances

    def forward(self, x):
        return -(x[:, None] - self.matrix).square().sum(dim=2) if self.distances else x @ self.matrix


@dataclasses.dataclass
class Result:
    features: torch.Tensor
    scores: torch.Tensor


def pixels_of(model, images, **settings):
    return torch.stack(list(map(audoformer.load(model, **settings).preprocess, images)))


HEADS = {
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(12, 3)),
    "weight_norm of the whole": lambda: nn.utils.weight_norm(nn.Linear(12, 3), dim=None),
    "parametrised weight_norm": lambda: parametrizations.weight_norm(nn.Linear(12, 3, bias=False)),
    "normalises its input": lambda: NormalisesInput(12, 3),
    "bare matrix": Matrix,
}
# The ending, and the probabilities that its output stands for.
ENDINGS = {
    "softmax": (lambda f, z: z.softmax(dim=1), lambda y: y),
    "cold softmax": (lambda f, z: (z / 0.07).softmax(dim=1), lambda y: y),
    "log-softmax": (lambda f, z: z.log_softmax(dim=1), torch.exp),
    "features first": (lambda f, z: (f.relu(), z), lambda y: y[1].softmax(dim=1)),
    "logits first": (lambda f, z: (z, f.relu(), None), lambda y: y[0].softmax(dim=1)),
    "probabilities too": (lambda f, z: [z.softmax(dim=1), z], lambda y: y[0]),
    "dict": (lambda f, z: {"f": f.relu(), "loss": z.sum(), "out": z}, lambda y: y["out"].softmax(dim=1)),
    "dataclass": (lambda f, z: Result(f.relu(), z), lambda y: y.scores.softmax(dim=1)),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", [*HEADS, *ENDINGS])
def test_a_linear_head_of_any_kind_adapts_and_goes_back_in_its_own_form(
    tmp_path, kind, images, target_images
):
    ending, probabilities = ENDINGS.get(kind, (lambda f, z: z, lambda y: y.softmax(dim=1)))
    module = Net(HEADS.get(kind, lambda: nn.Linear(12, 3)), ending).eval()
    pixels = pixels_of(module, images, **PIXELS)
    before = probabilities(module(pixels))
    assert_close(by_us(module, images, **PIXELS).softmax(dim=1), before)
    assert audoformer.load(module, **PIXELS).backbone.embedding_width == 12
    with warnings.catch_warnings(action="ignore"):
        run = adapted(module, target_images, tmp_path / "run", **PIXELS)
    audoformer.export(run, tmp_path / "back.pth")
    module.load_state_dict(torch.load(tmp_path / "back.pth"))
    after = probabilities(module(pixels))
    assert_close(after, by_us(run, images).softmax(dim=1))
    assert not torch.allclose(after, before, atol=1e-3)


@pytest.mark.parametrize("kind", ["softmax", "prior"])
def test_it_can_be_compiled_and_cached(kind, images):
    module = Net(HEADS["weight_norm"], ENDINGS[kind][0]) if kind in ENDINGS else OTHERS[kind]()
    with warnings.catch_warnings(action="ignore"):
        backbone, pixels = audoformer.load(module, **PIXELS).backbone, pixels_of(module, images, **PIXELS)
    expected = backbone.embed(pixels)
    assert_close(torch.compile(backbone.embed, backend="aot_eager")(pixels), expected)
    backbone.train_last(1)
    assert_close(backbone.embed(backbone.frozen_state(pixels), from_state=True), expected)


def test_the_head_is_no_block():
    parts = (
        nn.Conv2d(3, 4, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 12),
        HEADS["weight_norm"](),
    )
    assert audoformer.load(nn.Sequential(*parts), **PIXELS).backbone.blocks.names == ["0", "3"]


def test_a_sigmoid_gives_the_models_own_predictions(images):
    module = Net(lambda: nn.Linear(12, 1), lambda f, z: z.sigmoid().squeeze(1))
    expected = module(pixels_of(module, images, **PIXELS))
    assert_close(by_us(module, images, **PIXELS).softmax(dim=1)[:, 1], expected)
    module = Net(ending=lambda f, z: z.sigmoid())
    with pytest.warns(UserWarning, match="multi-label"):
        assert_close(by_us(module, images, **PIXELS).sigmoid(), module(pixels_of(module, images, **PIXELS)))


def test_of_two_linear_outputs_the_one_that_is_read_is_named(images):
    module = Net(ending=lambda f, z: (f, z))
    with pytest.warns(UserWarning, match="Number 2, with 3 columns"):
        assert_close(by_us(module, images, **PIXELS), module(pixels_of(module, images, **PIXELS))[1])


def test_an_auxiliary_head_that_runs_last_is_not_the_head(images):
    auxiliary = nn.Linear(12, 3)
    module = Net(ending=lambda f, z: (z, auxiliary(f)))
    with pytest.warns(UserWarning, match="Number 1, with 3 columns"):
        assert_close(by_us(module, images, **PIXELS), module(pixels_of(module, images, **PIXELS))[0])


def lifted():
    """A ReLU after it changes none of the probe's logits."""
    head = nn.Linear(12, 3)
    head.bias.data += 100
    return nn.Sequential(head, nn.ReLU())


OTHERS = {
    "cosine": lambda: Net(lambda: Cosine(12, 3)),
    "pruned": lambda: Net(lambda: prune.l1_unstructured(nn.Linear(12, 3), "weight", 0.5)),
    "relu": lambda: Net(lifted),
    "prior": lambda: Net(ending=lambda f, z: z + torch.arange(3)),
    "distances": lambda: Net(lambda: Matrix(distances=True)),
}


@pytest.mark.filterwarnings("ignore:The model's 3 outputs")
@pytest.mark.parametrize("kind", OTHERS)
def test_a_head_that_cannot_hold_any_matrix_adapts_but_is_not_exported(tmp_path, kind, images, target_images):
    module = OTHERS[kind]().eval()
    assert_close(by_us(module, images, **PIXELS), module(pixels_of(module, images, **PIXELS)))
    run = adapted(module, target_images, tmp_path / "run", **PIXELS)
    written = [float(row["confidence"]) for row in predictions(run / "predictions.csv")]
    stored = [row.confidence for row in audoformer.predict(run, target_images, **QUICK)]
    assert stored == pytest.approx(written, abs=1e-3)
    with pytest.raises(InputError, match=r"\.onnx"):
        audoformer.export(run, tmp_path / "back.pth")


def test_a_mean_of_probabilities_is_read_as_probabilities(images):
    other = nn.Linear(12, 3)
    module = Net(ending=lambda f, z: (z.softmax(dim=1) + (9 * other(f)).softmax(dim=1)) / 2)
    with pytest.warns(UserWarning, match="only as ONNX"):
        assert_close(by_us(module, images, **PIXELS).exp(), module(pixels_of(module, images, **PIXELS)))


@pytest.mark.parametrize("kind", ["softmax", "distances"])
def test_onnx_takes_them_too(tmp_path, kind, images, target_images):
    onnxruntime = pytest.importorskip("onnxruntime")
    module = Net(HEADS["weight_norm"], ENDINGS[kind][0]) if kind in ENDINGS else OTHERS[kind]()
    run = adapted(module, target_images, tmp_path / "run", epochs=0, **PIXELS)
    audoformer.export(run, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"images": pixels_of(run, images).numpy()})
    assert_close(torch.from_numpy(logits), by_us(run, images))


def test_an_encoder_is_not_taken_for_a_classifier():
    resnet = torchvision.models.resnet.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1])
    vit = torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 32)
    resnet.fc = vit.heads = nn.Identity()
    for module in (resnet, vit):
        with pytest.raises(InputError, match="no classification head"):
            audoformer.load(module, **PIXELS)


@pytest.mark.filterwarnings("ignore")
def test_a_live_inception_has_its_own_size_and_keeps_its_auxiliary_heads(tmp_path, target_images):
    inception = torchvision.models.inception_v3(num_classes=3, init_weights=False)
    assert audoformer.load(inception).preprocessing.image_size == 299
    module = torchvision.models.googlenet(num_classes=3, init_weights=False)
    before = copy.deepcopy(module.aux1.state_dict())
    audoformer.export(adapted(module, target_images, tmp_path / "run", **PIXELS), tmp_path / "back.pth")
    module.load_state_dict(torch.load(tmp_path / "back.pth"))
    torch.testing.assert_close(module.aux1.state_dict(), before, rtol=0, atol=0)
