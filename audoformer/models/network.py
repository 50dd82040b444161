"""The whole model: backbone, ADM, neck and classifier."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.core.unknown import Detector
from audoformer.data.preprocessing import Preprocessing
from audoformer.models.adm import FEATURE_WIDTH, AuxiliaryDomainModule, Shard
from audoformer.models.backbone import Backbone, joined
from audoformer.models.encoder import Encoder
from audoformer.models.origin import Origin
from audoformer.models.stored_run import RunRecord
from audoformer.models.vit_backbone import require_vit

AdmUse = Literal["never", "in passes", "always"]
"""When the ADM runs. With "in passes" it runs in eval mode, and not in training steps."""


class WeightNormLinear(nn.Module):
    """A linear layer whose rows are each stored as a direction and a magnitude."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        # nn.Linear's small initial weights: a short run never unlearns larger ones, and transfers worse.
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
        # Repeating a row does not change the maximum, and gives every class as many rows.
        longest = max(len(group) for group in groups.values())
        padded = [group + [group[0]] * (longest - len(group)) for group in groups.values()]
        self.register_buffer("members", torch.tensor(padded, device="cpu"), persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, self.members].amax(dim=2)


class AudoFormer(Encoder):
    """An image classifier. Called on a batch from `preprocess`, it gives a logit for each of `classes`."""

    def __init__(
        self,
        backbone: Backbone,
        preprocessing: Preprocessing,
        rows: Sequence[str],
        neck: bool = True,
        adm: bool = False,
    ) -> None:
        """`rows` has the class of each of the classifier's rows. Rows of one name are one class."""
        super().__init__(backbone, preprocessing)
        self.adm_use: AdmUse = "always" if adm else "never"
        self.origin: Origin | None = None
        """Set if the model is another library's classifier, and None if `source` trained it."""
        self.run: RunRecord | None = None
        """Set if the model was loaded from a run folder."""
        self.prompts: list[str] = []
        """The texts that its head was just made from, if it is a vision-language model."""
        self.detector: Detector | None = None
        """Finds the images of no known class, after an adaptation with --unknown."""
        self.feature_width = FEATURE_WIDTH if neck else backbone.embedding_width

        self.adm: AuxiliaryDomainModule | None
        self.register_module("adm", None)  # so that one added later has the same place in a checkpoint
        if adm:
            self.adm = self._new_adm(len(rows))
        self.neck = nn.Sequential()
        if neck:
            self.neck.append(nn.Linear(backbone.embedding_width, FEATURE_WIDTH))
            self.neck.append(nn.BatchNorm1d(FEATURE_WIDTH))
        self.masks: nn.Module = nn.Identity()
        linear = WeightNormLinear if neck else nn.Linear
        self.classifier = linear(self.feature_width, len(rows))
        self._name_rows(rows)

    def add_adm(self, seed: int) -> None:
        """Give the model an untrained ADM."""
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
        rank = {name: position for position, name in enumerate(names)}
        kept = [row for row, name in enumerate(self.rows) if name in names]
        kept.sort(key=lambda row: rank[self.rows[row]])
        layers = [self.classifier, self.adm.output] if self.adm else [self.classifier]
        for layer in layers:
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
        """Run the backbone and the ADM: the costly part, which is compiled and split among processes.

        The result is one tensor for `head`: the embeddings and, if the ADM runs, its features and logits.
        """
        chunks = self.backbone.chunks(inputs, from_state)
        if not self.runs_adm:
            return joined([self.backbone.embed(chunk, from_state) for chunk in chunks]).float()
        assert self.adm is not None
        parts = [self.backbone(chunk, from_state) for chunk in chunks]
        embeddings = joined([part[0] for part in parts])
        attention = joined([part[1] for part in parts])
        aux_features, aux_logits = self.adm(attention, shard)
        return torch.cat([embeddings.float(), aux_features.float(), aux_logits.float()], dim=1)

    def head(self, encoded: Tensor) -> Outputs:
        """Finish the forward pass from what `encode` returned."""
        if not self.runs_adm:
            return Outputs(*self.classify(encoded), None, None, encoded)
        embeddings, aux_features, aux_logits = encoded.split(
            [self.backbone.embedding_width, self.feature_width, len(self.rows)], dim=1
        )
        return Outputs(*self.classify(embeddings), aux_features, self.merge(aux_logits), embeddings)

    def classify(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The features after the neck, and the logits: f and z in the paper."""
        features = self.neck(embeddings)
        return features, self.merge(self.classifier(self.masks(features)))
