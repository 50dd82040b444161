"""Embeddings of corrupted images, noisy copies and video-like frames, for `benchmarks.targets`.

    python -m benchmarks.altered DATA OUT

DATA and OUT are those of `benchmarks.embeddings`. Each set becomes OUT/altered/DOMAIN-KIND.safetensors, with
DINOv2's `embeddings` and the `rows` of the domain that they were made from.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from safetensors.torch import save_file

from benchmarks.embeddings import ENCODERS

SIDE = 112
COPIES = 8


def noisy(image, random, spread):
    pixels = np.asarray(image) + random.normal(0, spread, (SIDE, SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def corrupted(image, random):
    """One of four corruptions, so that neighbours share the corruption as well as the class."""
    match random.integers(4):
        case 0:
            return noisy(image, random, 35)
        case 1:
            return image.filter(ImageFilter.GaussianBlur(2.5))
        case 2:
            return image.resize((28, 28)).resize((SIDE, SIDE), Image.Resampling.NEAREST)
    return ImageOps.invert(image.convert("L").filter(ImageFilter.FIND_EDGES)).convert("RGB")


def frame(image, random):
    """As a hand-held camera would see it."""
    left, top, right, bottom = random.uniform(0, 0.08 * SIDE, 4)
    turned = image.rotate(random.uniform(-3, 3), Image.Resampling.BILINEAR)
    return noisy(turned.resize((SIDE, SIDE), box=(left, top, SIDE - right, SIDE - bottom)), random, 2)


# The domain, the kind, how an image is altered, which images, and how many times each.
SETS = [
    ("pacs/sketch", "copies", lambda image, random: noisy(image, random, 5), slice(0, None, 4), COPIES),
    ("pacs/art_painting", "frames", frame, slice(0, None, 4), COPIES),
    ("pacs/art_painting", "corrupted", corrupted, slice(None), 1),
    ("office31/amazon", "corrupted", corrupted, slice(0, None, 5), 1),
    ("office31/amazon", "frames", frame, slice(0, None, 15), COPIES),
    ("office31/amazon", "film", frame, slice(1500, 1501), 60),
    ("pacs/sketch", "film", frame, slice(200, 201), 60),
]


@torch.no_grad()
def main(data, out):
    encode, folder = ENCODERS["dinov2"]([]), Path(out) / "altered"
    folder.mkdir(exist_ok=True)
    for domain, kind, alter, chosen, times in SETS:
        paths, random = sorted((Path(data) / domain).glob("*/*.*")), np.random.default_rng(0)
        rows = torch.arange(len(paths))[chosen].repeat_interleave(times)
        batches = [
            encode([alter(Image.open(paths[at]).convert("RGB").resize((SIDE, SIDE)), random) for at in batch])
            for batch in rows.split(16)
        ]
        embeddings = torch.cat([batch["embeddings"] for batch in batches]).half()
        file = folder / f"{Path(domain).name}-{kind}.safetensors"
        save_file({"embeddings": embeddings, "rows": rows}, file)
        print(file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
