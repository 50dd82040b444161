"""A module that the caller has in memory. It is copied, and never changed."""

import copy
import sys
from contextlib import suppress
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
from audoformer.models.libraries.lora import merged
from audoformer.models.module_backbone import agree, probe_images


def from_module(given: Any, image_size: int | None, channels: int | None) -> Classifier:
    """Its library's, if that library can build the same function again, and otherwise a plain module."""
    if isinstance(given, torch.jit.ScriptModule):
        raise InputError("a TorchScript module hides its layers. Give the module that it was made from.")
    if not isinstance(given, nn.Module):
        raise InputError(f"it is a {type(given).__name__}, not a path, a state dict or a torch module.")
    if hasattr(given, "predictor"):  # Ultralytics' `YOLO`, whose `train` starts a training run
        other_formats.refuse_objects([kind.__module__ for kind in type(given).__mro__])
    module = merged(copy_of(given)).eval()
    if _is_transformers(module):
        from audoformer.models.libraries import transformers_models

        transformers_models.require_one_class_an_image(module.config)
    # Whatever keeps the library from building it again leaves it a plain module.
    with suppress(InputError, TypeError, RuntimeError, AttributeError, AssertionError):
        classifier = _by_library(module)
        if classifier and not classifier.has_head:
            return classifier
        if classifier:
            images = probe_images(classifier.preprocessing.input_shape)
            if agree(first_output(classifier.module, images), first_output(module, images)):
                return classifier
    return _plain(module, image_size, channels)


def copy_of(given: nn.Module) -> Any:
    """In fp32 on the CPU, without the wrappers that only place or compile it."""
    module = bare(given)
    # `weight_norm` and pruning leave a computed weight on their layer, which `deepcopy` refuses.
    values = (value for part in module.modules() for value in vars(part).values())
    copies: dict[int, Any] = {id(v): v.detach().cpu() for v in values if isinstance(v, Tensor) and v.grad_fn}
    twin = copy.deepcopy(module, copies)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):  # whose copy keeps only the weights that its graph reads
            for table in ("_modules", "_parameters", "_buffers"):
                vars(copies[id(part)])[table] = copy.deepcopy(vars(part)[table], copies)
    return _unwrapped(twin).to("cpu", torch.float32)


def bare(module: nn.Module) -> nn.Module:
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)
    while isinstance(module, wrappers) or hasattr(module, "_orig_mod"):
        module = module.get_submodule("module" if isinstance(module, wrappers) else "_orig_mod")
    return module


def _unwrapped(module: nn.Module) -> nn.Module:
    vars(module).pop("_compiled_call_impl", None)  # what `Module.compile` leaves
    for name, child in list(module.named_children()):
        setattr(module, name, _unwrapped(bare(child)))
    return module


def _is_transformers(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def _by_library(module: nn.Module) -> Classifier | None:
    if _is_transformers(module):
        from audoformer.models.libraries import transformers_models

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
    names = names_in_order(getattr(getattr(module, "config", None), "id2label", None))
    return Classifier(
        module,
        Architecture(type(module).__name__, {}, "traced"),
        chosen.at_size(size) if isinstance(size, int) else chosen,
        names or (torchvision_models.class_names(1000) if how else []),
        guessed_pixels=True,
    )


def _likely_preprocessing(module: nn.Module, channels: int) -> Preprocessing | None:
    """That of the first library's model in it. It is a guess: the module may do part of it itself."""
    for part in module.modules():
        if isinstance(own := getattr(part, "preprocessing", None), Preprocessing):
            return own
        if _is_transformers(part):
            from audoformer.models.libraries import transformers_models

            return transformers_models.preprocessing_of(part, transformers_models.processor_of_module(part))
        if stated := getattr(part, "pretrained_cfg", None):
            size = getattr(getattr(part, "patch_embed", None), "img_size", None)
            return timm_models.preprocessing_of(stated, size, channels)
        if type(part).__module__.startswith("torchvision.models."):
            return torchvision_models.usual_preprocessing(part)
    return None
