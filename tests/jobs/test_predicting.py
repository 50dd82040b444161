"""`predict` from Python: on images in memory, with the top classes, and again and again."""

import copy
import io
import os

import numpy as np
import pytest
import torch
from PIL import Image

import audoformer
from audoformer import InputError
from tests.support import QUICK, predictions

FORMS = {
    "image": lambda image: image,
    "array": np.asarray,
    "floats": lambda image: np.asarray(image) / 255,
    "channels first": lambda image: np.asarray(image).transpose(2, 0, 1),
    "tensor": lambda image: torch.tensor(np.asarray(image)).permute(2, 0, 1),
    "tensor, channels last": lambda image: torch.tensor(np.asarray(image)),
}


@pytest.mark.parametrize("form", FORMS)
def test_images_in_memory_get_what_their_files_do(source_model, target_images, form):
    model, paths = audoformer.load(source_model), sorted(target_images.rglob("*.jpg"))[::13]
    expected = audoformer.predict(model, paths, **QUICK)
    images = [FORMS[form](Image.open(path)) for path in paths]
    stacked = images if form == "image" else (torch.stack if "tensor" in form else np.stack)(images)
    for data, count in ((images[0], 1), (images, 3), (stacked, 3)):
        rows = audoformer.predict(model, data, **QUICK)
        assert [row[:2] for row in rows] == [(str(at), expected[at].label) for at in range(count)]
        assert [row.confidence for row in rows] == pytest.approx(
            [row[2] for row in expected[:count]], abs=1e-5
        )


def test_the_top_classes_are_the_models_own(tmp_path, source_model, target_images):
    model, image = audoformer.load(source_model), Image.open(next(target_images.rglob("*.jpg")))
    shares, classes = model(model.preprocess(image)[None])[0].softmax(dim=0).sort(descending=True)
    for top_k, count in ((1, 1), (2, 2), (9, 3)):
        (row,) = audoformer.predict(model, image, tmp_path / "p.csv", top_k=top_k, **QUICK)
        assert [name for name, _ in row.top] == [model.classes[at] for at in classes[:count]]
        assert [share for _, share in row.top] == pytest.approx(shares[:count].tolist(), abs=1e-5)
        assert row[1:] == row.top[0] and predictions(tmp_path / "p.csv")[0][f"top_{count}"] == row.top[-1][0]
    with pytest.raises(InputError, match="--top-k"):
        audoformer.predict(model, image, top_k=0)


def test_a_list_of_files_gets_a_row_for_each(source_model, target_images):
    a, b = sorted(map(str, target_images.rglob("*.jpg")))[:2]
    assert [row.path for row in audoformer.predict(source_model, [a, b, a], **QUICK)] == [a, b, a]


def test_a_loaded_model_is_used_as_it_stands_and_never_changed(source_model, target_images, monkeypatch):
    model, image = audoformer.load(source_model), Image.open(next(target_images.rglob("*.jpg")))
    expected, state = audoformer.predict(source_model, image, **QUICK), copy.deepcopy(model.state_dict())
    assert audoformer.predict(model.train(), image, **QUICK) == expected and model.training
    audoformer.predict(model.eval(), image, image_size=40, **QUICK)
    monkeypatch.setattr(copy, "deepcopy", None)
    assert [audoformer.predict(model, image, **QUICK) for _ in range(2)] == [expected] * 2
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("form", [bytes, io.BytesIO])
def test_a_files_bytes_get_what_the_file_does(source_model, target_images, tmp_path, form):
    paths = sorted(target_images.rglob("*.jpg"))[::13]
    Image.open(paths[0]).resize((2400, 1600)).save(tmp_path / "large.jpg")  # decoded at a reduced scale
    paths.append(tmp_path / "large.jpg")
    model, contents = audoformer.load(source_model), [form(path.read_bytes()) for path in paths]
    for data, files in ((contents[0], paths[0]), (contents, paths)):
        rows, expected = (audoformer.predict(model, given, **QUICK) for given in (data, files))
        assert [row[1:] for row in rows] == [row[1:] for row in expected]
    assert audoformer.adapt(model, contents, tmp_path / "run", epochs=0, **QUICK).images == 4
    with pytest.raises(InputError, match="not an image"):
        audoformer.predict(model, form(b"photos/cat.jpg"), **QUICK)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
def test_a_named_pipe_is_a_bad_file(source_model, target_images, tmp_path):
    (tmp_path / "good.jpg").write_bytes(next(target_images.rglob("*.jpg")).read_bytes())
    os.mkfifo(tmp_path / "live.png")
    with pytest.raises(InputError, match=r"live\.png: not a regular file"):
        audoformer.predict(source_model, tmp_path, **QUICK)
    assert len(audoformer.predict(source_model, tmp_path, skip_bad=True, **QUICK)) == 1
