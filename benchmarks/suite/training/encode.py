"""Embeds labelled images by further encoders and layers, and under corruptions, for more kinds of target.

Each function that takes `out` is a stage. It writes the `labels`, and a matrix for each encoder and layer.
"""

import functools
import gzip

import numpy as np
import timm
import torch
import transformers
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from safetensors.torch import save_file

SIDE = 112
BATCH = 32
MEAN = torch.tensor([0.485, 0.456, 0.406])
STD = torch.tensor([0.229, 0.224, 0.225])
CORRUPTIONS = ("noisy", "blurred", "inverted", "tilted", "dark", "coarse")
ALTERED_LOOKS = (*CORRUPTIONS, "mixed")


def encode_class_folders(out, folder, count, look, encoders):
    """A random `count` of the images in FOLDER/CLASS/*.jpg. Every look gets the same ones."""
    classes = sorted(path.name for path in folder.iterdir() if path.is_dir())
    paths = np.random.default_rng(0).permutation(sorted(folder.glob("*/*.jpg")))[:count]
    pictures = [Image.open(path).convert("RGB") for path in paths]
    labels = [classes.index(path.parent.name) for path in paths]
    _write_embeddings(out, pictures, labels, look, encoders)


def encode_fashion_mnist(out, folder, part, count, look, encoders):
    """One part of the test set, which is split into parts of `count` images."""
    pixels = _read_idx(folder / "t10k-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
    labels = _read_idx(folder / "t10k-labels-idx1-ubyte.gz", header=8)
    rows = slice(part * count, (part + 1) * count)
    pictures = [Image.fromarray(image).convert("RGB") for image in pixels[rows]]
    _write_embeddings(out, pictures, labels[rows].tolist(), look, encoders)


def _read_idx(file, header):
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8)[header:]


def _write_embeddings(out, pictures, labels, look, encoders):
    random = np.random.default_rng(labels)  # other noise for each domain
    pictures = [_with_look(picture.resize((SIDE, SIDE)), look, random) for picture in pictures]
    models = _load_encoders(**encoders)
    batches = [_embed(pictures[start : start + BATCH], *models) for start in range(0, len(pictures), BATCH)]
    embeddings = {name: torch.cat([batch[name] for batch in batches]).half() for name in batches[0]}
    save_file(embeddings | {"labels": torch.tensor(labels)}, out)


def _with_look(picture, look, random):
    if look == "mixed":
        look = random.choice(CORRUPTIONS)
    match look:
        case "plain":
            return picture
        case "noisy":
            return _with_noise(picture, 22, random)
        case "blurred":
            return picture.filter(ImageFilter.GaussianBlur(1.8))
        case "inverted":
            return ImageOps.invert(picture)
        case "tilted":
            return picture.rotate(random.uniform(20, 60), Image.Resampling.BILINEAR)
        case "dark":
            return _with_noise(ImageEnhance.Brightness(picture).enhance(0.25), 4, random)
        case "coarse":
            return picture.resize((36, 36)).resize((SIDE, SIDE), Image.Resampling.NEAREST)
    raise ValueError(f"There is no look {look!r}.")


def _with_noise(picture, deviation, random):
    pixels = np.asarray(picture) + random.normal(0, deviation, (SIDE, SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@functools.cache
def _load_encoders(resnet18, resnet50, dinov2):
    """Each argument is a model's folder."""
    resnets = {}
    for name, folder in {"resnet18": resnet18, "resnet50": resnet50}.items():
        resnet = timm.create_model(f"local-dir:{folder}", pretrained=True, features_only=True)
        resnets[name] = resnet.eval().to(torch.bfloat16, memory_format=torch.channels_last)
    return resnets, transformers.AutoModel.from_pretrained(dinov2, dtype=torch.bfloat16)


@torch.no_grad()
def _embed(pictures, resnets, dinov2):
    """Each encoder's last layer, and a middle one, which stands for a weaker encoder."""
    pixels = (torch.tensor(np.stack(pictures)) / 255 - MEAN) / STD
    pixels = pixels.permute(0, 3, 1, 2).bfloat16()
    embeddings = {}
    for name, resnet in resnets.items():
        *_, middle, last = resnet(pixels)
        embeddings[name] = last.mean(dim=(2, 3))
        embeddings[f"{name}-middle"] = middle.mean(dim=(2, 3))
    outputs = dinov2(pixels, output_hidden_states=True)
    embeddings["dinov2"] = outputs.last_hidden_state[:, 0]
    embeddings["dinov2-middle"] = outputs.hidden_states[8][:, 1:].mean(dim=1)
    return embeddings
