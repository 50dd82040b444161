import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from audoformer.methods import refit
from audoformer.model.network import DomainMasks
from audoformer.model.storage import new_model
from audoformer.settings import Settings
from tests.support import tiny_model, write_backbone


def clusters(classes, width=32):
    torch.manual_seed(0)
    labels = torch.arange(classes).repeat(20)
    return 3 + torch.randn(classes, width)[labels] + torch.randn(len(labels), width), labels


def test_it_converges_to_scikit_learns_logistic_regression(backbone, monkeypatch):
    monkeypatch.setattr(refit, "_ITERATIONS", 400)
    model, (tokens, labels) = tiny_model(backbone).train(), clusters(3)
    refit.refit_head(model, tokens, F.one_hot(labels).float(), afresh=True)
    ridge = 0.1 * tokens.var(dim=0, correction=0).mean() + 1e-3 * tokens.square().mean()
    theirs = LogisticRegression(C=1 / (len(tokens) * ridge.item()), tol=1e-8, max_iter=1000)
    expected = theirs.fit(tokens.double(), labels).predict_proba(tokens.double())
    actual = refit.head_outputs(model, tokens)[1].softmax(dim=1)
    torch.testing.assert_close(actual, torch.from_numpy(expected).float(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", ["plain", "masked", "merged", "more classes than features"])
def test_the_neck_alone_takes_the_labels_and_trains_as_it_evaluates(tmp_path, kind):
    backbone = write_backbone(tmp_path / "vit", embed_dim=192, depth=1)
    names = [str(number) for number in range(300 if kind.startswith("more") else 5)]
    model = new_model(Settings(backbone=str(backbone), image_size=32), names).train()
    if kind == "masked":
        model.masks = DomainMasks()
        model.masks.embeddings.data[1] = torch.arange(256) % 2 - 0.5
    if kind == "merged":
        model.keep_classes({"0": "a", "4": "b", "2": "a", "1": "c"})
    tokens, labels = clusters(len(model.classes), 192)
    classifier = {key: value.clone() for key, value in model.classifier.state_dict().items()}
    refit.refit_head(model, tokens, F.one_hot(labels).float())
    logits = refit.head_outputs(model, tokens)[1]
    assert (logits.argmax(dim=1) == labels).float().mean() > 0.99
    assert model.neck.training
    torch.testing.assert_close(model.classifier.state_dict(), classifier, rtol=0, atol=0)
    norm = model.neck[1]
    variance, mean = torch.var_mean(model.neck[0](tokens), dim=0)
    torch.testing.assert_close((norm.running_mean, norm.running_var), (mean, variance))
