"""`auto` must run the fast back end. A fallback gives the same values, so only these tests notice one."""

import importlib
from unittest import mock

import pytest
import torch

from audoformer_kernels import cpp, selection
from tests.kernels.calls import tiny_calls

# For each op: its folder, the function that launches its Triton kernels, and its C++ kernel.
FAST_PATHS = {
    "mk_mmd": ("mmd", "_survey", "audoformer_mmd"),
    "cmk_mmd": ("mmd", "_survey", "audoformer_mmd"),
    "knn_search": ("knn", "nearest", "audoformer_knn"),
    "knn_vote": ("knn", "vote", "audoformer_knn"),
    "add_ema_norm": ("ema_norm", "forward", None),
    "crop_flip_normalise": ("augment", "crop_flip_normalise", "audoformer_crop"),
}


def runs_triton(name, device):
    folder, function, _ = FAST_PATHS[name]
    backend = importlib.import_module(f"audoformer_kernels.{folder}.triton_backend")
    call = tiny_calls(device)[name]
    call()  # The first call also runs the self-check, which launches the kernels even if it then fails.
    with mock.patch.object(backend, function, wraps=getattr(backend, function)) as launcher:
        call()
    return launcher.called


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAST_PATHS)
def test_auto_runs_triton_on_a_card(card_with_triton, name):
    assert runs_triton(name, card_with_triton)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAST_PATHS)
def test_a_fallback_would_be_noticed(card_with_triton, monkeypatch, name):
    monkeypatch.setattr(selection, "_verdicts", {})
    monkeypatch.setattr(selection, "_find_problem", lambda *_: "it is broken")
    with pytest.warns(RuntimeWarning, match="not using the triton back end"):
        assert not runs_triton(name, card_with_triton)


@pytest.mark.parametrize("name", [name for name, (_, _, kernel) in FAST_PATHS.items() if kernel])
def test_auto_runs_cpp_on_a_cpu(name):
    with mock.patch.object(cpp, "load_library", return_value=mock.Mock(wraps=cpp.load_library())) as load:
        tiny_calls(torch.device("cpu"))[name]()
    getattr(load(), FAST_PATHS[name][2]).assert_called_once()
