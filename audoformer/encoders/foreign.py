"""Another library's classifier, taken apart."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from audoformer.data.classes import require_class_count
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.model.architecture import Architecture
from audoformer.model.backbone import Backbone
from audoformer.model.network import AudoFormer

HEADLESS = "it has no linear classification head. To train one, give it to `source` as --backbone."


@dataclass(frozen=True)
class Classifier:
    vit: VisionTransformer
    architecture: Architecture
    preprocessing: Preprocessing
    pooling: str
    heads: list[tuple[Tensor, Tensor]]
    """Weight and bias. A distilled DeiT has two heads, one for each token, and averages their logits."""
    names: list[str]
    origin: dict[str, Any]
    antialias_positions: bool = True

    def as_model(self, attention_decay: float, image_size: int | None, seed: int) -> AudoFormer:
        """The same function, with an untrained ADM beside it."""
        require_class_count(len(self.names))
        if not len(self.heads[0][1]) == len(self.names) > 1:
            raise InputError(
                f"its head has {len(self.heads[0][1])} outputs and {len(self.names)} class names."
            )
        backbone = Backbone(self.vit, attention_decay, self.pooling)
        preprocessing = self.preprocessing.at_size(image_size or self.preprocessing.image_size)
        backbone.resize(preprocessing.image_size, self.antialias_positions)
        # ImageNet has two classes named `crane`, and rows with one name would be merged.
        counts = Counter(self.names)
        rows = [name if counts[name] == 1 else f"{name} ({row})" for row, name in enumerate(self.names)]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = AudoFormer(backbone, self.architecture, preprocessing, rows, False, self.origin)
        weights, biases = ([part.cpu().float() for part in parts] for parts in zip(*self.heads, strict=True))
        head = {"weight": torch.cat(weights, dim=1) / len(weights), "bias": torch.stack(biases).mean(dim=0)}
        model.classifier.load_state_dict(head)
        return model.eval()


def head_weights(model: AudoFormer, names: tuple[str, ...]) -> dict[str, Tensor]:
    """The classifier as the one or two layers that it came from."""
    layer = model.classifier.state_dict()
    state: dict[str, Tensor] = {}
    for name, weight in zip(names, layer["weight"].chunk(len(names), dim=1), strict=True):
        state |= {f"{name}.weight": weight * len(names), f"{name}.bias": layer["bias"].clone()}
    return state
