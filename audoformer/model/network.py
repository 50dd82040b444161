"""The whole model: backbone, ADM, neck and classifier."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from audoformer.data.decoding import square_side, squash
from audoformer.data.loaders.base import Preprocessing
from audoformer.data.sampling import centre_crops
from audoformer.model.adm import FEATURE_WIDTH, AuxiliaryDomainModule, Shard
from audoformer.model.architecture import Architecture
from audoformer.model.backbone import Backbone
from audoformer_kernels.augment import crop_flip_normalise


class Outputs(NamedTuple):
    """The paper's f, z, f_a and z_a."""

    features: Tensor
    logits: Tensor
    aux_features: Tensor
    aux_logits: Tensor


class WeightNormLinear(nn.Module):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.direction = nn.Parameter(nn.init.xavier_normal_(torch.empty(num_classes, width)))
        self.magnitude = nn.Parameter(self.direction.detach().norm(dim=1, keepdim=True))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.magnitude * F.normalize(self.direction, dim=1), self.bias)


class AudoFormer(nn.Module):
    """An image classifier. Called on a batch from `preprocess`, it gives a logit for each of `classes`."""

    def __init__(
        self,
        backbone: Backbone,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: Sequence[str],
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.preprocessing = preprocessing
        self.classes = list(classes)
        self.backbone = backbone
        self.adm = AuxiliaryDomainModule(backbone.width, len(classes))
        self.neck = nn.Sequential(nn.Linear(backbone.width, FEATURE_WIDTH), nn.BatchNorm1d(FEATURE_WIDTH))
        self.classifier = WeightNormLinear(FEATURE_WIDTH, len(classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.neck(self.backbone(images)[0]))
        return logits

    def preprocess(self, image: Image.Image) -> Tensor:
        """A picture as the model's [3, size, size] input."""
        size, mean, std = self.preprocessing.image_size, self.preprocessing.mean, self.preprocessing.std
        square = torch.from_numpy(squash(image, square_side(size)))
        return crop_flip_normalise(square[None], torch.arange(1), *centre_crops(1, size), size, mean, std)[0]

    def encode(self, inputs: Tensor, from_state: bool, shard: Shard | None) -> Tensor:
        """The costly part, which is compiled and shared out: pooled token, f_a and z_a, side by side."""
        pooled, attention = self.backbone(inputs, from_state)
        return torch.cat([part.float() for part in (pooled, *self.adm(attention, shard))], dim=1)

    def head(self, encoded: Tensor) -> Outputs:
        pooled, aux_features, aux_logits = encoded.split(
            [self.backbone.width, FEATURE_WIDTH, len(self.classes)], dim=1
        )
        features = self.neck(pooled)
        return Outputs(features, self.classifier(features), aux_features, aux_logits)
