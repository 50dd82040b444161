"""A training step never waits for the device, and a GPU trains as the reference does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import audoformer
from audoformer.methods import ADAPTATIONS
from audoformer.methods.source import SourceTraining
from audoformer.model.storage import load_model
from audoformer.reporting import Reporter
from audoformer.settings import Settings
from audoformer.training.distributed import World
from audoformer.training.prepare import prepare_training
from tests.support import QUICK, assert_same_training


@pytest.fixture(params=["source", "audoformer", "shot", "shot++", "aad"])
def started_loop(request, source_model, confusing_images):
    def start(device, **chosen):
        model, paths = load_model(source_model)[0], sorted(confusing_images.rglob("*.jpg"))
        settings = Settings(batch_size=8, **chosen)
        if request.param == "source":
            method = SourceTraining(model, settings, device, torch.arange(len(paths)) % 3)
        else:
            method = ADAPTATIONS[request.param](model, settings, device, len(paths))
        loop, _ = prepare_training(method, paths, World(device), Reporter(quiet=True), lambda _: None)
        loop.start()
        return loop

    return start


def test_a_step_reads_no_value_and_has_no_shape_that_depends_on_one(started_loop):
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            by_position = op is torch.ops.aten.index.Tensor and args[1][0].dtype != torch.bool
            seen.append((op, bool(waiting & set(op.tags)) and not by_position))
            return op(*args, **(kwargs or {}))

    loop = started_loop(torch.device("cpu"))
    batch = next(loop.runner.batches([torch.arange(8)], 0))
    with Watch():
        loop.step(batch)
    assert any("fused_sgd" in str(op) for op, _ in seen)
    assert [op for op, waits in seen if waits] == []


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"train_blocks": 1}], ids=str)
def test_steps_on_a_gpu_never_synchronise(started_loop, settings):
    loop = started_loop(torch.device("cuda", 0), **settings)
    list(loop.epoch(0))
    steps = loop.epoch(1)
    next(steps)  # the refresh may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(loop.steps_per_epoch - 2):
            next(steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loop.optimiser.steps == 2 * loop.steps_per_epoch - 1


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_follows_the_reference(tmp_path, source_model, confusing_images, monkeypatch, compiled):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    common = QUICK | {"device": "cuda", "epochs": 3, "cached_views": 0, "live_banks": False}
    audoformer.adapt(source_model, confusing_images, tmp_path / "plain", reference=True, **common)
    summary = audoformer.adapt(source_model, confusing_images, tmp_path / "fast", compile=compiled, **common)
    assert summary.backends["mmd"] == "triton"
    assert_same_training(tmp_path / "fast", tmp_path / "plain", ("im", "cst", "cmk"))
