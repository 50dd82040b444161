"""Which model a run hands back, and that no default step can wreck one."""

import json
import sys

import pytest
import torch

import audoformer
from audoformer.core.judge import Forecast, Judge
from audoformer.training import optimiser
from audoformer.training.methods.audoformer import AudoFormerMethod
from audoformer.training.methods.source import SourceTraining
from tests.support import QUICK, logged, weights, write_images


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("many"), (40, 40, 40), seed=1, haze=0.6)


def backbone_changed(run, model):
    old, new = weights(model), weights(run)
    return any(not torch.equal(old[key], new[key]) for key in old if key.startswith("backbone."))


def test_the_bare_command_fits_the_head_and_never_enters_training(tmp_path, source_model, target_images):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        summary = audoformer.adapt(source_model, target_images, tmp_path, **QUICK)
    finally:
        sys.setprofile(None)
    assert summary.kept == "head" and not backbone_changed(tmp_path, source_model)
    assert not [file for file in files if "audoformer/training/" in file]
    assert (
        f"label {summary.holdout_agreement:.0f}% of the time"
        in audoformer.report(tmp_path, quiet=True).read_text()
    )


@pytest.mark.parametrize("epochs", [0, 1])
def test_likely_harm_hands_back_the_original(command, tmp_path, source_model, monkeypatch, epochs):
    monkeypatch.setattr(Judge, "forecast", lambda *_: Forecast(risk=0.9, gain=40))
    status, out, err = command(f"adapt --model {{model}} --data {{target}} --out {{tmp}} --epochs {epochs}")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (status, summary["kept"], summary["changed_predictions"]) == (0, "original", 0)
    torch.testing.assert_close(weights(tmp_path), weights(source_model), rtol=0, atol=0)
    assert (out + err).count("Keep the original") == 1 and "Use the adapted" not in out + err


def test_fine_tuning_holds_images_out_and_is_kept_where_it_does_as_well(
    tmp_path, source_model, many, monkeypatch
):
    trained_on, losses = set(), AudoFormerMethod.losses
    monkeypatch.setattr(
        AudoFormerMethod, "losses", lambda m, s: trained_on.update(s.indices.tolist()) or losses(m, s)
    )
    summary = audoformer.adapt(source_model, many, tmp_path, epochs=2, **QUICK)
    assert summary.kept == "fine-tuned" and backbone_changed(tmp_path, source_model)
    assert 85 < len(trained_on) < 105 and summary.accuracy_after > 95


def test_training_that_goes_wrong_stops_and_gives_way_to_the_head(tmp_path, source_model, many, monkeypatch):
    audoformer.adapt(source_model, many, tmp_path / "head", **QUICK)
    losses = AudoFormerMethod.losses
    monkeypatch.setattr(AudoFormerMethod, "losses", lambda m, step: -100 * losses(m, step)["cst"])
    monkeypatch.setattr(optimiser, "rate_that_moves", lambda *_: 0.05)
    summary = audoformer.adapt(source_model, many, tmp_path / "run", epochs=9, **QUICK)
    assert summary.kept == "head" and "stopped early" in summary.health["reasons"][-1]
    assert len(logged(tmp_path / "run")) == 1
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "head"), rtol=0, atol=0)
    told = audoformer.adapt(source_model, many, tmp_path / "told", epochs=2, lr=0.01, refit=False, **QUICK)
    assert (told.kept, told.health["verdict"]) == ("fine-tuned", "collapse")


def test_fine_tuning_is_not_kept_where_classes_are_absent(tmp_path, source_model):
    images = write_images(tmp_path / "two", (30, 30, 0), seed=1, haze=0.3)
    summary = audoformer.adapt(source_model, images, tmp_path / "run", epochs=1, **QUICK)
    assert "too few images" in summary.health["reasons"][-1] and not backbone_changed(
        tmp_path / "run", source_model
    )


@pytest.mark.parametrize("unit", [1e-3, 1, 30])
def test_the_rate_moves_any_model_as_far(unit):
    random = torch.Generator().manual_seed(0)
    rows, weight = torch.randn(32, 16, generator=random), unit * torch.randn(16, 8, generator=random) / 100
    weight.grad, start = torch.randn(16, 8, generator=random), weight.clone()
    step = optimiser.rate_that_moves(0.3, [weight], lambda: rows @ weight) * weight.grad.sign()
    assert torch.equal(weight, start)
    moved = (rows @ step).norm() / ((rows - rows.mean(dim=0)) @ weight).norm()
    assert float(moved) == pytest.approx(0.3, rel=0.01)


def test_the_source_stage_never_ends_under_a_probe(tmp_path, backbone, source_images, monkeypatch):
    monkeypatch.setattr(optimiser, "rate_that_moves", lambda *_: 1.0)
    monkeypatch.setattr(
        SourceTraining, "supervised_losses", lambda _, outputs, __: {"loss": outputs.embeddings.var(0).sum()}
    )
    settings = {"backbone": backbone, "image_size": 32, "holdout": 0.3, "adm": False}
    summary = audoformer.train_source(source_images, tmp_path, **settings, **QUICK)
    probe, wrecked = (line["holdout_accuracy"] for line in logged(tmp_path, "refresh"))
    assert (
        wrecked
        < probe
        == summary.accuracy_after
        == audoformer.evaluate(tmp_path, source_images, **QUICK).accuracy
    )


@pytest.mark.parametrize(("room", "epochs"), [(0, 0), (101, 4)])
def test_a_guide_fine_tunes_unasked_only_where_the_head_falls_short(
    tmp_path, backbone, source_model, many, monkeypatch, room, epochs
):
    monkeypatch.setattr("audoformer.jobs.fine_tuning._ROOM_TO_LEARN", room)
    audoformer.adapt(source_model, many, tmp_path, guide=backbone, **QUICK)
    assert len(logged(tmp_path)) == epochs


@pytest.mark.parametrize(("chosen", "most"), [({}, 60), ({"epochs": 1}, 120)], ids=["unasked", "asked"])
def test_unasked_fine_tuning_of_a_large_target_keeps_to_the_labelled_sample(
    tmp_path, backbone, source_model, many, monkeypatch, chosen, most
):
    monkeypatch.setattr("audoformer.jobs.fine_tuning._ROOM_TO_LEARN", 101)
    monkeypatch.setattr("audoformer.core.sample._ROWS_A_CLASS", 20)
    monkeypatch.setattr("audoformer.core.sample._FEWEST_ROWS", 20)
    trained_on, losses = set(), AudoFormerMethod.losses
    monkeypatch.setattr(
        AudoFormerMethod, "losses", lambda m, s: trained_on.update(s.indices.tolist()) or losses(m, s)
    )
    summary = audoformer.adapt(source_model, many, tmp_path, guide=backbone, **QUICK, **chosen)
    assert 0.7 * most < len(trained_on) < most and summary.accuracy_after > 95


@pytest.mark.parametrize("gradient", [torch.nan, torch.inf, 0.0])
def test_a_step_that_overflowed_sets_no_rate(gradient):
    weight = torch.eye(4)
    weight.grad = torch.full((4, 4), gradient)
    assert optimiser.rate_that_moves(0.3, [weight], lambda: 1 * weight) == 0
