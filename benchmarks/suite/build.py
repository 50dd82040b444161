"""Makes tasks for the suite from two class folders: a source to train models on, and a target to embed.

    python -m benchmarks.suite.build DATASET SOURCE TARGET TASKS [--models MODEL ...] [--images 1000]

SOURCE and TARGET hold CLASS/IMAGE. It writes TASKS/DATASET.SOURCE-TARGET.MODEL.safetensors for each model,
and TASKS/DATASET.names-TARGET.siglip.safetensors, which is a zero-shot task and the others' guide. A file
holds the target's `embeddings` and true `labels` in random order, and the `weight` and `bias` of the head.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageOps
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision.transforms import v2

from benchmarks.suite.cuts import TaskName


class Encoder(NamedTuple):
    location: str
    side: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


ENCODERS = {
    "resnet18": Encoder("hf-hub:timm/resnet18.a1_in1k", 128),
    "dinov2": Encoder("facebook/dinov2-small", 126),
    "vit": Encoder("google/vit-base-patch16-224", 128, mean=(0.5,) * 3, std=(0.5,) * 3),
    "siglip": Encoder("google/siglip-base-patch16-224", 224, mean=(0.5,) * 3, std=(0.5,) * 3),
}
TRAINED_MODELS = ("resnet18", "dinov2", "vit")
PROBE_STEPS = 300
RESNET_PROBE_STEPS = 60
RESNET_STEPS = 100
BATCH = 32


class Domain(NamedTuple):
    name: str
    classes: list[str]
    paths: list[Path]
    labels: Tensor


def build(dataset, source_folder, target_folder, out, models=TRAINED_MODELS, most_images=1000):
    classes = sorted({path.parent.name for path in _image_paths(source_folder)})
    source = _sample_domain(source_folder, classes, most_images)
    target = _sample_domain(target_folder, classes, most_images)
    if len(target.labels.unique()) < 3:
        raise ValueError(f"{target_folder} has images of under three classes, which the cuts need.")
    out.mkdir(parents=True, exist_ok=True)

    def write(name, embeddings, weight, bias):
        parts = {"embeddings": embeddings, "weight": weight, "bias": bias}
        tensors = {key: part.detach().half().contiguous() for key, part in parts.items()}
        file = out / f"{name}.safetensors"
        save_file(tensors | {"labels": target.labels}, file, {"classes": json.dumps(classes)})
        print(file, flush=True)

    task = TaskName(_as_name(dataset), source.name, target.name, model="")
    write(task.guide, *zero_shot(target))
    for model in models:
        torch.manual_seed(0)
        parts = fine_tuned_resnet(source, target) if model == "resnet18" else probed(model, source, target)
        write(task._replace(model=model), *parts)


def zero_shot(target):
    """SigLIP's embeddings of the target, and the weight and bias that its class names give."""
    encoder = ENCODERS["siglip"]
    model = transformers.AutoModel.from_pretrained(encoder.location)
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder.location)
    prompts = [f"a photo of a {name.replace('_', ' ')}." for name in target.classes]
    length = model.config.text_config.max_position_embeddings
    tokens = tokenizer(prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    texts = _embed(lambda batch: model.text_model(batch).pooler_output, tokens["input_ids"])
    images = _embed(lambda batch: model.vision_model(batch).pooler_output, _pixels(target, encoder))
    weight = model.logit_scale.exp() * F.normalize(texts)
    return F.normalize(images), weight, model.logit_bias.expand(len(prompts))


def probed(name, source, target):
    """A frozen transformer's embeddings of the target, and the weight and bias of a probe on the source."""
    encoder = ENCODERS[name]
    model = transformers.AutoModel.from_pretrained(encoder.location)
    # DINOv2 takes images of any size unasked.
    options = {"interpolate_pos_encoding": True} if name == "vit" else {}

    def class_token(pixels):
        return model(pixels, **options).last_hidden_state[:, 0]

    head = _train_probe(_embed(class_token, _pixels(source, encoder)), source, PROBE_STEPS)
    return _embed(class_token, _pixels(target, encoder)), head.weight, head.bias


def fine_tuned_resnet(source, target):
    """The same for a ResNet: first a probe, and then every layer, is trained on the source."""
    encoder = ENCODERS["resnet18"]
    backbone = timm.create_model(encoder.location, pretrained=True, num_classes=0).eval()
    pixels = _pixels(source, encoder)
    head = _train_probe(_embed(backbone, pixels), source, RESNET_PROBE_STEPS)

    model = nn.Sequential(backbone, head).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-4, weight_decay=0.05)
    augment = v2.Compose([v2.RandomResizedCrop(encoder.side, scale=(0.6, 1.0)), v2.RandomHorizontalFlip()])
    for rows in torch.randint(len(pixels), (RESNET_STEPS, BATCH)):
        batch = torch.stack([augment(image) for image in pixels[rows]])
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(batch.to(memory_format=torch.channels_last)), source.labels[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return _embed(backbone.eval(), _pixels(target, encoder)), head.weight, head.bias


def _train_probe(embeddings, source, steps):
    head = nn.Linear(embeddings.shape[1], len(source.classes))
    optimiser = torch.optim.AdamW(head.parameters(), lr=3e-3, weight_decay=0.05)
    for _ in range(steps):
        optimiser.zero_grad()
        F.cross_entropy(head(embeddings), source.labels).backward()
        optimiser.step()
    return head


def _embed(function, inputs):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        return torch.cat([function(batch).float() for batch in inputs.split(BATCH)])


def _pixels(domain, encoder):
    """The domain's images, squashed to the encoder's side and normalised."""
    images = []
    for path in domain.paths:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        images.append(np.asarray(upright.resize((encoder.side, encoder.side))))
    pixels = torch.from_numpy(np.stack(images)) / 255
    return ((pixels - torch.tensor(encoder.mean)) / torch.tensor(encoder.std)).permute(0, 3, 1, 2)


def _image_paths(folder):
    suffixes = Image.registered_extensions()
    paths = sorted(path for path in folder.glob("[!.]*/[!.]*") if path.suffix.lower() in suffixes)
    if not paths:
        raise ValueError(f"{folder} holds no images in class folders.")
    return paths


def _sample_domain(folder, classes, most_images):
    """A random sample in random order. It is the same at every call, so a target's tasks share their rows."""
    paths = _image_paths(folder)
    strange = sorted({path.parent.name for path in paths}.difference(classes))
    if strange:
        raise ValueError(f"{folder} has classes that the source lacks: {', '.join(strange)}.")
    random.Random(0).shuffle(paths)
    paths = paths[:most_images]
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    return Domain(_as_name(folder.resolve().name), classes, paths, labels)


def _as_name(text):
    """Dots and hyphens separate the parts of a task's name, so a part may hold none."""
    return re.sub(r"\W", "_", text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", help="the data set's name; a fold holds whole data sets")
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("tasks", type=Path, help="the folder to write to")
    parser.add_argument("--models", nargs="+", choices=TRAINED_MODELS, default=TRAINED_MODELS)
    parser.add_argument("--images", type=int, default=1000, help="the most that are taken of each domain")
    given = parser.parse_args()
    try:
        build(given.dataset, given.source, given.target, given.tasks, given.models, given.images)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
