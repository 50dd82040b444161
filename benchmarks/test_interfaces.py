"""Each feature that reads images, through each interface, on few images and on many.

The model and the images are not those of any other benchmark. MobileNetV3 is so cheap that the work around it
shows. Every baseline is a timm loop that only classifies the same images from their folder.
"""

import io
import statistics
import tarfile
import time
from pathlib import Path
from typing import NamedTuple

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

import audoformer
from audoformer.runtime.hardware import autocast, choose_precision
from benchmarks import timm_loop
from benchmarks.harness.timing import timed_python
from benchmarks.photographs import generated_jpegs

FEATURES = ("adapt", "report", "predict", "monitor")
TURNS = {12: 3, 2000: 1}
"""For each number of images."""
BASELINE = "a timm loop that only classifies"


class Pictures(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index]).convert("RGB")


class Images(NamedTuple):
    folder: Path
    paths: list[Path]

    def as_tar(self):
        with tarfile.open(archive := self.folder.with_suffix(".tar"), "w") as tar:
            tar.add(self.folder, "images")
        return archive

    def as_parquet(self):
        column = [{"bytes": path.read_bytes(), "path": path.name} for path in self.paths]
        pyarrow.parquet.write_table(
            pyarrow.table({"image": column}), file := self.folder.with_suffix(".parquet")
        )
        return file


INTERFACES = {
    "the command": lambda images: images.folder,
    "Python, with a folder": lambda images: images.folder,
    "Python, with a `Dataset`": lambda images: Pictures(images.paths),
    "Python, with a tar": Images.as_tar,
    "Python, with Parquet": Images.as_parquet,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return timm_loop.save_random_model("mobilenetv3_large_100", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=TURNS)
def images(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("target") / "images"
    return Images(folder, generated_jpegs(folder, request.param, (640, 480), distinct=request.param))


def seconds_of(call, *arguments, **keywords):
    start = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - start


def by_the_command(model, folder, run, kind):
    def command(*arguments):
        return timed_python("-m", "audoformer", *arguments)[0]

    given = ("--data", folder, "--device", kind)
    return {
        BASELINE: timed_python(timm_loop.__file__, model, folder, kind, precision_on(kind))[0],
        "adapt": command("adapt", "--model", model, *given, "--out", run, "--cache-dir", "off"),
        "report": command("report", run),
        "predict": command("predict", "--model", run, *given, "--out", run.with_suffix(".csv")),
        "monitor": command("monitor", "--model", run, *given),
    }


def from_python(model, folder, data, run, kind):
    how = {"device": kind, "quiet": True}
    return {
        BASELINE: seconds_of(timm_loop.classify, model, folder, kind, precision_on(kind)),
        "adapt": seconds_of(audoformer.adapt, model, data, run, cache_dir="off", **how),
        "report": seconds_of(audoformer.report, run),
        "predict": seconds_of(audoformer.predict, run, data, **how),
        "monitor": seconds_of(audoformer.monitor, run, data, **how),
    }


def precision_on(kind):
    return choose_precision("auto", torch.device(kind))


@pytest.mark.parametrize("interface", INTERFACES)
def test_each_feature(record, device, model, images, interface, tmp_path):
    data, turns = INTERFACES[interface](images), []
    for turn in range(TURNS[len(images.paths)]):
        run = tmp_path / f"run-{turn}"
        if interface == "the command":
            turns.append(by_the_command(model, data, run, device.type))
        else:
            turns.append(from_python(model, images.folder, data, run, device.type))
        assert len((run / "predictions.csv").read_text().splitlines()) == 1 + len(images.paths)
    medians = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
    for feature in FEATURES:
        record(
            device=device,
            table="interfaces",
            case=f"{interface}, {len(images.paths):,} images",
            column=f"`{feature}`",
            ours=medians[feature],
            baseline=BASELINE,
            theirs=medians[BASELINE],
        )


def test_one_image_in_a_service(compare, device, model, tmp_path):
    """Both sides have loaded their model, and get the bytes of a file."""
    content = generated_jpegs(tmp_path, 1, (640, 480))[0].read_bytes()
    loaded = audoformer.load(model).to(device)
    module, transform = timm_loop.load(model, device.type)

    def ours():
        return loaded.classes.index(
            audoformer.predict(loaded, content, device=device.type, quiet=True)[0].label
        )

    def theirs(precision):
        image = transform(Image.open(io.BytesIO(content)).convert("RGB"))
        with torch.inference_mode(), autocast(device, precision):
            return int(module(image[None].to(device, memory_format=torch.channels_last)).argmax())

    assert ours() == theirs("fp32")
    forms = {name: lambda name=name: theirs(name) for name in {"fp32", precision_on(device.type)}}
    case = "one image in a service"
    compare(ours, forms, device=device, table="interfaces", case=case, column="`predict`", baseline=BASELINE)
