"""A module that the caller has in memory. It is copied, and never changed."""

import copy
import sys
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, fx, nn

from audoformer.data.label_maps import names_in_order
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.libraries import other_formats, timm_models, torchvision_models
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.heads import first_output
from audoformer.models.libraries.lora import merge_adapters
from audoformer.models.libraries.original_form import save_state_dict_and_classes
from audoformer.models.libraries.training_settings import saved_class_names
from audoformer.models.module_backbone import agree, probe_images
from audoformer.models.network import AudoFormer
from audoformer.models.origin import Origin

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)
_IMAGENET_PREPROCESSING = Preprocessing(
    224, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD, resize_to=224
)


def load(given: Any, image_size: int | None, channels: int | None) -> Classifier:
    """A timm or `transformers` model if that library can build it again, and otherwise a plain module."""
    if isinstance(given, torch.jit.ScriptModule):
        raise InputError("a TorchScript module hides its layers. Give the module that it was made from.")
    if not isinstance(given, nn.Module):
        raise InputError(f"it is a {type(given).__name__}, not a path, a state dict or a torch module.")
    if hasattr(given, "predictor"):  # as Ultralytics' `YOLO` has, whose `eval` would start a training run
        other_formats.refuse_objects([base.__module__ for base in type(given).__mro__])
    module = merge_adapters(copy_of(given)).eval()
    if _is_transformers(module):
        from audoformer.models.libraries import transformers_models

        transformers_models.require_single_label(module.config)
    classifier = _rebuilt_by_library(module) or _as_plain_module(module, image_size, channels)

    attributes = dict(vars(given))
    attributes["hparams"] = attributes.get("_hparams")  # where Lightning keeps them
    attributes.pop("config", None)  # its names have been read as the library's
    classifier.saved_names = saved_class_names(attributes)
    return classifier


def save(model: AudoFormer, folder: Path) -> None:
    """Only the user has the class of a plain module, so the folder holds its state dict."""
    save_state_dict_and_classes(model, folder)


def copy_of(given: nn.Module) -> Any:
    """A copy in fp32 on the CPU, without the wrappers that only place or compile its parts."""
    module = unwrapped(given)
    # `weight_norm` and pruning leave a computed weight on their layer, which `deepcopy` refuses to copy.
    copies: dict[int, Any] = {}
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, Tensor) and value.grad_fn:
                copies[id(value)] = value.detach().cpu()
    copied = copy.deepcopy(module, copies)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):  # its own way of copying drops the weights that it never reads
            for table in ("_modules", "_parameters", "_buffers"):
                vars(copies[id(part)])[table] = copy.deepcopy(vars(part)[table], copies)
    _unwrap_children(copied)
    return copied.to("cpu", torch.float32)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any `DataParallel`, `torch.compile` and the like."""
    if isinstance(module, _WRAPPERS):
        return unwrapped(module.get_submodule("module"))
    if hasattr(module, "_orig_mod"):
        return unwrapped(module.get_submodule("_orig_mod"))
    return module


def _unwrap_children(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)  # what `Module.compile` leaves
    for name, child in list(module.named_children()):
        setattr(module, name, unwrapped(child))
        _unwrap_children(getattr(module, name))


def _is_transformers(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def _rebuilt_by_library(module: nn.Module) -> Classifier | None:
    """None if it has no library, or if the user changed it so that the library would build another model."""
    try:
        if _is_transformers(module):
            from audoformer.models.libraries import transformers_models

            classifier = transformers_models.load_module(module)
        elif hasattr(module, "pretrained_cfg") or isinstance(module, VisionTransformer):
            classifier = timm_models.load_module(module)
        else:
            return None
        if not classifier.has_head:
            return classifier
        images = probe_images(classifier.preprocessing.input_shape)
        is_same = agree(first_output(classifier.module, images), first_output(module, images))
    except (InputError, TypeError, RuntimeError, AttributeError, AssertionError):
        return None
    return classifier if is_same else None


def _as_plain_module(module: nn.Module, image_size: int | None, channels: int | None) -> Classifier:
    first_convolution = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if first_convolution and first_convolution.in_channels in (1, 3):
        channels = first_convolution.in_channels
    channels = channels or 3

    inner_preprocessing = _preprocessing_of_inner_model(module, channels)
    preprocessing = (inner_preprocessing or _IMAGENET_PREPROCESSING).with_channels(channels)
    size = image_size or getattr(module, "image_size", None)
    if isinstance(size, int):
        preprocessing = preprocessing.at_size(size)

    names = names_in_order(getattr(getattr(module, "config", None), "id2label", None))
    if not names and inner_preprocessing:
        names = torchvision_models.imagenet_names()  # they are used only if the head turns out to have 1,000
    architecture = Architecture(type(module).__name__, {}, "traced")
    return Classifier(
        module, architecture, preprocessing, Origin("traced"), names=names, guessed_preprocessing=True
    )


def _preprocessing_of_inner_model(module: nn.Module, channels: int) -> Preprocessing | None:
    """The preprocessing of the first library model in it. It is a guess: the module may do a part itself."""
    for part in module.modules():
        own = getattr(part, "preprocessing", None)
        if isinstance(own, Preprocessing):
            return own
        if _is_transformers(part):
            from audoformer.models.libraries import transformers_models

            return transformers_models.preprocessing_of(part, transformers_models.processor_of_module(part))
        timm_config = getattr(part, "pretrained_cfg", None)
        if timm_config:
            size = getattr(getattr(part, "patch_embed", None), "img_size", None)
            return timm_models.preprocessing_of(timm_config, size, channels)
        if type(part).__module__.startswith("torchvision.models."):
            return torchvision_models.usual_preprocessing(part)
    return None
