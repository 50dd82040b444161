import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from audoformer.core.head import HeadUpdate
from audoformer.models import head_update, probe
from audoformer.models.network import DomainMasks
from tests.support import tiny_model, write_backbone


def clusters(classes, width=32):
    torch.manual_seed(0)
    labels = torch.arange(classes).repeat(20)
    return 3 + torch.randn(classes, width)[labels] + torch.randn(len(labels), width), labels


def logits_of(model, embeddings):
    return head_update.head_outputs(model, embeddings).logits


def test_it_converges_to_scikit_learns_logistic_regression(backbone, monkeypatch):
    monkeypatch.setattr(probe, "_DESCENT", probe._DESCENT._replace(steps=400))
    model, (embeddings, labels) = tiny_model(backbone).train(), clusters(3)
    head_update.fit_afresh(model, embeddings, F.one_hot(labels).float())
    ridge = 0.1 * embeddings.var(dim=0, correction=0).mean() + 1e-3 * embeddings.square().mean()
    theirs = LogisticRegression(C=1 / (len(embeddings) * ridge.item()), tol=1e-8, max_iter=1000)
    expected = theirs.fit(embeddings.double(), labels).predict_proba(embeddings.double())
    actual = logits_of(model, embeddings).softmax(dim=1)
    torch.testing.assert_close(actual, torch.from_numpy(expected).float(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", ["plain", "masked", "merged", "more classes than features"])
def test_the_neck_alone_takes_the_labels_and_trains_as_it_evaluates(tmp_path, kind):
    backbone = write_backbone(tmp_path / "vit", embed_dim=192, depth=1)
    names = [str(number) for number in range(300 if kind.startswith("more") else 5)]
    model = tiny_model(backbone, names).train()
    if kind == "masked":
        model.masks = DomainMasks()
        model.masks.embeddings.data[1] = torch.arange(256) % 2 - 0.5
    if kind == "merged":
        model.keep_classes({"0": "a", "4": "b", "2": "a", "1": "c"})
    embeddings, labels = clusters(len(model.classes), 192)
    classifier = {key: value.clone() for key, value in model.classifier.state_dict().items()}
    targets, reach = F.one_hot(labels).float(), head_update.reachable_logits(model)
    update = probe.fit_probe(embeddings, logits_of(model, embeddings), targets, reach)
    head_update.absorb(model, update, embeddings)
    logits = logits_of(model, embeddings)
    assert (logits.argmax(dim=1) == labels).float().mean() > 0.99
    assert model.neck.training
    torch.testing.assert_close(model.classifier.state_dict(), classifier, rtol=0, atol=0)
    norm = model.neck[1]
    variance, mean = torch.var_mean(model.neck[0](embeddings), dim=0)
    torch.testing.assert_close((norm.running_mean, norm.running_var), (mean, variance))


@pytest.mark.parametrize("classes", [5, 300])
def test_any_update_of_the_heads_inputs_is_taken_exactly(backbone, classes):
    model, (embeddings, _) = tiny_model(backbone, list(map(str, range(classes)))).eval(), clusters(5)
    before = head_update.head_outputs(model, embeddings)
    inputs = head_update.head_inputs(model, before)
    update = HeadUpdate(torch.randn(inputs.shape[1], classes) / 10, torch.randn(classes), 1.7)
    head_update.absorb_exactly(model, update, embeddings)
    torch.testing.assert_close(
        logits_of(model, embeddings), update.apply(inputs, before.logits), atol=1e-3, rtol=0
    )
