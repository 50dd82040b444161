"""Fold PEFT adapters, such as LoRA, into the weights that they adapt."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from audoformer.errors import InputError, some_of
from audoformer.models.libraries.checkpoints import read_state_dict
from audoformer.models.libraries.model_files import ModelFiles

_PREFIX = "base_model.model."


def merge_adapters(module: Any) -> nn.Module:
    """The plain model that computes what `module` does with its active adapters. It changes `module`."""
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
        elif isinstance(child, ModulesToSaveWrapper) and _is_active(child):
            child = child.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        elif isinstance(child, ModulesToSaveWrapper):
            child = child.original_module
        setattr(module, name, merge_adapters(child))
    for mark in ("peft_config", "_hf_peft_config_loaded"):  # or `transformers` would save an adapter
        vars(module).pop(mark, None)
    return module


def adapter_weights(adapter: ModelFiles) -> dict[str, Tensor]:
    file = adapter.find("adapter_model.safetensors", "adapter_model.bin")
    if file is None:
        raise InputError("it has an adapter_config.json, and no adapter_model.safetensors.")
    return {key.removeprefix(_PREFIX): weight for key, weight in read_state_dict(file).items()}


def with_adapter(module: Any, settings: dict[str, Any], saved: Mapping[str, Tensor]) -> nn.Module:
    """The `transformers` model with every weight of the adapter merged into it."""
    import peft

    keys = _present_names(module, saved)
    if any(key != name for key, name in keys.items()):
        settings = settings | _renamed_targets(module, settings, keys)
    weights = {_PREFIX + keys[key]: weight for key, weight in saved.items()}
    config = peft.PeftConfig.from_peft_type(**settings | {"inference_mode": True})
    if config.is_prompt_learning:
        raise InputError(f"its adapter, of type {settings['peft_type']}, cannot be merged into the weights.")
    with warnings.catch_warnings(action="ignore"):  # PEFT only warns of a misfit, which is refused below
        tuned = peft.PeftModel(module, config)
        peft.set_peft_model_state_dict(tuned, dict(weights))
        loaded = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
    misfits = loaded.keys() ^ weights.keys()
    misfits |= {
        key for key in loaded.keys() & weights.keys() if not torch.equal(loaded[key], weights[key].float())
    }
    if misfits:
        names = sorted(key.removeprefix(_PREFIX) for key in misfits)
        raise InputError(
            f"its adapter does not fit its base model, at {some_of(names, 3)}. Merge it with "
            "`merge_and_unload`, in the release of `transformers` that trained it."
        )
    return merge_adapters(tuned)


def _present_names(module: Any, keys: Iterable[str]) -> dict[str, str]:
    """Map each of an adapter's keys to its present name.

    `transformers` has renamed layers, such as `query` to `q_proj`, and PEFT does not follow that.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [step for step in get_model_conversion_mapping(module) if isinstance(step, WeightRenaming)]
    return {key: key if _layer_of(module, key) else rename_source_key(key, renamings, [])[0] for key in keys}


def _renamed_targets(module: Any, settings: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Replacements for the adapter's settings that choose layers by their former names."""
    from peft.utils.other import get_pattern_key

    base_weights = module.state_dict()
    former_names = {}
    for key, name in keys.items():
        layer = _layer_of(module, name)
        if layer and name not in base_weights:
            former_names[layer] = key.removesuffix(name.removeprefix(layer))

    # The layers are now listed in full, so no other setting needs to choose among them.
    chosen: dict[str, Any] = {"target_modules": list(former_names)}
    for setting in settings.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"}:
        chosen[setting] = None
    for setting in settings.keys() & {"rank_pattern", "alpha_pattern"}:
        values = settings[setting] or {}
        patterns = {layer: get_pattern_key(values, old) for layer, old in former_names.items()}
        chosen[setting] = {layer: values[pattern] for layer, pattern in patterns.items() if pattern in values}
    return chosen


def _layer_of(module: nn.Module, key: str) -> str | None:
    """The name of the module's innermost layer that the key lies under, if there is one."""
    leaves = (name for name, layer in module.named_modules() if not list(layer.children()))
    return next((name for name in leaves if key.startswith(f"{name}.")), None)


def _is_active(wrapper: Any) -> bool:
    return not wrapper.disable_adapters and any(
        name in wrapper.modules_to_save for name in wrapper.active_adapters
    )
