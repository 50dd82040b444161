"""`adapt` as a whole process, beside a timm loop that only classifies."""

import itertools
import statistics

import pytest
import torch
from PIL import Image

from audoformer.runtime.hardware import choose_precision
from benchmarks import timm_loop
from benchmarks.harness.timing import timed_adapt, timed_python
from benchmarks.photographs import OFFICE31, SHARED_CLASSES, generated_jpegs, needs_office31

MODELS = {"ResNet-18": "resnet18", "ViT-B": "vit_base_patch16_224"}


@pytest.fixture
def beside_the_loop(record, tmp_path):
    """Times both in turns, records their medians, and returns the last run's summary."""

    def measure(case, kind, model, images, flags, turns, goal=None):
        device = torch.device(kind)
        precision = choose_precision("auto", device)
        theirs, ours = [], []
        for turn in range(turns):
            seconds, output = timed_python(timm_loop.__file__, model, images, kind, precision)
            theirs.append(seconds)
            empty_cache = "--cache-dir", tmp_path / f"cache-{turn}"
            given = "--model", model, "--data", images, "--device", kind
            seconds, summary = timed_adapt(tmp_path / f"run-{turn}", *given, *flags, *empty_cache)
            ours.append(seconds)
            assert summary["images"] == len(output.split())
        record(
            device=device,
            table="one-pass",
            case=f"{case}, {precision}",
            ours=statistics.median(ours),
            baseline="a timm loop that only classifies",
            theirs=statistics.median(theirs),
            goal=goal,
        )
        return summary

    return measure


@pytest.mark.parametrize(
    ("kind", "name", "count", "size", "turns", "goal"),
    [
        ("cpu", "ResNet-18", 8, (500, 375), 5, None),
        ("cpu", "ResNet-18", 300, (4000, 3000), 1, None),
        ("cpu", "ResNet-18", 5000, (500, 375), 1, None),
        pytest.param("cuda", "ViT-B", 20000, (500, 375), 1, 1 / 0.8, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_head_alone(beside_the_loop, tmp_path, kind, name, count, size, turns, goal):
    """The weights are random and the images generated, so this needs no network."""
    model = timm_loop.save_random_model(MODELS[name], tmp_path / "model")
    generated_jpegs(tmp_path / "images", count, size)
    case = f"`--epochs 0`, {name}, {count:,} JPEGs of {size[0]:,} x {size[1]:,}"
    beside_the_loop(case, kind, model, tmp_path / "images", ("--epochs", 0), turns, goal)


@pytest.mark.pretrained
@needs_office31
def test_the_repair_and_the_head(beside_the_loop, device, tmp_path, monkeypatch):
    """A published model meets Office-31 in a haze. Past the data set's end, its images come mirrored."""
    from huggingface_hub import snapshot_download

    model = "timm/resnet18.a1_in1k"
    snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (images := tmp_path / "images").mkdir()
    versions = itertools.product((False, True), sorted(OFFICE31.rglob("*.jpg")))
    for number, (is_mirrored, file) in enumerate(itertools.islice(versions, 5000)):
        picture = Image.open(file).convert("RGB").resize((500, 375)).point(lambda level: 140 + 0.3 * level)
        if is_mirrored:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        picture.save(images / f"{number}.jpg", quality=90)

    case = "with a repair, ResNet-18, 5,000 JPEGs of 500 x 375"
    summary = beside_the_loop(case, device.type, model, images, ("--classes", SHARED_CLASSES), 3, 1 / 1.1)
    # A repair that is judged and then undone takes the same passes as one that is kept.
    assert summary["kept"] == "renormalised" or "was undone" in summary["health"]["untried"][0]
