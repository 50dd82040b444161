import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import audoformer
from audoformer import InputError
from audoformer.runs.reference_images import reference_images
from tests.support import CLASSES, QUICK, write_images


def write_pictures(folder, pictures):
    for number, pixels in enumerate(pictures):
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")


@pytest.fixture(scope="module")
def clear(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("clear"), (20, 20, 20), seed=5)


@pytest.fixture(scope="module")
def hazy(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("hazy"), (20, 20, 20), seed=6, haze=0.6)


@pytest.fixture(scope="module")
def run(tmp_path_factory, source_model, target_images):
    audoformer.adapt(source_model, target_images, out := tmp_path_factory.mktemp("run"), **QUICK)
    return out


def test_a_run_tells_its_own_kind_of_image_from_another(run, clear, hazy, target_images):
    same, other, copies = (audoformer.monitor(run, data, **QUICK) for data in (hazy, clear, target_images))
    assert (same.drift, same.mix_changed, copies.drift, other.drift) == (False, False, False, True)
    assert other.p_value < 0.05 < same.p_value and other.mmd > same.mmd and copies.mmd == 0
    assert f"adapt --model {run} --data {clear}" in other.next_step
    assert audoformer.monitor(run, clear, **QUICK) == other
    moved = audoformer.monitor(run, [hazy, clear / "mug"], **QUICK).moved_most
    assert len(moved) == 10 and {Path(name).parent for name in moved} == {clear / "mug"}


def test_a_new_mix_is_reported_and_is_no_drift(command, run, hazy):
    status, out, _ = command(f"monitor --model {run} --data {hazy}/mug --json")
    found = json.loads(out)
    assert (status, found["drift"], found["mix_changed"]) == (0, False, True)
    assert next(iter(found["class_shares"].items())) == ("mug", [pytest.approx(12 / 37, abs=1e-3), 1])
    out = command(f"monitor --model {run} --data {hazy}/mug")[1]
    assert "drift in 20 new images" in out and "mix of classes has changed" in out and "mug_" in out


def test_one_image_is_too_few(run, hazy, command):
    found = audoformer.monitor(run, one := hazy / "mug/mug_0.jpg", **QUICK)
    assert not (found.drift or found.conclusive) and "too few" in found.next_step
    assert command(f"monitor --model {run} --data {one}")[1].startswith("Cannot tell")


def test_many_copies_of_one_scene_cannot_tell_and_say_so(run, hazy, tmp_path, capsys):
    scene = np.asarray(Image.open(hazy / "mug/mug_0.jpg"))
    write_pictures(
        tmp_path, [scene + np.random.default_rng(seed).normal(0, 1, scene.shape) for seed in range(60)]
    )
    found = audoformer.monitor(run, tmp_path, fail_on_drift=True, **QUICK | {"quiet": False})
    assert not (found.drift or found.conclusive) and "too alike" in found.next_step
    assert "Cannot tell" in capsys.readouterr().err


@pytest.mark.parametrize("brightness", [0.05, 0])
def test_a_dark_or_blank_camera_is_drift(run, source_model, hazy, tmp_path, brightness):
    write_pictures(
        tmp_path, [brightness * np.asarray(Image.open(file)) for file in sorted(hazy.rglob("*.jpg"))]
    )
    assert all(audoformer.monitor(folder, tmp_path, **QUICK).drift for folder in (run, source_model))


def test_a_scheduled_job_can_fail_on_drift(command, run, clear, hazy):
    assert command(f"monitor --model {run} --data {hazy} --fail-on-drift")[0] == 0
    status, out, _ = command(f"monitor --model {run} --data {clear} --fail-on-drift --json")
    assert status == 3 and json.loads(out)["drift"]
    with pytest.raises(RuntimeError, match="have drifted") as failure:
        audoformer.monitor(run, clear, fail_on_drift=True, **QUICK)
    assert failure.value.found.drift


def test_drift_offers_to_go_on_or_to_start_afresh(command, run, source_model, clear, hazy, tmp_path):
    audoformer.adapt(run, hazy, tmp_path / "second", **QUICK)
    lines = audoformer.monitor(tmp_path / "second", clear, **QUICK).next_step.splitlines()
    go_on, afresh = (line.split("audoformer-train ")[1] for line in lines if "audoformer-train" in line)
    assert go_on.startswith(f"adapt --model {tmp_path / 'second'} --data {clear} ")
    assert afresh.startswith(f"adapt --model {source_model} --data {clear} ")
    assert command(afresh.replace("NEW_RUN", str(tmp_path / "afresh")))[0] == 0


def test_a_source_run_is_monitored_without_keeping_any_image(source_model, clear, hazy):
    assert [audoformer.monitor(source_model, data, **QUICK).drift for data in (clear, hazy)] == [False, True]
    stored = load_file(source_model / "lineage.safetensors")
    del stored["facts"]  # the model's fingerprint
    shapes = sorted(part.shape for part in stored.values())
    assert shapes == [(len(CLASSES),), (len(CLASSES), 32), (32, 32)]


@pytest.mark.parametrize(("tuning", "words"), [({}, "and the 37 of"), ({"epochs": 1, "lr": 1e-4}, "but not")])
def test_a_chain_says_which_images_it_compares_with(tmp_path, run, clear, hazy, tuning, words):
    audoformer.adapt(run, clear, tmp_path, **QUICK | tuning)
    found = audoformer.monitor(tmp_path, hazy, **QUICK)
    assert "the 60 images" in found.compared_with and words in found.compared_with
    assert found.drift == bool(tuning)


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats(tmp_path, version):
    with tarfile.open(Path(__file__).parents[1] / f"stored/version_{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for run in ("adapted", "from-timm"):
        found = audoformer.monitor(tmp_path / run, tmp_path / "photos", **QUICK)
        assert not found.drift and found.mmd < 1e-3
    with pytest.raises(InputError, match="kept nothing to compare with"):
        audoformer.monitor(tmp_path / "source", tmp_path / "photos", **QUICK)


def test_bad_input_is_named(tmp_path, run, backbone, hazy):
    with pytest.raises(InputError, match="not a run folder"):
        audoformer.monitor(backbone, hazy)
    with pytest.raises(InputError, match="--image-size has no effect"):
        audoformer.monitor(run, hazy, image_size=16)
    (shutil.copytree(run, tmp_path / "run") / "analysis.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="missing or damaged"):
        audoformer.monitor(tmp_path / "run", hazy)


@pytest.mark.gpu
def test_on_a_card(run, clear, hazy):
    on_card = QUICK | {"device": "cuda"}
    assert [audoformer.monitor(run, data, **on_card).drift for data in (hazy, clear)] == [False, True]


def test_it_compares_the_backbones_embeddings(run, source_model):
    """A refitted neck keeps little but the class, which hid even gross changes."""
    for folder in (run, source_model):
        earlier = reference_images(folder, model := audoformer.load(folder))
        rows = getattr(earlier.rows, "means", earlier.rows)
        assert (earlier.space, rows.shape[1]) == ("embeddings", model.backbone.embedding_width)
