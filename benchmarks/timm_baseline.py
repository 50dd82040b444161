"""Adaptation as a careful researcher writes it: timm, hooks, autocast, `torch.compile` and a DataLoader.

It borrows our losses and labelling, fused MMD included, which only makes it harder to beat.
"""

import os
from functools import partial

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from audoformer.core.outputs import Outputs
from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.methods.shared.base import Step


class Images(Dataset):
    def __init__(self, paths, preprocessing, augment):
        size = preprocessing.image_size
        crop = [transforms.RandomCrop(size), transforms.RandomHorizontalFlip()]
        self.paths = paths
        self.transform = transforms.Compose(
            [
                transforms.Resize((size * 8 // 7,) * 2),
                *(crop if augment else [transforms.CenterCrop(size)]),
                transforms.ToTensor(),
                transforms.Normalize(preprocessing.mean, preprocessing.std),
            ]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


class Hooked(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.branches = []
        for block in model.backbone.vit.blocks[model.backbone.first_captured :]:
            block.ls1.register_forward_hook(lambda _, __, branch: self.branches.append(branch))

    def forward(self, images):
        vit, decay = self.model.backbone.vit, self.model.backbone.decay
        pooled = vit(images)
        attention = 0
        for branch in self.branches:
            attention = decay * attention + (1 - decay) * branch.float()
        attention = attention[:, vit.num_prefix_tokens :] / (1 - decay ** len(self.branches))
        self.branches.clear()
        features = self.model.neck(pooled)
        auxiliary = self.model.adm(attention.transpose(1, 2).unflatten(2, vit.patch_embed.grid_size))
        return tuple(part.float() for part in (features, self.model.classifier(features), *auxiliary, pooled))


class TimmTrainer:
    def __init__(self, model, paths, settings, device, dtype):
        self.model, self.device, self.dtype = model.to(device), device, dtype
        self.method = AudoFormerMethod(model, settings, device, len(paths))
        for module in self.method.frozen():
            module.requires_grad_(False)
        self.forward = torch.compile(Hooked(model))
        workers = min(12, os.cpu_count()) if device.type == "cuda" else 0
        self.training, self.labelling = (
            DataLoader(
                Images(paths, model.preprocessing, augment),
                settings.batch_size,
                shuffle=augment,
                num_workers=workers,
                persistent_workers=workers > 0,
                pin_memory=workers > 0,
            )
            for augment in (True, False)
        )
        backbone_rate = settings.lr * settings.backbone_lr_scale
        groups = [
            {"params": model.neck.parameters()},
            {"params": model.backbone.parameters(), "lr": backbone_rate},
        ]
        self.optimiser = torch.optim.SGD(
            groups, settings.lr, settings.momentum, weight_decay=settings.weight_decay, nesterov=True
        )

    def outputs(self, images):
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return Outputs(*self.forward(images.to(self.device, non_blocking=True)))

    @torch.no_grad()
    def observe(self):
        self.model.eval()
        return Outputs(
            *map(torch.cat, zip(*(self.outputs(images) for images, _ in self.labelling), strict=True))
        )

    def epoch(self):
        self.method.refresh(0, self.observe)
        self.model.train().adm.eval()
        for images, indices in self.training:
            indices = indices.to(self.device, non_blocking=True)
            losses = self.method.losses(Step(indices, 0.0, partial(self.outputs, images), None))
            losses["loss"].backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
