import math

import pytest
import torch

from audoformer.core.outputs import Outputs
from audoformer.training.methods.losses import (
    both_cross_entropies,
    information_maximisation,
    self_distillation,
)


def logs(rows):
    return torch.tensor(rows).log()


def entropy(*shares):
    return -sum(share * math.log(share) for share in shares)


def test_information_maximisation():
    expected = (entropy(0.9, 0.1) + entropy(0.3, 0.7)) / 2 - entropy(0.6, 0.4)
    assert information_maximisation(logs([[0.9, 0.1], [0.3, 0.7]])).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_information_maximisation_is_finite_for_a_class_nobody_predicts():
    logits = torch.tensor([[500.0, 0.0, -500.0], [0.0, 500.0, -500.0]], requires_grad=True)
    loss = information_maximisation(logits)
    assert loss.item() == pytest.approx(-math.log(2))
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


def test_cross_entropy_of_both_heads_with_smoothing():
    outputs = Outputs(None, logs([[0.8, 0.2]]), torch.zeros(1, 2), logs([[0.4, 0.6]]), None)
    expected = -0.95 * math.log(0.8 * 0.4) - 0.05 * math.log(0.2 * 0.6)
    assert both_cross_entropies(outputs, torch.tensor([0]), 0.1).item() == pytest.approx(expected)


def test_distillation_teaches_the_adm_and_leaves_the_teacher_alone():
    parts = torch.zeros(1, 2), logs([[0.8, 0.2]]), torch.tensor([[3.0, 4.0]]), logs([[0.5, 0.5]])
    outputs = Outputs(*(part.requires_grad_() for part in parts), None)
    loss = self_distillation(outputs)
    loss.backward()
    assert loss.item() == pytest.approx(5 + 0.8 * math.log(0.8 / 0.5) + 0.2 * math.log(0.2 / 0.5))
    assert [part.grad is not None for part in parts] == [False, False, True, True]
