"""Fold PEFT adapters, such as LoRA, into the weights that they adapt."""

import sys
from typing import Any

import torch
from torch import nn

from audoformer.encoders.checkpoints import read_checkpoint
from audoformer.encoders.model_files import ModelFiles
from audoformer.errors import InputError


def merged(module: Any) -> nn.Module:
    """The plain model with the same function. It changes `module`."""
    if "peft" not in sys.modules:
        return module
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    while isinstance(module, PeftModel):
        module = module.get_base_model()
    for name, child in list(module.named_children()):
        if isinstance(child, BaseTunerLayer):
            if not (child.disable_adapters or child.merged):
                child.merge()
            child = child.get_base_layer()
        elif isinstance(child, ModulesToSaveWrapper):
            child = (
                child.unload_and_optionally_merge_module(True, False, None)
                if _is_active(child)
                else child.original_module
            )
        setattr(module, name, merged(child))
    for mark in ("peft_config", "_hf_peft_config_loaded"):  # or `transformers` would save an adapter
        vars(module).pop(mark, None)
    return module


def merged_from_folder(kind: Any, config: Any, base: ModelFiles, adapter: ModelFiles) -> tuple[Any, set[str]]:
    """The model, and the keys that neither the base nor the adapter had weights for."""
    import peft

    file = adapter.find("adapter_model.safetensors") or adapter.find("adapter_model.bin")
    if file is None:
        raise InputError("it has an adapter_config.json, and no adapter_model.safetensors.")
    saved = {key.removeprefix("base_model.model."): w for key, w in read_checkpoint(file).weights.items()}
    # An adapter is usually trained with a head of its own, for other classes than the base's.
    heads = [weight for key, weight in saved.items() if "classifier" in key and "lora_" not in key]
    if heads and len(heads[-1]) != config.num_labels:
        config.num_labels = len(heads[-1])
    options = {"config": config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    module, report = kind.from_pretrained(base.name, output_loading_info=True, **options)
    if base is not adapter:  # or the library has applied it already
        module = peft.PeftModel.from_pretrained(module, adapter.name)
    lacking = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}
    return merged(module), lacking - saved.keys()


def _is_active(wrapper: Any) -> bool:
    return not wrapper.disable_adapters and any(
        name in wrapper.modules_to_save for name in wrapper.active_adapters
    )
