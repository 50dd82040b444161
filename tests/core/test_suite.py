"""The suite's commands, from class folders to tasks, weights and scores, with tiny random encoders."""

import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import tokenizers
import torch
import transformers

from audoformer.core import weights
from benchmarks.suite import build, cuts, folds, score, train
from benchmarks.suite.training import stages
from tests.support import write_images

SHARED = Path(__file__).parents[3] / "shared" / "suite"


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), root / "resnet", safe_serialization=True)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    dinov2 = transformers.Dinov2Config(**shape | {"num_hidden_layers": 8}, image_size=112, patch_size=56)
    transformers.Dinov2Model(dinov2).save_pretrained(root / "dinov2")
    transformers.ViTModel(transformers.ViTConfig(**shape, image_size=64)).save_pretrained(root / "vit")
    words = ["<pad>", "?", "a", "photo", "of", ".", "back", "pack", "mug"]
    siglip = transformers.SiglipConfig(
        text_config=shape | {"vocab_size": len(words), "max_position_embeddings": 8},
        vision_config=shape | {"image_size": 32},
    )
    transformers.SiglipModel(siglip).save_pretrained(root / "siglip")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    fast.save_pretrained(root / "siglip")
    return root


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, encoders):
    root = tmp_path_factory.mktemp("suite")
    tiny = {name: build.Encoder(str(encoders / name), 32) for name in ("vit", "siglip")}
    tiny["dinov2"] = build.Encoder(str(encoders / "dinov2"), 56)
    tiny["resnet18"] = build.Encoder(f"local-dir:{encoders / 'resnet'}", 32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "ENCODERS", tiny)
        patch.setattr(build, "RESNET_STEPS", 2)
        source = write_images(root / "clear")
        target = write_images(root / "hazy-day.2", seed=1, haze=0.1)
        build.build("toys", source, target, root / "tasks")
    return root / "tasks"


def test_two_class_folders_become_tasks(tasks):
    found = {str(name): target for name, target in cuts.read_tasks(tasks)}
    assert list(found) == [
        "toys.clear-hazy_day_2.dinov2",
        "toys.clear-hazy_day_2.resnet18",
        "toys.clear-hazy_day_2.vit",
        "toys.names-hazy_day_2.siglip",
    ]
    probed = found["toys.clear-hazy_day_2.vit"]
    assert probed.labels.bincount().tolist() == [12] * 3 and probed.labels.diff().min() < 0
    assert cuts.accuracy(probed.logits, probed.labels) > 90


def test_a_target_class_that_the_source_lacks_is_refused(tmp_path):
    source, target = write_images(tmp_path / "a", (2, 2, 2)), write_images(tmp_path / "b", (2, 2, 2))
    (target / "mug").rename(target / "cup")
    with pytest.raises(ValueError, match="classes that the source lacks: cup"):
        build.build("toys", source, target, tmp_path / "tasks")


def test_training_runs_whole_and_its_folds_can_be_scored(tmp_path, monkeypatch, capsys, tasks, encoders):
    for seed, name in enumerate(train.IMAGE_FOLDERS.values()):
        write_images(tmp_path / "data" / name / "only", (8, 8, 8), seed=seed)
    pixels = np.random.default_rng(0).integers(256, size=180 * 28 * 28, dtype=np.uint8)
    (fashion := tmp_path / "fashion").mkdir()
    (fashion / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
    (fashion / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes([0, 1, 2] * 60)))
    folders = {
        "resnet18": encoders / "resnet",
        "resnet50": encoders / "resnet",
        "dinov2": encoders / "dinov2",
    }
    monkeypatch.setattr(train, "download_encoders", lambda folder: folders)
    monkeypatch.setattr(train, "FASHION_PARTS", 1)
    work = tmp_path / "work"
    monkeypatch.setattr(
        sys, "argv", ["", *map(str, (tasks, tmp_path / "data", fashion, work)), "--recipe=tiny"]
    )

    train.main()
    assert "up to date" not in capsys.readouterr().out
    assert "toys" in weights.read_metadata(work / "weights.safetensors")["trained_on"]
    assert folds.weights_without("toys", work / "folds").name == "fold-0.safetensors"
    assert folds.weights_without("pacs", work / "folds").name == "fold-1.safetensors"
    train.main()
    assert all(line.endswith("up to date") for line in capsys.readouterr().out.splitlines())

    rows = score.measure(tasks, "guide", work / "folds")
    assert len({row["task"] for row in rows}) == 3 and len({row["cut"] for row in rows}) == 8
    assert score.summary(rows)["targets"] == 24


def test_a_stage_runs_again_when_its_input_setting_or_code_changes(tmp_path, monkeypatch):
    source, code = tmp_path / "input", tmp_path / "code.py"
    monkeypatch.setattr(stages, "source_files", lambda module: {code})

    calls = []

    def copy_and_count(out, source, note):
        calls.append(note)
        out.write_bytes(source.read_bytes() + bytes([len(calls)]))

    def result(content=b"a", note="x", text="old"):
        source.write_bytes(content)
        code.write_text(text)
        runner = stages.Stages(tmp_path / "stages")
        first = runner.run("first", copy_and_count, source=source, note=note)
        return runner.run("second", copy_and_count, source=first, note="").read_bytes()

    assert result() == result()
    assert len({result(), result(content=b"b"), result(note="y"), result(text="new")}) == 4


def test_a_stages_code_includes_all_that_it_imports_of_the_project():
    files = {file.name for file in stages.source_files("benchmarks.suite.training.labelling")}
    assert {"labelling.py", "episodes.py", "cuts.py", "features.py", "space.py", "graph.py"} <= files
    assert [file.name for file in stages.source_files("benchmarks.suite.training.encode")] == ["encode.py"]


def test_an_unfinished_stage_leaves_nothing_to_reuse(tmp_path):
    def interrupted(out):
        out.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        stages.Stages(tmp_path).run("stage", interrupted)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("gain", "images", "domain_gain", "lost"),
    [(-2, 500, 0, False), (-2.2, 500, 0, True), (-20, 10, 0, False), (-30, 10, 0, True), (5, 10, -2.1, True)],
)
def test_what_counts_as_a_loss(gain, images, domain_gain, lost):
    assert cuts.is_loss(gain, images, domain_gain) == lost


@pytest.mark.skipif(not SHARED.exists(), reason=f"{SHARED} is absent")
def test_the_cuts_are_those_of_the_published_suite():
    reference = runpy.run_path(str(SHARED / "score.py"))
    for name, whole in cuts.read_tasks(SHARED / "tasks"):
        if name.model != "resnet18":
            continue
        ours = cuts.cuts(whole, seed=str(name))
        for cut, seen, domain in reference["cuts"](str(name), reference["Target"](*whole)):
            assert all(map(torch.equal, (*seen, *domain), (*ours[cut].seen, *ours[cut].domain))), (name, cut)
