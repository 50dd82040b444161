"""The class names that a training script saved, where they are fewer than the head's rows or disagree."""

import pytest
import timm
import torch
import transformers

import audoformer
from audoformer import InputError
from tests.models.libraries.support import assert_close, by_timm, by_us, on_our_pixels
from tests.models.libraries.test_any_classifier import PIXELS, Tempered
from tests.models.libraries.test_checkpoints import NAMED, resnet, saved

PETS = ["cat", "dog", "fish", "horse"]
ROWS = {name: row for row, name in enumerate(PETS)}
pytestmark = pytest.mark.filterwarnings("ignore:The head has .* rows")


@pytest.mark.parametrize(
    ("outputs", "entries"),
    [(1000, {"class_to_idx": ROWS}), (1000, {"classes": PETS}), (365, {"args": {"class_names": PETS}})],
)
def test_rows_that_are_left_over_from_pretraining_are_no_classes(tmp_path, images, outputs, entries):
    module = resnet(num_classes=outputs)
    file = saved(tmp_path, {"state_dict": module.state_dict(), **entries})
    with pytest.warns(UserWarning, match=f"{outputs:,} rows, and 4 classes"):
        assert audoformer.load(file, **NAMED).classes == PETS
    assert_close(by_us(file, images, **NAMED), by_timm(module, images)[:, :4])
    vars(module).update(entries)
    assert audoformer.load(module, image_size=32).classes == PETS


def test_such_a_checkpoint_goes_back_into_the_users_module(tmp_path, images):
    module = resnet(num_classes=1000)
    file = saved(tmp_path, {"state_dict": module.state_dict(), "class_to_idx": ROWS, "num_classes": 1000})
    expected = by_us(file, images, **NAMED).softmax(dim=1)
    audoformer.export(file, tmp_path / "back.pth", **NAMED)
    back = torch.load(tmp_path / "back.pth")
    module.load_state_dict(back.pop("state_dict"))
    assert back == {"class_to_idx": ROWS, "num_classes": 1000}
    assert_close(by_timm(module, images).softmax(dim=1)[:, :4], expected)

    audoformer.export(file, tmp_path / "folder", **NAMED)
    assert timm.create_model(f"local-dir:{tmp_path / 'folder'}", pretrained=True).num_classes == 4


def test_so_does_a_plain_module_whose_head_stays_in_it(tmp_path, images):
    module = Tempered(learnt=True)
    module.head[1] = torch.nn.Linear(16, 1000)
    module.classes = PETS
    model = audoformer.load(module, **PIXELS)
    audoformer.export(model, tmp_path / "back.pth")
    module.load_state_dict(torch.load(tmp_path / "back.pth"))
    assert_close(
        on_our_pixels(module, model, images).softmax(dim=1)[:, :4], by_us(model, images).softmax(dim=1)
    )


@pytest.mark.parametrize(("outputs", "count"), [(1000, 4), (10, 10)])
def test_a_librarys_few_names_count_only_for_imagenets_head(tmp_path, outputs, count):
    """Any other head has replaced the one that the names were for."""
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(PETS))
    )
    by_transformers = transformers.ResNetForImageClassification(config)
    by_transformers.classifier[1] = torch.nn.Linear(8, outputs)
    from_timm = resnet(num_classes=outputs)
    from_timm.pretrained_cfg = from_timm.pretrained_cfg | {"label_names": PETS}
    for module in (by_transformers, from_timm):
        model = audoformer.load(module, **PIXELS)
        assert len(model.classes) == count and (model.classes == PETS) == (count == 4)
        audoformer.export(model, tmp_path / "back.pth", overwrite=True)
        module.load_state_dict(torch.load(tmp_path / "back.pth"))


@pytest.mark.parametrize(
    ("outputs", "entries"), [(5, {"classes": PETS}), (1000, {"labels": ["train", "val"]})]
)
def test_a_short_list_that_may_mean_something_else_drops_no_row(tmp_path, outputs, entries):
    file = saved(tmp_path, {"state_dict": resnet(num_classes=outputs).state_dict(), **entries})
    assert len(audoformer.load(file, **NAMED).classes) == outputs


@pytest.mark.parametrize("outputs", [4, 1000])
@pytest.mark.parametrize(
    "classes", [PETS[::-1], ["Dog", "Cat", "Fish", "Horse"], ["ant", "bee", "fly", "moth"]]
)
def test_names_that_disagree_are_refused_until_the_user_gives_them(tmp_path, outputs, classes):
    module = resnet(num_classes=outputs)
    file = saved(tmp_path, {"state_dict": module.state_dict(), "class_to_idx": ROWS, "classes": classes})
    message = rf"`class_to_idx` \(cat, dog.*`classes` \({classes[0]}.*--classes"
    with pytest.raises(InputError, match=message):
        audoformer.load(file, **NAMED)
    module.class_to_idx, module.classes = ROWS, classes
    with pytest.raises(InputError, match=message):
        audoformer.load(module, image_size=32)
    (tmp_path / "names.txt").write_text("\n".join(classes))
    assert audoformer.load(file, classes=tmp_path / "names.txt", **NAMED).classes == classes


@pytest.mark.parametrize(
    "entries",
    [
        {"classes": ["Cat", "Dog", "goldfish", "Horse"]},
        {"labels": [10, 20, 30, 40]},
        {"label2id": {f"LABEL_{row}": row for row in range(4)}},
    ],
    ids=str,
)
def test_other_spellings_and_ids_are_no_disagreement(tmp_path, entries):
    file = saved(
        tmp_path, {"state_dict": resnet(num_classes=4).state_dict(), "class_to_idx": ROWS, **entries}
    )
    assert audoformer.load(file, **NAMED).classes == PETS
