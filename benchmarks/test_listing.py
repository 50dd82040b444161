"""Listing and checking a folder, at 50,000 images and at ten times that."""

import os
import time

import pytest
import torch
from PIL import Image

from audoformer.data.image_set import open_images
from audoformer.reporting import Reporter
from benchmarks.harness.memory import can_measure_memory, peak_mib

CPU = torch.device("cpu")
PER_CLASS = 1000


@pytest.mark.parametrize("count", [50_000, 500_000])
def test_opening_a_folder(record, tmp_path, count):
    if not can_measure_memory(CPU):
        pytest.skip("cannot measure memory here")
    for number in range(count // PER_CLASS):
        (folder := tmp_path / f"class-{number}").mkdir()
        Image.new("L", (8, 8), number % 256).save(folder / "0.jpg")
        for copy in range(1, PER_CLASS):
            os.link(folder / "0.jpg", folder / f"{copy}.jpg")
    result = {}

    def open_folder():
        start = time.perf_counter()
        result["images"] = len(open_images(tmp_path, None, False, Reporter(quiet=True)))
        result["seconds"] = time.perf_counter() - start

    mebibytes = peak_mib(open_folder, CPU)
    assert result["images"] == count
    row = {"device": CPU, "table": "listing", "case": f"{count:,} files"}
    record(**row, ours=result["seconds"])
    record(**row, ours=mebibytes, unit="MiB")
