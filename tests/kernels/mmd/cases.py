"""Seeded inputs for each kind of MMD, and the check of a result against the oracle."""

from dataclasses import dataclass, field, replace

import torch

import audoformer_kernels
from tests.kernels.mmd.oracle import Oracle, by_differences, by_products
from tests.kernels.tolerance import assert_as_accurate_as_pytorch, largest_error

KINDS = ("plain", "weighted", "unbiased", "bandwidths", "hard", "hard-bandwidths", "soft", "soft-both")
CLASSES = 5


@dataclass
class Case:
    x: torch.Tensor
    y: torch.Tensor
    labels: tuple = ()
    options: dict = field(default_factory=dict)

    def to(self, device):
        labels = tuple(side.to(device) for side in self.labels)
        return replace(self, x=self.x.to(device), y=self.y.to(device), labels=labels)

    def loss(self, x, y, library=audoformer_kernels, **options):
        if self.labels:
            return library.cmk_mmd(x, self.labels[0], y, self.labels[1], **self.options | options)
        return library.mk_mmd(x, y, **self.options | options)

    def run(self, function=None, **options):
        """The loss and both gradients."""
        x, y = self.x.detach().requires_grad_(), self.y.detach().requires_grad_()
        loss = (function or self.loss)(x, y, **options)
        return loss.detach(), *torch.autograd.grad(loss, (x, y))


def make_case(kind, n=20, m=27, width=24, *, dtype=torch.float32, seed=0, origin=0.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, width, generator=generator) + origin
    y = torch.randn(m, width, generator=generator) * 1.2 + 0.3 + origin

    def hard(rows):
        labels = torch.randint(-1, CLASSES, (rows,), generator=generator)
        labels[0] = 0
        return labels

    def soft(rows):
        return (2 * torch.randn(rows, CLASSES, generator=generator)).softmax(1)

    kernels = {"bandwidths": [0.3 * width, 1.7 * width, 11.0 * width], "weights": [0.5, 0.2, 0.3]}
    labels, options = {
        "plain": ((), {}),
        "weighted": ((), {"weights": [0.4, 0.0, 0.1, 0.2, 0.3]}),
        "unbiased": ((), {"unbiased": True}),
        "bandwidths": ((), kernels),
        "hard": ((hard(n), hard(m)), {}),
        "hard-bandwidths": ((hard(n), hard(m)), {"bandwidths": kernels["bandwidths"]}),
        "soft": ((hard(n), soft(m)), {}),
        "soft-both": ((soft(n), soft(m)), kernels),
    }[kind]
    return Case(x.to(dtype), y.to(dtype), labels, options)


def assert_matches_oracle(case, *results):
    """PyTorch's error is that of the worse of its two usual forms: broadcast differences, matrix products."""
    case = case.to("cpu")
    exact_loss, *exact_gradients = replace(case, x=case.x.double(), y=case.y.double()).run(library=Oracle())
    exact_gradient = torch.cat(exact_gradients)
    forms = [case.run(library=Oracle(form)) for form in (by_differences, by_products)]
    pytorch_loss = max((form[0] for form in forms), key=lambda loss: largest_error(loss, exact_loss))
    pytorch_gradient = max(
        (torch.cat(form[1:]) for form in forms), key=lambda gradient: largest_error(gradient, exact_gradient)
    )
    # The largest error of a few values is as much luck as a scalar's.
    gradient_scale = exact_gradient.abs().max() if exact_gradient.numel() < 1000 else None
    for loss, *gradients in results:
        # The loss is a difference of means of kernel values, which reach 1.
        assert_as_accurate_as_pytorch(loss, pytorch_loss, exact_loss, scale=1, name="the loss")
        assert_as_accurate_as_pytorch(
            torch.cat(gradients), pytorch_gradient, exact_gradient, scale=gradient_scale, name="the gradient"
        )


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0)
