"""timm's classifiers: from its files, its registry or a live module, and back to its files."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
from audoformer.models.libraries.checkpoints import Checkpoint, read_checkpoint
from audoformer.models.libraries.classifier import MERGES_NAMES, Classifier, merging_mark
from audoformer.models.libraries.model_files import ModelFiles
from audoformer.models.libraries.state_dicts import MARKED_OUTPUTS, fill, match

# timm's builders also take arguments that load files, which a config file must not reach.
_LOADING = ("pretrained", "checkpoint", "cache_dir", "features_only", "scriptable")
_NOT_OF_THE_FUNCTION = ("num_classes", "drop_", "_drop", "weight_init")
_PIXEL_KEYS = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")


def build(architecture: Architecture, outputs: int) -> nn.Module:
    """With weights that are to be replaced."""
    name, arguments = architecture.name, dict(architecture.arguments)
    _require_known(name)
    _require_inert(arguments)
    if "norm_eps" in arguments:
        arguments["norm_layer"] = partial(LayerNorm, eps=arguments.pop("norm_eps"))
    # Drawing ViT-B's random weights takes longer than reading its real ones. Others compute buffers too.
    with torch.random.fork_rng(devices=[]), torch.device("meta" if _names_vit(name) else "cpu"):
        return timm.create_model(name, num_classes=outputs, **arguments)


def is_plain_vit(module: Any) -> bool:
    return (
        isinstance(module, VisionTransformer)
        and isinstance(module.patch_embed, timm.layers.PatchEmbed)
        and all(type(block) is Block for block in module.blocks)
    )


def has_square_grid(module: Any) -> bool:
    embed = module.patch_embed if is_plain_vit(module) else None
    return bool(embed and embed.grid_size and len(set(embed.grid_size)) == len(set(embed.patch_size)) == 1)


def from_files(files: ModelFiles, config: Mapping[str, Any], checkpoint: Checkpoint | None) -> Classifier:
    name, arguments = config["architecture"], _of_the_function(config.get("model_args") or {})
    _require_inert(arguments)
    stated = dict(config.get("pretrained_cfg", config))
    stated |= {key: config[key] for key in ("label_names", "label_descriptions") if key in config}
    if "global_pool" in config and _names_vit(name):
        arguments["global_pool"] = config["global_pool"]
    fixed = stated.get("fixed_input_size", _names_vit(name)) and not arguments.get("dynamic_img_size")
    if fixed and "input_size" in stated:
        height, width = stated["input_size"][-2:]
        arguments.setdefault("img_size", height if height == width else [height, width])
    if checkpoint is None:
        file = files.find("model.safetensors") or files.find("pytorch_model.bin")
        if file is None:
            raise InputError("it has neither model.safetensors nor pytorch_model.bin.")
        checkpoint = read_checkpoint(file)
    classifier = _from_checkpoint(Architecture(name, arguments), checkpoint, stated)
    return replace(classifier, merges_names=MERGES_NAMES in config)


def from_registry(name: str, checkpoint: Checkpoint | None, image_size: int | None) -> Classifier:
    """timm's own weights for `name`, or these, whose shapes and flags say how their model differs."""
    trained_as = checkpoint.stated.get("arch", "") if checkpoint else ""
    if trained_as.startswith(f"{name}.") and trained_as in timm.list_pretrained(f"{name}.*"):
        name = trained_as  # whose tag, as in `vit_base_patch16_224.mae`, decides the mean and the std
    registered = _registered(name)
    if checkpoint is None:
        if registered.get("hf_hub_id"):  # fails within seconds, where timm would keep trying
            ModelFiles(registered["hf_hub_id"]).require_reachable_or_cached()
        with torch.random.fork_rng(devices=[]):
            return from_module(timm.create_model(name, pretrained=True).eval())
    stated = checkpoint.stated
    arguments: dict[str, Any] = {"global_pool": stated["gp"]} if "gp" in stated else {}
    arguments |= _of_the_function(stated.get("model_kwargs", {}))
    if _names_vit(name) and any(key.endswith("fc_norm.weight") for key in checkpoint.weights):
        arguments.setdefault("global_pool", "avg")
    size = stated.get("img_size") or image_size
    # A square ViT's size is read from its positions.
    if registered.get("fixed_input_size") and size and not (_names_vit(name) and isinstance(size, int)):
        arguments.setdefault("img_size", size)
    architecture = Architecture(name.partition(".")[0], arguments)
    return _from_checkpoint(architecture, checkpoint, registered, states_size=False)


def hub_name(name: str) -> str:
    """Where the hub has a `NAME@revision` of timm's registry."""
    model, _, revision = name.partition("@")
    return f"{_registered(model).get('hf_hub_id', f'timm/{model}')}@{revision}"


def from_module(module: Any) -> Classifier:
    """As timm would build it again. The caller checks that this is the same function."""
    stated = dict(getattr(module, "pretrained_cfg", {}))
    usual = "deit_base_distilled_patch16_224" if hasattr(module, "dist_token") else "vit_base_patch16_224"
    name = stated.get("architecture", usual)
    arguments = _of_the_function(getattr(module, "_model_args", {}))
    arguments = {key: value for key, value in arguments.items() if not callable(value)}
    if is_plain_vit(module):
        registered = _shape_of(build(Architecture(name), 0))
        arguments = {key: value for key, value in arguments.items() if key not in registered}
        arguments |= {key: value for key, value in _shape_of(module).items() if value != registered[key]}
        stated = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD} | stated
    architecture = Architecture(name, json.loads(json.dumps(arguments)))
    # `create_model(img_size=...)` leaves the registry's size in `pretrained_cfg`.
    usual_size = _registered(f"{name}.{stated['tag']}" if stated.get("tag") else name).get("input_size", ())
    states_size = tuple(stated.get("input_size", usual_size)) != tuple(usual_size)
    return _from_checkpoint(architecture, Checkpoint(module.state_dict()), stated, states_size)


def preprocessing_of(
    stated: Mapping[str, Any], size: int | Sequence[int] | None, channels: int
) -> Preprocessing:
    how = resolve_data_config({key: stated.get(key) for key in _PIXEL_KEYS[3:]}, dict(stated))
    shape = (size, size) if isinstance(size, int) else tuple(size or how["input_size"][-2:])
    side = max(shape)
    plain = Preprocessing(
        side,
        tuple(how["mean"]),
        tuple(how["std"]),
        resize_to=max(math.floor(side / how["crop_pct"]), side),
        keep_aspect=how["crop_mode"] == "center",
        interpolation=how["interpolation"],
        round_crop=True,
    )
    if how["crop_mode"] == "border" or how["crop_pct"] > 1 or min(shape) < side:
        plain = plain.by_library("timm", how | {"input_size": (3, *shape)}, shape)
    return plain.with_channels(channels)


def save(
    architecture: Architecture,
    weights: Mapping[str, Tensor],
    names: list[str],
    how: Preprocessing,
    folder: Path,
) -> None:
    """For `timm.create_model("local-dir:...")`."""
    if "norm_eps" in architecture.arguments:
        raise InputError("timm's files cannot record this model's norm layer. Export it as ONNX.")
    module: Any = fill(build(architecture, len(names)), weights)
    pixels = (
        json.loads(how.library)["config"]
        if how.library
        else {
            "interpolation": how.interpolation,
            "crop_pct": min(how.image_size / (how.side + 0.01), 1.0)
            if how.margin
            else 1.0,  # timm rounds down
            "crop_mode": "center" if how.keep_aspect else "squash",
        }
    )
    pixels |= {"input_size": how.input_shape, "mean": how.mean, "std": how.std, "num_classes": len(names)}
    kept = ("architecture", "fixed_input_size", "first_conv", "classifier")
    module.pretrained_cfg = {key: module.pretrained_cfg.get(key) for key in kept} | pixels
    save_for_hf(
        module,
        str(folder),
        {"label_names": names} | merging_mark(names),
        architecture.arguments,
        safe_serialization=True,
    )


def ratio_for(hidden: int, width: int) -> float:
    """timm truncates width * ratio; the half keeps rounding from costing a unit."""
    return hidden // width if hidden % width == 0 else (hidden + 0.5) / width


def _from_checkpoint(
    architecture: Architecture, checkpoint: Checkpoint, stored: Mapping[str, Any], states_size: bool = True
) -> Classifier:
    """`stored` is its `pretrained_cfg`, whose size may be only the registry's."""
    marked: Any = build(architecture, MARKED_OUTPUTS)
    matched = match(marked, checkpoint.averaged or checkpoint.weights)
    weights, arguments = matched.weights, dict(architecture.arguments)
    stated = _registered(architecture.name) | dict(stored)
    first = stated.get("first_conv")
    first = weights.get(f"{first if isinstance(first, str) else (first or [''])[0]}.weight")
    channels = arguments.get("in_chans", 1 if first is not None and first.shape[1] == 1 else 3)
    arguments |= {"in_chans": channels} if channels != 3 else {}
    if has_square_grid(marked) and "pos_embed" in weights and "img_size" not in arguments:
        positions = weights["pos_embed"].shape[1] - (0 if marked.no_embed_class else marked.num_prefix_tokens)
        if positions != marked.patch_embed.num_patches:
            arguments["img_size"] = math.isqrt(positions) * marked.patch_embed.patch_size[0]
    architecture = replace(architecture, arguments=arguments)
    del marked
    module: Any = fill(build(architecture, matched.outputs), weights)
    stated |= {key: checkpoint.stated[key] for key in _PIXEL_KEYS[1:] if checkpoint.stated.get(key)}
    size = arguments.get("img_size") or checkpoint.stated.get("img_size")
    if is_plain_vit(module):
        size = module.patch_embed.img_size
    if getattr(module, "dynamic_img_size", False):  # it takes any size, so its own says least
        size = checkpoint.stated.get("img_size") or (None if states_size else size)
    averaged = ["The checkpoint has averaged (EMA) weights too. Those are used, as timm would use them."]
    return Classifier(
        module,
        architecture,
        preprocessing_of(stated, size, channels),
        _class_names(stated, matched.outputs),
        matched=matched,
        has_head=matched.outputs > 0,
        warnings=averaged if checkpoint.averaged else [],
        crop_pct=stated.get("crop_pct") or timm.data.DEFAULT_CROP_PCT,
    )


def _require_known(name: str) -> None:
    if ":" in name or not timm.is_model(name):
        raise InputError(
            f"timm has no model '{name}'. A Hugging Face name has its owner too, as in "
            "facebook/dinov2-small, and torchvision's are written torchvision/resnet18."
        )


def _registered(name: str) -> dict[str, Any]:
    """The `pretrained_cfg` that timm's registry has for this name."""
    _require_known(name)
    config = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    return dict(config.to_dict(remove_null=True)) if config else {}


def _require_inert(arguments: Mapping[str, Any]) -> None:
    if loading := sorted(key for key in arguments if key.startswith(_LOADING)):
        raise InputError(f"its architecture has unsupported arguments: {loading}.")


def _names_vit(name: str) -> bool:
    return timm.models.is_model_in_modules(name, ["vision_transformer", "deit"])


def _of_the_function(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in arguments.items()
        if not any(part in key for part in _NOT_OF_THE_FUNCTION)
    }


def _class_names(stated: Mapping[str, Any], count: int) -> list[str]:
    names, descriptions = (
        stated.get("label_names", stated.get("labels")),
        stated.get("label_descriptions") or {},
    )
    if isinstance(names, dict):
        names = [names.get(str(row), names.get(row, row)) for row in range(count)]
    if names and len(names) == count:
        return [str(descriptions.get(name, name)) for name in names]
    if stated.get("num_classes", 1000) == count and (subset := infer_imagenet_subset({"num_classes": count})):
        return list(map(ImageNetInfo(subset).index_to_description, range(count)))
    return []


def _shape_of(vit: Any) -> dict[str, Any]:
    """The arguments of a ViT that was not made by `create_model`, or was changed since."""
    block = vit.blocks[0]
    return {
        "img_size": list(vit.patch_embed.img_size),
        "patch_size": list(vit.patch_embed.patch_size),
        "dynamic_img_size": vit.dynamic_img_size,
        "embed_dim": vit.embed_dim,
        "depth": len(vit.blocks),
        "num_heads": block.attn.num_heads,
        "mlp_ratio": ratio_for(block.mlp.fc1.out_features, vit.embed_dim),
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
