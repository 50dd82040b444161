"""The pass over the images: how it feeds a card, its memory on shards, and decoding at a reduced scale."""

import json
import tarfile
import time

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import audoformer
from audoformer.data.image_set import list_data
from audoformer.data.loaders.decoder import BatchDecoder
from audoformer.data.reader import ImageReader
from audoformer.models.embedding.embed import BatchEncoder, embed
from audoformer.reporting import Reporter
from audoformer.settings import Settings
from benchmarks.harness.timing import timed_python
from benchmarks.photographs import SHARED_CLASSES, generated_jpegs, needs_office31, shared_webcam

resource = pytest.importorskip("resource")
CPU = torch.device("cpu")
RTX_3090 = 1572  # images a second through ViT-B at 224, as timm publishes
SHARDS = 10
PEAK_OF_A_RUN = """
import resource, sys
import audoformer

model, data, out = sys.argv[1:]
audoformer.adapt(model, data, out, cache_dir="off", device="cpu", quiet=True)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def saved_vit(folder, size, **arguments):
    """One thin block, so that the time and the memory are the pass's own."""
    arguments |= {"img_size": size, "embed_dim": 48, "depth": 1}
    module = timm.create_model("vit_tiny_patch16_224", num_classes=2, **arguments)
    module.pretrained_cfg |= {"input_size": (3, size, size)}
    timm.models._hub.save_for_hf(module, folder, model_args=arguments, safe_serialization=True)
    return folder


def processor_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def test_feeding_a_simulated_card(record, tmp_path, monkeypatch):
    model, count, slept = audoformer.load(saved_vit(tmp_path / "model", 224)), 5000, []
    generated_jpegs(tmp_path / "images", count, (500, 375))

    def sleep(encoder, batch, places):
        slept.append(len(batch.rows) / RTX_3090)
        time.sleep(slept[-1])
        return torch.zeros(len(batch.rows), model.backbone.embedding_width)

    monkeypatch.setattr(BatchEncoder, "__call__", sleep)
    monkeypatch.setattr(BatchDecoder, "images_ahead", lambda decoder, size: 2 * size)
    reporter, settings = Reporter(quiet=True), Settings(batch_size=256)
    start, used = time.perf_counter(), processor_seconds()
    listing = list_data(tmp_path / "images", model.classes, reporter)
    reader = ImageReader(listing, [model.preprocessing], settings, CPU, reporter, for_inference=True)
    embed([model], reader.batches(), settings, reporter)
    assert len(reader.finish()) == count
    seconds, cores = time.perf_counter() - start, (processor_seconds() - used) / sum(slept)
    record(
        device=CPU,
        table="simulation",
        case=f"{count:,} JPEGs of 500 x 375, by Pillow",
        ours=seconds,
        note=f"it waits {1 - sum(slept) / seconds:.0%} of the time; {cores:.1f} cores would keep it busy",
    )


@pytest.mark.parametrize("count", [2000, 20000])
def test_memory_on_shards(record, tmp_path, count):
    paths = generated_jpegs(tmp_path / "images", count, (500, 375))
    megabytes = sum(path.stat().st_size for path in paths) / 1e6
    (shards := tmp_path / "shards").mkdir()
    for number in range(SHARDS):
        with tarfile.open(shards / f"{number}.tar", "w") as shard:
            for path in paths[number::SHARDS]:
                shard.add(path, path.name)
                path.unlink()
    (script := tmp_path / "run.py").write_text(PEAK_OF_A_RUN)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    _, output = timed_python(*torchrun, script, saved_vit(tmp_path / "model", 64), shards, tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["images"] == count
    case = f"{count:,} JPEGs, {megabytes:,.0f} MB"
    record(device=CPU, table="shards", case=case, ours=max(map(float, output.split())), unit="MiB")


@pytest.fixture(scope="module")
def enlarged(tmp_path_factory):
    """Enlarged pictures have no fine detail for a reduction to lose, so they get their own, tiled."""
    folder = tmp_path_factory.mktemp("enlarged")
    for number, path in enumerate(shared_webcam()):
        small = Image.open(path).convert("RGB").resize((250, 250))
        detail = np.asarray(small, np.int16) - np.asarray(small.resize((125, 125)).resize(small.size))
        pixels = np.asarray(small.resize((3500, 3500))) + np.tile(detail, (14, 14, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    return folder


@pytest.mark.pretrained
@needs_office31
@pytest.mark.parametrize(
    "name",
    [
        "google/vit-base-patch16-224",
        pytest.param("timm/resnet18.a1_in1k", marks=pytest.mark.xfail(reason="98.4%: nine near ties change")),
    ],
)
def test_a_reduced_scale_keeps_the_predictions(record, enlarged, name):
    model = audoformer.load(name, classes=SHARED_CLASSES)
    reduced, whole = (
        np.array(
            [row.label for row in audoformer.predict(model, enlarged, precision="fp32", reference=exact)]
        )
        for exact in (False, True)
    )
    changed = int((reduced != whole).sum())
    record(
        device=CPU, table="reduced-scale", case=f"`{name}`, {len(whole)} images", ours=changed, unit="changed"
    )
    assert changed <= len(whole) / 100
