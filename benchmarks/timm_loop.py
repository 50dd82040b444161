"""The loop that a user would write to classify a folder with timm, with nothing of this package.

    python benchmarks/timm_loop.py MODEL IMAGES DEVICE PRECISION

It has the batch size and memory format that are fastest on its device. It prints each image's class.
"""

import os
import sys
from pathlib import Path

import timm
import torch
from timm.data import ImageDataset, create_transform, resolve_data_config


def save_random_model(name, folder):
    """A timm folder, so that a benchmark needs no network."""
    torch.manual_seed(0)
    classes = {"label_names": [f"class {number}" for number in range(31)]}
    module = timm.create_model(name, num_classes=31)
    timm.models._hub.save_for_hf(module, folder, model_config=classes, safe_serialization=True)
    return folder


def load(model, device):
    source = "local-dir" if Path(model).is_dir() else "hf-hub"
    module = timm.create_model(f"{source}:{model}", pretrained=True).eval()
    return module.to(device, memory_format=torch.channels_last), create_transform(
        **resolve_data_config(model=module)
    )


def classify(model, folder, device, precision):
    module, transform = load(model, device)
    on_gpu = device == "cuda"
    loader = torch.utils.data.DataLoader(
        ImageDataset(str(folder), transform=transform),
        batch_size=128 if on_gpu else 16,
        num_workers=min(14, len(os.sched_getaffinity(0))),
        pin_memory=on_gpu,
    )
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    labels = []
    with torch.inference_mode(), torch.autocast(device, dtype, enabled=precision != "fp32"):
        for images, _ in loader:
            images = images.to(device, memory_format=torch.channels_last, non_blocking=True)
            labels.append(module(images).argmax(dim=1))
    return torch.cat(labels).tolist()


if __name__ == "__main__":
    print(*classify(*sys.argv[1:]))
