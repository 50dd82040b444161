"""A guide, a few labels, unknown classes and later images, through the commands."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import audoformer
from audoformer import Adapter, InputError
from audoformer.core.evidence import Evidence
from audoformer.models.module_backbone import ModuleBackbone
from tests.support import CLASSES, QUICK, predictions, weights, write_images

ONE_PASS = QUICK | {"epochs": 0}


@pytest.fixture(scope="module", params=["CLIP", "Siglip"])
def guide(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("guide"), request.param
    words = ["<pad>", "<unk>", "a", "photo", "of", "back", "pack", "bike", "mug", "sketch", ".", "<end>"]
    tokeniser = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    tokeniser.pre_tokenizer = pre_tokenizers.Whitespace()
    tokeniser.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 11)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokeniser, pad_token="<pad>").save_pretrained(
        folder
    )
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = shape | {"vocab_size": 12, "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": 11}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        text_config=text, vision_config=shape | {"image_size": 24, "patch_size": 8}
    )
    getattr(transformers, f"{kind}Model")(config).save_pretrained(folder)
    size = {"size": 24, "crop_size": 24} if kind == "CLIP" else {"size": {"height": 24, "width": 24}}
    getattr(transformers, f"{kind}ImageProcessor")(**size).save_pretrained(folder)
    return folder


@pytest.fixture
def given_to_the_core(monkeypatch):
    seen, fit = [], Adapter.fit
    monkeypatch.setattr(
        Adapter, "fit", lambda adapter, **given: seen.append(Evidence(**given)) or fit(adapter, **given)
    )
    return seen


def test_a_guide_gives_its_librarys_answers_once_and_is_not_needed_afterwards(
    tmp_path, guide, source_model, target_images, monkeypatch, given_to_the_core
):
    encoded, embed = [], ModuleBackbone.embed
    monkeypatch.setattr(ModuleBackbone, "embed", lambda b, x, *a: encoded.append(len(x)) or embed(b, x, *a))
    copy = shutil.copytree(guide, tmp_path / "guide")
    for prompt in (None, "a sketch of {}"):
        settings = QUICK | {
            "epochs": 1,
            "train_blocks": 1,
            "guide": copy,
            "prompt": prompt,
            "overwrite": True,
        }
        summary = audoformer.adapt(source_model, target_images, tmp_path / "run", **settings)
    assert sum(encoded) == 37 + 2 * 2  # each run also takes its fingerprint, on two fixed images
    shutil.rmtree(copy)

    rows = predictions(tmp_path / "run/predictions.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "guide_label", "combined_label"]
    texts = transformers.AutoTokenizer.from_pretrained(guide)(
        [f"a sketch of {name.replace('_', ' ')}" for name in CLASSES],
        padding="max_length",
        max_length=12,
        return_attention_mask="clip" in (guide / "config.json").read_text(),  # SigLIP was trained without
        return_tensors="pt",
    )
    pixels = transformers.AutoImageProcessor.from_pretrained(guide, backend="pil")(
        [Image.open(row["path"]) for row in rows], return_tensors="pt"
    )
    theirs = transformers.AutoModel.from_pretrained(guide)(**texts, **pixels).logits_per_image.detach()
    assert [row["guide_label"] for row in rows] == [CLASSES[at] for at in theirs.argmax(dim=1)]
    ours = given_to_the_core[-1].guide_logits
    torch.testing.assert_close(
        *(part.softmax(dim=1).sort(dim=0).values for part in (ours, theirs)), atol=1e-3, rtol=0
    )

    assert weights(tmp_path / "run").keys() == weights(source_model).keys()
    assert [row.label for row in audoformer.predict(tmp_path / "run", target_images, **QUICK)] == [
        r["label"] for r in rows
    ]
    agreement = summary.health["evidence"]["guide_agreement"]
    assert (
        f"final label of {agreement:.0%} of the"
        in audoformer.report(tmp_path / "run", quiet=True).read_text()
    )


def test_predict_asks_the_guide_on_request(
    tmp_path, guide, source_model, confusing_images, given_to_the_core
):
    audoformer.adapt(source_model, confusing_images, tmp_path, guide=guide, **ONE_PASS)
    given = given_to_the_core[0]._asdict()
    adapter = Adapter().fit(**given)
    del given["labels"]
    alone, both = (
        sorted(
            row.confidence
            for row in audoformer.predict(tmp_path, confusing_images, with_guide=asked, **QUICK)
        )
        for asked in (False, True)
    )
    assert both == pytest.approx(sorted(adapter.predict_proba(**given).amax(dim=1).tolist()), abs=1e-3)
    assert both != pytest.approx(alone, abs=1e-3)
    with pytest.raises(InputError, match="adapted with --guide"):
        audoformer.predict(source_model, confusing_images, with_guide=True, **QUICK)


def test_a_plain_encoder_guides_without_names(
    tmp_path, backbone, source_model, target_images, given_to_the_core
):
    audoformer.adapt(source_model, target_images, tmp_path, guide=backbone, **ONE_PASS)
    assert (
        given_to_the_core[0].guide_embeddings.shape == (37, 32) and given_to_the_core[0].guide_logits is None
    )
    assert list(predictions(tmp_path / "predictions.csv")[0])[3:] == ["combined_label"]
    for prompt, message in (("{}", "reads no text"), ("a photo", "needs one {}")):
        with pytest.raises(InputError, match=message):
            audoformer.adapt(source_model, target_images, tmp_path / "o", guide=backbone, prompt=prompt)


@pytest.mark.parametrize("form", ["csv", "copies in folders", "other images"])
def test_only_given_labels_reach_the_core_and_those_are_not_scored(
    tmp_path, source_model, target_images, given_to_the_core, form
):
    files = [target_images / name / f"{name}_{number}.jpg" for name in CLASSES for number in (0, 1)]
    labels = tmp_path / "labels"
    if form == "csv":
        rows = [f"{file},{file.parent.name}\n" for file in files] + [f"{target_images}/mug/mug_5.jpg,\n"]
        (labels := tmp_path / "labels.csv").write_text("path,label\n" + "".join(rows))
    elif form == "other images":
        write_images(labels, (2, 2, 2), seed=5, haze=0.6)
    for number, file in enumerate(files if form.startswith("copies") else ()):
        (labels / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, labels / file.parent.name / f"{number}.jpg")
    summary = audoformer.adapt(source_model, target_images, tmp_path / "run", labels=labels, **ONE_PASS)
    assert (summary.images, summary.scored_images) == ((43, 37) if form == "other images" else (37, 31))
    given = given_to_the_core[0].labels
    assert given[given >= 0].bincount().tolist() == [2, 2, 2]
    assert not {row["path"] for row in predictions(tmp_path / "run/review.csv")} & set(
        map(str, files * (form != "other images"))
    )


def test_labels_may_be_given_several_times(command, tmp_path, target_images):
    for name in CLASSES[1:]:
        (tmp_path / f"{name}.txt").write_text(
            f"{target_images}/{name}/{name}_0.jpg {name}\n{target_images}/mug/mug_1.jpg none\n"
        )
    line = (
        "adapt --model {model} --data {target} --epochs 0 --overwrite --out {tmp}/o --labels {tmp}/bike.txt"
    )
    for more, scored in (("", 35), (" --labels {tmp}/mug.txt", 34)):  # "none" is a label too
        status, _, err = command(line + more)
        assert status == 0 and "no such class" not in err
        assert json.loads((tmp_path / "o/summary.json").read_text())["scored_images"] == scored


def test_labels_that_contradict_each_other_are_refused(tmp_path, source_model, target_images):
    (tmp_path / "labels.txt").write_text(
        f"{target_images}/mug/mug_0.jpg mug\n{target_images}/mug/mug_0.jpg bike\n"
    )
    with pytest.raises(InputError, match="two classes: mug and bike"):
        audoformer.adapt(source_model, target_images, tmp_path / "run", labels=tmp_path / "labels.txt")


def write_unknown_images(folder, seed):
    folder.mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(seed).normal(110, 12, (20, 5, 6, 3))):
        Image.fromarray(pixels.astype(np.uint8)).resize((48, 40)).save(folder / f"{number}.png")


@pytest.mark.parametrize("epochs", [0, 1])
def test_unknown_images_get_no_label_in_the_run_and_later(tmp_path, source_model, epochs):
    for name, seed in (("now", 7), ("later", 8)):
        write_unknown_images(write_images(tmp_path / name, (20, 20, 20), seed) / "grey", seed)
    audoformer.adapt(
        source_model, tmp_path / "now", tmp_path / "run", unknown=True, epochs=epochs, train_blocks=1, **QUICK
    )
    later = audoformer.predict(tmp_path / "run", tmp_path / "later", tmp_path / "later.csv", **QUICK)
    for rows in map(predictions, (tmp_path / "run/predictions.csv", tmp_path / "later.csv")):
        assert list(rows[0]) == ["path", "label", "confidence", "unknown_score"]
        assert np.mean([(row["label"] == "") == ("/grey/" in row["path"]) for row in rows]) > 0.9
    path, label, _ = outlier = max(later, key=lambda row: row.unknown_score)
    assert "/grey/" in path and label == "" and 0.5 < outlier.unknown_score <= 1
    assert "None of the classes" in audoformer.report(tmp_path / "run", quiet=True).read_text()


def test_data_may_be_given_several_times(command, tmp_path, target_images):
    for name in CLASSES:
        shutil.copytree(target_images / name, tmp_path / ("a" if name == "mug" else "b") / name)
    for out, data in (("one", "--data {target}"), ("two", "--data {tmp}/a --data {tmp}/b --data {tmp}/a")):
        assert command(f"adapt --model {{model}} {data} --out {{tmp}}/{out} --epochs 0")[0] == 0
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"), rtol=0, atol=0)
    assert json.loads((tmp_path / "two/summary.json").read_text())["scored_images"] == 37


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_chain_of_runs_keeps_what_the_original_knew(tmp_path, source_model, source_images, epochs):
    model, settings = source_model, QUICK | {"epochs": epochs, "train_blocks": 1}
    for week in range(3):
        data = write_images(tmp_path / f"week {week}", (9, 9, 0) if week % 2 else (8, 8, 8), 10 + week, 0.5)
        accuracy = audoformer.evaluate(model, data, **QUICK).accuracy
        summary = audoformer.adapt(model, data, tmp_path / f"run {week}", **settings)
        assert summary.accuracy_before == accuracy
        remembers = week > 0 and summary.kept != "fine-tuned"  # embeddings of another backbone are dropped
        assert bool(summary.health["evidence"]["earlier_images"]) == remembers
        model = tmp_path / f"run {week}"
    lineage = json.loads((model / "config.json").read_text())["lineage"]
    assert (lineage["original"]["name"], lineage["parent"]["name"]) == (
        str(source_model),
        str(tmp_path / "run 1"),
    )
    assert audoformer.evaluate(model, source_images, **QUICK).accuracy >= 95


def test_a_chain_fine_tunes_only_when_asked_and_then_warns(tmp_path, source_model, target_images):
    audoformer.adapt(source_model, target_images, tmp_path / "a", train_blocks=1, **QUICK)
    audoformer.adapt(tmp_path / "a", target_images, tmp_path / "b", **QUICK)
    old, new = weights(source_model), weights(tmp_path / "b")
    assert all(torch.equal(old[key], new[key]) for key in old if key.startswith("backbone."))
    summary = audoformer.adapt(tmp_path / "b", target_images, tmp_path / "c", epochs=1, **QUICK)
    assert "--epochs 0" in summary.warnings[0]


def test_all_the_evidence_on_the_simulated_card(tmp_path, card, backbone, source_model, target_images):
    write_images(tmp_path / "labels", (1, 1, 1), seed=5, haze=0.6)
    settings = QUICK | {"device": "cuda", "guide": backbone, "labels": tmp_path / "labels", "unknown": True}
    audoformer.adapt(source_model, target_images, tmp_path / "a", epochs=0, **settings)
    audoformer.adapt(tmp_path / "a", target_images, tmp_path / "b", epochs=1, train_blocks=1, **settings)
    summary = audoformer.adapt(tmp_path / "b", target_images, tmp_path / "c", epochs=0, **settings)
    assert summary.device == "cuda:0"
    assert (
        audoformer.evaluate(
            tmp_path / "c", target_images, device="cuda", quiet=True, precision="fp32"
        ).accuracy
        == summary.accuracy_after
    )
