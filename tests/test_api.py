import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import audoformer
from audoformer import InputError, TrainingError
from audoformer.runs.scores import score
from audoformer_kernels import knn
from tests.support import CLASSES, QUICK, logged, predictions, weights, write_images


def adapt(model, data, out, **settings):
    return audoformer.adapt(model, data, out, **{"epochs": 2} | QUICK | settings)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, source_model, target_images):
    out = tmp_path_factory.mktemp("adapted")
    adapt(source_model, target_images, out)
    return out


def test_adaptation_repairs_a_shifted_domain_and_says_what_ran(tmp_path, source_model, target_images):
    adapted = tmp_path
    adapt(source_model, target_images, adapted, epochs=7)
    summary = json.loads((adapted / "summary.json").read_text())
    assert summary["accuracy_before"] < 70 and summary["accuracy_after"] > 90
    for model, moment in ((source_model, "before"), (adapted, "after")):
        scores = audoformer.evaluate(model, target_images, **QUICK)
        assert scores.accuracy == summary[f"accuracy_{moment}"]
        assert scores.mean_class_accuracy == summary[f"mean_class_accuracy_{moment}"]
    assert summary["backends"] == {
        "mmd": None,
        "knn": knn.resolve_backend(torch.device("cpu")),
        "loader": "memory",
        "compile": False,
        "precision": "fp32",
    }
    assert (summary["resumed_from_step"], summary["warnings"]) == (0, [])
    assert [line["epoch"] for line in logged(adapted, "refresh")] == list(range(7))
    assert logged(adapted)[-1]["lr"] == pytest.approx(0.01 * (1 + 10 * 13 / 14) ** -0.75)


def test_the_csv_predict_and_the_loaded_module_agree(adapted, target_images):
    rows, model = predictions(adapted / "predictions.csv"), audoformer.load(adapted)
    assert [row["path"] for row in rows] == sorted(map(str, target_images.rglob("*.jpg")))
    again = audoformer.predict(adapted, target_images, **QUICK)
    probs = model(torch.stack([model.preprocess(Image.open(row["path"])) for row in rows])).softmax(dim=1)
    for row, prediction, chance in zip(rows, again, probs.detach(), strict=True):
        assert row["label"] == prediction.label == model.classes[chance.argmax()]
        assert float(row["confidence"]) == pytest.approx(prediction.confidence, abs=1e-4)
        assert prediction.confidence == pytest.approx(chance.max().item(), abs=1e-4)


@pytest.mark.parametrize("labels", ["permuted", "removed", "listed"])
def test_target_labels_have_no_effect(tmp_path, adapted, source_model, target_images, labels):
    data, files = tmp_path / "data", sorted(target_images.rglob("*.jpg"), reverse=True)
    for number, file in enumerate(files):
        folder = data / CLASSES[number % 3] if labels == "permuted" else data
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / f"{number}.jpg")
    if labels == "listed":
        data = data / "list.txt"
        data.write_text("".join(f"{number}.jpg {number % 3}\n" for number in range(len(files))))
    summary = adapt(source_model, data, tmp_path / "out")
    assert (summary.accuracy_after is None) == (labels == "removed")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(adapted), rtol=0, atol=0)
    expected = {row["path"]: row["label"] for row in predictions(adapted / "predictions.csv")}
    rows = predictions(tmp_path / "out/predictions.csv")
    assert {str(files[int(Path(row["path"]).stem)]): row["label"] for row in rows} == expected


def test_only_the_neck_and_the_chosen_blocks_change(tmp_path, source_model, target_images):
    adapt(source_model, target_images, tmp_path, train_blocks=1)
    old, new = weights(source_model), weights(tmp_path)
    changed = {key for key in old if not torch.equal(old[key], new[key])}
    calibrated = ("classifier.magnitude", "classifier.bias")  # both by one factor
    assert changed == {
        k for k in old if k.startswith(("neck.", "backbone.vit.blocks.2.", "backbone.vit.norm.", *calibrated))
    }
    factors = torch.cat([(new[key] / old[key]).flatten() for key in calibrated])
    torch.testing.assert_close(factors, factors[:1].expand_as(factors))


def test_run_equals_its_two_stages_and_needs_no_backbone_afterwards(
    tmp_path, backbone, source_images, target_images, adapted
):
    copy = shutil.copytree(backbone, tmp_path / "vit")
    settings = {"backbone": copy, "image_size": 32, "source_epochs": 4, "epochs": 2}
    result = audoformer.run(source_images, target_images, tmp_path / "run", **settings, **QUICK)
    shutil.rmtree(copy)
    with pytest.raises(InputError, match="stages of a `run`"):
        audoformer.train_source(source_images, tmp_path / "run", overwrite=True)
    assert result.source.accuracy_after == 100
    torch.testing.assert_close(
        audoformer.load(tmp_path / "run").state_dict(), weights(adapted), rtol=0, atol=0
    )
    for file in (tmp_path / "run/source").iterdir():
        assert str(source_images).encode() not in file.read_bytes()


def test_adapt_inherits_from_its_model_unless_told(tmp_path, source_model, target_images):
    adapt(source_model, target_images, tmp_path / "a", image_size=48, train_blocks=1, flip=False, epochs=1)
    adapt(tmp_path / "a", target_images, tmp_path / "b", epochs=1)
    settings = json.loads((tmp_path / "b/config.json").read_text())["settings"]
    assert (settings["image_size"], settings["train_blocks"], settings["flip"]) == (48, 1, False)
    assert audoformer.load(tmp_path / "b")(torch.zeros(1, 3, 48, 48)).shape == (1, 3)


@pytest.mark.parametrize("counts", [(22, 22, 21), (2, 2, 1), (2, 0, 0)])
def test_awkward_sizes_train_and_every_image_is_predicted(tmp_path, source_model, counts):
    adapt(source_model, write_images(tmp_path / "data", counts), tmp_path / "out", batch_size=64)
    assert len(predictions(tmp_path / "out/predictions.csv")) == sum(counts)


def test_a_source_too_small_to_hold_out_from_says_so(tmp_path, backbone):
    data = write_images(tmp_path / "data", (2, 2, 1))
    summary = audoformer.train_source(
        data, tmp_path / "out", backbone=backbone, image_size=32, epochs=1, **QUICK
    )
    assert summary.accuracy_after is None
    assert "held out" in summary.warnings[0]


def test_a_fall_in_accuracy_decides_the_advice(tmp_path, source_model, target_images):
    audoformer.predict(source_model, target_images, tmp_path / "own.csv", **QUICK)
    summary = adapt(source_model, tmp_path / "own.csv", tmp_path / "out")
    assert summary.accuracy_after < summary.accuracy_before
    assert "Keep the original model" in summary.health["next_step"] and summary.kept != "original"
    assert len(summary.health["reasons"]) > 1 and "overrule" in summary.health["reasons"][-1]


def test_a_diverging_run_stops_and_keeps_the_run_it_was_to_replace(
    tmp_path, adapted, source_model, target_images
):
    out = shutil.copytree(adapted, tmp_path / "out")
    with pytest.raises(TrainingError, match="not finite"):
        adapt(source_model, target_images, out, lr=1e30, overwrite=True)
    for file in adapted.iterdir():
        assert (out / file.name).read_bytes() == file.read_bytes()


def test_running_out_of_memory_names_the_flags_that_help(tmp_path, source_model, target_images, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("audoformer.training.trainer.Trainer.step", exhausted)
    with pytest.raises(TrainingError, match=r"--batch-size.*--grad-checkpoint"):
        adapt(source_model, target_images, tmp_path)


def test_names_that_look_like_formulas_stay_text(tmp_path, source_model, target_images):
    model = shutil.copytree(source_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"class_names": ["=1+1", "@a", "-b"]}
    (model / "config.json").write_text(json.dumps(config))
    image = shutil.copy(next(target_images.rglob("*.jpg")), tmp_path / "=cmd().jpg")
    (prediction,) = audoformer.predict(model, image, tmp_path / "out.csv", **QUICK)
    (row,) = predictions(tmp_path / "out.csv")
    assert (row["path"], row["label"]) == (str(image), "'" + prediction.label)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], "damaged"),
        ("config.json", lambda content: content[:-100], "damaged"),
        ("config.json", lambda content: content.replace(b'version": 4', b'version": 5'), "Upgrade"),
        ("config.json", lambda content: content.replace(b"class_names", b"names"), "lacks 'class_names'"),
    ],
)
def test_a_damaged_or_newer_model_is_refused(tmp_path, source_model, file, damage, message):
    model = shutil.copytree(source_model, tmp_path / "model")
    (model / file).write_bytes(damage((model / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        audoformer.load(model)


def test_predict_replaces_only_predictions(tmp_path, source_model, target_images):
    (tmp_path / "labels.csv").write_text("path,label\na.jpg,mug\n")
    with pytest.raises(InputError, match="never replaced"):
        audoformer.predict(source_model, target_images, tmp_path / "labels.csv")
    for data in (target_images, target_images / "mug"):
        audoformer.predict(source_model, data, tmp_path / "new.csv", **QUICK)
    assert len(predictions(tmp_path / "new.csv")) == 12


def test_the_weights_are_as_readable_as_the_other_files(adapted):
    assert len({file.stat().st_mode for file in adapted.glob("[!.]*")}) == 1


def test_a_source_class_without_an_image_is_refused(tmp_path, source_images):
    lines = [f"{source_images}/{name}/{name}_0.jpg {number}\n" for number, name in enumerate(CLASSES, 1)]
    (tmp_path / "list.txt").write_text("".join(lines))
    with pytest.raises(InputError, match=r"class 0\..*count from 0"):
        audoformer.train_source(tmp_path / "list.txt", tmp_path / "out")


def test_an_interrupted_run_is_not_started_again_unasked(
    tmp_path, source_model, source_images, target_images
):
    shutil.copytree(source_model, tmp_path / "source")
    with pytest.raises(InputError, match="--resume"):
        audoformer.run(source_images, target_images, tmp_path)


def test_heic_files_are_named_not_dropped(tmp_path, source_model, target_images):
    data = shutil.copytree(target_images / "mug", tmp_path / "phone")
    (data / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=r"IMG_1\.HEIC: HEIC is not supported"):
        audoformer.predict(source_model, data)


def test_the_callers_random_state_is_left_alone(tmp_path, backbone, source_images):
    state = torch.get_rng_state()
    settings = {"backbone": backbone, "image_size": 32, "epochs": 1, "loader": "torch"}
    audoformer.train_source(source_images, tmp_path, **settings, **QUICK)
    assert torch.equal(torch.get_rng_state(), state)


def test_mean_class_accuracy_shows_what_a_skewed_split_hides():
    scores = score(torch.zeros(101, dtype=torch.long), torch.tensor([0] * 90 + [2] * 10 + [-1]), CLASSES)
    assert (scores.accuracy, scores.mean_class_accuracy, scores.labelled_images) == (90, 50, 100)
    assert scores.class_accuracy == {"back_pack": 100, "mug": 0}
