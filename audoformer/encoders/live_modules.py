"""A module that the caller has in memory. It is copied, and never changed."""

import copy
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models import ResNet18_Weights

from audoformer.data.label_maps import names_in_order
from audoformer.data.preprocessing import Preprocessing
from audoformer.encoders import timm_models, torchvision_models
from audoformer.encoders.classifier import Classifier
from audoformer.encoders.heads import logits_of
from audoformer.encoders.lora import merged
from audoformer.errors import InputError
from audoformer.model.architecture import Architecture
from audoformer.model.module_backbone import agree, probe_images


def from_module(given: Any, image_size: int | None, channels: int | None) -> Classifier:
    """Its library's, if that library can build the same function again, and otherwise a plain module."""
    if isinstance(given, torch.jit.ScriptModule):
        raise InputError("a TorchScript module hides its layers. Give the module that it was made from.")
    if not isinstance(given, nn.Module):
        raise InputError(f"it is a {type(given).__name__}, not a path, a state dict or a torch module.")
    module = merged(_unwrapped(copy.deepcopy(_bare(given))).to("cpu", torch.float32)).eval()
    if _is_transformers(module):
        from audoformer.encoders import transformers_models

        transformers_models.require_one_class_an_image(module.config)
    # Whatever keeps the library from building it again leaves it a plain module.
    with suppress(InputError, TypeError, RuntimeError, AttributeError, AssertionError):
        classifier = _by_library(module)
        if classifier and not classifier.has_head:
            return classifier
        if classifier:
            images = probe_images(classifier.preprocessing.input_shape)
            if agree(logits_of(classifier.module, images), logits_of(module, images)):
                return classifier
    return _plain(module, image_size, channels)


def _bare(module: nn.Module) -> nn.Module:
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)
    while isinstance(module, wrappers) or hasattr(module, "_orig_mod"):
        module = module.get_submodule("module" if isinstance(module, wrappers) else "_orig_mod")
    return module


def _unwrapped(module: nn.Module) -> nn.Module:
    vars(module).pop("_compiled_call_impl", None)  # what `Module.compile` leaves
    for name, child in list(module.named_children()):
        setattr(module, name, _unwrapped(_bare(child)))
    return module


def _is_transformers(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def _by_library(module: nn.Module) -> Classifier | None:
    if _is_transformers(module):
        from audoformer.encoders import transformers_models

        return transformers_models.from_module(module)
    if hasattr(module, "pretrained_cfg") or isinstance(module, VisionTransformer):
        return timm_models.from_module(module)
    return None


def _plain(module: nn.Module, image_size: int | None, channels: int | None) -> Classifier:
    first = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    channels = first.in_channels if first and first.in_channels in (1, 3) else channels or 3
    size = image_size or getattr(module, "image_size", None)
    how = _likely_preprocessing(module, channels)
    usual = Preprocessing(224, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD, 224)
    chosen = (how or usual).with_channels(channels)
    classifier = Classifier(
        module,
        Architecture(type(module).__name__, {}, "traced"),
        chosen.at_size(size) if isinstance(size, int) else chosen,
        guessed_pixels=True,
    )
    outputs = logits_of(module, probe_images(classifier.preprocessing.input_shape)).shape[1]
    names = names_in_order(getattr(getattr(module, "config", None), "id2label", None))
    names = names if len(names) == outputs else []
    return replace(classifier, names=names or (torchvision_models.class_names(outputs) if how else []))


def _likely_preprocessing(module: nn.Module, channels: int) -> Preprocessing | None:
    """That of the first library's model in it. It is a guess: the module may do part of it itself."""
    for part in module.modules():
        if _is_transformers(part):
            from audoformer.encoders import transformers_models

            return transformers_models.preprocessing_of(part, transformers_models.processor_of_module(part))
        if stated := getattr(part, "pretrained_cfg", None):
            size = getattr(getattr(part, "patch_embed", None), "img_size", None)
            return timm_models.preprocessing_of(stated, size and size[0], channels)
        if type(part).__module__.startswith("torchvision.models."):
            return torchvision_models.preprocessing_of(ResNet18_Weights.DEFAULT.transforms())
    return None
