"""A model's fingerprint, which says whether something that was computed earlier belongs to this model.

Equal weights do not prove an equal model, since an attribute or a library's code may differ. So a fingerprint
also holds the model's outputs on a fixed batch. Those round differently from one machine or thread count to
another, and are compared with a tolerance.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.models.backbone import Backbone
from audoformer.models.network import AudoFormer

TOLERANCE = 0.01
"""The relative difference of outputs that counts as rounding. A card's TF32 convolutions keep 11 bits."""
_IMAGES = 2
_VALUES_AN_IMAGE = 16


class Encoder(Protocol):
    """Anything that turns images into embeddings: a classifier or a guide."""

    @property
    def backbone(self) -> Backbone: ...

    @property
    def preprocessing(self) -> Preprocessing: ...


@dataclass(frozen=True, eq=False)
class Fingerprint:
    encoder_digest: str
    """A hash of the backbone's weights and the preprocessing."""
    embeddings: list[float]
    """A few random projections of the fixed batch's embeddings."""
    head_digest: str
    """A hash of all the other weights and the class names. It is empty for a plain encoder."""
    logits: list[float]
    """A few random projections of the fixed batch's logits."""

    @property
    def digest(self) -> str:
        """A name for the weights, to show or to record. To compare models, use `same_model`."""
        return hashlib.sha256((self.encoder_digest + self.head_digest).encode()).hexdigest()

    def same_encoder(self, other: "Fingerprint", tolerance: float = TOLERANCE) -> bool:
        """Whether the two give an image the same embedding, whatever their heads."""
        same_weights = self.encoder_digest == other.encoder_digest
        return same_weights and _are_close(self.embeddings, other.embeddings, tolerance)

    def same_model(self, other: "Fingerprint") -> bool:
        same_head = self.head_digest == other.head_digest and _are_close(self.logits, other.logits, TOLERANCE)
        return same_head and self.same_encoder(other)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Fingerprint":
        return cls(**stored)


def fingerprint(model: Encoder) -> Fingerprint:
    """Hash the weights and run two images. That takes about a second for ViT-B, so keep the result."""
    backbone = model.backbone
    weights = [*backbone.state_dict().values(), *getattr(backbone, "traced_tensors", {}).values()]
    encoder_digest = _digest(asdict(model.preprocessing), weights)

    device = next(backbone.parameters(), torch.empty(0)).device
    images = _random(_IMAGES, *model.preprocessing.input_shape).to(device)
    with torch.no_grad(), in_eval_mode(backbone):
        embeddings = backbone.embed(images)
    if not isinstance(model, AudoFormer):
        return Fingerprint(encoder_digest, _projections(embeddings), "", [])

    with torch.no_grad(), in_eval_mode(model):
        _, logits = model.classify(embeddings)
    head = [weight for name, weight in model.state_dict().items() if not name.startswith("backbone.")]
    return Fingerprint(
        encoder_digest, _projections(embeddings), _digest(model.rows, head), _projections(logits)
    )


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Afterwards, each of the module's parts has the mode that it had before."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def _digest(description: object, weights: Iterable[Tensor]) -> str:
    """The weights' names and order play no part, since a library's next release may change them."""
    hashes = {hashlib.sha256(_bytes_of(weight)).hexdigest() for weight in weights}
    return hashlib.sha256(json.dumps([description, sorted(hashes)], sort_keys=True).encode()).hexdigest()


def _bytes_of(weight: Tensor) -> memoryview:
    return weight.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _random(*shape: int) -> Tensor:
    """Fixed values of variance 1. They come from integers, which are the same on every processor."""
    levels = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
    return (levels - 127.5) / 74


def _projections(outputs: Tensor) -> list[float]:
    projected = outputs.float().cpu() @ _random(outputs.shape[1], _VALUES_AN_IMAGE)
    return projected.nan_to_num(0.0, 0.0, 0.0).flatten().tolist()  # JSON has no NaN


def _are_close(values: list[float], others: list[float], tolerance: float) -> bool:
    return len(values) == len(others) and math.dist(values, others) <= tolerance * math.hypot(*values)
