"""A backbone as a run stores it: a description in JSON, and weights."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from audoformer.models.architecture import Architecture
from audoformer.models.backbone import Backbone
from audoformer.models.libraries import timm_models, torchvision_models, tracing
from audoformer.models.libraries.state_dicts import fill
from audoformer.models.module_backbone import ModuleBackbone, probe_images
from audoformer.models.readout import embeddings, put_slots
from audoformer.models.vit_backbone import ViTBackbone


class _Embeddings(nn.Module):
    """Gives a trace one tensor for its output, whatever the module returns."""

    def __init__(self, backbone: ModuleBackbone) -> None:
        super().__init__()
        self.module, self.heads = backbone.module, backbone.heads

    def forward(self, images: Tensor) -> Tensor:
        return embeddings(self.module, self.heads, images, images.shape[0])


def record(backbone: Backbone) -> None:
    """Trace a module that no library can build, while it is on the CPU and before any work is spent on it."""
    architecture = backbone.architecture
    if architecture.library == "traced" and "steps" not in architecture.arguments:
        assert isinstance(backbone, ModuleBackbone)
        blocks = backbone.blocks.parameters
        described, backbone.traced_tensors = tracing.trace(
            _Embeddings(backbone), probe_images(backbone.input_shape), "module."
        )
        architecture.arguments.update(described, blocks=blocks)


def description(backbone: Backbone) -> dict[str, Any]:
    record(backbone)
    described = asdict(backbone.architecture)
    if isinstance(backbone, ViTBackbone):
        return described | {
            "pooling": backbone.pooling,
            "attention_decay": backbone.decay,
            "antialias": backbone.antialias,
            "grid": backbone.grid,
        }
    assert isinstance(backbone, ModuleBackbone)
    shape = {"heads": backbone.heads, "input_shape": backbone.input_shape, "width": backbone.embedding_width}
    return described | shape


def backbone_weights(backbone: Backbone) -> dict[str, Tensor]:
    unused = _prefixed("unused", backbone.unused_weights)
    if not isinstance(backbone, ModuleBackbone):
        return backbone.state_dict() | unused
    if backbone.architecture.library in ("transformers", "vision-language"):
        from audoformer.models.libraries import transformers_models

        module = getattr(backbone.module, "tower", backbone.module)
        return _prefixed("module", transformers_models.weights_as_in_files(module)) | unused
    return backbone.state_dict() | _prefixed("module", backbone.traced_tensors) | unused


def rebuilt(described: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Backbone:
    architecture = Architecture(described["name"], described["arguments"], described["library"])
    inner: dict[str, Tensor] = {}
    unused: dict[str, Tensor] = {}
    for key, value in weights.items():
        part, _, name = key.partition(".")
        (unused if part == "unused" else inner)[name] = value
    backbone = (_vit if "pooling" in described else _module)(architecture, described, inner)
    backbone.unused_weights = {key: value.clone() for key, value in unused.items()}
    return backbone


def _vit(architecture: Architecture, described: Mapping[str, Any], weights: dict[str, Tensor]) -> Backbone:
    vit = fill(timm_models.build(architecture, 0), weights)
    backbone = ViTBackbone(vit, architecture, described["attention_decay"], described["pooling"])
    backbone.antialias, backbone.grid = described["antialias"], described.get("grid", backbone.grid)
    return backbone


def _module(architecture: Architecture, described: Mapping[str, Any], weights: dict[str, Tensor]) -> Backbone:
    heads = described["heads"]
    outputs = heads[0].get("outputs", 2) if heads else 0
    if architecture.library == "traced":
        module = tracing.rebuild(architecture.arguments, {k: v.clone() for k, v in weights.items()})
    elif architecture.library == "transformers":
        from audoformer.models.libraries import transformers_models

        names = list(map(str, range(outputs)))
        module = transformers_models.build(architecture, {k: v.clone() for k, v in weights.items()}, names)
        put_slots(module, heads)
    elif architecture.library == "vision-language":
        from audoformer.models.libraries import vision_language

        module = vision_language.build(architecture, {k: v.clone() for k, v in weights.items()}, outputs)
        put_slots(module, heads)
    else:
        library = timm_models if architecture.library == "timm" else torchvision_models
        module = library.build(architecture, outputs)
        put_slots(module, heads)
        fill(module, weights)
    return ModuleBackbone(module, architecture, heads, tuple(described["input_shape"]), described["width"])


def _prefixed(part: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}.{key}": value for key, value in weights.items()}
