"""New normalisation statistics: taken where the camera has changed, and only there."""

import copy
import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.layers import BatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import audoformer
from audoformer.jobs import assessment, repair
from audoformer.models.architecture import Architecture
from audoformer.models.embedding.embed import BatchEncoder
from audoformer.models.module_backbone import ModuleBackbone
from audoformer.models.normalisation import Renewal, visiting_layers
from audoformer.runs.opening import open_model
from tests.support import QUICK, weights

SIDE = 32
HOW = QUICK | {"image_size": SIDE, "resize": "squash", "mean": (0.5,) * 3, "std": (0.25,) * 3}


def stripes(count, seed, classes=(0, 1, 2), dim=False):
    """Pictures whose class is the direction of their stripes: upright, rising or falling."""
    random = np.random.default_rng(seed)
    labels = np.resize(classes, count)
    down, across = np.mgrid[:SIDE, :SIDE]
    pictures = []
    for label in labels:
        angle = (0, 1, -1)[label] + random.normal(0, 0.1)
        wave = np.sin(
            random.uniform(0.7, 1.1) * (across * np.cos(angle) + down * np.sin(angle)) + random.uniform(0, 7)
        )
        light = random.uniform(0.35, 0.65, 3) + 0.2 * wave[..., None] + random.normal(0, 0.1, (SIDE, SIDE, 3))
        pictures.append(255 * (0.15 * light if dim else light).clip(0, 1))
    return np.uint8(pictures), torch.tensor(labels)


def as_inputs(pictures):
    return (torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255 - 0.5).contiguous() / 0.25


def saved(folder, pictures, labels):
    for number, (picture, label) in enumerate(zip(pictures, labels.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / str(label) / f"{number}.png")
    return folder


def small_cnn(norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 5, stride=2), norm(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, stride=2), norm(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3)),
    )


@torch.no_grad()
def accuracy_on(model, pictures, labels):
    return float((model(as_inputs(pictures)).argmax(dim=1) == labels).float().mean())


def accuracy(model, dim):
    return accuracy_on(model, *stripes(90, seed=9, dim=dim))


def changed(run, model):
    """The names of the backbone's tensors that differ from those of the module that was adapted."""
    new = {name.removeprefix("backbone.module."): value for name, value in weights(run).items()}
    old = {name: value for name, value in model.state_dict().items() if not name.startswith("8.")}
    return {name for name, value in old.items() if not torch.equal(new[name], value)}


STATISTICS = {"1.running_mean", "1.running_var", "4.running_mean", "4.running_var"}


@pytest.fixture(scope="module")
def cnn():
    pictures, labels = stripes(96, seed=0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = small_cnn()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(90):
        optimiser.param_groups[0]["lr"] = 0.01 * (step < 50)  # the statistics then settle
        optimiser.zero_grad()
        F.cross_entropy(model(as_inputs(pictures)), labels).backward()
        optimiser.step()
    assert accuracy(model.eval(), dim=False) > 0.95 and accuracy(model, dim=True) < 0.5
    return model


@pytest.fixture(scope="module")
def dim(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("dim"), *stripes(60, seed=1, dim=True))


@pytest.fixture(scope="module")
def repaired(tmp_path_factory, cnn, dim):
    out = tmp_path_factory.mktemp("repaired")
    return out, audoformer.adapt(cnn, dim, out, **HOW)


@pytest.fixture(scope="module")
def traced(tmp_path_factory, cnn):
    """The run of the unrepaired module, which opens as a trace with no layer objects."""
    clean = saved(tmp_path_factory.mktemp("clean"), *stripes(60, seed=2))
    audoformer.adapt(cnn, clean, out := tmp_path_factory.mktemp("traced"), epochs=0, **HOW)
    return out


def test_a_dim_camera_is_repaired_by_statistics_alone(repaired, cnn):
    run, summary = repaired
    assert summary.kept == "renormalised" and summary.health["untried"] == []
    assert {"1.running_mean", "1.running_var"} <= changed(run, cnn) <= STATISTICS
    assert accuracy(audoformer.load(run), dim=True) > 0.95
    assert accuracy(cnn, dim=True) < 0.5  # the user's own module is as it was


@pytest.mark.parametrize("norm", [FrozenBatchNorm2d, nn.SyncBatchNorm, BatchNormAct2d])
def test_other_kinds_of_layer_get_the_same_statistics(tmp_path, repaired, cnn, dim, norm):
    model = small_cnn(norm).eval()
    model.load_state_dict(cnn.state_dict())
    assert audoformer.adapt(model, dim, tmp_path, **HOW).kept == "renormalised"
    for name in STATISTICS:
        key = f"backbone.module.{name}"
        torch.testing.assert_close(weights(tmp_path)[key], weights(repaired[0])[key])


def test_a_traced_module_is_repaired(tmp_path, traced, dim):
    summary = audoformer.adapt(audoformer.load(traced), dim, tmp_path, epochs=1, **QUICK)
    assert summary.kept in ("renormalised", "fine-tuned")
    assert accuracy(audoformer.load(tmp_path), dim=True) > 0.95


def test_a_chain_keeps_the_statistics_of_its_earlier_images(tmp_path, traced, cnn, dim):
    summary = audoformer.adapt(traced, dim, tmp_path, **QUICK)
    assert summary.kept in ("original", "head") and not changed(tmp_path, cnn)
    (held_back,) = summary.health["untried"]
    assert "held back a gain of about" in held_back and "start afresh" in held_back


@pytest.mark.parametrize("classes", [(0, 1, 2), (0, 1), (2,)])
def test_the_same_camera_keeps_its_statistics_whichever_classes_it_sees(tmp_path, cnn, classes):
    images = saved(tmp_path / "images", *stripes(60, seed=3, classes=classes))
    assert audoformer.adapt(cnn, images, tmp_path / "run", **HOW).kept in ("original", "head")
    assert not changed(tmp_path / "run", cnn)


def test_a_head_that_was_fitted_on_a_frozen_backbone_keeps_its_statistics(tmp_path, cnn):
    """The statistics are those of noise, so they are far from these images, which the head suits."""
    model = copy.deepcopy(cnn).train()
    model[1].momentum = model[4].momentum = 1.0
    model(torch.randn(32, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0)))
    pictures, labels = stripes(96, seed=0)
    embeddings = model.eval()[:-1](as_inputs(pictures)).detach()
    optimiser = torch.optim.Adam(model[-1].parameters(), 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        F.cross_entropy(model[-1](embeddings), labels).backward()
        optimiser.step()
    images = saved(tmp_path / "images", *stripes(60, seed=3))
    assert audoformer.adapt(model, images, tmp_path / "run", **HOW).accuracy_before > 95
    assert not changed(tmp_path / "run", model)


def test_a_repair_gives_way_to_a_head_that_is_expected_to_do_better(tmp_path, cnn, dim, monkeypatch):
    estimate = assessment._estimate_with_head_alone
    monkeypatch.setattr(
        assessment, "_estimate_with_head_alone", lambda *given: estimate(*given)._replace(accuracy=1.0)
    )
    summary = audoformer.adapt(cnn, dim, tmp_path, **HOW)
    assert summary.kept in ("original", "head") and not changed(tmp_path, cnn)
    assert "was undone" in summary.health["untried"][0]


def test_epochs_0_changes_only_the_head(tmp_path, cnn, dim):
    audoformer.adapt(cnn, dim, tmp_path, epochs=0, **HOW)
    assert not changed(tmp_path, cnn)


def test_names_and_labels_of_the_files_play_no_part(tmp_path, repaired, cnn, dim):
    (tmp_path / "images").mkdir()
    for number, file in enumerate(sorted(dim.rglob("*.png"), reverse=True)):
        shutil.copy(file, tmp_path / "images" / f"other_{number}.png")
    audoformer.adapt(cnn, tmp_path / "images", tmp_path / "run", **HOW)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(repaired[0]), rtol=0, atol=0)


@pytest.mark.parametrize("scenes", [3, 9])
def test_frames_of_a_few_scenes_are_no_change_of_camera(tmp_path, cnn, scenes):
    pictures, labels = stripes(scenes, seed=4, classes=(0,))
    frames = pictures.repeat(6, axis=0)
    frames = (frames + np.random.default_rng(0).normal(0, 2, frames.shape)).clip(0, 255).astype(np.uint8)
    images = saved(tmp_path / "images", frames, labels.repeat_interleave(6))
    summary = audoformer.adapt(cnn, images, tmp_path / "run", **HOW)
    assert "at least 10 images" in summary.health["untried"][0] and not changed(tmp_path / "run", cnn)


def test_a_model_over_the_budget_is_left_untried_until_epochs_asks(tmp_path, cnn, dim, monkeypatch):
    monkeypatch.setattr(repair, "_FLOPS_ON_A_CPU", 1e6)
    summary = audoformer.adapt(cnn, dim, tmp_path / "default", **HOW)
    assert "--epochs" in summary.health["untried"][0] and not changed(tmp_path / "default", cnn)
    assert audoformer.adapt(cnn, dim, tmp_path / "asked", epochs=1, **HOW).accuracy_after > 95


def test_a_sample_in_several_batches_is_repaired_too(tmp_path, cnn, dim, monkeypatch):
    monkeypatch.setattr(repair, "_PIXELS_IN_A_BATCH", 16 * SIDE**2)
    assert audoformer.adapt(cnn, dim, tmp_path, **HOW).accuracy_after > 95


def test_labelled_images_take_at_most_half_of_the_sample():
    labels = torch.tensor([-1] * 10 + [1] * 10)
    assert repair._sample_rows(labels, 6).tolist() == [0, 1, 2, 10, 11, 12]


@pytest.fixture
def embedded(monkeypatch):
    """Makes the 60 dim images a large target. The list gets the size of each batch that is embedded."""
    monkeypatch.setattr(repair, "_IMAGES_TO_JUDGE_ON", 24)
    sizes, encode = [], BatchEncoder.__call__

    def counting(encoder, batch, places=None):
        sizes.append(len(places or batch.rows))
        return encode(encoder, batch, places)

    monkeypatch.setattr(BatchEncoder, "__call__", counting)
    return sizes


@pytest.fixture(scope="module")
def dim_without_labels(tmp_path_factory, dim):
    folder = tmp_path_factory.mktemp("unlabelled")
    for file in dim.rglob("*.png"):
        shutil.copy(file, folder)
    return folder


def fill_review(run, label_of):
    """`label_of` gets the number in an image's name."""
    review = run / "review.csv"
    paths = [row["path"] for row in csv.DictReader(review.read_text().splitlines())]
    review.write_text(
        "\n".join(["path,label", *(f"{path},{label_of(int(Path(path).stem))}" for path in paths)])
    )
    return review


def test_a_large_target_is_embedded_once_and_its_sample_twice(
    tmp_path, cnn, dim, dim_without_labels, embedded
):
    summary = audoformer.adapt(cnn, dim_without_labels, tmp_path / "run", **HOW, cache_dir="off")
    assert summary.kept == "renormalised" and summary.compared_images == 24 and sum(embedded) == 60 + 24

    embedded.clear()
    scored = audoformer.adapt(cnn, dim, tmp_path / "scored", **HOW, cache_dir="off")
    assert scored.compared_images == scored.scored_images == 60 and sum(embedded) == 120
    torch.testing.assert_close(weights(tmp_path / "scored"), weights(tmp_path / "run"), rtol=0, atol=0)
    assert scored.accuracy_before == pytest.approx(100 * accuracy_on(cnn, *stripes(60, seed=1, dim=True)))
    assert scored.health["verdict"] == summary.health["verdict"]
    assert scored.estimated_accuracy == summary.estimated_accuracy
    assert abs(summary.changed_predictions - scored.changed_predictions) <= 10  # two standard errors


def test_labels_of_a_sample_measure_the_gain_on_the_whole_target(tmp_path, cnn, dim_without_labels, embedded):
    summary = audoformer.adapt(cnn, dim_without_labels, tmp_path, **HOW)
    fill_review(tmp_path, lambda number: number % 3)
    check = audoformer.check(tmp_path)
    assert 0 < check.labelled < summary.changed_predictions
    assert check.verdict == "better" and check.gain == pytest.approx(100 * summary.changed_predictions / 60)
    assert check.low < check.gain  # every drawn image has a label, but other changed images have none
    assert f"about {summary.changed_predictions}" in audoformer.report(tmp_path).read_text()


def test_labels_from_a_review_do_not_bias_the_next_comparison(tmp_path, cnn, dim_without_labels, embedded):
    """They are those of the sample's changed images, so the sample's other images have not changed."""
    audoformer.adapt(cnn, dim_without_labels, tmp_path / "first", **HOW)
    labels = fill_review(tmp_path / "first", lambda number: number % 3)
    summary = audoformer.adapt(cnn, dim_without_labels, tmp_path / "second", labels=labels, **HOW)
    before = audoformer.predict(cnn, dim_without_labels, **HOW)
    after = audoformer.predict(tmp_path / "second", dim_without_labels, **QUICK)
    assert summary.kept == "renormalised" and summary.compared_images == 60
    assert summary.changed_predictions == sum(a.label != b.label for a, b in zip(before, after, strict=True))


def test_a_check_asks_for_no_more_labels_than_the_sample_has(tmp_path, cnn, dim_without_labels, embedded):
    audoformer.adapt(cnn, dim_without_labels, tmp_path, **HOW)
    fill_review(tmp_path, lambda _: "none")
    check = audoformer.check(tmp_path)
    assert (check.verdict, check.labels_needed) == ("undecided", 0) and "no more images" in str(check)


def test_what_is_compared_does_not_depend_on_the_memory(tmp_path, cnn, dim_without_labels, embedded):
    for name, chosen in {"kept": {}, "read again": {"cache_gib": 0}}.items():
        assert (
            audoformer.adapt(cnn, dim_without_labels, tmp_path / name, **HOW, **chosen).compared_images == 24
        )
    assert (tmp_path / "kept/review.csv").read_text() == (tmp_path / "read again/review.csv").read_text()


def test_bf16_takes_a_first_convolution_whose_weight_is_computed(cnn):
    class Mixed(nn.Conv2d):
        def forward(self, images):
            return F.conv2d(images, self.weight @ torch.eye(5), self.bias, stride=2)

    model = copy.deepcopy(cnn)
    model[0].__class__ = Mixed
    backbone = ModuleBackbone(model[:-1], Architecture("mixed"), [], (3, SIDE, SIDE), 16)
    inputs = as_inputs(stripes(4, seed=1)[0])
    with torch.autocast("cpu", torch.bfloat16):
        rounded = backbone.embed(inputs)
    torch.testing.assert_close(rounded.float(), cnn[:-1](inputs), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("chosen", [{}, {"loader": "torch"}], ids=["pixels kept", "pixels not kept"])
def test_a_large_target_with_no_shift_is_embedded_once_and_then_cached(tmp_path, cnn, embedded, chosen):
    images = saved(tmp_path / "images", stripes(60, seed=3)[0], torch.zeros(60, dtype=torch.long)) / "0"
    how = HOW | chosen | {"cache_dir": tmp_path / "cache"}
    first = audoformer.adapt(cnn, images, tmp_path / "first", **how)
    assert first.kept in ("original", "head") and first.compared_images == sum(embedded) == 60
    embedded.clear()
    audoformer.adapt(cnn, images, tmp_path / "again", **how)
    assert not embedded
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "first"), rtol=0, atol=0)


@pytest.mark.parametrize("is_traced", [False, True])
def test_bf16_keeps_the_contrast_of_dark_images(cnn, traced, is_traced):
    how = (
        {}
        if is_traced
        else {"image_size": SIDE, "resize": "squash", "mean": "0.5,0.5,0.5", "std": "0.25,0.25,0.25"}
    )
    backbone = open_model(traced if is_traced else cnn, how)[0].backbone
    inputs = as_inputs(stripes(30, seed=1)[0] // 16)
    with torch.no_grad():
        with visiting_layers(backbone, Renewal(caution=0)):
            exact = backbone.embed(inputs)
        with torch.autocast("cpu", torch.bfloat16):
            rounded = backbone.embed(inputs)
    assert (rounded - exact).std() < 0.01 * exact.std()


def test_a_run_resumes_after_its_repair(tmp_path, cnn, dim, monkeypatch):
    from audoformer.training.trainer import Trainer

    audoformer.adapt(cnn, dim, tmp_path / "whole", epochs=2, **HOW)
    step = Trainer.step

    def fail_in_second_epoch(trainer, batch):
        if trainer.optimiser.steps > trainer.steps_per_epoch:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", fail_in_second_epoch)
        audoformer.adapt(cnn, dim, tmp_path / "cut", epochs=2, **HOW)
    audoformer.adapt(cnn, dim, tmp_path / "cut", epochs=2, resume=True, **HOW)
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_card_repairs(tmp_path, cnn, dim):
    assert audoformer.adapt(cnn, dim, tmp_path, **HOW | {"device": "cuda"}).kept == "renormalised"


def test_two_processes_give_the_model_of_one(tmp_path, repaired, cnn, dim):
    torch.save(cnn, tmp_path / "cnn.pt")
    model = f"torch.load({str(tmp_path / 'cnn.pt')!r}, weights_only=False)"
    call = f"audoformer.adapt({model}, {str(dim)!r}, {str(tmp_path / 'run')!r}, **{HOW})"
    (tmp_path / "job.py").write_text(f"import audoformer, torch\n{call}\n")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *meeting, tmp_path / "job.py"], check=True, timeout=600)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(repaired[0]), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("batch_size", [16, 60])
def test_adabn_gives_the_statistics_of_the_images(tmp_path, cnn, dim, batch_size):
    summary = audoformer.adapt(cnn, dim, tmp_path, method="adabn", **HOW | {"batch_size": batch_size})
    assert summary.accuracy_after > 95 and changed(tmp_path, cnn) == STATISTICS
    expected = copy.deepcopy(cnn).train()
    expected[1].momentum = expected[4].momentum = 1.0
    expected(as_inputs(stripes(60, seed=1, dim=True)[0]))
    found = weights(tmp_path)["backbone.module.1.running_mean"]
    torch.testing.assert_close(found, expected[1].running_mean, rtol=0.02, atol=0.01)


def test_adabn_refuses_a_model_without_statistics(tmp_path, dim):
    with pytest.raises(audoformer.InputError, match="has none"):
        audoformer.adapt(
            small_cnn(lambda width: nn.GroupNorm(1, width)), dim, tmp_path, method="adabn", **HOW
        )


@pytest.mark.parametrize(
    ("classes", "chosen", "mirrors"), [((1, 2), {}, False), ((0,), {}, True), ((1, 2), {"flip": True}, True)]
)
def test_images_are_mirrored_only_where_the_model_allows_it(
    tmp_path, cnn, monkeypatch, classes, chosen, mirrors
):
    from audoformer.training.feeds import PixelFeed

    asked, inputs = set(), PixelFeed.inputs
    monkeypatch.setattr(
        PixelFeed, "inputs", lambda feed, *rest: asked.add(feed.settings.flip) or inputs(feed, *rest)
    )
    images = saved(tmp_path / "images", *stripes(32, seed=5, classes=classes))
    audoformer.adapt(cnn, images, tmp_path / "run", epochs=1, **HOW, **chosen)
    assert asked == {mirrors}
