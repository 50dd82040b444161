"""A backbone as a run stores it: a description in JSON, and weights."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from audoformer.encoders import timm_models, torchvision_models, tracing
from audoformer.encoders.heads import put_slots
from audoformer.encoders.state_dicts import fill
from audoformer.model.architecture import Architecture
from audoformer.model.backbone import Backbone
from audoformer.model.module_backbone import ModuleBackbone, probe_images, scores_of
from audoformer.model.vit_backbone import ViTBackbone


class _Embeddings(nn.Module):
    """Gives a trace one tensor for its output, whatever the module returns."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        return scores_of(self.module(images), images.shape[0])


def record(backbone: Backbone) -> None:
    """Trace a module that no library can build, while it is on the CPU and before any work is spent on it."""
    architecture = backbone.architecture
    if architecture.library == "traced" and "steps" not in architecture.arguments:
        assert isinstance(backbone, ModuleBackbone)
        blocks = backbone.blocks.parameters
        described, backbone.traced_tensors = tracing.trace(
            _Embeddings(backbone.module), probe_images(backbone.input_shape), "module."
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
        }
    assert isinstance(backbone, ModuleBackbone)
    shape = {"heads": backbone.heads, "input_shape": backbone.input_shape, "width": backbone.embedding_width}
    return described | shape


def backbone_weights(backbone: Backbone) -> dict[str, Tensor]:
    if not isinstance(backbone, ModuleBackbone):
        return dict(backbone.state_dict())
    if backbone.architecture.library == "transformers":
        from audoformer.encoders import transformers_models

        return _prefixed(transformers_models.weights_as_in_files(backbone.module))
    return dict(backbone.state_dict()) | _prefixed(backbone.traced_tensors)


def rebuilt(described: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Backbone:
    architecture = Architecture(described["name"], described["arguments"], described["library"])
    inner = {key.partition(".")[2]: value for key, value in weights.items()}
    if "pooling" in described:
        vit = fill(timm_models.build(architecture, 0), inner)
        backbone = ViTBackbone(vit, architecture, described["attention_decay"], described["pooling"])
        backbone.antialias = described["antialias"]
        return backbone
    heads = described["heads"]
    if architecture.library == "traced":
        module = tracing.rebuild(architecture.arguments, {key: value.clone() for key, value in inner.items()})
    elif architecture.library == "transformers":
        from audoformer.encoders import transformers_models

        module = transformers_models.build(architecture, {k: v.clone() for k, v in inner.items()}, ["0", "1"])
        put_slots(module, heads)
    else:
        library = timm_models if architecture.library == "timm" else torchvision_models
        module = library.build(architecture, 2 if heads else 0)
        put_slots(module, heads)
        fill(module, inner)
    return ModuleBackbone(module, architecture, heads, tuple(described["input_shape"]), described["width"])


def _prefixed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"module.{key}": value for key, value in weights.items()}
