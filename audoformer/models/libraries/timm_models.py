"""timm's classifiers: loaded from its files, its registry or a live module, and saved as its files."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from timm.layers import LayerNorm
from timm.models._hub import save_for_hf
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.libraries import state_dicts
from audoformer.models.libraries.checkpoints import read_state_dict
from audoformer.models.libraries.class_names import MERGES_NAMES, merging_mark, names_fit
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.joining import joined_weights, output_names
from audoformer.models.libraries.model_files import ModelFiles
from audoformer.models.libraries.training_settings import TrainingSettings
from audoformer.models.libraries.vit_conversion import mlp_ratio
from audoformer.models.network import AudoFormer
from audoformer.models.origin import Origin

# Arguments of `create_model` that read files or change what it returns. A config file must not set them.
_FORBIDDEN_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir", "features_only", "scriptable")
# Parts of the names of the arguments that matter only in training, or that the weights decide.
_IRRELEVANT_ARGUMENTS = ("num_classes", "drop_", "_drop", "weight_init")
_RESIZE_KEYS = ("crop_pct", "crop_mode", "interpolation")


def load(
    source: ModelFiles | str,
    weights: Mapping[str, Tensor] | None,
    settings: TrainingSettings,
    image_size: int | None,
) -> Classifier:
    """Load a folder or a name in the registry, with a checkpoint's `weights` or else with its own."""
    if isinstance(source, ModelFiles):
        return _from_files(source, weights, settings)
    if weights is not None:
        return _from_registry(source, weights, settings, image_size)
    hub_id = _registered_config(source).get("hf_hub_id")
    if hub_id:  # this fails within seconds, where timm would keep trying
        ModelFiles(hub_id).require_reachable_or_cached()
    with torch.random.fork_rng(devices=[]):
        return load_module(timm.create_model(source, pretrained=True).eval())


def load_module(module: Any) -> Classifier:
    """Build a live module again from the registry. The caller checks that it computes the same function."""
    config = dict(getattr(module, "pretrained_cfg", {}))
    default = "deit_base_distilled_patch16_224" if hasattr(module, "dist_token") else "vit_base_patch16_224"
    name = config.get("architecture", default)
    arguments = _relevant_arguments(getattr(module, "_model_args", {}))
    arguments = {key: value for key, value in arguments.items() if not callable(value)}
    if is_plain_vit(module):
        registered = _vit_arguments(build(Architecture(name), 0))
        arguments = {key: value for key, value in arguments.items() if key not in registered}
        arguments |= {key: value for key, value in _vit_arguments(module).items() if value != registered[key]}
        config = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD} | config
    architecture = Architecture(name, json.loads(json.dumps(arguments)))  # as a run would store them

    # `create_model(img_size=...)` leaves the registry's size in `pretrained_cfg`, so only another counts.
    tagged_name = f"{name}.{config['tag']}" if config.get("tag") else name
    registered_size = tuple(_registered_config(tagged_name).get("input_size", ()))
    config_has_size = tuple(config.get("input_size", registered_size)) != registered_size
    return _from_weights(architecture, module.state_dict(), config, TrainingSettings(), config_has_size)


def save(model: AudoFormer, folder: Path) -> None:
    """Write the files that `timm.create_model("local-dir:...")` reads."""
    architecture = model.backbone.architecture
    if "norm_eps" in architecture.arguments:
        raise InputError("timm's files cannot record this model's norm layer. Export it as ONNX.")
    names = output_names(model)
    module: Any = state_dicts.fill(build(architecture, len(names)), joined_weights(model))
    kept = ("architecture", "fixed_input_size", "first_conv", "classifier")
    config = {key: module.pretrained_cfg.get(key) for key in kept}
    module.pretrained_cfg = config | _data_config(model.preprocessing) | {"num_classes": len(names)}
    labels = {"label_names": names} | merging_mark(names)
    save_for_hf(module, str(folder), labels, architecture.arguments, safe_serialization=True)


def build(architecture: Architecture, outputs: int) -> nn.Module:
    """The model with placeholder weights, for `state_dicts.fill` to replace."""
    arguments = dict(architecture.arguments)
    _require_known(architecture.name)
    _refuse_forbidden(arguments)
    if "norm_eps" in arguments:
        arguments["norm_layer"] = partial(LayerNorm, eps=arguments.pop("norm_eps"))
    # Drawing ViT-B's random weights takes longer than reading its real ones. Other families need a real
    # device, since they compute buffers that no state dict holds.
    device = "meta" if _is_vit_name(architecture.name) else "cpu"
    with torch.random.fork_rng(devices=[]), torch.device(device):
        return timm.create_model(architecture.name, num_classes=outputs, **arguments)


def is_plain_vit(module: Any) -> bool:
    return (
        isinstance(module, VisionTransformer)
        and isinstance(module.patch_embed, timm.layers.PatchEmbed)
        and all(type(block) is Block for block in module.blocks)
    )


def is_square_vit(module: Any) -> bool:
    """Whether it is a plain ViT with square patches on a square grid."""
    if not is_plain_vit(module) or not module.patch_embed.grid_size:
        return False
    return len(set(module.patch_embed.grid_size)) == 1 and len(set(module.patch_embed.patch_size)) == 1


def hub_name(name: str) -> str:
    """The name on the hub of a `NAME@revision` in timm's registry."""
    model, _, revision = name.partition("@")
    repository = _registered_config(model).get("hf_hub_id", f"timm/{model}")
    return f"{repository}@{revision}"


def preprocessing_of(
    config: Mapping[str, Any], size: int | Sequence[int] | None, channels: int
) -> Preprocessing:
    """The preprocessing that timm makes of a `pretrained_cfg`, at its own size or at another."""
    resolved = resolve_data_config({key: config.get(key) for key in _RESIZE_KEYS}, dict(config))
    shape = (size, size) if isinstance(size, int) else tuple(size or resolved["input_size"][-2:])
    side = max(shape)
    preprocessing = Preprocessing(
        side,
        tuple(resolved["mean"]),
        tuple(resolved["std"]),
        resize_to=max(math.floor(side / resolved["crop_pct"]), side),
        keep_aspect=resolved["crop_mode"] == "center",
        interpolation=resolved["interpolation"],
        round_crop=True,
    )
    pads = resolved["crop_mode"] == "border" or resolved["crop_pct"] > 1
    if pads or min(shape) < side:  # our loaders only resize and crop a square
        preprocessing = preprocessing.by_library("timm", resolved | {"input_size": (3, *shape)}, shape)
    return preprocessing.with_channels(channels)


def _data_config(preprocessing: Preprocessing) -> dict[str, Any]:
    """The inverse of `preprocessing_of`."""
    if preprocessing.library:
        config = dict(json.loads(preprocessing.library)["config"])
    else:
        crop_pct = 1.0
        if preprocessing.margin:
            # timm rounds the resized side down, so aim a little above it.
            crop_pct = min(preprocessing.image_size / (preprocessing.side + 0.01), 1.0)
        crop_mode = "center" if preprocessing.keep_aspect else "squash"
        config = {"interpolation": preprocessing.interpolation, "crop_pct": crop_pct, "crop_mode": crop_mode}
    return config | {
        "input_size": preprocessing.input_shape,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }


def _from_files(
    files: ModelFiles, weights: Mapping[str, Tensor] | None, settings: TrainingSettings
) -> Classifier:
    stored = files.json("config.json")
    name = stored["architecture"]
    arguments = _relevant_arguments(stored.get("model_args") or {})
    _refuse_forbidden(arguments)
    config = dict(stored.get("pretrained_cfg", stored))
    config |= {key: stored[key] for key in ("label_names", "label_descriptions") if key in stored}
    if "global_pool" in stored and _is_vit_name(name):
        arguments["global_pool"] = stored["global_pool"]
    has_fixed_size = config.get("fixed_input_size", _is_vit_name(name)) and not arguments.get(
        "dynamic_img_size"
    )
    if has_fixed_size and "input_size" in config:
        height, width = config["input_size"][-2:]
        arguments.setdefault("img_size", height if height == width else [height, width])
    if weights is None:
        file = files.find("model.safetensors", "pytorch_model.bin")
        if file is None:
            raise InputError("it has neither model.safetensors nor pytorch_model.bin.")
        weights = read_state_dict(file)
    classifier = _from_weights(Architecture(name, arguments), weights, config, settings, config_has_size=True)
    classifier.merges_names = MERGES_NAMES in stored
    return classifier


def _from_registry(
    name: str, weights: Mapping[str, Tensor], settings: TrainingSettings, image_size: int | None
) -> Classifier:
    """The weights' shapes and the training settings say how the model differs from the registry's."""
    trained_as = settings.architecture
    if trained_as.startswith(f"{name}.") and trained_as in timm.list_pretrained(f"{name}.*"):
        name = trained_as  # its tag, as in `vit_base_patch16_224.mae`, decides the mean and the std
    config = _registered_config(name)
    arguments: dict[str, Any] = {"global_pool": settings.global_pool} if settings.global_pool else {}
    arguments |= _relevant_arguments(settings.model_arguments)
    if _is_vit_name(name) and any(key.endswith("fc_norm.weight") for key in weights):
        arguments.setdefault("global_pool", "avg")
    size = settings.image_size or image_size
    weights_show_size = _is_vit_name(name) and isinstance(size, int)
    if config.get("fixed_input_size") and size and not weights_show_size:
        arguments.setdefault("img_size", size)
    architecture = Architecture(name.partition(".")[0], arguments)
    return _from_weights(architecture, weights, config, settings, config_has_size=False)


def _from_weights(
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    config: Mapping[str, Any],
    settings: TrainingSettings,
    config_has_size: bool,
) -> Classifier:
    """`config` is a `pretrained_cfg`. Unless `config_has_size`, its size is only the registry's default."""
    config = _registered_config(architecture.name) | dict(config)
    config |= {
        key: getattr(settings, key) for key in ("mean", "std", *_RESIZE_KEYS) if getattr(settings, key)
    }

    template = build(architecture, state_dicts.TEMPLATE_OUTPUTS)
    keys = state_dicts.match_keys(template, weights)
    state = state_dicts.under_model_names(template, weights, keys)
    outputs = state_dicts.count_outputs(template.state_dict(), state)
    warnings = state_dicts.head_warnings(template, keys)
    arguments = _arguments_from_shapes(template, state, config) | architecture.arguments
    del template  # before the real model takes as much memory again
    architecture = Architecture(architecture.name, arguments)
    module: Any = state_dicts.fill(build(architecture, outputs), state)

    size = arguments.get("img_size") or settings.image_size
    if is_plain_vit(module):
        size = module.patch_embed.img_size
    if getattr(module, "dynamic_img_size", False):  # it takes any size, so a stated one counts for more
        size = settings.image_size or (None if config_has_size else size)
    classifier = Classifier(
        module,
        architecture,
        preprocessing_of(config, size, arguments.get("in_chans", 3)),
        Origin("timm"),
        has_head=outputs > 0,
        names=_class_names(config, outputs),
        crop_pct=config.get("crop_pct") or timm.data.DEFAULT_CROP_PCT,
        warnings=warnings,
    )
    state_dicts.remember_keys(classifier, weights, keys)
    return classifier


def _arguments_from_shapes(
    template: Any, state: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, Any]:
    """What the weights show: a single input channel, and a square ViT's input size."""
    arguments = {}
    first_conv = config.get("first_conv") or ""
    if not isinstance(first_conv, str):  # a model with parallel stems lists them
        first_conv = first_conv[0]
    first_weight = state.get(f"{first_conv}.weight")
    if first_weight is not None and first_weight.shape[1] == 1:
        arguments["in_chans"] = 1
    if is_square_vit(template) and "pos_embed" in state:
        prefix_positions = 0 if template.no_embed_class else template.num_prefix_tokens
        patches = state["pos_embed"].shape[1] - prefix_positions
        if patches != template.patch_embed.num_patches:
            arguments["img_size"] = math.isqrt(patches) * template.patch_embed.patch_size[0]
    return arguments


def _class_names(config: Mapping[str, Any], outputs: int) -> list[str]:
    names = config.get("label_names", config.get("labels")) or []
    if isinstance(names, dict):
        names = [names.get(str(row), names.get(row, row)) for row in range(outputs)]
    descriptions = config.get("label_descriptions") or {}
    names = [str(descriptions.get(name, name)) for name in names]
    if names and names_fit(names, outputs):
        return names
    subset = infer_imagenet_subset({"num_classes": outputs})
    if subset and config.get("num_classes", 1000) == outputs:
        return list(ImageNetInfo(subset).label_descriptions())
    return []


def _vit_arguments(vit: Any) -> dict[str, Any]:
    """Read a ViT's arguments off its layers. It may not come from `create_model`, or have changed since."""
    block = vit.blocks[0]
    return {
        "img_size": list(vit.patch_embed.img_size),
        "patch_size": list(vit.patch_embed.patch_size),
        "dynamic_img_size": vit.dynamic_img_size,
        "embed_dim": vit.embed_dim,
        "depth": len(vit.blocks),
        "num_heads": block.attn.num_heads,
        "mlp_ratio": mlp_ratio(block.mlp.fc1.out_features, vit.embed_dim),
        "qkv_bias": block.attn.qkv.bias is not None,
        "qk_norm": not isinstance(block.attn.q_norm, nn.Identity),
        "init_values": None if isinstance(block.ls1, nn.Identity) else 1.0,
        "class_token": vit.has_class_token,
        "reg_tokens": vit.num_reg_tokens,
        "no_embed_class": vit.no_embed_class,
        "pre_norm": not isinstance(vit.norm_pre, nn.Identity),
        "global_pool": vit.global_pool,
        "fc_norm": not isinstance(vit.fc_norm, nn.Identity),
        "norm_eps": block.norm1.eps,
    }


def _registered_config(name: str) -> dict[str, Any]:
    """The `pretrained_cfg` that timm's registry has for this name."""
    _require_known(name)
    config = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    return dict(config.to_dict(remove_null=True)) if config else {}


def _require_known(name: str) -> None:
    if ":" in name or not timm.is_model(name):
        raise InputError(
            f"timm has no model '{name}'. A Hugging Face name has its owner too, as in "
            "facebook/dinov2-small, and torchvision's are written torchvision/resnet18."
        )


def _refuse_forbidden(arguments: Mapping[str, Any]) -> None:
    forbidden = sorted(key for key in arguments if key.startswith(_FORBIDDEN_ARGUMENTS))
    if forbidden:
        raise InputError(f"its architecture has unsupported arguments: {forbidden}.")


def _relevant_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in arguments.items()
        if not any(part in key for part in _IRRELEVANT_ARGUMENTS)
    }


def _is_vit_name(name: str) -> bool:
    return timm.models.is_model_in_modules(name, ["vision_transformer", "deit"])
