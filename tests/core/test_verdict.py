"""The verdict is right about plain cases, and it acts."""

import pytest
import torch

from audoformer import Adapter
from audoformer.core.adapter import fit_of
from audoformer.core.fitting import chosen_step
from audoformer.core.judge import Forecast, Judge
from tests.core.seen_by import accuracy, target

TASK = target(noise=1.5, error=2.0)
GOOD = target(noise=1.5, error=0.3)


def test_a_clear_gain_shows_no_sign_of_harm():
    adapter = Adapter().fit(*TASK[:2])
    assert accuracy(adapter.predict(*TASK[:2]), TASK.labels) > accuracy(TASK.logits, TASK.labels) + 0.1
    assert (
        adapter.health_["verdict"] == "no sign of harm" and "Use the adapted" in adapter.health_["next_step"]
    )


@pytest.mark.parametrize(
    ("logits", "verdict"),
    [
        (GOOD.logits + torch.tensor([50.0, 0, 0, 0, 0]), "collapse"),
        (GOOD.logits.roll(1, dims=1), "collapse"),
        (GOOD.logits[:, [1, 0, 2, 3, 4]], "likely harm"),
        (GOOD.logits + 1.5 * torch.randn(200, 5, generator=torch.Generator().manual_seed(0)), "likely harm"),
    ],
    ids=["one class", "renamed", "two exchanged", "noisy"],
)
def test_another_methods_harm_is_seen(logits, verdict):
    assert fit_of(Adapter().fit(*GOOD[:2])).sample.verdict_on(logits).verdict == verdict


def test_likely_harm_leaves_the_model_as_it_is(monkeypatch):
    monkeypatch.setattr(Judge, "forecast", lambda *_: Forecast(risk=0.9, gain=40))
    adapter = Adapter().fit(*TASK[:2])
    assert adapter.health_["verdict"] == "likely harm" and "Keep the original" in adapter.health_["next_step"]
    torch.testing.assert_close(adapter.predict_proba(*TASK[:2]), TASK.logits.softmax(dim=1))
    assert torch.equal(adapter.labels_, TASK.logits.argmax(dim=1))


def test_a_change_that_is_not_worth_its_risk_changes_no_prediction(monkeypatch):
    monkeypatch.setattr(Judge, "forecast", lambda *_: Forecast(risk=0.2, gain=1))
    adapter = Adapter().fit(*TASK[:2])
    assert adapter.health_["verdict"] == "unverified"
    assert torch.equal(adapter.predict(*TASK[:2]), TASK.logits.argmax(dim=1))


def test_a_shorter_step_is_taken_where_it_is_much_safer():
    assert (
        chosen_step({1.0: Forecast(0.1, 30, 40), 0.6: Forecast(0.02, 20, 25), 0.3: Forecast(0.01, 9, 10)})
        == 0.6
    )


@pytest.mark.parametrize(("seed", "lean"), [(0, 0.3), (0, 0.4), (1, 0.4)])
def test_a_common_class_of_several_kinds_is_not_shared_out(seed, lean):
    """Half of the images are of class 0. Each of its four kinds leans towards another class."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(8, 32, generator=generator)
    labels = torch.cat([torch.zeros(600, dtype=torch.long), 1 + torch.arange(600) % 7])
    kinds = centres[0].lerp(centres[1:5], lean) + 0.5 * torch.randn(4, 32, generator=generator)
    embeddings = torch.where(labels[:, None] == 0, kinds.repeat(300, 1), centres[labels])
    embeddings += 0.4 * torch.randn(1200, 32, generator=generator)
    logits = -torch.cdist(embeddings, centres).square() / 8
    adapter = Adapter().fit(embeddings, logits)
    assert accuracy(adapter.predict(embeddings, logits), labels) == accuracy(logits, labels) > 0.9
    assert adapter.health_["verdict"] == "unverified" and "whole groups" in adapter.health_["reasons"][0]
