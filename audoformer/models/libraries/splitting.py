"""Take a classifier apart into a backbone and a linear head. A ViT goes on the tuned path."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.data.classes import require_class_count
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.backbone import Backbone
from audoformer.models.libraries import timm_models, vit_conversion
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.heads import first_output, take_head
from audoformer.models.libraries.state_dicts import HEADLESS, fill, layer_versions
from audoformer.models.module_backbone import ModuleBackbone, agree, probe_images
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone


class _Split(NamedTuple):
    backbone: Backbone
    weight: Tensor
    bias: Tensor
    warnings: list[str]


def as_model(classifier: Classifier, attention_decay: float, image_size: int | None) -> AudoFormer:
    """The same function, as our network."""
    if not classifier.has_head:
        two_towers = "text_config" in classifier.architecture.arguments
        raise InputError(
            HEADLESS + " For zero-shot CLIP or SigLIP, give its folder and --classes." * two_towers
        )
    how = classifier.preprocessing_at(image_size)
    own_keys = list(classifier.module.state_dict())
    split = _as_vit(classifier, attention_decay, how.image_size) or _as_module(classifier)
    backbone, weight, bias, warnings = split
    backbone.resize(how.image_size)
    require_class_count(len(bias))
    names = classifier.names_for(len(bias)) or [str(row) for row in range(len(bias))]
    origin = {"library": classifier.architecture.library, **classifier.origin, "one_logit": len(bias) == 1}
    if isinstance(backbone, ViTBackbone) and origin["library"] == "transformers":
        origin["config"] = classifier.architecture.arguments
    if matched := classifier.matched:
        backbone.unused_weights = {key: value.to("cpu", copy=True) for key, value in matched.unused.items()}
        if matched.keys != {key: key for key in own_keys}:
            origin["keys"] = matched.keys
        origin["outputs"] = len(bias)
    if versions := layer_versions(classifier.module):
        origin["versions"] = versions
    if origin["one_logit"]:  # its sigmoid is the softmax of 0 and it
        weight, bias = F.pad(weight, (0, 0, 1, 0)), F.pad(bias, (1, 0))
        if len(names) == 1:
            names = ["0", "1"] if names[0] in ("0", "LABEL_0") else [f"not {names[0]}", names[0]]
    if len(names) != len(bias):
        raise InputError(f"its head has {len(bias)} outputs and {len(names)} class names.")
    counts = Counter(set(names) if classifier.merges_names else names)
    rows = [name if counts[name] == 1 else f"{name} ({row})" for row, name in enumerate(names)]
    with torch.random.fork_rng(devices=[]):
        model = AudoFormer(backbone, how, rows, neck=False)
    model.classifier.load_state_dict({"weight": weight, "bias": bias})
    model.origin, model.warnings = origin, classifier.warnings + warnings
    return model.eval()


def as_backbone(classifier: Classifier, attention_decay: float, vit_size: int) -> Backbone:
    """Without its head, if it has one. A ViT gives its own pooled token, and is resized to `vit_size`."""
    if vit := _vit_parts(classifier):
        return vit.backbone(attention_decay, "timm", vit_size)
    library, shape = classifier.architecture.library, classifier.preprocessing.input_shape
    if library != "traced" and (classifier.has_head or library != "timm"):
        return _as_module(classifier).backbone
    if library == "traced":
        with suppress(InputError):  # without a head, its outputs are the embeddings
            return _as_module(classifier).backbone
    width = first_output(classifier.module, probe_images(shape)).shape[1]
    return ModuleBackbone(classifier.module, classifier.architecture, [], shape, width)


class _ViTParts(NamedTuple):
    architecture: Architecture
    weights: Mapping[str, Tensor]
    heads: list[tuple[Tensor, Tensor]]
    pooling: str
    antialias: bool

    def backbone(self, attention_decay: float, pooling: str, image_size: int) -> ViTBackbone:
        vit = fill(timm_models.build(self.architecture, 0), self.weights)
        backbone = ViTBackbone(vit, self.architecture, attention_decay, pooling)
        backbone.antialias = self.antialias
        backbone.resize(image_size)
        return backbone.eval()


def _vit_parts(classifier: Classifier) -> _ViTParts | None:
    architecture, state = classifier.architecture, classifier.module.state_dict()

    def heads(*names: str) -> list[tuple[Tensor, Tensor]]:
        return [(state[f"{name}.weight"], state[f"{name}.bias"]) for name in names if f"{name}.bias" in state]

    if not classifier.preprocessing.is_square:
        return None
    if architecture.library == "timm" and timm_models.has_square_grid(classifier.module):
        found = heads("head", "head_dist")
        trunk = {key: value for key, value in state.items() if not key.startswith(("head.", "head_dist."))}
        return _ViTParts(architecture, trunk, found, "class+distillation" if len(found) > 1 else "timm", True)
    config = architecture.arguments
    if architecture.library == "transformers" and vit_conversion.is_convertible(config):
        found = heads("classifier", *vit_conversion.WITH_TEACHER)
        dino = config["model_type"].startswith("dinov2")
        return _ViTParts(
            vit_conversion.architecture_of(config),
            vit_conversion.to_timm_weights(state),
            found,
            "class+patches" if dino else "class+distillation" if len(found) > 1 else "class",
            vit_conversion.antialiases_positions(config),
        )
    return None


@torch.no_grad()
def _as_vit(classifier: Classifier, attention_decay: float, image_size: int) -> _Split | None:
    """None for another kind of model, and for a ViT whose logits the tuned path does not reproduce."""
    if not (vit := _vit_parts(classifier)) or not vit.heads:
        return None
    weights, biases = zip(*vit.heads, strict=True)
    weight, bias = torch.cat(weights, dim=1) / len(weights), torch.stack(biases).mean(dim=0)
    own_size = classifier.preprocessing.image_size
    if classifier.architecture.library == "transformers" and vit.pooling != "class+patches":
        own_size = classifier.architecture.arguments["image_size"]  # the only one that the library takes
    images = probe_images(classifier.preprocessing.at_size(own_size).input_shape, 1)
    try:
        backbone = vit.backbone(attention_decay, vit.pooling, own_size)
        logits = F.linear(backbone.embed(images), weight, bias)
    except (InputError, RuntimeError, AssertionError):  # as where the patches do not fill the picture
        return None
    if not agree(logits, first_output(classifier.module, images)):
        return None
    if image_size != own_size:  # from the weights' own positions, so that they are resampled once
        backbone = vit.backbone(attention_decay, vit.pooling, image_size)
    return _Split(backbone, weight, bias, [])


def _as_module(classifier: Classifier) -> _Split:
    shape = classifier.preprocessing.input_shape
    head = take_head(classifier.module, probe_images(shape))
    backbone = ModuleBackbone(
        classifier.module, classifier.architecture, head.layers, shape, head.weight.shape[1]
    )
    return _Split(backbone, head.weight, head.bias, head.warnings)
