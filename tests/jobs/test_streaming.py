"""The pass over the images: what overlaps, what is done once, and what is never lost."""

import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import audoformer
from audoformer import InputError, TrainingError
from audoformer.data import single_image, workers
from audoformer.data.checking import ImageChecker, ReadOptions
from audoformer.data.image_set import list_data, open_images
from audoformer.data.loaders.decoder import BatchDecoder, dali_installed
from audoformer.data.loaders.pixels import PixelSource
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.reader import ImageReader
from audoformer.data.single_image import SingleImageReader
from audoformer.models.embedding import disk_cache as cache_module
from audoformer.models.embedding import embed
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.settings import Settings
from tests.data.test_archives import write_parquet, write_tar, write_zip
from tests.support import QUICK, image_set, predictions, weights, write_backbone, write_images

HOW = Preprocessing(224, (0.5,) * 3, (0.5,) * 3, 256, True, "bicubic")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its readers")


@pytest.fixture
def events(monkeypatch):
    """In order: each reading and decoding of a file, and each image that a network gets."""
    done = []

    def note(owner, name, word, count=lambda *_: 1):
        function = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given: done.extend([word] * count(*given)) or function(*given)
        )

    note(single_image, "content_of", "read")
    note(single_image, "decoded", "decoded")
    note(embed, "model_inputs", "encoded", lambda squares, rows, *_: len(rows))
    return done


@pytest.fixture
def adapt(tmp_path, source_model, events):
    def call(data, model=source_model, **settings):
        events.clear()
        out = tmp_path / f"run {len(list(tmp_path.glob('run *')))}"
        audoformer.adapt(model, data, out, **QUICK | {"epochs": 0} | settings)
        return out, Counter(events)

    return call


@pytest.fixture
def photos(tmp_path, target_images):
    return shutil.copytree(target_images, tmp_path / "photos")


@pytest.fixture
def forking(monkeypatch):
    monkeypatch.setattr(workers, "_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)


def assert_same_weights(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


def test_a_file_is_read_and_decoded_once_for_both_networks_and_the_first_batch_starts_early(
    adapt, photos, backbone, events, monkeypatch
):
    monkeypatch.setattr(workers, "usable_cores", lambda: 1)
    _, counts = adapt(photos, guide=backbone, cache_gib=0, batch_size=4)
    assert counts == {"read": 37, "decoded": 37, "encoded": 74}
    assert "read" in events[events.index("encoded") :]


def test_only_new_images_are_encoded_wherever_the_others_lie(adapt, photos, tmp_path, backbone):
    first, _ = adapt(photos, guide=backbone)
    again, counts = adapt(moved := photos.rename(tmp_path / "moved"), guide=backbone)
    assert counts == {"read": 37}
    assert_same_weights(again, first)
    write_images(tmp_path / "new", (2, 2, 1), seed=9)
    assert adapt([moved, tmp_path / "new"], guide=backbone)[1] == {"read": 42, "decoded": 5, "encoded": 10}
    assert adapt(moved, model=first)[1] == {"read": 37}  # the same backbone, under another head


@pytest.mark.parametrize(
    "change",
    [
        {"image_size": 40},
        {"mean": "0.4"},
        {"resize": "squash"},
        {"precision": "bf16"},
        {"reference": True},
        {"batch_size": 5},
    ],
    ids=str,
)
def test_other_pixels_or_arithmetic_never_meet_the_cache(adapt, photos, change):
    adapt(photos)
    assert adapt(photos, **change)[1]["encoded"] == 37


def test_other_weights_or_layers_never_meet_the_cache(adapt, photos, source_model):
    adapt(photos, model := audoformer.load(source_model))
    model.backbone.vit.norm.bias.data[0] += 1e-3
    assert adapt(photos, model)[1]["encoded"] == 37
    model.backbone.vit.norm.eps *= 2
    assert adapt(photos, model)[1]["encoded"] == 37


def test_a_killed_pass_goes_on_from_its_last_batch(adapt, photos, monkeypatch):
    unbroken, _ = adapt(photos, batch_size=8, cache_dir="off")
    calls, embeddings = iter(range(9)), embed.BatchEncoder.__call__
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            embed.BatchEncoder, "__call__", lambda *a: embeddings(*a) if next(calls) < 3 else sys.exit()
        )
        adapt(photos, batch_size=8)
    resumed, counts = adapt(photos, batch_size=8, resume=True)
    assert counts["encoded"] == 37 - 24
    assert_same_weights(resumed, unbroken)


def test_bad_files_are_all_named_and_cost_no_finished_work(adapt, photos, tmp_path):
    (photos / "mug/empty.png").touch()
    (photos / "bike/cut.jpg").write_bytes((photos / "bike/bike_0.jpg").read_bytes()[:-150])
    with pytest.raises(InputError, match=r"(?s)2 of 39.*cut\.jpg.*empty\.png"):
        adapt(photos)
    assert not (tmp_path / "run 0").exists()
    assert adapt(photos, skip_bad=True)[1]["encoded"] == 0


def test_predict_encodes_nothing_once_it_has_to_refuse(photos, source_model, events, embedding_cache):
    (photos / "back_pack/0.png").touch()
    with pytest.raises(InputError, match="1 of 38"):
        audoformer.predict(source_model, photos, **QUICK)
    assert "encoded" not in events
    assert len(audoformer.predict(source_model, photos, skip_bad=True, **QUICK)) == 37
    assert not embedding_cache.exists()


def test_a_damaged_cache_is_computed_again_and_a_warning_is_never_cached_away(adapt, photos, embedding_cache):
    Image.fromarray(np.linspace(-3, 900, 64, dtype=np.float32).reshape(8, 8)).save(photos / "mug/odd.tif")
    first, _ = adapt(photos)
    (file,) = embedding_cache.iterdir()
    assert (embedding_cache.stat().st_mode | file.stat().st_mode) & 0o077 == 0
    content = bytearray(file.read_bytes()[:-1])
    content[len(file.name) + 8 * 32 + 40] ^= 1  # past the fingerprint, in the first embedding
    file.write_bytes(content)
    again, counts = adapt(photos)
    assert counts["encoded"] == 2 and "odd.tif" in (again / "summary.json").read_text()
    torch.testing.assert_close(weights(again), weights(first), rtol=1e-3, atol=1e-4)
    assert adapt(photos)[1] == {"read": 38, "decoded": 1}


def test_the_cache_can_be_off_moved_or_out_of_reach(adapt, photos, tmp_path, embedding_cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for place in ("off", tmp_path / "file" / "below", tmp_path / "mine"):
        assert adapt(photos, cache_dir=place)[1]["encoded"] == 37
    assert not embedding_cache.exists() and not (tmp_path / "off").exists()
    assert adapt(photos, cache_dir=tmp_path / "mine")[1]["encoded"] == 0


def test_only_our_own_old_files_leave_a_full_cache(adapt, photos, embedding_cache, monkeypatch):
    adapt(photos)
    (old,) = embedding_cache.iterdir()
    (theirs := embedding_cache / "my.embeddings").write_text("mine")
    monkeypatch.setattr(cache_module, "_MOST_BYTES", 0)
    adapt(photos, image_size=40)
    assert old.exists()
    for file in (old, theirs):
        os.utime(file, (0, 0))
    adapt(photos, image_size=40)
    assert theirs.exists() and not old.exists() and len(list(embedding_cache.iterdir())) == 2


def test_a_stand_in_for_a_datasets_item_never_gives_the_item_its_embedding(adapt, tmp_path, photos):
    from audoformer.data.datasets import item_picture, pixel_digest

    items = [Image.open(path).convert("RGB") for path in sorted(photos.rglob("*.jpg"))]
    (photos / "mug/stand-in.png").write_bytes(item_picture(Image.new("RGB", (9, 9)), pixel_digest(items[0])))
    adapt(photos)
    assert adapt(items)[1]["encoded"] == 37


@pytest.mark.parametrize(("suffix", "block"), [(".jpg", 8), (".bmp", 37)])
def test_the_batches_do_not_depend_on_the_listing(tmp_path, photos, monkeypatch, suffix, block):
    monkeypatch.setattr("audoformer.data.checking._BLOCK", block)
    paths = [tmp_path / f"{at}{suffix}" for at in range(37)]
    for path, photo in zip(paths, photos.rglob("*.jpg"), strict=True):
        Image.open(photo).save(path)
    orders = [
        [
            image.source
            for image in ImageChecker(listed, ReadOptions(), Reporter(quiet=True)).good_images(
                SingleImageReader()
            )
        ]
        for listed in (paths, paths[::-1])
    ]
    assert orders[0] == orders[1] and len(set(orders[0])) == 37


@needs_linux
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_processes_give_what_threads_do(adapt, photos, backbone, request, device):
    settings = {"guide": backbone, "cache_dir": "off", "batch_size": 2, "device": device, "loader": "torch"}
    by_threads, _ = adapt(photos, **settings)
    request.getfixturevalue("forking")
    by_processes, counts = adapt(photos, **settings)
    assert counts == {"encoded": 74}  # the reading was done elsewhere
    assert_same_weights(by_processes, by_threads)


@needs_linux
def test_a_reader_that_is_killed_is_an_error(adapt, photos, forking, monkeypatch):
    monkeypatch.setattr(single_image, "content_of", lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(TrainingError, match="reads the images was killed"):
        adapt(photos)


@needs_linux
def test_readers_end_with_a_run_that_is_killed():
    program = """
import os, pathlib
from audoformer.data import workers
workers.usable_cores = lambda: 2
reading = workers.read_ahead(lambda *_: None, [pathlib.Path()] * 999, range(999), 999, 0, 0)
next(reading)
os.kill(os.getpid(), 9)
"""
    # The pipe closes only once the workers, which share it, have gone.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=200).returncode == -9


@pytest.mark.gpu
def test_the_host_waits_for_no_batch_on_a_card(adapt, photos, backbone, monkeypatch):
    batches = BatchDecoder.batches

    def watched(*given):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield from batches(*given)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    expected, _ = adapt(photos, guide=backbone, unknown=True)
    monkeypatch.setattr(BatchDecoder, "batches", watched)
    on_card = QUICK | {"device": "cuda", "batch_size": 2, "loader": "torch"}
    run, _ = adapt(photos, guide=backbone, unknown=True, **on_card)
    rows = [
        audoformer.predict(place, photos, with_guide=True, top_k=2, **on_card) for place in (run, expected)
    ]
    assert [row[:2] for row in rows[0]] == [row[:2] for row in rows[1]]


@pytest.mark.skipif(not dali_installed(), reason="DALI is not installed")
def test_dali_decodes_for_both_networks_and_bad_files_are_still_named(adapt, photos, backbone, monkeypatch):
    sound = (photos / "bike/bike_0.jpg").read_bytes()
    (photos / "bike/cut.jpg").write_bytes(sound[:-150])
    scan = sound.index(b"\xff\xda")
    (photos / "bike/garbled.jpg").write_bytes(sound[: scan + 4] + b"\x09" + sound[scan + 5 :])
    Image.open(io.BytesIO(sound)).save(photos / "bike/other.png")
    with pytest.raises(InputError, match=r"(?s)2 of 40.*cut\.jpg.*garbled\.jpg"):
        adapt(photos, guide=backbone, loader="dali", batch_size=4)
    runs = [
        adapt(photos, guide=backbone, loader=name, skip_bad=True, cache_dir="off")[0]
        for name in ("dali", "torch")
    ]
    by_dali, by_pillow = (predictions(run / "predictions.csv") for run in runs)
    assert [row["label"] for row in by_dali] == [row["label"] for row in by_pillow] and len(by_dali) == 38
    assert "without DALI" not in (runs[0] / "summary.json").read_text()
    adapt(photos, loader="dali", skip_bad=True, epochs=1, train_blocks=1)  # where the pass encodes nothing
    (photos / "bike/garbled.jpg").unlink()
    assert (
        "without DALI"
        not in (
            adapt(photos, guide=backbone, loader="dali", skip_bad=True, cache_dir="off")[0] / "summary.json"
        ).read_text()
    )


@pytest.mark.parametrize(
    ("size", "scale"),
    [((1600, 1200), 1), ((2050, 1542), 2), ((4002, 3002), 2), ((2051, 1542), 1), ((3000, 4000), 4)],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_at_a_reduced_scale(tmp_path, monkeypatch, size, scale, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    blotches = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(blotches).resize(size).save(file := tmp_path / "a.jpg", exif=exif)
    widths, square = [], Preprocessing.resized
    monkeypatch.setattr(
        Preprocessing, "resized", lambda how, image: widths.append(image.width) or square(how, image)
    )
    slots = np.zeros((2, 3 * 256**2), np.uint8)
    for reference, slot in zip((False, True), slots, strict=True):
        BatchDecoder([HOW], Settings(reference=reference), torch.device("cpu"), Reporter()).reader(file, slot)
    assert widths == [size[0] // scale, size[0]]
    assert np.abs(slots[0].astype(int) - slots[1]).mean() < 0.5


@needs_linux
@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.parquet"])
def test_processes_read_an_archive_as_its_folder(tmp_path, photos, source_model, forking, name):
    (photos / "mug/z.jpg").touch()
    files = {path.relative_to(photos).as_posix(): path.read_bytes() for path in sorted(photos.rglob("*.jpg"))}
    {"a.zip": write_zip, "a.tar": write_tar, "a.parquet": write_parquet}[name](
        tmp_path / name, [*files.items()]
    )
    with pytest.raises(InputError, match=r"(?s)1 of 38.*z\.jpg"):
        audoformer.predict(source_model, tmp_path / name, **QUICK)
    rows, expected = (
        audoformer.predict(source_model, data, skip_bad=True, **QUICK) for data in (tmp_path / name, photos)
    )
    assert [row.confidence for row in rows] == pytest.approx([row.confidence for row in expected], abs=1e-5)


@needs_linux
def test_a_reader_never_writes_through_the_parents_progress_bar(forking, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    read = workers.read_ahead(lambda *_: sys.stderr is sys.__stderr__, [Path()] * 9, range(9), 9, 0, 0)
    assert [direct for _, direct, _ in read] == [True] * 9


@needs_linux
def test_a_cache_of_many_passes_holds_no_file_open(tmp_path):
    def opened():
        return cache_module.DiskCache(tmp_path, "encoder", [1.0], (1,), Reporter())

    contents, before = [b"%032d" % at for at in range(50)], len(list(Path("/proc/self/fd").iterdir()))
    for at, content in enumerate(contents):
        opened().add([content], np.full((1, 1), at))
    cache = opened()
    assert [int(cache.get(content)[0]) for content in contents] == list(range(50))
    assert len(list(Path("/proc/self/fd").iterdir())) < before + 10


def test_a_guide_that_changes_the_scale_of_decoding_changes_the_cache(adapt, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(single_image, "_LEAST_SIDE", 1)
    adapt(photos)
    assert adapt(photos, guide=write_backbone(tmp_path / "larger", img_size=64))[1]["encoded"] == 74


def test_off_in_a_config_file_and_a_wrong_resume_cost_no_pass(
    adapt, photos, tmp_path, source_model, events, embedding_cache
):
    (config := tmp_path / "c.yaml").write_text("cache_dir: off")
    run, _ = adapt(photos, config=config)
    events.clear()
    with pytest.raises(InputError, match="--seed was 0"):
        audoformer.adapt(source_model, photos, run, resume=True, seed=1, epochs=0, **QUICK)
    assert not events and not embedding_cache.exists()


@pytest.mark.parametrize("keep_pixels", [True, False])
def test_a_sample_is_embedded_again_by_the_changed_model(source_model, photos, events, keep_pixels):
    model, reporter = audoformer.load(source_model), Reporter(quiet=True)
    settings = Settings(batch_size=4, precision="fp32")
    listing = list_data(photos, model.classes, reporter)
    reader = ImageReader(listing, [model.preprocessing], settings, torch.device("cpu"), reporter, keep_pixels)
    (first,) = embed.embed([model], reader.batches(), settings, reporter)
    images = reader.finish()
    torch.testing.assert_close(
        embed.embed([model], images.batches(), settings, reporter)[0], first[images.positions]
    )

    events.clear()
    sample = torch.tensor([30, 2, 17, 5, 6, 0])
    model.backbone.vit.norm.weight.data *= 2
    (again,) = embed.embed([model], images.batches(sample), settings, reporter)
    assert events.count("read") == (0 if keep_pixels else 6)
    inputs = torch.stack([model.preprocess(Image.open(images.sources[at])) for at in sample])
    torch.testing.assert_close(images.inputs(sample), inputs)
    torch.testing.assert_close(again, model.backbone.embed(inputs))


class Zipped:
    """A dataset that holds one file open, and labels each image with the process that read it."""

    def __init__(self, file):
        self.archive = zipfile.ZipFile(file)

    def __len__(self):
        return len(self.archive.namelist())

    def __getitem__(self, index):
        time.sleep(0.005)  # so that no one worker gets through them all
        content = self.archive.read(self.archive.namelist()[index])
        return Image.open(io.BytesIO(content)), str(os.getpid())


@needs_linux
def test_several_processes_read_a_dataset_in_the_first_pass(tmp_path, photos, request):
    paths = sorted(photos.rglob("*.jpg"))
    write_zip(tmp_path / "a.zip", [(path.name, path.read_bytes()) for path in paths])
    dataset, reporter = Zipped(tmp_path / "a.zip"), Reporter(quiet=True)
    alone = image_set(dataset)
    request.getfixturevalue("forking")
    shared = open_images(dataset, None, False, reporter)
    assert shared.digests == alone.digests
    assert len(shared.classes) > 1 and str(os.getpid()) not in shared.classes


@needs_linux
def test_a_dataset_that_only_its_own_process_can_read_is_read_there(photos, forking):
    images = [Image.open(path).copy() for path in sorted(photos.rglob("*.jpg"))]
    asking, answering = socket.socketpair()

    class Connected(list):
        def __getitem__(self, index):
            asking.send(bytes([index]))
            return images[answering.recv(1)[0]]

    with asking, answering:
        assert image_set(Connected(images)).digests == image_set(images).digests


@needs_linux
def test_a_datasets_random_transforms_follow_the_callers_seed(forking):
    class Noise(list):
        def __getitem__(self, index):
            return torch.randint(256, (3, 8, 8), dtype=torch.uint8)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        first, second = (image_set(Noise(range(30))).digests for _ in range(2))
    assert first == second and len(set(first)) == 30


@pytest.mark.skipif(not dali_installed(), reason="DALI is not installed")
def test_dali_decodes_the_next_batch_on_its_own_thread(photos, monkeypatch):
    from nvidia.dali import Pipeline

    threads, run = [], Pipeline.run
    monkeypatch.setattr(
        Pipeline, "run", lambda *a, **k: threads.append(threading.current_thread()) or run(*a, **k)
    )
    paths = sorted(photos.rglob("*.jpg"))
    decoder = BatchDecoder([HOW], Settings(), torch.device("cpu"), Reporter(), dali_bytes=2**31)
    next(PixelSource(paths, decoder).resized(torch.arange(12).split(4)))
    decoder.release()
    assert len(threads) == 2 and threading.current_thread() not in threads


@pytest.mark.gpu
def test_a_long_pass_on_a_card_takes_bf16_weights_and_leaves_the_models_own(
    source_model, photos, monkeypatch
):
    model, seen, tokens = audoformer.load(source_model), set(), ViTBackbone._patch_tokens

    def watched(backbone, images):
        seen.add((backbone.vit.norm.weight.dtype, torch.is_autocast_enabled("cuda")))
        return tokens(backbone, images)

    exact = audoformer.predict(model, photos, **QUICK)
    monkeypatch.setattr(embed, "_IMAGES_THAT_REPAY_A_COPY", 37)
    monkeypatch.setattr(ViTBackbone, "_patch_tokens", watched)
    rows = audoformer.predict(
        model.to("cuda:0"), photos, device="cuda", precision="bf16", loader="torch", quiet=True
    )
    assert seen == {(torch.bfloat16, False)}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert [row.confidence for row in rows] == pytest.approx([row.confidence for row in exact], abs=0.05)
