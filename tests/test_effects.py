"""Every setting changes something or is refused, and a run says so where one is idle."""

import functools
import itertools
import json
import shutil

import pytest
import timm
import torch

import audoformer
from audoformer import InputError
from audoformer.models import vit_backbone
from audoformer.settings import SETTINGS, flag, names_for
from tests.support import QUICK, TINY, weights, write_backbone, write_images

CENTROIDS = {"pseudo_labels": "centroids"}
NO_ADM = {"model": "{timm}"}
# For each setting, a value and what else it needs to matter. `{name}` is one of `places`.
ON_THE_SOURCE = {
    "backbone": ("{other_vit}", {}),
    "source_epochs": (2, {}),
    "adm": (True, {}),
    "attention_decay": (0.5, {"adm": True}),
    "label_smoothing": (0.3, {}),
    "holdout": (0.5, {}),
    "source_refit": (False, {}),
    "method": ("gsfda", {}),
    "preset": ("paper", {}),
}
ON_THE_TARGET = {
    "image_size": (24, {}),
    "resize": ("squash", {}),
    "mean": (0.2, {}),
    "std": (0.2, {}),
    "train_blocks": (1, {}),
    "classes": ("{two_classes}", {}),
    "attention_decay": (0.5, NO_ADM | CENTROIDS),
    "guide": ("{other_vit}", {}),
    "prompt": ("a {{}}", {"guide": "{other_vit}"}),
    "labels": ("{labels}", {}),
    "unknown": (True, {}),
    "preset": ("paper", {}),
    "epochs": (0, {}),
    "batch_size": (8, {}),
    "seed": (1, {}),
    "flip": (False, {}),
    "lr": (0.1, {}),
    "backbone_lr_scale": (0.5, {}),
    "momentum": (0.5, {}),
    "weight_decay": (0.1, {}),
    "skip_bad": (True, {"data": "{damaged}"}),
    "label_column": ("other", {"labels": "{columns}"}),
    "tensorboard": (True, {}),
    "method": ("shot", {}),
    "class_shares": ("{shares}", {}),
    "pseudo_labels": ("centroids", {}),
    "refit": (False, {}),
    "adm_loss": (True, {}),
    "distil_epochs": (1, NO_ADM | CENTROIDS),
    "alpha": (1.0, {}),
    "beta": (1.0, {}),
    "centroid_momentum": (0.99, CENTROIDS | {"refit": False, "lr": 0.1}),
    "neighbours": (1, CENTROIDS),
    "temperature": (1000, CENTROIDS | {"neighbours": 30}),
    "easy_samples": (4, {"beta": 1.0}),
    "device": ("cuda:99", {}),
    "precision": ("bf16", {}),
    "compile": (True, {}),
    "loader": ("torch", {}),
    "knn": ("faiss", {"knn": "torch"}),
    "cached_views": (2, {"train_blocks": 1}),
    "live_banks": (False, CENTROIDS),
    "cache_gib": (0, {}),
    "cache_dir": ("views", {"train_blocks": 1}),
    "grad_checkpoint": (True, {}),
    "reference": (True, {}),
}
# Without a card, FAISS or a guide that reads text.
MAY_BE_REFUSED = ("device", "knn", "prompt")


@pytest.fixture(scope="module")
def places(tmp_path_factory, backbone, source_model, confusing_images):
    root = tmp_path_factory.mktemp("effects")
    (root / "two_classes").write_text("bike\nmug\n")
    (root / "shares").write_text("back_pack: 1\nbike: 1\nmug: 8\n")
    (root / "labels.csv").write_text(f"path,label\n{confusing_images}/mug/mug_0.jpg,bike\n")
    (root / "columns.csv").write_text(f"path,label,other\n{confusing_images}/mug/mug_0.jpg,bike,mug\n")
    (write_images(root / "damaged", (2, 2, 2)) / "mug/empty.jpg").touch()
    write_backbone(root / "other_vit", depth=2)
    torch.manual_seed(0)
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **TINY)
    timm.models._hub.save_for_hf(module, root / "timm", model_args=TINY, safe_serialization=True)
    usual = {"vit": backbone, "model": source_model, "images": confusing_images}
    return {place.stem: place for place in root.iterdir()} | usual


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, places):
    """What a stage leaves: its result, how it ran, and its warnings. Not the settings that it stores."""

    @functools.cache
    def run(job, *items):
        given = {name: value.format(**places) if isinstance(value, str) else value for name, value in items}
        settings, out = QUICK | {"image_size": 16} | given, tmp_path_factory.mktemp("out")
        data, recomputed = settings.pop("data", places["images"]), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(out)
            patch.setattr(torch, "compile", lambda function, **_: function)
            patch.setattr(vit_backbone, "checkpoint", lambda f, *given, **_: (next(recomputed), f(*given))[1])
            try:
                if job == "source":
                    usual = {"backbone": places["vit"], "source_epochs": 1, "adm": False}
                    summary = audoformer.train_source(data, out, **usual | settings)
                else:
                    as_told = {"lr": 0.01} if settings.get("epochs", 2) else {}  # so that its result is kept
                    model = settings.pop("model", places["model"])
                    summary = audoformer.adapt(model, data, out, **{"epochs": 2} | as_told | settings)
            except InputError as error:
                return {"refused": str(error)}, []
        return {
            "weights": {key: value.numpy().tobytes() for key, value in weights(out).items()},
            "files": sorted(file.name for file in out.iterdir()),
            "backends": summary.backends,
            "recomputed": next(recomputed),
        }, [warning for warning in summary.warnings if "no effect" in warning]

    return lambda job, **settings: run(job, *sorted(settings.items()))


def test_every_setting_has_a_case():
    assert ON_THE_SOURCE.keys() | ON_THE_TARGET.keys() == SETTINGS.keys() - {
        "with_guide"
    }  # see test_evidence
    assert ON_THE_SOURCE.keys() <= set(names_for("source")) and ON_THE_TARGET.keys() <= set(
        names_for("adapt")
    )


@pytest.mark.parametrize(
    ("job", "name"),
    [*(("source", name) for name in ON_THE_SOURCE), *(("adapt", name) for name in ON_THE_TARGET)],
)
def test_a_setting_changes_something(outcome, job, name):
    if name == "tensorboard":
        pytest.importorskip("tensorboard")
    value, needed = (ON_THE_SOURCE if job == "source" else ON_THE_TARGET)[name]
    changed, warnings = outcome(job, **needed | {name: value})
    differs = changed != outcome(job, **needed)[0]
    assert differs and not warnings
    assert "refused" not in changed or (name in MAY_BE_REFUSED and flag(name) in changed["refused"])


@pytest.mark.parametrize(
    ("job", "others", "idle"),
    [
        (
            "adapt",
            {"epochs": 0},
            {"lr": 0.5, "backbone_lr_scale": 1, "momentum": 0.1, "weight_decay": 0.5, "flip": True}
            | {"alpha": 2, "beta": 2, "easy_samples": 2, "live_banks": True, "centroid_momentum": 0.5}
            | {"compile": True, "grad_checkpoint": True, "train_blocks": 1, "cached_views": 3},
        ),
        ("adapt", {}, {"cached_views": 3, "distil_epochs": 5}),
        ("adapt", {"train_blocks": 3}, {"cached_views": 3}),
        (
            "adapt",
            {"method": "shot++", "train_blocks": 1, "epochs": 1},
            {"cached_views": 2, "attention_decay": 0.5},
        ),
        ("adapt", {"train_blocks": 1, "cached_views": 2}, {"cached_views": 5}),
        ("adapt", {"train_blocks": 0, "flip": False}, {"flip": True, "grad_checkpoint": True}),
        ("adapt", {"epochs": 1, "live_banks": False}, {"live_banks": True, "centroid_momentum": 0.9}),
        ("adapt", {}, {"easy_samples": 2, "centroid_momentum": 0.9}),
        ("adapt", {"loader": "torch"}, {"cache_gib": 1e-6}),
        ("source", {}, {"method": "shot", "cached_views": 2}),
    ],
)
def test_an_idle_setting_is_named_and_changes_nothing(outcome, job, others, idle):
    (result, warnings), (without, no_warnings) = outcome(job, **others | idle), outcome(job, **others)
    same = result == without
    assert same and "refused" not in result and not no_warnings
    named = [word for warning in warnings for word in warning.partition(" ha")[0].split(", ")]
    assert sorted(named) == sorted(map(flag, idle))


def test_in_a_run_a_setting_has_to_matter_to_one_stage(tmp_path, backbone, confusing_images):
    (tmp_path / "c.yaml").write_text("lr: 0.02\nalpha: 1\ncached_views: 2\nmethod: audoformer\n")
    settings = {"backbone": backbone, "image_size": 16, "source_epochs": 1, "epochs": 0, "adm": False}
    images, config = confusing_images, tmp_path / "c.yaml"
    result = audoformer.run(images, images, tmp_path / "run", config=config, **settings | QUICK)
    assert [warning for stage in result for warning in stage.warnings if "no effect" in warning] == [
        "--alpha, --cached-views have no effect with --epochs 0, which fits only the head."
    ]


def test_a_run_hands_down_its_attention_decay_unless_told(tmp_path, source_model, target_images):
    def decay(model, out, **settings):
        audoformer.adapt(model, target_images, tmp_path / out, epochs=0, **QUICK | settings)
        config = json.loads((tmp_path / out / "config.json").read_text())
        return config["settings"]["attention_decay"], config["architecture"]["backbone"]["attention_decay"]

    assert decay(source_model, "a", attention_decay=0.5) == decay(tmp_path / "a", "b") == (0.5, 0.5)


def test_an_export_or_a_figure_names_what_it_cannot_use(command, tmp_path, places):
    with pytest.warns(UserWarning, match="--mean and --std have no effect"):
        audoformer.export(places["timm"], tmp_path / "m.pth", mean=0.1)
    line = "figure attention --model {model} --data {target} --count 1 --out {tmp}/f.png --precision bf16"
    status, _, err = command(line)
    assert status == 0 and "--precision has no effect" in err


@pytest.mark.filterwarnings("ignore:Nothing states")
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_saved_run_resizes_as_its_model_does(tmp_path, places, target_images, library):
    model = places["timm"]
    if library == "transformers":
        transformers = pytest.importorskip("transformers")
        shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=32, patch_size=8, **shape)
        )
    audoformer.adapt(model, target_images, tmp_path / "run", epochs=0, **QUICK)
    config = json.loads((tmp_path / "run/config.json").read_text())
    assert config["architecture"]["backbone"].pop("antialias") == (library == "timm")
    (shutil.copytree(tmp_path / "run", tmp_path / "earlier") / "config.json").write_text(json.dumps(config))
    expected = audoformer.load(model, image_size=16).backbone.vit.pos_embed
    for run in ("run", "earlier"):
        assert torch.equal(audoformer.load(tmp_path / run, image_size=16).backbone.vit.pos_embed, expected)
