"""A vision-language model and the names of some classes are a classifier."""

import shutil

import pytest
import torch
import transformers
from PIL import Image

import audoformer
from audoformer import InputError
from audoformer.data.class_files import read_class_prompts
from audoformer.experiments.reproduce import reproduce
from audoformer.experiments.run_settings import for_adaptation
from audoformer.experiments.workspace import read_summary
from tests.support import CLASSES, QUICK, predictions, weights, write_images


@pytest.fixture
def names(tmp_path):
    (file := tmp_path / "names.txt").write_text("\n".join(CLASSES))
    return file


@torch.no_grad()
def test_it_gives_its_librarys_logits(towers, names, target_images):
    pictures = [Image.open(file) for file in sorted(target_images.glob("*/*_0.jpg"))]
    library = transformers.AutoModel.from_pretrained(towers)
    texts = transformers.AutoTokenizer.from_pretrained(towers)(
        ["a sketch of back pack", "a sketch of bike", "a sketch of mug"],
        padding="max_length",
        max_length=12,
        return_attention_mask=library.config.model_type == "clip",
        return_tensors="pt",
    )
    processor = transformers.AutoImageProcessor.from_pretrained(towers, backend="pil")
    pixels = processor(pictures, return_tensors="pt")["pixel_values"]
    expected = library(**texts, pixel_values=pixels).logits_per_image

    model = audoformer.load(towers, classes=names, prompt="a sketch of {}")
    assert model.classes == CLASSES
    assert model.prompts == ["a sketch of back pack", "a sketch of bike", "a sketch of mug"]
    torch.testing.assert_close(model(pixels), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.stack(list(map(model.preprocess, pictures))), pixels, atol=0.02, rtol=0)

    names.write_text("back pack: luggage\nbike\nmug: luggage\n")
    merged = audoformer.load(towers, classes=names, prompt="a sketch of {}")
    assert merged.classes == ["luggage", "bike"]
    torch.testing.assert_close(merged(pixels)[:, 0], expected[:, [0, 2]].amax(dim=1), atol=1e-4, rtol=0)


def test_its_run_needs_neither_the_text_tower_nor_the_files(tmp_path, towers, names, target_images, backbone):
    copy, run = shutil.copytree(towers, tmp_path / "copy"), tmp_path / "run"
    chosen = QUICK | {"classes": names, "prompt": "a sketch of {}"}
    zero_shot = audoformer.evaluate(copy, target_images, **chosen)
    tuning = {"epochs": 1, "lr": 0.01, "train_blocks": 1, "guide": backbone}
    summary = audoformer.adapt(copy, target_images, run, **chosen | tuning)
    assert (summary.kept, summary.accuracy_before) == ("fine-tuned", zero_shot.accuracy)
    shutil.rmtree(copy)

    assert not [key for key in weights(run) if "text" in key]
    rows = audoformer.predict(run, target_images, **QUICK)
    stored = [float(row["confidence"]) for row in predictions(run / "predictions.csv")]
    assert [row.confidence for row in rows] == pytest.approx(stored, abs=1e-3)
    assert len(audoformer.predict(run, target_images, with_guide=True, **QUICK)) == len(rows)

    (tmp_path / "labels.csv").write_text(f"path,label\n{target_images}/mug/mug_0.jpg,mug\n")
    evidence = {"guide": towers, "labels": tmp_path / "labels.csv"}
    later = audoformer.adapt(run, target_images, tmp_path / "later", **QUICK | evidence)
    assert later.health["evidence"]["earlier_images"] == len(rows)
    with pytest.raises(InputError, match="--prompt has no effect"):
        audoformer.predict(run, target_images, prompt="a {}", **QUICK)
    for form in ("folder", "model.pth"):
        with pytest.raises(InputError, match=r"class names.*\.onnx"):
            audoformer.export(run, tmp_path / form)
    pytest.importorskip("onnxscript")
    audoformer.export(run, tmp_path / "model.onnx")  # which compares its logits with the model's


def test_what_is_missing_is_named(tmp_path, towers, names):
    with pytest.raises(InputError, match="Give --classes a file"):
        audoformer.load(towers)
    with pytest.raises(InputError, match="give its folder and --classes"):
        audoformer.load(transformers.AutoModel.from_pretrained(towers), classes=names)
    with pytest.raises(InputError, match="--prompt needs one"):
        audoformer.load(towers, classes=names, prompt="a photo")
    bare = shutil.copytree(towers, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="Cannot load"):
        audoformer.load(bare, classes=names)
    names.write_text("class 1\nclass 2\n")
    with pytest.raises(InputError, match="names in words"):
        audoformer.load(towers, classes=names)
    names.write_text("unheard\nunknown\nmug\n")
    with pytest.raises(InputError, match="'unheard' and 'unknown' as the same text"):
        audoformer.load(towers, classes=names)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff# mine\r\nnew\r\n\r\nold # worn\r\nlabel\r\n"),
        ("a.txt", "class\nnew\nold\nlabel\n"),
        ("a.txt", "0: new\n1: old\n2: label\n"),
        ("a.json", '["new", "old", "label"]'),
        ("a.json", '{"old": 1, "new": 0, "label": 2}'),
        ("a.yaml", "names:\n  - new\n  - old\n  - label\n"),
        ("a.csv", "class\nnew\nold\nlabel\n"),
        ("a.csv", "id,name,count\n0,new,5\n1,old,7\n2,label,9\n"),
    ],
)
def test_the_names_are_read_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_class_prompts(str(tmp_path / name)).items()) == [(n, n) for n in ("new", "old", "label")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least two"),
        ("mug, bike", "each line"),
        ("mug\nMug\nbike", "line 1 already"),
        ("0\n1", "in words"),
    ],
)
def test_a_file_without_usable_names_is_refused(names, text, message):
    names.write_text(text)
    with pytest.raises(InputError, match=message):
        read_class_prompts(str(names))


def test_predict_shows_the_prompts(towers, names, target_images, capsys):
    audoformer.predict(towers, target_images, classes=names, prompt="a sketch of {}", device="cpu")
    assert "The model is asked 'a sketch of back pack'" in capsys.readouterr().err


def test_an_experiment_drops_a_guides_prompt_with_the_guide(towers, tmp_path, backbone):
    for domain in ("amazon", "dslr"):
        write_images(tmp_path / domain, (4, 4, 4))
    settings = QUICK | {"image_size": 32, "train_blocks": 0, "epochs": 1, "source_epochs": 1}
    settings |= {"guide": towers, "prompt": "a {}", "backbones": [str(backbone)], "tasks": ["A-D"]}
    reproduce("office31", tmp_path, tmp_path / "out", methods=["audoformer", "gsfda"], **settings)
    runs = [read_summary(folder)["inputs"] for folder in (tmp_path / "out/adapted").iterdir()]
    assert {run["method"]: run["prompt"] for run in runs} == {"audoformer": "a {}", "gsfda": None}


def test_an_experiment_keeps_the_prompt_of_a_model_that_reads_it(towers):
    chosen = {"method": "im", "guide": "some/guide", "prompt": "a {}"}
    assert for_adaptation(chosen, towers) == {"method": "im", "prompt": "a {}"}
