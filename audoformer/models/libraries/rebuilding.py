"""Store a backbone as a JSON description and weights, and build it again from them, offline."""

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
    """What is traced: the backbone's module, returning only the embeddings."""

    def __init__(self, backbone: ModuleBackbone) -> None:
        super().__init__()
        self.module = backbone.module
        self.heads = backbone.heads

    def forward(self, images: Tensor) -> Tensor:
        return embeddings(self.module, self.heads, images, images.shape[0])


def record(backbone: Backbone) -> None:
    """Trace a module that no library can build, unless that has been done.

    Call it early: the module must be on the CPU, and one that cannot be traced is refused here.
    """
    architecture = backbone.architecture
    if architecture.library != "traced" or "steps" in architecture.arguments:
        return
    assert isinstance(backbone, ModuleBackbone)
    blocks = backbone.blocks.parameters
    images = probe_images(backbone.input_shape)
    trace, backbone.traced_tensors = tracing.trace(_Embeddings(backbone), images, prefix="module.")
    architecture.arguments.update(trace, blocks=blocks)


def description(backbone: Backbone) -> dict[str, Any]:
    """All that `rebuilt` needs besides the weights."""
    record(backbone)
    if isinstance(backbone, ViTBackbone):
        return asdict(backbone.architecture) | {
            "pooling": backbone.pooling,
            "attention_decay": backbone.decay,
            "antialias": backbone.antialias,
            "grid": backbone.grid,
        }
    assert isinstance(backbone, ModuleBackbone)
    return asdict(backbone.architecture) | {
        "heads": backbone.heads,
        "input_shape": backbone.input_shape,
        "width": backbone.embedding_width,
    }


def backbone_weights(backbone: Backbone) -> dict[str, Tensor]:
    """The tensors to store. Each key starts with `vit.`, `module.` or `unused.`."""
    unused = _prefixed("unused", backbone.unused_weights)
    if not isinstance(backbone, ModuleBackbone):
        return backbone.state_dict() | unused
    if backbone.architecture.library in ("transformers", "vision-language"):
        from audoformer.models.libraries import transformers_models  # importing it takes seconds

        module = getattr(backbone.module, "tower", backbone.module)
        return _prefixed("module", transformers_models.weights_as_in_files(module)) | unused
    return backbone.state_dict() | _prefixed("module", backbone.traced_tensors) | unused


def rebuilt(described: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Backbone:
    """The backbone of a `description` and its `backbone_weights`, of which it takes a copy."""
    architecture = Architecture(described["name"], described["arguments"], described["library"])
    state, unused = {}, {}
    for key, weight in weights.items():
        prefix, _, name = key.partition(".")
        if prefix == "unused":
            unused[name] = weight.clone()
        else:
            state[name] = weight
    if "pooling" in described:
        backbone = _vit_backbone(architecture, described, state)
    else:
        backbone = _module_backbone(architecture, described, state)
    backbone.unused_weights = unused
    return backbone


def _vit_backbone(
    architecture: Architecture, described: Mapping[str, Any], state: dict[str, Tensor]
) -> Backbone:
    vit = fill(timm_models.build(architecture, 0), state)
    backbone = ViTBackbone(vit, architecture, described["attention_decay"], described["pooling"])
    backbone.antialias = described["antialias"]
    backbone.grid = described.get("grid", backbone.grid)
    return backbone


def _module_backbone(
    architecture: Architecture, described: Mapping[str, Any], state: dict[str, Tensor]
) -> Backbone:
    heads = described["heads"]
    # A head that a slot replaces has no stored size, and any will do.
    outputs = heads[0].get("outputs", 2) if heads else 0
    if architecture.library == "traced":
        module = tracing.rebuild(architecture.arguments, _copied(state))
    elif architecture.library == "transformers":
        from audoformer.models.libraries import transformers_models

        module = transformers_models.build(architecture, _copied(state), [str(row) for row in range(outputs)])
        put_slots(module, heads)
    elif architecture.library == "vision-language":
        from audoformer.models.libraries import vision_language

        module = vision_language.build(architecture, _copied(state), outputs)
        put_slots(module, heads)
    else:
        library = timm_models if architecture.library == "timm" else torchvision_models
        module = library.build(architecture, outputs)
        put_slots(module, heads)
        fill(module, state)
    return ModuleBackbone(module, architecture, heads, tuple(described["input_shape"]), described["width"])


def _copied(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: weight.clone() for key, weight in state.items()}


def _prefixed(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{key}": weight for key, weight in weights.items()}
