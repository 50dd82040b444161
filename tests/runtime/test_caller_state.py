"""A call gives the same result whatever state torch and the environment are in, and leaves that state."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import audoformer
from audoformer.core.caller_state import default_torch_state
from tests.support import QUICK, assert_same_training, predictions


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "float64": lambda: default_dtype(torch.float64),
    "default device": lambda: default_device("meta"),
    "device context": lambda: torch.device("meta"),
}


def torch_state():
    return (
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_cache_enabled(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.backends.cudnn.conv.fp32_precision,
    )


@pytest.mark.parametrize("state", STATES)
def test_predictions_are_the_same_under_any_state(source_model, target_images, state):
    expected = audoformer.predict(source_model, target_images, **QUICK)
    with STATES[state]():
        before = torch_state()
        assert audoformer.predict(source_model, target_images, **QUICK) == expected
        assert audoformer.predict(audoformer.load(source_model), target_images, **QUICK) == expected
        assert torch_state() == before


def test_mixed_precision_sees_new_weights_inside_the_callers_autocast():
    layer = nn.Linear(1, 1, bias=False)
    outputs = []
    with torch.autocast("cpu"), default_torch_state():
        for value in (1.0, 2.0):
            nn.init.constant_(layer.weight, value)
            with torch.autocast("cpu"):
                outputs.append(layer(torch.ones(1, 1)).item())
    assert outputs == [1.0, 2.0]


def test_calls_in_threads_succeed_and_leave_the_flags(target_images):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

    def call(_):
        return audoformer.predict(module, target_images, image_size=32, mean="0.5", std="0.5", **QUICK)

    before, expected = torch_state(), call(0)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(call, range(6))) == [expected] * 6
    assert torch_state() == before


@pytest.mark.parametrize("environment", [{"RANK": "1"}, {"RANK": "1", "WORLD_SIZE": "2"}], ids=str)
def test_a_rank_without_a_process_group_writes(
    source_model, target_images, tmp_path, monkeypatch, environment
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    audoformer.adapt(source_model, target_images, tmp_path / "run", epochs=0, **QUICK)
    audoformer.predict(tmp_path / "run", target_images, tmp_path / "p.csv", **QUICK)
    assert len(predictions(tmp_path / "p.csv")) == len(predictions(tmp_path / "run/predictions.csv")) == 37


@pytest.mark.parametrize("state", ["autocast", "inference_mode", "float64", "default device"])
def test_training_is_the_same_under_any_state(source_model, target_images, tmp_path, state):
    settings = QUICK | {"epochs": 1, "preset": "paper", "precision": "bf16", "cache_dir": "off"}
    audoformer.adapt(source_model, target_images, tmp_path / "outside", **settings)
    with STATES[state]():
        before = torch_state()
        audoformer.adapt(source_model, target_images, tmp_path / "inside", **settings)
        assert torch_state() == before
    assert_same_training(tmp_path / "inside", tmp_path / "outside", tolerance=0)
