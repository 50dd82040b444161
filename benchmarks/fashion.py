"""Fashion-MNIST in four looks, as a data set that chose none of the core's constants.

    python -m benchmarks.fashion FASHION_MNIST OUT

FASHION_MNIST holds the `t10k-*-ubyte.gz` files, as Debian's `dataset-fashion-mnist` installs them. Each look
takes other images, and becomes OUT/dinov2-LOOK.safetensors as in `benchmarks.embeddings`.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

from benchmarks.altered import SIDE, corrupted
from benchmarks.embeddings import ENCODERS

COUNT = 500
LOOKS = {
    "plain": lambda image, random: image,
    "inverted": lambda image, random: ImageOps.invert(image),
    "tilted": lambda image, random: image.rotate(random.uniform(20, 70), Image.Resampling.BILINEAR),
    "spoilt": corrupted,
}


def read(file, header):
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)


@torch.no_grad()
def main(data, out):
    pixels = read(Path(data, "t10k-images-idx3-ubyte.gz"), 16).reshape(-1, 28, 28)
    labels = torch.tensor(read(Path(data, "t10k-labels-idx1-ubyte.gz"), 8)).long()
    encode, random = ENCODERS["dinov2"]([]), np.random.default_rng(0)
    for rows, (look, alter) in zip(torch.arange(len(labels)).split(COUNT), LOOKS.items(), strict=False):
        images = [Image.fromarray(pixels[at]).convert("RGB").resize((SIDE, SIDE)) for at in rows]
        images = [alter(image, random) for image in images]
        embeddings = torch.cat([encode(images[at : at + 20])["embeddings"] for at in range(0, COUNT, 20)])
        save_file(
            {"embeddings": embeddings.half(), "labels": labels[rows]}, Path(out, f"dinov2-{look}.safetensors")
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
