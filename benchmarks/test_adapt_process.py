"""`adapt` on a CPU as a whole process, beside `--reference`, and what the approximations cost."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
OFFICE31 = Path(os.environ.get("OFFICE31", ROOT.parent / "shared" / "data" / "office31"))
SOURCE_MODEL = ROOT / "runs" / "benchmark-webcam"
CASE = "`adapt`, 620 images, ViT-B at 128, two blocks, eight epochs"
# The paper's step on every side, so that the ratio is that of the fast paths alone.
PAPERS_STEP = ("--adm-loss", "--pseudo-labels", "centroids", "--class-shares", "equal", "--no-refit")
CPU = torch.device("cpu")

pytestmark = [
    pytest.mark.pretrained,
    pytest.mark.skipif(not OFFICE31.is_dir(), reason="set OFFICE31 to the Office-31 folder"),
]


def train(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "audoformer", *map(str, arguments), "--device", "cpu"], check=True)
    return time.perf_counter() - start


def test_adapt_beside_the_reference(record, tmp_path):
    if not (SOURCE_MODEL / "summary.json").exists():
        settings = (
            "--image-size",
            128,
            "--train-blocks",
            2,
            "--epochs",
            6,
            "--cached-views",
            2,
            "--no-source-refit",
        )
        train("source", "--data", OFFICE31 / "webcam", "--out", SOURCE_MODEL, "--overwrite", *settings)
    folders = sorted({image.parent for image in (OFFICE31 / "amazon").rglob("*.jpg")})
    images = [(image, folder.name) for folder in folders for image in sorted(folder.glob("*.jpg"))[:20]]
    assert len(images) == 620
    target = tmp_path / "amazon.txt"
    target.write_text("".join(f"{image} {name}\n" for image, name in images))

    def adapt(name: str, *flags: str) -> tuple[float, dict]:
        out = tmp_path / name
        seconds = train(
            "adapt",
            "--model",
            SOURCE_MODEL,
            "--data",
            target,
            "--out",
            out,
            "--epochs",
            8,
            *PAPERS_STEP,
            *flags,
        )
        return seconds, json.loads((out / "summary.json").read_text())

    runs = {
        "two cached views": adapt("default", "--cached-views", "2"),
        "`--no-live-banks`": adapt("passes", "--cached-views", "2", "--no-live-banks"),
    }
    their_seconds, theirs = adapt("reference", "--reference")
    for name, (seconds, ours) in runs.items():
        goal = 5 if ours["backends"]["precision"] == "bf16" else 2
        record(
            device=CPU,
            table="adapt-cpu",
            case=f"{CASE}, {name}",
            ours=seconds,
            baseline="`--reference`",
            theirs=their_seconds,
            goal=goal if name == "two cached views" else None,
            note=f"{ours['backends']['precision']}; accuracy from {ours['accuracy_before']:.1f}% "
            f"to {ours['accuracy_after']:.1f}%, the reference's to {theirs['accuracy_after']:.1f}%",
        )
    assert runs["two cached views"][1]["accuracy_after"] >= theirs["accuracy_after"] - 1.5
