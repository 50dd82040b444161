"""The images of the timed benchmarks: real ones, and generated ones that need no download."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
OFFICE31 = Path(os.environ.get("OFFICE31", ROOT.parent / "shared" / "data" / "office31"))
PACS = Path(os.environ.get("PACS", OFFICE31.parent / "pacs"))
SHARED_CLASSES = ROOT / "docs" / "office31-classes.txt"

needs_office31 = pytest.mark.skipif(not OFFICE31.is_dir(), reason="set OFFICE31 to the Office-31 folder")
needs_pacs = pytest.mark.skipif(not PACS.is_dir(), reason="set PACS to the PACS folder")


def shared_webcam():
    """The 551 webcam images whose class ImageNet has too."""
    shared = {line.partition(": ")[2] for line in SHARED_CLASSES.read_text().splitlines()}
    return [path for path in sorted((OFFICE31 / "webcam").rglob("*.jpg")) if path.parent.name in shared]


def generated_jpegs(folder, count):
    """300 pixels square, as Office-31's amazon is."""
    folder.mkdir(exist_ok=True)
    random, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        Image.fromarray(random.integers(0, 256, (20, 20, 3), dtype=np.uint8)).resize((300, 300)).save(path)
    return paths
