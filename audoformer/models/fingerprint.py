"""A model's fingerprint, which says whether something that was computed earlier belongs to this model.

Equal weights do not prove an equal model, since an attribute or a library's code may differ. So a fingerprint
also holds the model's outputs on a fixed batch. Those round differently from one machine or thread count to
another, and are compared with a tolerance.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.models.backbone import Backbone
from audoformer.models.encoder import Encoder
from audoformer.models.network import AudoFormer
from audoformer.runtime.hardware import without_tf32

_TOLERANCE = 1e-3  # the relative difference of outputs that counts as the rounding of float32
_IMAGES = 2
_VALUES_AN_IMAGE = 16
_RUNNING_MEAN = 3  # its place among the arguments of aten.batch_norm


@dataclass(frozen=True, eq=False)
class Fingerprint:
    encoder_digest: str
    """A hash of the backbone's weights and the preprocessing."""
    embeddings: list[float]
    """A few random projections of the fixed batch's embeddings."""
    head_digest: str = ""
    """A hash of all the other weights and the class names. It is empty for a plain encoder."""
    logits: list[float] = field(default_factory=list)
    """A few random projections of the head's logits for fixed embeddings."""

    @property
    def digest(self) -> str:
        """A name for the weights, to show or to record. To compare models, use `same_model`."""
        return hashlib.sha256((self.encoder_digest + self.head_digest).encode()).hexdigest()

    def same_encoder(self, other: "Fingerprint") -> bool:
        """Whether the two give an image the same embedding, whatever their heads."""
        return self.encoder_digest == other.encoder_digest and outputs_agree(
            self.embeddings, other.embeddings
        )

    def same_model(self, other: "Fingerprint") -> bool:
        same_head = self.head_digest == other.head_digest and outputs_agree(self.logits, other.logits)
        return same_head and self.same_encoder(other)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Fingerprint":
        return cls(**stored)


def fingerprint(model: Encoder, unchanged_encoder: Fingerprint | None = None) -> Fingerprint:
    """Hash the weights and run two images. That takes about a second for ViT-B, so keep the result.

    If only the head has changed since an earlier fingerprint, give that one as `unchanged_encoder`.
    """
    backbone = model.backbone
    encoder = unchanged_encoder
    if encoder is None:
        weights = [*backbone.state_dict().values(), *getattr(backbone, "traced_tensors", {}).values()]
        embeddings = _fixed_outputs(backbone, backbone.embed, model.preprocessing.input_shape)
        encoder = Fingerprint(_digest(asdict(model.preprocessing), weights), embeddings)
    if not isinstance(model, AudoFormer):
        return encoder
    head = [weight for name, weight in model.state_dict().items() if not name.startswith("backbone.")]
    logits = _fixed_outputs(model, lambda rows: model.classify(rows)[1], (backbone.embedding_width,))
    return replace(encoder, head_digest=_digest(model.rows, head), logits=logits)


def frozen_fingerprint(backbone: Backbone, preprocessing: Preprocessing) -> Fingerprint:
    """The fingerprint of the frozen blocks alone, which models that differ only in later blocks share."""
    frozen = [weight for weight in backbone.parameters() if not weight.requires_grad]
    states = _fixed_outputs(backbone, backbone.frozen_state, preprocessing.input_shape)
    return Fingerprint(_digest(asdict(preprocessing), [*frozen, *backbone.buffers()]), states)


def outputs_agree(values: list[float], others: list[float]) -> bool:
    """Whether two fingerprints' outputs differ by no more than rounding."""
    return len(values) == len(others) and math.dist(values, others) <= _TOLERANCE * math.hypot(*values)


def depends_on_batch(backbone: nn.Module) -> bool:
    """Whether BatchNorm uses each batch's own statistics even in eval mode, having no running ones."""
    for part in backbone.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.running_mean is None:
            return True
        if isinstance(part, fx.GraphModule):  # a module that a run has stored as a trace
            calls = part.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default)
            if any(call.args[_RUNNING_MEAN] is None for call in calls):
                return True
    return False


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


def _fixed_outputs(
    module: nn.Module, part: Callable[[Tensor], Tensor], shape: tuple[int, ...]
) -> list[float]:
    """A few random projections of what a `part` of the module gives for fixed inputs of this `shape`."""
    device = next(module.parameters(), torch.empty(0)).device
    with torch.no_grad(), in_eval_mode(module), without_tf32():
        outputs = part(_random(_IMAGES, *shape).to(device)).flatten(1).float().cpu()
        projections = outputs @ _random(outputs.shape[1], _VALUES_AN_IMAGE)
    return projections.nan_to_num(0.0, 0.0, 0.0).flatten().tolist()  # JSON has no NaN
