"""The compiler's failures that come late, and what it may capture."""

import itertools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import audoformer
from audoformer.runs.storage import load_model
from audoformer.runtime import hardware
from audoformer.runtime.processes import Processes
from audoformer.training.compiling import CompiledEncoder
from tests.support import QUICK, assert_same_training


@pytest.fixture
def adapt(tmp_path, source_model, confusing_images, monkeypatch):
    def call(name, by_default=True, **settings):
        monkeypatch.setattr(hardware, "should_compile", lambda *_: by_default)
        settings = QUICK | {"epochs": 1, "train_blocks": 1} | settings
        return audoformer.adapt(source_model, confusing_images, tmp_path / name, **settings)

    return call


def failing_capture(where):
    """Stands for `torch.compile`. CUDA graphs warm up in one call, and are captured in the next."""
    calls = itertools.count()

    def capture(*_):
        if next(calls) == 1:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def compiled(encode, *arguments):
        if where == "forward" and torch.is_grad_enabled():
            capture()
        encoded = encode(*arguments)
        if where == "backward" and encoded.requires_grad:
            encoded.register_hook(capture)
        return encoded

    return lambda encode, **_: lambda *arguments: compiled(encode, *arguments)


@pytest.mark.parametrize(
    ("where", "settings"),
    [("forward", {}), ("backward", {"preset": "paper"}), ("backward", {"method": "shot++"})],
    ids=str,
)
def test_a_failed_capture_costs_no_step(adapt, tmp_path, monkeypatch, where, settings):
    adapt("eager", False, **settings)
    monkeypatch.setattr(torch, "compile", failing_capture(where))
    summary = adapt("fallen back", **settings)
    assert summary.backends["compile"] is False and "during capture" in " ".join(summary.warnings)
    assert_same_training(tmp_path / "fallen back", tmp_path / "eager")
    monkeypatch.setattr(torch, "compile", failing_capture(where))
    with pytest.raises(audoformer.TrainingError, match="--no-compile"):
        adapt("asked", compile=True, **settings)


def test_a_backward_pass_that_does_not_compile_costs_no_step(adapt, tmp_path, monkeypatch):
    def broken(graph, inputs):
        raise OSError("ptxas failed")

    adapt("eager", False)
    backend = aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=broken)
    compile_by = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda encode, **options: compile_by(encode, backend=backend, **options)
    )
    assert "ptxas failed" in " ".join(adapt("fallen back").warnings)
    assert_same_training(tmp_path / "fallen back", tmp_path / "eager")


def test_gradients_reach_the_images_and_the_models_own_error_is_its_own(source_model, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda encode, **_: encode)
    model, failures = load_model(source_model)[0], []
    encoder = CompiledEncoder(model, Processes(torch.device("cpu")), "fp32", failures.append)
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    gradients = [
        torch.autograd.grad(encode(2 * images, False, None).exp().sum(), images)
        for encode in (encoder, model.encode)
    ]
    torch.testing.assert_close(*gradients)
    with pytest.raises(RuntimeError):
        encoder(images[:, :2], False, None)
    assert failures == []


@pytest.mark.parametrize(
    ("size", "adm_use", "graphs"), [(1, "always", True), (2, "in passes", True), (2, "always", False)]
)
def test_no_sum_over_processes_is_captured_in_a_cuda_graph(source_model, monkeypatch, size, adm_use, graphs):
    modes, model = [], load_model(source_model)[0]
    monkeypatch.setattr(torch, "compile", lambda _, mode, **__: modes.append(mode))
    model.adm_use = adm_use
    CompiledEncoder(model, Processes(torch.device("cuda", 0), 0, size), "bf16", print)
    assert modes == ["reduce-overhead" if graphs else None]
