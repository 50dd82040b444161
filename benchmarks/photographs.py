"""The images of the timed benchmarks: real ones, and generated ones that need no download."""

import io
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


def generated_jpegs(folder, count, size=(300, 300), distinct=32):
    """With a photograph's 2 to 3 bits a pixel. Past `distinct` they repeat, but for a comment in the file."""
    folder.mkdir(exist_ok=True)
    random, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    contents = []
    for _ in range(min(count, distinct)):
        smooth = Image.fromarray(random.integers(0, 256, (20, 20, 3), dtype=np.uint8)).resize(size)
        grain = random.integers(-8, 9, (size[1], size[0], 1), dtype=np.int16)
        picture = Image.fromarray((np.asarray(smooth) + grain).clip(0, 255).astype(np.uint8))
        picture.save(content := io.BytesIO(), "JPEG", quality=90, comment=b"#" * 8)
        contents.append(content.getvalue())
    for number, path in enumerate(paths):
        path.write_bytes(contents[number % distinct].replace(b"#" * 8, b"%08d" % number, 1))
    return paths
