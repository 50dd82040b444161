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
        # A short stage never unlearns a start larger than nn.Linear's, and the model then transfers worse.
        self.direction = nn.Linear(width, num_classes).weight
        self.magnitude = nn.Parameter(self.direction.detach().norm(dim=1, keepdim=True))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.magnitude * F.normalize(self.direction, dim=1), self.bias)


class DomainMasks(nn.Module):
    """G-SFDA's nearly binary masks on the feature. Predictions go through the target's."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(torch.zeros(2, FEATURE_WIDTH))

    def gates(self) -> Tensor:
        """The source's mask and the target's."""
        return (100 * self.embeddings).sigmoid()

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gates()[1]


class AudoFormer(nn.Module):
    """An image classifier. Called on a batch from `preprocess`, it gives a logit for each of `classes`."""

    def __init__(
        self,
        backbone: Backbone,
        architecture: Architecture,
        preprocessing: Preprocessing,
        classes: Sequence[str],
        has_adm: bool = True,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.preprocessing = preprocessing
        self.classes = list(classes)
        self.has_adm = has_adm
        """False if the ADM is left untrained, as in the ablation."""
        self.runs_adm = has_adm
        """If false, `encode` spares its work and gives zeros for f_a and z_a."""
        self.backbone = backbone
        self.adm = AuxiliaryDomainModule(backbone.width, len(classes))
        self.neck = nn.Sequential(nn.Linear(backbone.width, FEATURE_WIDTH), nn.BatchNorm1d(FEATURE_WIDTH))
        self.masks: nn.Module = nn.Identity()
        self.classifier = WeightNormLinear(FEATURE_WIDTH, len(classes))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.masks(self.neck(self.backbone(images)[0])))
        return logits

    def preprocess(self, image: Image.Image) -> Tensor:
        """A picture as the model's [3, size, size] input."""
        size, mean, std = self.preprocessing.image_size, self.preprocessing.mean, self.preprocessing.std
        square = torch.from_numpy(squash(image, square_side(size)))
        return crop_flip_normalise(square[None], torch.arange(1), *centre_crops(1, size), size, mean, std)[0]

    def encode(self, inputs: Tensor, from_state: bool, shard: Shard | None) -> Tensor:
        """The costly part, which is compiled and shared out: pooled token, f_a and z_a, side by side."""
        pooled, attention = self.backbone(inputs, from_state)
        if not self.runs_adm:
            return F.pad(pooled.float(), (0, FEATURE_WIDTH + len(self.classes)))
        return torch.cat([part.float() for part in (pooled, *self.adm(attention, shard))], dim=1)

    def head(self, encoded: Tensor) -> Outputs:
        pooled, aux_features, aux_logits = encoded.split(
            [self.backbone.width, FEATURE_WIDTH, len(self.classes)], dim=1
        )
        features = self.neck(pooled)
        return Outputs(features, self.classifier(self.masks(features)), aux_features, aux_logits)
