"""A training step never waits for the device, and a GPU trains as the reference does."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import audoformer
from audoformer.reporting import Reporter
from audoformer.runs.storage import load_model
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings
from audoformer.training.methods import ADAPTATIONS
from audoformer.training.methods.source import SourceTraining
from audoformer.training.placing import open_feed
from audoformer.training.trainer import Trainer
from tests.support import QUICK, assert_same_training, default_method, image_set, logged


@pytest.fixture(params=["source", "audoformer", "shot", "shot++", "aad", "nrc"])
def started_trainer(request, source_model, confusing_images):
    def start(device, **chosen):
        model, images = load_model(source_model)[0], image_set(confusing_images)
        settings, everyone = Settings(batch_size=8, beta=0.1, epochs=2, **chosen), torch.arange(len(images))
        if request.param == "source":
            method, adm_use = SourceTraining(model, settings, everyone % 3), "always"
        elif request.param == "audoformer":
            method, adm_use = default_method(model, len(images), device), "in passes"
        else:
            method, adm_use = ADAPTATIONS[request.param](), "never"
        place = Processes(device), Reporter(quiet=True)
        feed = open_feed(model, images, settings, *place, 2, method.needs_pixels, adm_use != "never")
        trainer = Trainer(
            model,
            method,
            feed,
            settings,
            *place,
            epochs=2,
            train_indices=everyone,
            eval_indices=everyone,
            adm_use=adm_use,
            first_move=0.1 * (adm_use != "never"),
        )
        trainer.start()
        return trainer

    return start


def test_a_step_reads_no_value_and_has_no_shape_that_depends_on_one(started_trainer):
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            by_position = op is torch.ops.aten.index.Tensor and args[1][0].dtype != torch.bool
            seen.append((op, bool(waiting & set(op.tags)) and not by_position))
            return op(*args, **(kwargs or {}))

    trainer = started_trainer(torch.device("cpu"))
    batch = next(trainer.batches([torch.arange(8)], 0))
    trainer.step(batch)  # the first reads how far the embeddings moved
    with Watch():
        trainer.step(batch)
    assert any("fused_sgd" in str(op) for op, _ in seen)
    assert [op for op, waits in seen if waits] == []


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"train_blocks": 1}], ids=str)
def test_steps_on_a_gpu_never_synchronise(started_trainer, settings):
    trainer = started_trainer(torch.device("cuda", 0), **settings)
    list(trainer.epoch(0))
    steps = trainer.epoch(1)
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(trainer.steps_per_epoch - 2):
            next(steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.optimiser.steps == 2 * trainer.steps_per_epoch - 1


@pytest.fixture
def run_on_gpu(tmp_path, backbone, source_images, confusing_images, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    common = QUICK | {
        "backbone": backbone,
        "image_size": 32,
        "device": "cuda",
        "source_epochs": 2,
        "epochs": 2,
        "adm": True,
        "lr": 0.01,
    }

    def call(name, **settings):
        mmd = {"beta": 0.1} if settings.get("method", "audoformer") == "audoformer" else {}
        audoformer.run(source_images, confusing_images, tmp_path / name, **common | mmd | settings)
        return tmp_path / name

    return call


@pytest.mark.gpu
def test_a_gpu_follows_the_reference(run_on_gpu):
    plain, fast = run_on_gpu("plain", reference=True), run_on_gpu("fast", live_banks=False)
    assert json.loads((fast / "adapted/summary.json").read_text())["backends"]["mmd"] == "triton"
    for stage in ("source", "adapted"):
        assert_same_training(fast / stage, plain / stage)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["audoformer", "shot++"])
def test_cuda_graphs_follow_eager_steps(run_on_gpu, method):
    counters = torch._dynamo.utils.counters
    counters.clear()
    eager, graphed = (run_on_gpu(str(on), method=method, train_blocks=1, compile=on) for on in (False, True))
    assert counters["stats"]["unique_graphs"] > 0 and counters["inductor"]["cudagraph_skips"] == 0
    for stage in ("source", "adapted"):
        assert_same_training(graphed / stage, eager / stage)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_trains_a_gpu_model(run_on_gpu, precision):
    losses = [
        line["loss"] for line in logged(run_on_gpu("half", precision=precision, source_epochs=6) / "source")
    ]
    full = [line["loss"] for line in logged(run_on_gpu("full", source_epochs=6) / "source")]
    # The loss scaler may skip the first few steps.
    assert losses[0] - losses[-1] > (full[0] - full[-1]) / 2 > 0
