"""A program written against release 57e60d4 still runs: its surface may grow, but not shrink or reorder."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import audoformer
from tests.release import surface
from tests.support import CLASSES, QUICK

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
# A value for every released setting. Few are defaults, so that one which is dropped unread shows.
VALUES = yaml.safe_load("""{
    backbone: vit_tiny_patch16_224, image_size: 32, train_blocks: 1, classes: classes.txt,
    attention_decay: 0.9,
    preset: paper, epochs: 1, source_epochs: 1, batch_size: 20, seed: 3, flip: false, lr: 0.005,
    backbone_lr_scale: 0.2, momentum: 0.8, weight_decay: 0.002, skip_bad: true, tensorboard: false,
    method: audoformer, adm: true, label_smoothing: 0.05, holdout: 0.2, source_refit: true,
    class_shares: equal, pseudo_labels: centroids, refit: true, adm_loss: true, distil_epochs: 1, alpha: 0.2,
    beta: 0.2, centroid_momentum: 0.5, neighbours: 3, temperature: 0.1, easy_samples: 8,
    device: cpu, precision: fp32, compile: false, loader: memory, knn: torch, cached_views: 2,
    live_banks: true, cache_gib: 0.5, cache_dir: views, grad_checkpoint: true, reference: false
}""")


def values_for(function):
    names = RELEASED["keywords"][function].split()
    return {name: VALUES[name] for name in names if name != "classes" or function not in ("run", "demo")}


@pytest.mark.parametrize(("name", "released"), RELEASED["signatures"].items(), ids=RELEASED["signatures"])
def test_a_function_takes_what_it_took(name, released):
    today = surface.signatures()[name]
    assert [parameter for parameter in today if parameter in released] == released
    positional = [parameter for parameter in released if parameter.startswith("POSITIONAL")]
    assert today[: len(positional)] == positional
    assert all("=" in added or added.startswith("VAR_") for added in set(today) - set(released))


def test_the_errors_are_caught_as_they_were():
    assert issubclass(audoformer.InputError, ValueError)
    assert issubclass(audoformer.TrainingError, RuntimeError)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_has_its_flags_and_requires_no_more(name):
    released, today = RELEASED["commands"][name].split(), surface.commands()[name].split()
    assert {word.rstrip("!") for word in released} <= {word.rstrip("!") for word in today}
    assert {word for word in today if word.endswith("!")} <= set(released)


@pytest.mark.parametrize("function", RELEASED["keywords"])
def test_a_function_knows_its_settings(function, tmp_path, monkeypatch):
    """Each call gets past its settings, as far as a path that cannot be used."""
    monkeypatch.chdir(tmp_path)
    Path("classes.txt").write_text("bike\nmug\n")
    Path("obstacle").touch()
    places = {"demo": 1, "load": 1, "adapt": 3, "run": 3}.get(function, 2)
    paths = [tmp_path / "obstacle" / str(number) for number in range(places)]
    if function == "export":  # which looks at its destination before its settings
        paths[1] = tmp_path / "exported"
    settings = values_for(function)
    choices = [
        {name: choice}
        for name in settings.keys() & RELEASED["choices"].keys()
        for choice in RELEASED["choices"][name].split()
        if choice not in ("fp16", "dali", "faiss")  # which need a card or an extra
    ]
    for keywords in (settings, *choices):
        with pytest.raises(audoformer.InputError, match="obstacle"):
            getattr(audoformer, function)(*paths, **keywords)
    with pytest.raises(audoformer.InputError, match="no_such_setting"):
        getattr(audoformer, function)(*paths, no_such_setting=1)


@pytest.mark.parametrize("form", ["keywords", "config"])
def test_every_setting_reaches_a_run(form, tmp_path, monkeypatch, backbone, source_images, target_images):
    monkeypatch.chdir(tmp_path)
    settings = values_for("run") | {"backbone": str(backbone)}
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    given = settings if form == "keywords" else {"config": "config.yaml"}
    audoformer.run(source_images, target_images, "run", quiet=True, **given)
    source, adapted = (
        json.loads(Path("run", stage, "config.json").read_text())["settings"]
        for stage in ("source", "adapted")
    )
    assert {name: (source | adapted)[name] for name in settings} == settings


def test_results_keep_their_fields_and_columns(tmp_path, backbone, source_images, target_images):
    result = audoformer.run(source_images, target_images, tmp_path, backbone=backbone, image_size=32, **QUICK)
    rows = audoformer.predict(tmp_path, target_images, tmp_path / "rows.csv", **QUICK)
    scores = audoformer.evaluate(tmp_path, target_images, **QUICK)
    records = {"Summary": result.adapted, "RunSummary": result, "Prediction": rows[0], "Scores": scores}
    for name, record in records.items():
        released = RELEASED["fields"][name].split()
        assert surface.fields(record)[: len(released)] == released
    assert (len(result), len(rows[0])) == (2, 3)  # programs unpack these
    for file in ("rows.csv", "adapted/predictions.csv"):
        assert (tmp_path / file).read_text().splitlines()[0].split(",")[:3] == ["path", "label", "confidence"]


def test_a_loaded_model_names_its_classes_and_preprocesses(source_model):
    model = audoformer.load(source_model)
    assert isinstance(model, torch.nn.Module) and not model.training
    assert model.classes == CLASSES
    pixels = model.preprocess(Image.new("RGB", (50, 40)))
    assert (pixels.shape, model(pixels[None]).shape) == ((3, 32, 32), (1, 3))
