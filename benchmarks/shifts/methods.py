"""The methods that are compared. Each takes a model and unlabelled pixels, and returns another model.

The peers are written in plain PyTorch, with the same bf16 arithmetic and memory layout as the product.
"""

import copy
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import audoformer
from benchmarks.shifts.targets import MEAN, STD, fast_arithmetic, model_inputs, random_crops
from benchmarks.shot_on_timm import BACKBONE_RATE, BATCH, PSEUDO_LABEL_WEIGHT, centroid_labels

_SHOT_EPOCHS = 10


def adapt(model: nn.Module, pixels: Tensor, labels: Tensor, **settings: object) -> nn.Module:
    """`audoformer.adapt`, from image files to a run. `labels` are those of the first few images, if any."""
    if not hasattr(model, "preprocess"):
        settings |= {"image_size": pixels.shape[1], "resize": "squash", "mean": MEAN, "std": STD}
    with tempfile.TemporaryDirectory() as name:
        images, run, table = Path(name, "images"), Path(name, "run"), Path(name, "labels.csv")
        images.mkdir()
        for number, picture in enumerate(pixels.numpy()):
            Image.fromarray(picture).save(images / f"{number}.bmp")
        if len(labels):
            lines = [f"images/{number}.bmp,{label}" for number, label in enumerate(labels.tolist())]
            table.write_text("\n".join(["path,class_index", *lines]))
            settings["labels"] = table
        audoformer.adapt(model, images, run, cache_dir="off", quiet=True, **settings)
        return audoformer.load(run)


@torch.no_grad()
def adabn(model: nn.Module, pixels: Tensor) -> nn.Module:
    """AdaBN (Li et al., 2016), with all the images as one batch."""
    model = copy.deepcopy(model)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in layers:
        layer.momentum = 1.0
        layer.train()
    with fast_arithmetic():
        model(model_inputs(model, pixels))
    for layer in layers:
        layer.eval()
    return model


def shot(model: nn.Module, pixels: Tensor) -> nn.Module:
    """SHOT (Liang et al., 2020) on a timm ResNet, with the paper's rate and schedule."""
    torch.manual_seed(0)
    model = copy.deepcopy(model)
    head = model.get_classifier().requires_grad_(False)
    inputs = model_inputs(model, pixels)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.SGD(trained, BACKBONE_RATE, 0.9, weight_decay=1e-3, nesterov=True, fused=True)
    batch_count = max(round(len(inputs) / BATCH), 1)
    steps = _SHOT_EPOCHS * batch_count
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: (1 + 10 * step / steps) ** -0.75)

    def features_of(batch: Tensor) -> Tensor:
        with fast_arithmetic():
            return model.forward_head(model.forward_features(batch), pre_logits=True).float()

    for _ in range(_SHOT_EPOCHS):
        model.eval()
        with torch.no_grad():
            features = torch.cat([features_of(batch) for batch in inputs.split(BATCH)])
            labels = centroid_labels(features, head(features).softmax(dim=1))
        model.train()
        for rows in torch.randperm(len(inputs)).tensor_split(batch_count):
            logits = head(features_of(random_crops(inputs[rows])))
            probs = logits.softmax(dim=1)
            entropy = -(probs * logits.log_softmax(dim=1)).sum(dim=1).mean()
            diversity = torch.special.entr(probs.mean(dim=0) + 1e-5).sum()
            loss = entropy - diversity + PSEUDO_LABEL_WEIGHT * F.cross_entropy(logits, labels[rows])
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    return model.eval()
