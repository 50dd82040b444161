import warnings

import pytest
import torch

from audoformer_kernels import selection
from audoformer_kernels.selection import first_working

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def forget_verdicts(monkeypatch):
    monkeypatch.setattr(selection, "_verdicts", {})


def square_trial(backend, device, generator):
    if backend == "crashing":
        raise RuntimeError("no kernel image")
    x = torch.randn(4, 4, generator=generator).to(device).requires_grad_()
    value = (x @ x).sum()
    (gradient,) = torch.autograd.grad(value, x)
    factor = {"wrong": 1.1, "nan": float("nan")}.get(backend, 1.0)
    return value, gradient * factor


def choose(*candidates):
    return first_working("square", CPU, candidates, square_trial)


def test_takes_a_back_end_that_agrees():
    assert choose("right", "fallback") == "right"


@pytest.mark.parametrize(
    ("broken", "reason"), [("wrong", "disagrees"), ("nan", "disagrees"), ("crashing", "no kernel image")]
)
def test_warns_once_and_takes_the_next(broken, reason):
    with pytest.warns(RuntimeWarning, match=f"square: not using the {broken} back end on cpu.*{reason}"):
        assert choose(broken, "right", "fallback") == "right"
    with warnings.catch_warnings(action="error"):
        assert choose(broken, "fallback") == "fallback"


def test_tries_once_for_each_device():
    tried = []

    def trial(backend, device, generator):
        tried.append((backend, device.type))
        return [torch.arange(3)]

    for device in ("cpu", "meta", "cpu", "meta"):
        first_working("count", torch.device(device), ("fast", "fallback"), trial)
    assert tried == [("fast", "cpu"), ("reference", "cpu"), ("fast", "meta"), ("reference", "meta")]


def test_ignores_the_callers_modes_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert choose("right", "fallback") == "right"
    assert torch.equal(torch.get_rng_state(), state)


def test_skips_an_untried_back_end_during_graph_capture(monkeypatch):
    assert choose("right", "fallback") == "right"
    with monkeypatch.context() as patch:
        patch.setattr(selection, "_is_capturing", lambda device: True)
        assert choose("untried", "fallback") == "fallback"
        assert choose("right", "fallback") == "right"
    assert choose("untried", "fallback") == "untried"


def test_first_call_can_be_inside_a_full_graph():
    def scale(x):
        first = first_working("square", x.device, ("right", "fallback"), square_trial)
        second = first_working("square", x.device, ("wrong", "fallback"), square_trial)
        return x * (len(first) + 10 * len(second))

    with pytest.warns(RuntimeWarning, match="disagrees"):
        result = torch.compile(scale, fullgraph=True, backend="eager")(torch.ones(1))
    assert result.item() == len("right") + 10 * len("fallback")
