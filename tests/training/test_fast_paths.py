"""Every exact fast path trains as `--reference` does."""

import functools

import pytest
import torch

import audoformer
from audoformer.data.loaders.decoder import BatchDecoder
from audoformer.data.loaders.pixels import PixelSource
from audoformer.data.preprocessing import Preprocessing
from audoformer.reporting import Reporter
from audoformer.runs.storage import load_model
from audoformer.runtime import hardware
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings
from audoformer.training.feeds import PixelFeed, StateFeed
from audoformer.training.methods.im import InformationMaximisation
from audoformer.training.trainer import Trainer
from tests.support import QUICK, assert_same_training, logged

EXACT = {"cached_views": 0, "live_banks": False}
TERMS = ("loss", "im", "cst", "cmk")
CPU = torch.device("cpu")


@pytest.fixture
def adapt(tmp_path, source_model, confusing_images, monkeypatch):
    monkeypatch.setattr("audoformer.training.trainer._STEPS_BETWEEN_LOGS", 1)

    def call(name, **settings):
        summary = audoformer.adapt(
            source_model,
            confusing_images,
            tmp_path / name,
            **QUICK | {"epochs": 2, "beta": 0.1, "lr": 0.01} | settings,
        )
        return tmp_path / name, summary.backends

    return call


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train_blocks": 1},
        {"grad_checkpoint": True},
        {"preset": "paper"},
        {"knn": "faiss"},
        {"knn": "torch"},
        {"compile": True, "train_blocks": 2},
    ],
    ids=str,
)
def test_exact_paths_follow_the_reference_step_by_step(adapt, settings):
    if settings.get("knn") == "faiss":
        pytest.importorskip("faiss")
    torch._dynamo.utils.counters.clear()
    shared = {name: settings.get(name) for name in ("train_blocks", "preset")}
    reference, plain = adapt("reference", reference=True, **shared)
    fast, backends = adapt("fast", **EXACT, **settings)
    assert plain == {
        "mmd": "reference",
        "knn": "reference",
        "loader": "torch",
        "compile": False,
        "precision": "fp32",
    }
    assert (backends["mmd"], backends["compile"]) == ("cpu", "compile" in settings)
    assert len(logged(fast)) == 6 and any(line["cmk"] > 0 for line in logged(fast))
    assert_same_training(fast, reference, TERMS)
    # One graph trains and one classifies, though the batches have 13 and 12 images.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == (2 if "compile" in settings else 0)


@pytest.mark.parametrize("images_held", [0, 20])
def test_the_cache_budget_changes_only_the_speed(adapt, images_held):
    two_views = 2 * 2 * 17 * 32 * 4
    whole, _ = adapt("whole", train_blocks=1, cached_views=2)
    part, backends = adapt("part", train_blocks=1, cached_views=2, cache_gib=images_held * two_views / 2**30)
    assert backends["loader"] == "torch"
    assert_same_training(part, whole, TERMS)


def test_kept_views_are_reused_only_for_the_same_inputs(adapt, tmp_path, monkeypatch):
    compute, computed = StateFeed._state, []
    monkeypatch.setattr(StateFeed, "_state", lambda *arguments: computed.append(1) or compute(*arguments))
    settings = {"train_blocks": 1, "cached_views": 2, "cache_dir": tmp_path / "views"}
    first, _ = adapt("first", **settings)
    again, _ = adapt("again", **settings)
    assert len(computed) == 2 * 3  # a view is three batches
    assert_same_training(again, first, tolerance=0)
    adapt("other crop", **settings, seed=1)
    assert len(computed) == 3 * 3
    adapt("other blocks", **settings | {"train_blocks": 2})
    assert len(computed) == 5 * 3
    for file in (tmp_path / "views").iterdir():
        file.write_bytes(file.read_bytes()[:-10])
    assert_same_training(adapt("damaged", **settings)[0], first, tolerance=0)


@pytest.fixture
def parts(source_model, confusing_images):
    model, _ = load_model(source_model)
    preprocessing = Preprocessing(32, (0.5,) * 3, (0.5,) * 3)
    paths = sorted(confusing_images.rglob("*.jpg"))
    return model, PixelSource(paths, BatchDecoder([preprocessing], Settings(), CPU, Reporter(quiet=True)))


def test_cached_views_keep_to_the_budget_and_take_turns(parts):
    model, loader = parts
    model.backbone.train_last(1)
    feed = StateFeed(loader, Settings(), 2, model.backbone, Processes(CPU), "fp32")
    feed.fill(100_000, [], Reporter(quiet=True))
    assert 90_000 < feed.cache.nbytes <= 100_000
    batch = [torch.tensor([30, 0, 1, 31])]
    centred, shifted = (model.backbone.frozen_state(next(loader.inputs(batch, view))) for view in feed.views)
    even = (batch[0] % 2 == 0)[:, None, None, None]
    torch.testing.assert_close(next(feed.inputs(batch, None)), centred)
    torch.testing.assert_close(next(feed.inputs(batch, 0)), centred.where(even, shifted))
    torch.testing.assert_close(next(feed.inputs(batch, 1)), shifted.where(even, centred))


def test_a_labelling_pass_changes_no_buffer_and_restores_each_mode(parts):
    model, loader = parts
    settings, some = Settings(precision="fp32"), torch.arange(9)
    place = PixelFeed(loader, settings), settings, Processes(CPU), Reporter(quiet=True)
    trainer = Trainer(
        model,
        InformationMaximisation(),
        *place,
        epochs=1,
        train_indices=some,
        eval_indices=some,
        adm_use="always",
    )
    state = {key: value.clone() for key, value in model.state_dict().items()}
    trainer.observe(some)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.neck[1].training and not model.adm.norm1.training


def test_mixed_precision_stays_near_fp32(adapt):
    mixed, backends = adapt("mixed", precision="bf16", train_blocks=1, epochs=1)
    full, _ = adapt("full", train_blocks=1, epochs=1)
    assert backends["precision"] == "bf16"
    assert logged(mixed)[0]["im"] != logged(full)[0]["im"]
    assert logged(mixed)[0]["im"] == pytest.approx(logged(full)[0]["im"], abs=0.02)


@pytest.mark.parametrize(("capability", "precision"), [((8, 6), "bf16"), ((7, 5), "fp16"), ((6, 1), "fp32")])
def test_precision_goes_by_the_card(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert hardware.choose_precision("auto", torch.device("cuda", 0)) == precision


@pytest.mark.parametrize("native", [True, False])
def test_precision_goes_by_the_processor(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert hardware.choose_precision("auto", CPU) == ("bf16" if native else "fp32")


def test_a_broken_compiler_is_passed_over_unless_it_was_asked_for(adapt, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no Python.h")

    eager, _ = adapt("eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=broken))
    monkeypatch.setattr(hardware, "should_compile", lambda *_: True)
    with pytest.raises(audoformer.TrainingError, match="--no-compile"):
        adapt("asked", compile=True)
    chosen, backends = adapt("chosen")
    assert backends["compile"] is False
    assert "without torch.compile" in (chosen / "summary.json").read_text()
    assert_same_training(chosen, eager)


def test_only_long_runs_on_a_working_gpu_compile_by_default(monkeypatch):
    gpu = torch.device("cuda", 0)
    assert not hardware.should_compile(Settings(), CPU, 1e18)
    monkeypatch.setattr(hardware.ema_norm, "resolve_backend", lambda _: "triton")
    assert [hardware.should_compile(Settings(), gpu, flops) for flops in (1e15, 1e17)] == [False, True]
    assert not hardware.should_compile(Settings(compile=False), gpu, 1e17)
