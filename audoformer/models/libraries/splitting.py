"""Split a library's classifier into a backbone and a linear head. `joining` puts them together again.

A plain ViT becomes a `ViTBackbone`, which is faster and can give its attention. Any other model becomes a
`ModuleBackbone`, which runs the module's own forward pass.
"""

from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.data.classes import require_class_count
from audoformer.errors import InputError
from audoformer.models.backbone import Backbone
from audoformer.models.libraries import timm_models, vit_conversion
from audoformer.models.libraries.class_names import row_names
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.heads import first_output, take_head
from audoformer.models.libraries.state_dicts import HEADLESS, fill, layer_versions
from audoformer.models.module_backbone import ModuleBackbone, agree, probe_images
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone


def as_model(
    classifier: Classifier, attention_decay: float, image_size: int | None, user_names_rows: bool
) -> AudoFormer:
    """Our network with the classifier's logits. `user_names_rows` says whether --classes was given."""
    if not classifier.has_head:
        if "text_config" in classifier.architecture.arguments:
            raise InputError(f"{HEADLESS} For zero-shot CLIP or SigLIP, give its folder and --classes.")
        raise InputError(HEADLESS)
    preprocessing = classifier.preprocessing_at(image_size)
    split = _split_vit(classifier, attention_decay, preprocessing.image_size) or _split_module(classifier)
    backbone, weight, bias = split
    backbone.resize(preprocessing.image_size)
    backbone.unused_weights = classifier.unused_weights
    outputs = len(bias)
    require_class_count(outputs)
    rows = row_names(classifier, outputs, user_names_rows)

    origin = classifier.origin
    origin.outputs = min(outputs, len(rows))
    origin.spare_rows = outputs - origin.outputs
    origin.one_logit = outputs == 1
    origin.versions = layer_versions(classifier.module)
    if isinstance(backbone, ViTBackbone) and origin.library == "transformers":
        origin.config = classifier.architecture.arguments
    if origin.one_logit:  # sigmoid(z) is the second value of softmax(0, z)
        weight = F.pad(weight, (0, 0, 1, 0))
        bias = F.pad(bias, (1, 0))
    if origin.spare_rows:
        classifier.warnings.append(
            f"The head has {outputs:,} rows, and {len(rows):,} classes were saved with it. "
            "They are taken for its first rows, and the other rows are not used."
        )

    with torch.random.fork_rng(devices=[]):
        model = AudoFormer(backbone, preprocessing, rows, neck=False)
    model.classifier.load_state_dict({"weight": weight[: len(rows)], "bias": bias[: len(rows)]})
    model.origin = origin
    model.prompts = classifier.prompts
    model.warnings = classifier.warnings
    return model.eval()


def as_backbone(classifier: Classifier, attention_decay: float, vit_size: int) -> Backbone:
    """The classifier without its head, if it has one. A ViT is resized to `vit_size`."""
    if _is_plain_vit(classifier):
        return _vit_backbone(classifier, attention_decay, "timm", vit_size)
    library = classifier.architecture.library
    if library == "traced":
        with suppress(InputError):  # it has no head
            return _split_module(classifier)[0]
    elif classifier.has_head or library != "timm":  # `transformers` adds a random head, and timm adds none
        return _split_module(classifier)[0]
    shape = classifier.preprocessing.input_shape
    width = first_output(classifier.module, probe_images(shape)).shape[1]
    return ModuleBackbone(classifier.module, classifier.architecture, [], shape, width)


def _split_module(classifier: Classifier) -> tuple[Backbone, Tensor, Tensor]:
    """The backbone, and the head's weight and bias."""
    shape = classifier.preprocessing.input_shape
    head = take_head(classifier.module, probe_images(shape))
    classifier.warnings += head.warnings
    width = head.weight.shape[1]
    backbone = ModuleBackbone(classifier.module, classifier.architecture, head.layers, shape, width)
    return backbone, head.weight, head.bias


@torch.no_grad()
def _split_vit(
    classifier: Classifier, attention_decay: float, image_size: int
) -> tuple[Backbone, Tensor, Tensor] | None:
    """As `_split_module`. None unless it is a plain ViT whose logits a `ViTBackbone` reproduces."""
    if not _is_plain_vit(classifier):
        return None
    state = classifier.module.state_dict()
    is_timm = classifier.architecture.library == "timm"
    head_names = vit_conversion.TIMM_HEADS if is_timm else ("classifier", *vit_conversion.DISTILLED_HEADS)
    heads = [name for name in head_names if f"{name}.bias" in state]
    if not heads:
        return None
    # A distilled model averages two heads, each on a token of its own.
    weight = torch.cat([state[f"{name}.weight"] for name in heads], dim=1) / len(heads)
    bias = torch.stack([state[f"{name}.bias"] for name in heads]).mean(dim=0)

    own_size = classifier.preprocessing.image_size
    if len(heads) > 1:
        pooling = "class+distillation"
    elif is_timm:
        pooling = "timm"
    elif vit_conversion.is_dinov2(classifier.architecture.arguments):
        pooling = "class+patches"
    else:
        pooling = "class"
    if not is_timm and pooling != "class+patches":
        own_size = classifier.architecture.arguments["image_size"]  # `transformers` takes no other size

    images = probe_images(classifier.preprocessing.at_size(own_size).input_shape, 1)
    try:
        backbone = _vit_backbone(classifier, attention_decay, pooling, own_size)
        logits = F.linear(backbone.embed(images), weight, bias)
    except (InputError, RuntimeError, AssertionError):  # for example, its patches do not fill the picture
        return None
    if not agree(logits, first_output(classifier.module, images)):
        return None
    if image_size != own_size:  # built again, so that the position embeddings are resampled only once
        backbone = _vit_backbone(classifier, attention_decay, pooling, image_size)
    return backbone, weight, bias


def _is_plain_vit(classifier: Classifier) -> bool:
    architecture = classifier.architecture
    if not classifier.preprocessing.is_square:
        return False
    if architecture.library == "timm":
        return timm_models.is_square_vit(classifier.module)
    return architecture.library == "transformers" and vit_conversion.is_convertible(architecture.arguments)


def _vit_backbone(
    classifier: Classifier, attention_decay: float, pooling: str, image_size: int
) -> ViTBackbone:
    architecture = classifier.architecture
    state = classifier.module.state_dict()
    if architecture.library == "timm":
        weights = {key: state[key] for key in state if key.partition(".")[0] not in vit_conversion.TIMM_HEADS}
        antialias = True
    else:
        weights = vit_conversion.to_timm_weights(state)
        antialias = vit_conversion.antialiases_positions(architecture.arguments)
        architecture = vit_conversion.architecture_of(architecture.arguments)
    vit = fill(timm_models.build(architecture, 0), weights)
    backbone = ViTBackbone(vit, architecture, attention_decay, pooling)
    backbone.antialias = antialias
    backbone.resize(image_size)
    return backbone.eval()
