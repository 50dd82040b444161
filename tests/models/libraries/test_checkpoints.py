"""Checkpoints and model folders as trainers and the libraries save them."""

import argparse
import datetime
import json
import pathlib
import types
from collections import defaultdict

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers

import audoformer
from audoformer import InputError
from tests.models.libraries.support import (
    assert_close,
    by_timm,
    by_transformers,
    by_us,
    on_our_pixels,
    shaken,
)
from tests.models.libraries.test_any_classifier import save_transformers

NAMED = {"backbone": "test_resnet", "image_size": 32}


def resnet(seed=0, **arguments):
    torch.manual_seed(seed)
    return shaken(timm.create_model("test_resnet", **{"num_classes": 3} | arguments), 0.02)


def saved(folder, content):
    torch.save(content, folder / "best.ckpt")
    return folder / "best.ckpt"


def test_lightnings_loss_weights_and_numpys_scalars_are_passed_over(tmp_path, images):
    module = resnet()
    state = module.state_dict(prefix="model._orig_mod.") | {"criterion.weight": torch.ones(3)}
    file = saved(tmp_path, {"state_dict": state, "best_acc": np.float64(0.9), "history": np.arange(3.0)})
    assert_close(by_us(file, images, **NAMED), by_timm(module, images))


def test_a_head_outside_the_backbone_is_never_dropped(tmp_path):
    state = resnet().state_dict(prefix="backbone.") | torch.nn.Linear(3, 2).state_dict(prefix="classifier.")
    with pytest.raises(InputError, match=r"other layers \(classifier.weight\)"):
        audoformer.load(saved(tmp_path, state), **NAMED)


@pytest.mark.parametrize("section", ["args", "pretrained_cfg"])
def test_a_checkpoints_own_mean_and_std_are_used_unless_others_are_given(tmp_path, section):
    stated = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "crop_pct": None}
    content = {
        "state_dict": resnet().state_dict(),
        section: argparse.Namespace(**stated) if section == "args" else stated,
    }
    for given, mean in (({}, (0.1, 0.2, 0.3)), ({"mean": 0.7}, (0.7,) * 3)):
        how = audoformer.load(saved(tmp_path, content), **NAMED, **given).preprocessing
        assert (how.mean, how.std) == (mean, (0.4, 0.5, 0.6))


def test_averaged_weights_are_read_as_timm_reads_them(tmp_path, images):
    file = saved(tmp_path, {"state_dict": resnet(0).state_dict(), "state_dict_ema": resnet(1).state_dict()})
    theirs = timm.create_model("test_resnet", num_classes=3, checkpoint_path=file)
    with pytest.warns(UserWarning, match="EMA"):
        assert_close(by_us(file, images, **NAMED), by_timm(theirs, images))


def test_one_channel_and_one_logit(tmp_path, images):
    module = resnet(in_chans=1, num_classes=1)
    file = saved(tmp_path, module.state_dict())
    expected = on_our_pixels(module, file, images, **NAMED)[:, 0].sigmoid()
    assert_close(by_us(file, images, **NAMED).softmax(dim=1)[:, 1], expected)
    audoformer.export(file, tmp_path / "back", **NAMED)
    back = timm.create_model(f"local-dir:{tmp_path / 'back'}", pretrained=True)
    assert_close(on_our_pixels(back, tmp_path / "back", images)[:, 0].sigmoid(), expected)


def test_a_sharded_bin(tmp_path, images):
    folder = save_transformers(tmp_path, "resnet")
    expected = by_transformers(folder, images)[0]
    state = list(transformers.AutoModelForImageClassification.from_pretrained(folder).state_dict().items())
    (folder / "model.safetensors").unlink()
    shards = {f"pytorch_model-0000{number + 1}-of-00002.bin": dict(state[number::2]) for number in range(2)}
    for name, shard in shards.items():
        torch.save(shard, folder / name)
    index = {"metadata": {}, "weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_close(by_us(folder, images), expected)


def test_a_multi_label_model_is_refused_by_name(tmp_path):
    folder = save_transformers(tmp_path, "resnet")
    config = json.loads((folder / "config.json").read_text()) | {"problem_type": "multi_label_classification"}
    (folder / "config.json").write_text(json.dumps(config))
    for model in (folder, transformers.AutoModelForImageClassification.from_pretrained(folder)):
        with pytest.raises(InputError, match="multi_label_classification"):
            audoformer.load(model)


@pytest.mark.parametrize(
    "processor",
    [
        {"image_processor_type": "CLIPImageProcessor", "size": 40, "crop_size": 32},
        {"image_processor_type": "BitImageProcessor", "size": 37, "crop_size": 32, "resample": 2},
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 32, "do_normalize": False},
        {"image_processor_type": "EfficientNetImageProcessor", "size": 32, "rescale_offset": True},
    ],
    ids=str,
)
def test_a_processor_file_gives_the_pixels_of_transformers(tmp_path, images, processor):
    folder = save_transformers(tmp_path, "resnet")
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    theirs = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")(
        images, return_tensors="pt"
    )
    model = audoformer.load(folder)
    assert_close(torch.stack(list(map(model.preprocess, images))), theirs["pixel_values"])
    assert model.preprocessing.library is None  # so it has the loaders' fast paths


def test_timms_border_mode_is_left_to_timm(tmp_path, images):
    module = resnet()
    module.pretrained_cfg = module.pretrained_cfg | {"crop_mode": "border", "input_size": (3, 32, 32)}
    assert_close(by_us(module, images), by_timm(module, images))
    audoformer.export(module, tmp_path)
    assert_close(by_us(tmp_path, images), by_timm(module, images))


def test_a_wrappers_own_normalisation_is_never_dropped(tmp_path):
    for prefix, shape in (("model.", (1, 3, 1, 1)), ("", (3,))):
        state = resnet().state_dict(prefix=prefix) | {"mean": torch.zeros(shape), "std": torch.ones(shape)}
        with pytest.raises(InputError, match=r"\(mean, std\).*--mean"):
            audoformer.load(saved(tmp_path, state), **NAMED)


@pytest.mark.parametrize("mean", [0.5, "0.5,0.5,0.5", torch.full((3,), 0.5)], ids=str)
def test_stated_pixels_in_any_form_for_any_library(tmp_path, mean):
    flags = {"mean": mean, "val_crop_size": 64, "val_resize_size": 72}
    modules = {
        "test_resnet": resnet(),
        "torchvision/shufflenet_v2_x0_5": torchvision.models.shufflenet_v2_x0_5(),
    }
    for name, module in modules.items():
        file = saved(tmp_path, {"net": module.state_dict(), "hyper_parameters": flags})
        how = audoformer.load(file, backbone=name).preprocessing
        assert (how.mean, how.image_size, how.side) == ((0.5,) * 3, 64, 72)


def test_surplus_layers_are_refused(tmp_path):
    folder = save_transformers(tmp_path / "shallow", "resnet")
    config = transformers.AutoConfig.from_pretrained(folder, depths=[1, 2])
    with pytest.raises(InputError, match="do not match"):
        audoformer.load(transformers.ResNetForImageClassification(config).state_dict(), backbone=folder)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_merged_classes_come_back_in_as_they_went_out(tmp_path, images, library):
    model = resnet() if library == "timm" else save_transformers(tmp_path / "original", "resnet")
    (classes := tmp_path / "classes.txt").write_text("0: dog\n1: cat\n2: dog\n")
    audoformer.export(model, tmp_path / "back", classes=classes)
    assert audoformer.load(tmp_path / "back").classes == ["dog", "cat"]
    assert_close(by_us(tmp_path / "back", images), by_us(model, images, classes=classes))


def test_a_transformers_model_with_a_head_of_its_own(tmp_path, images):
    module = transformers.AutoModelForImageClassification.from_pretrained(save_transformers(tmp_path, "swin"))
    module.classifier = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    with pytest.warns(UserWarning, match="Nothing states"):
        assert_close(by_us(module, images), on_our_pixels(module, tmp_path, images))


class TrainConfig(dict):
    """As Lightning's `AttributeDict` and a script's own settings are pickled."""

    def __setstate__(self, state):
        raise AssertionError("its code ran")


@pytest.mark.parametrize("form", ["config", "transform", "top level"])
def test_the_objects_that_trainers_pickle_are_read_and_never_built(tmp_path, images, form):
    mean, std = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
    config = TrainConfig(data=types.SimpleNamespace(norm_mean=mean, norm_std=std), loss=torch.nn.NLLLoss())
    config["itself"] = config
    config.root = pathlib.PureWindowsPath("D:/data")
    steps = [torchvision.transforms.Resize(40), torchvision.transforms.Normalize(mean, std)]
    stated = {
        "config": {"hyper_parameters": config},
        "transform": {"transform": torchvision.transforms.Compose(steps)},
        "top level": {"mean": np.array(mean), "std": torch.tensor(std, dtype=torch.float64)},
    }[form]
    others = {"history": defaultdict(list, loss=[1.0]), "time": datetime.timedelta(1), "scaler": {"a": steps}}
    module = resnet()
    file = saved(tmp_path, {"net": module.state_dict(), **stated, **others})
    how = audoformer.load(file, **NAMED).preprocessing
    assert (how.mean, how.std) == (tuple(mean), tuple(std))
    assert_close(by_us(file, images, **NAMED), on_our_pixels(module, file, images, **NAMED))


def test_a_whole_pickled_model_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"more than weights \(torch.nn.modules.linear.Linear\)"):
        audoformer.load(saved(tmp_path, torch.nn.Linear(2, 2)), **NAMED)


def test_statistics_for_pixels_to_255_are_a_warning_and_a_scores_are_none(tmp_path):
    usual = audoformer.load(saved(tmp_path, resnet().state_dict()), **NAMED).preprocessing
    scored = saved(tmp_path, resnet().state_dict() | {"mean": 0.9, "std": 0.01, "epoch": 3})
    assert audoformer.load(scored, **NAMED).preprocessing == usual
    file = saved(tmp_path, {"model": resnet().state_dict(), "args": {"mean": [120] * 3, "std": [58] * 3}})
    with pytest.warns(UserWarning, match="--mean"):
        assert audoformer.load(file, **NAMED).preprocessing == usual


def test_lightnings_average_and_temperature_are_named(tmp_path, images):
    state = resnet(0).state_dict(prefix="model.") | resnet(1).state_dict(prefix="model_ema.module.")
    file = saved(tmp_path, {"state_dict": state | {"temperature": torch.tensor(2.0)}})
    with pytest.warns(UserWarning) as caught:
        assert_close(by_us(file, images, **NAMED), by_timm(resnet(0), images))
    assert (
        "not used" in str(caught[0].message)
        and "EMA" in str(caught[0].message)
        and "temperature" in str(caught[1].message)
    )


def test_timms_record_of_the_architecture_counts(tmp_path):
    state = timm.create_model("resnet10t", num_classes=3).state_dict()
    file = saved(tmp_path, {"arch": "resnet10t.c3_in1k", "state_dict": state})
    with pytest.raises(InputError, match=r"it is a resnet10t\.c3_in1k"):
        audoformer.load(file)
    file = saved(tmp_path, {"arch": "resnet18", "state_dict": state})
    with pytest.warns(UserWarning, match="is a resnet18, and is read as a resnet10t"):
        audoformer.load(file, backbone="resnet10t", image_size=32)


NAMES = [f"class{number}" for number in range(12)]
BY_TEXT = dict(sorted((str(at), name) for at, name in enumerate(NAMES)))


@pytest.mark.parametrize(
    "stated",
    [
        {"class_to_idx": {name: NAMES.index(name) for name in sorted(NAMES)}},
        {"idx_to_class": BY_TEXT},
        {"classes": np.array(NAMES)},
        {"labels": [0, 1, 1], "hyper_parameters": {"class_names": NAMES}},
        {"meta": {"dataset_meta": {"classes": tuple(NAMES)}}},
    ],
    ids=lambda stated: next(iter(stated)),
)
def test_the_names_that_a_trainer_kept_are_the_classes(tmp_path, stated):
    module = resnet(num_classes=12)
    assert (
        audoformer.load(saved(tmp_path, {"model": module.state_dict(), **stated}), **NAMED).classes == NAMES
    )
    vars(module).update(stated)
    assert audoformer.load(module, image_size=32).classes == NAMES


def test_a_checkpoint_that_was_trained_as_multi_label_is_a_warning(tmp_path):
    file = saved(tmp_path, {"model": resnet().state_dict(), "args": argparse.Namespace(task="multilabel")})
    with pytest.warns(UserWarning, match="multi-label"):
        audoformer.load(file, **NAMED)


def test_one_logit_takes_two_names(tmp_path):
    file = saved(tmp_path, {"model": resnet(num_classes=1).state_dict(), "classes": ["well", "ill"]})
    assert audoformer.load(file, **NAMED).classes == ["well", "ill"]


def test_id2label_counts_by_its_numbers_and_its_conflicts_are_named(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=12)
    module = transformers.ResNetForImageClassification(config)
    module.config.id2label = BY_TEXT
    pixels = {"image_size": 32, "mean": 0.5, "std": 0.5}
    module.save_pretrained(tmp_path)
    assert audoformer.load(module, **pixels).classes == audoformer.load(tmp_path, **pixels).classes == NAMES
    module.classifier[0] = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.ReLU())  # so it is a plain module
    assert audoformer.load(module, **pixels).classes == NAMES

    stored = json.loads((tmp_path / "config.json").read_text())
    by_text = {name: str(at) for at, name in enumerate(sorted(NAMES))}
    (tmp_path / "config.json").write_text(json.dumps(stored | {"label2id": by_text}))
    with pytest.warns(UserWarning, match="id2label and label2id differ"):
        assert audoformer.load(tmp_path, **pixels).classes == NAMES
    nameless = {str(at): f"LABEL_{at}" for at in range(12)}
    (tmp_path / "config.json").write_text(json.dumps(stored | {"id2label": nameless, "label2id": by_text}))
    assert audoformer.load(tmp_path, **pixels).classes == sorted(NAMES)


@pytest.mark.parametrize(
    ("stated", "size"),
    [
        ({"input_size": 64}, 64),
        ({"img_size": (64, 64)}, 64),
        ({"config": {"input_size": (3, 64, 64)}}, 64),
        ({"cfg": {"data": {"img_size": [64, 64]}}}, 64),
        ({"config": {"head": {"input_size": 96}}}, 160),
    ],
)
def test_a_checkpoints_own_size_is_used_wherever_it_stands(tmp_path, stated, size):
    file = saved(tmp_path, {"state_dict": resnet().state_dict(), **stated})
    assert audoformer.load(file, backbone="test_resnet").preprocessing.image_size == size
