"""The whole model: backbone, ADM, neck and classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.core.unknown import Detector
from audoformer.data.preprocessing import Preprocessing
from audoformer.models.adm import FEATURE_WIDTH, AuxiliaryDomainModule, Shard
from audoformer.models.backbone import Backbone, joined
from audoformer.models.vit_backbone import require_vit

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
        preprocessing: Preprocessing,
        rows: Sequence[str],
        neck: bool = True,
        adm: bool = False,
    ) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.adm_use: AdmUse = "always" if adm else "never"
        self.origin: dict[str, Any] | None = None
        """For another library's classifier: what it takes to save it back."""
        self.detector: Detector | None = None
        """Tells the images of no known class, after an adaptation that looked for them."""
        self.inherited: dict[str, Any] = {}
        """The settings that its run hands down to an adaptation."""
        self.warnings: list[str] = []
        """What had to be assumed in opening it."""
        width = backbone.embedding_width
        self.feature_width = FEATURE_WIDTH if neck else width
        self.backbone = backbone
        self.adm: AuxiliaryDomainModule | None
        self.register_module("adm", None)  # so that one added later has the same place in a checkpoint
        if adm:
            self.adm = self._new_adm(len(rows))
        layers = (nn.Linear(width, FEATURE_WIDTH), nn.BatchNorm1d(FEATURE_WIDTH)) if neck else ()
        self.neck = nn.Sequential(*layers)
        self.masks: nn.Module = nn.Identity()
        self.classifier = (WeightNormLinear if neck else nn.Linear)(self.feature_width, len(rows))
        self._name_rows(rows)

    def add_adm(self, seed: int) -> None:
        """An untrained one."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.adm = self._new_adm(len(self.rows))

    def _new_adm(self, rows: int) -> AuxiliaryDomainModule:
        return AuxiliaryDomainModule(require_vit(self.backbone, "The ADM").width, rows, self.feature_width)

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
        """A picture as the model's [channels, size, size] input."""
        return torch.from_numpy(self.preprocessing.model_input(image))

    @property
    def runs_adm(self) -> bool:
        return self.adm_use == "always" or (self.adm_use == "in passes" and not self.training)

    def encode(self, inputs: Tensor, from_state: bool, shard: Shard | None) -> Tensor:
        """The costly part, which is compiled and shared out: the embeddings, beside any f_a and z_a."""
        chunks = self.backbone.chunks(inputs, from_state)
        if not self.runs_adm:
            return joined([self.backbone.embed(chunk, from_state) for chunk in chunks]).float()
        assert self.adm is not None
        parts = [self.backbone(chunk, from_state) for chunk in chunks]
        embeddings, attention = joined([part[0] for part in parts]), joined([part[1] for part in parts])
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
