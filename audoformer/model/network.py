"""The whole model: backbone, ADM, neck and classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sampling import centre_crops
from audoformer.model.adm import FEATURE_WIDTH, AuxiliaryDomainModule, Shard
from audoformer.model.architecture import Architecture
from audoformer.model.backbone import Backbone
from audoformer_kernels.augment import crop_flip_normalise

AdmUse = Literal["never", "in passes", "always"]
"""When the ADM runs: "in passes" spares it in training steps."""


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


class MergedClasses(nn.Module):
    """A class that has several of the classifier's rows gets the largest of their logits."""

    members: Tensor

    def __init__(self, rows: Sequence[str]) -> None:
        super().__init__()
        groups: dict[str, list[int]] = {}
        for row, name in enumerate(rows):
            groups.setdefault(name, []).append(row)
        most = max(map(len, groups.values()))
        padded = [group + group[:1] * (most - len(group)) for group in groups.values()]
        self.register_buffer("members", torch.tensor(padded, device="cpu"), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, self.members].amax(dim=2)


class AudoFormer(nn.Module):
    """An image classifier. Called on a batch from `preprocess`, it gives a logit for each of `classes`."""

    def __init__(
        self,
        backbone: Backbone,
        architecture: Architecture,
        preprocessing: Preprocessing,
        rows: Sequence[str],
        has_adm: bool = True,
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.preprocessing = preprocessing
        self.adm_use: AdmUse = "always" if has_adm else "never"
        self.origin = origin
        """For another library's classifier, which has no neck: what it takes to save it back."""
        width = backbone.embedding_width
        self.feature_width = width if origin else FEATURE_WIDTH
        self.backbone = backbone
        self.adm: AuxiliaryDomainModule | None
        self.register_module("adm", None)  # so that one added later has the same place in a checkpoint
        if has_adm:
            self.adm = AuxiliaryDomainModule(backbone.width, len(rows), self.feature_width)
        layers = () if origin else (nn.Linear(width, FEATURE_WIDTH), nn.BatchNorm1d(FEATURE_WIDTH))
        self.neck = nn.Sequential(*layers)
        self.masks: nn.Module = nn.Identity()
        self.classifier = (nn.Linear if origin else WeightNormLinear)(self.feature_width, len(rows))
        self._name_rows(rows)

    def add_adm(self, seed: int) -> None:
        """An untrained one."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.adm = AuxiliaryDomainModule(self.backbone.width, len(self.rows), self.feature_width)

    def _name_rows(self, rows: Sequence[str]) -> None:
        self.rows = list(rows)
        """The class of each of the classifier's rows."""
        self.classes = list(dict.fromkeys(rows))
        self.merge = MergedClasses(rows) if len(self.classes) < len(rows) else nn.Identity()

    def keep_classes(self, names: Mapping[str, str]) -> None:
        """Keep the classes that `names` has, in its order and under its names for them."""
        rank = {name: at for at, name in enumerate(names)}
        kept = [
            row for _, row in sorted((rank[name], row) for row, name in enumerate(self.rows) if name in rank)
        ]
        for layer in (self.classifier, *([self.adm.output] if self.adm else [])):
            for key, weight in list(layer.named_parameters()):
                setattr(layer, key, nn.Parameter(weight.detach()[kept]))
        self._name_rows([names[self.rows[row]] for row in kept])

    def changing_state(self) -> dict[str, Tensor]:
        """The state dict, less the backbone's frozen weights."""
        fixed = {
            key for key, weight in self.backbone.named_parameters("backbone") if not weight.requires_grad
        }
        return {key: value for key, value in self.state_dict().items() if key not in fixed}

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.backbone.embed(images))[1]

    def preprocess(self, image: Image.Image) -> Tensor:
        """A picture as the model's [3, size, size] input."""
        how = self.preprocessing
        square, crops = torch.from_numpy(how.square(image))[None], centre_crops(1, how.margin)
        return crop_flip_normalise(square, torch.arange(1), *crops, how.image_size, how.mean, how.std)[0]

    @property
    def runs_adm(self) -> bool:
        return self.adm_use == "always" or (self.adm_use == "in passes" and not self.training)

    def encode(self, inputs: Tensor, from_state: bool, shard: Shard | None) -> Tensor:
        """The costly part, which is compiled and shared out: the embeddings, beside any f_a and z_a."""
        if not self.runs_adm:
            return self.backbone.embed(inputs, from_state).float()
        assert self.adm is not None
        embeddings, attention = self.backbone(inputs, from_state)
        return torch.cat([part.float() for part in (embeddings, *self.adm(attention, shard))], dim=1)

    def head(self, encoded: Tensor) -> Outputs:
        if not self.runs_adm:
            return Outputs(*self.classify(encoded), None, None, encoded)
        embeddings, aux_features, aux_logits = encoded.split(
            [self.backbone.embedding_width, self.feature_width, len(self.rows)], dim=1
        )
        return Outputs(*self.classify(embeddings), aux_features, self.merge(aux_logits), embeddings)

    def classify(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """f and z."""
        features = self.neck(embeddings)
        return features, self.merge(self.classifier(self.masks(features)))
