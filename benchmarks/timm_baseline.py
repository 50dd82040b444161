"""An adaptation epoch as a careful researcher writes it: timm, autocast, a fused optimiser and a DataLoader.

It borrows our losses and labelling, so that both sides do the same work.
"""

import os
from functools import partial

import torch
from torch.utils.data import DataLoader
from torchvision import transforms

from audoformer.core.outputs import Outputs
from audoformer.training.methods.banks import as_bank_rows
from audoformer.training.methods.base import Step
from benchmarks.shot_on_timm import Images
from tests.support import default_method, started


def transform(preprocessing, augment):
    size = preprocessing.image_size
    crop = [transforms.RandomCrop(size), transforms.RandomHorizontalFlip()]
    return transforms.Compose(
        [
            transforms.Resize((size * 8 // 7,) * 2),
            *(crop if augment else [transforms.CenterCrop(size)]),
            transforms.ToTensor(),
            transforms.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )


class TimmTrainer:
    def __init__(self, model, paths, settings, device, dtype, compiled):
        self.model, self.device, self.dtype = model.to(device), device, dtype
        self.method = started(default_method(model, len(paths), device), model)
        model.classifier.requires_grad_(False)
        vit = model.backbone.vit
        self.vit = torch.compile(vit) if compiled else vit
        workers = min(12, os.cpu_count()) if device.type == "cuda" else 0
        self.training, self.labelling = (
            DataLoader(
                Images(paths, transform(model.preprocessing, augment)),
                settings.batch_size,
                shuffle=augment,
                num_workers=workers,
                persistent_workers=workers > 0,
                pin_memory=workers > 0,
            )
            for augment in (True, False)
        )
        self.optimiser = torch.optim.SGD(
            vit.parameters(),
            settings.lr * settings.backbone_lr_scale,
            settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=True,
            fused=True,
        )

    def outputs(self, images):
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            embeddings = self.vit(images.to(self.device, non_blocking=True)).float()
        return Outputs(*self.model.classify(embeddings), None, None, embeddings)

    @torch.no_grad()
    def observe(self):
        self.model.eval()
        embeddings = torch.cat([self.outputs(images).embeddings for images, _ in self.labelling])
        return Outputs(*self.model.classify(embeddings), None, None, embeddings)

    def epoch(self):
        self.method.refresh(0, bank := as_bank_rows(self.observe()))
        self.model.train()
        for images, indices in self.training:
            indices = indices.to(self.device, non_blocking=True)
            losses = self.method.losses(Step(partial(self.outputs, images), None, indices, bank, 0, 0.0))
            losses["loss"].backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
