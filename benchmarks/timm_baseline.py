"""An epoch of the paper's recipe as a careful researcher writes it.

It has timm's own forward pass with hooks on the attention, autocast, a fused optimiser and a DataLoader. It
borrows our heads, and our losses and labelling in their plain PyTorch form, so both sides do the same work.
"""

import os
from functools import partial

import torch
from torch import nn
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


class WithAttention(nn.Module):
    """Gives a ViT's embeddings, and the moving average of its later blocks' attention outputs."""

    def __init__(self, vit, decay):
        super().__init__()
        self.vit, self.decay, self.outputs = vit, decay, []
        for block in vit.blocks[len(vit.blocks) // 3 :]:
            block.attn.register_forward_hook(lambda _, __, output: self.outputs.append(output))

    def forward(self, images):
        embeddings = self.vit(images)
        average = 0
        for output in self.outputs:
            average = self.decay * average + (1 - self.decay) * output
        patches = average[:, 1:] / (1 - self.decay ** len(self.outputs))
        self.outputs.clear()
        return embeddings, patches.unflatten(1, self.vit.patch_embed.grid_size).permute(0, 3, 1, 2)


class TimmTrainer:
    def __init__(self, model, paths, device, dtype, compiled):
        self.model, self.device, self.dtype = model.to(device), device, dtype
        self.method = started(
            default_method(model, len(paths), device), model, preset="paper", reference=True
        )
        self.method.device = device
        settings = self.method.settings
        for frozen in (model.classifier, model.adm):
            frozen.requires_grad_(False)
        encoder = WithAttention(model.backbone.vit, settings.attention_decay)
        self.encoder = torch.compile(encoder) if compiled else encoder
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
        groups = [
            {"params": encoder.parameters(), "lr": settings.lr * settings.backbone_lr_scale},
            {"params": model.neck.parameters()},
        ]
        self.optimiser = torch.optim.SGD(
            groups,
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=True,
            fused=True,
        )

    def outputs(self, images):
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            embeddings, attention = self.encoder(images.to(self.device, non_blocking=True))
            auxiliary = self.model.adm(attention)
        embeddings = embeddings.float()
        return Outputs(*self.model.classify(embeddings), *(part.float() for part in auxiliary), embeddings)

    @torch.no_grad()
    def observe(self):
        self.model.eval()
        batches = [self.outputs(images) for images, _ in self.labelling]
        return Outputs(*map(torch.cat, zip(*batches, strict=True)))

    def epoch(self):
        bank = as_bank_rows(self.observe())
        self.method.refresh(0, bank)
        self.model.train().adm.eval()
        for images, indices in self.training:
            indices = indices.to(self.device, non_blocking=True)
            losses = self.method.losses(Step(partial(self.outputs, images), None, indices, bank, 0, 0.0))
            losses["loss"].backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
