"""Runs the examples in docs/kernels.md, and compares them with the losses that they replace."""

import re
from pathlib import Path

import pytest
import torch

from tests.kernels.mmd.oracle import by_differences

PAGE = Path(__file__).parents[3] / "docs" / "kernels.md"


@pytest.fixture(scope="module")
def example():
    names = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
            exec(block, names)
    return names


def pooled_distances(example):
    rows = torch.cat([example["source"], example["target"]]).double()
    return by_differences(rows, rows), len(example["source"])


def five_summed_kernels(distances):
    narrowest = distances.detach().sum() / (len(distances) ** 2 - len(distances)) / 4
    return sum(torch.exp(-distances / (narrowest * 2**step)) for step in range(5))


def assert_same_loss_and_gradient(example, name, expected):
    torch.testing.assert_close(example[name], expected.float())
    ours, theirs = (torch.autograd.grad(loss, example["source"])[0] for loss in (example[name], expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


def test_guassian_kernel(example):
    distances, n = pooled_distances(example)
    k = five_summed_kernels(distances)
    expected = (k[:n, :n] + k[n:, n:] - k[:n, n:] - k[n:, :n]).mean()
    assert_same_loss_and_gradient(example, "guassian_kernel_loss", expected)


def test_tllib(example):
    distances, n = pooled_distances(example)
    k = sum(torch.exp(-distances / (2 * alpha * distances.detach().mean())) for alpha in example["alphas"])
    within = (1 - torch.eye(n, dtype=k.dtype)) / (n * (n - 1))
    expected = (within * (k[:n, :n] + k[n:, n:])).sum() - 2 * k[:n, n:].sum() / n**2 + 2 / (n - 1)
    assert_same_loss_and_gradient(example, "tllib_loss", expected)


def test_lmmd(example):
    distances, n = pooled_distances(example)
    k = five_summed_kernels(distances)
    one_hot = torch.nn.functional.one_hot(example["source_labels"]).double()
    probabilities = example["target_logits"].double().softmax(1)
    shared = sorted(set(example["source_labels"].tolist()) & set(probabilities.argmax(1).tolist()))
    s, t = ((weights / weights.sum(0))[:, shared] for weights in (one_hot, probabilities))
    expected = (s @ s.T * k[:n, :n] + t @ t.T * k[n:, n:] - 2 * s @ t.T * k[:n, n:]).sum() / len(shared)
    assert_same_loss_and_gradient(example, "lmmd_loss", expected)
