"""The benchmark's targets: a model, and images from another site or through a changed camera."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor, nn
from torchvision.transforms import v2

import audoformer

CAMERAS = ("dim", "blur", "haze", "noise", "tint", "jpeg")
SIDE = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OFFICE_CLASSES = Path(__file__).parents[2] / "docs" / "office31-classes.txt"
_MOST_IMAGES = 480
_TRAINING_STEPS = 120


class Images(NamedTuple):
    pixels: Tensor
    """[N, side, side, 3] bytes."""
    labels: Tensor

    def rows(self, chosen: Tensor | slice) -> "Images":
        return Images(self.pixels[chosen], self.labels[chosen])


class Target(NamedTuple):
    name: str
    kind: str
    """One of site, camera and same."""
    model: nn.Module
    seen: Images
    """To adapt on, without the labels."""
    unseen: Images
    """To score on."""


def model_inputs(model: nn.Module, pixels: Tensor) -> Tensor:
    if hasattr(model, "preprocess"):
        return torch.stack([model.preprocess(Image.fromarray(picture)) for picture in pixels.numpy()])
    return v2.functional.normalize(pixels.permute(0, 3, 1, 2) / 255, MEAN, STD)


def random_crops(inputs: Tensor) -> Tensor:
    crop = v2.RandomResizedCrop(inputs.shape[2:], scale=(0.65, 1.0), antialias=False)
    return torch.stack([crop(image) for image in inputs]).contiguous(memory_format=torch.channels_last)


def fast_arithmetic() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


def fine_tuned_targets(data: Path, work: Path, seed: int) -> Iterator[Target]:
    """Four targets for each `data/SET` that holds two domains as `DOMAIN/CLASS/*.jpg`.

    One ResNet-18 learns the first domain and meets the last. Another learns half of both, and meets the
    other half as it is and through two of the cameras.
    """
    cameras = itertools.cycle(CAMERAS)
    for folder in sorted(data.iterdir()):
        domains = sorted({file.parents[1] for file in folder.glob("*/*/*.jpg")})
        if len(domains) < 2:
            continue
        classes = sorted(path.name for path in domains[0].iterdir())
        source = _read(domains[:1], classes, SIDE, _MOST_IMAGES, seed)
        model = _fine_tuned(work / f"{folder.name}-site-{seed}.pt", source, classes, seed)
        other_site = _read(domains[-1:], classes, SIDE, _MOST_IMAGES, seed)
        yield _target(f"{folder.name} to {domains[-1].name}", "site", model, other_site)

        both = _read([domains[0], domains[-1]], classes, SIDE, 2 * _MOST_IMAGES, seed)
        source, later = _halves(both)
        model = _fine_tuned(work / f"{folder.name}-both-{seed}.pt", source, classes, seed)
        yield _target(f"{folder.name} same", "same", model, later)
        for camera in itertools.islice(cameras, 2):
            yield _target(f"{folder.name} {camera}", "camera", model, _through(camera, later))


def published_targets(data: Path, name: str, count: int, seed: int) -> Iterator[Target]:
    """A published ImageNet model, narrowed to Office-31's classes, on `count` webcam images at full size."""
    model = audoformer.load(name, classes=OFFICE_CLASSES)
    webcam = _read([data / "office31" / "webcam"], model.classes, 224, count, seed)
    yield _target("webcam", "site", model, webcam)
    for camera in CAMERAS:
        yield _target(f"webcam {camera}", "camera", model, _through(camera, webcam))


def _target(name: str, kind: str, model: nn.Module, images: Images) -> Target:
    return Target(name, kind, model, *_halves(images))


def _halves(images: Images) -> tuple[Images, Images]:
    middle = len(images.labels) // 2
    return images.rows(slice(middle)), images.rows(slice(middle, None))


def _read(domains: list[Path], classes: list[str], side: int, count: int, seed: int) -> Images:
    """A random sample of up to `count` images."""
    files = sorted(file for domain in domains for name in classes for file in (domain / name).glob("*.jpg"))
    files = [files[at] for at in np.random.default_rng(seed).permutation(len(files))[:count]]
    pictures = [Image.open(file).convert("RGB").resize((side, side)) for file in files]
    labels = [classes.index(file.parent.name) for file in files]
    return Images(torch.from_numpy(np.stack(pictures)), torch.tensor(labels))


def _through(camera: str, images: Images) -> Images:
    random = np.random.default_rng(0)
    pictures = [
        _photographed(camera, picture, random).round().clip(0, 255) for picture in images.pixels.numpy()
    ]
    return Images(torch.from_numpy(np.uint8(pictures)), images.labels)


def _photographed(camera: str, picture: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if camera == "dim":  # a fifth of the light, with the noise of counting its photons
        return 0.6 * random.poisson(85 * (picture / 255) ** 1.5)
    if camera == "blur":
        return np.asarray(Image.fromarray(picture).filter(ImageFilter.GaussianBlur(len(picture) / 50)))
    if camera == "haze":
        return 0.3 * picture + 140
    if camera == "noise":
        return random.normal(picture, 20)
    if camera == "tint":
        return picture * np.array([1.0, 0.7, 0.35])
    compressed = io.BytesIO()
    Image.fromarray(picture).save(compressed, "JPEG", quality=10)
    return np.asarray(Image.open(compressed))


def _fine_tuned(file: Path, source: Images, classes: list[str], seed: int) -> nn.Module:
    """A ResNet-18 with every layer trained on `source`. It is kept in `file`."""
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(classes))
    model.pretrained_cfg["label_names"] = classes
    model.to(memory_format=torch.channels_last)
    if file.exists():
        model.load_state_dict(torch.load(file))
        return model.eval()

    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=_TRAINING_STEPS, pct_start=0.1
    )
    for _ in range(_TRAINING_STEPS):
        batch = source.rows(torch.randint(len(source.labels), (32,)))
        inputs = random_crops(model_inputs(model, batch.pixels))
        with fast_arithmetic():
            loss = F.cross_entropy(model(inputs), batch.labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    torch.save(model.state_dict(), file)
    return model.eval()
