"""`transformers`' image classifiers: from its files, and back to them."""

from collections.abc import Mapping
from typing import Any

from PIL import Image
from torch import Tensor

from audoformer.data.preprocessing import Preprocessing
from audoformer.encoders import hugging_face
from audoformer.encoders.foreign import HEADLESS, Classifier, head_weights
from audoformer.errors import InputError
from audoformer.model.network import AudoFormer

_WITH_TEACHER = ("cls_classifier", "distillation_classifier")
# What each family's processor does where its file is silent.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2, "do_center_crop": False},
    "DeiT": {"resample": 3, "do_center_crop": True, "size": 256, "crop_size": 224},
    "Bit": {"resample": 3, "do_center_crop": True, "size": 256, "crop_size": 224},
}


def from_files(
    config: Mapping[str, Any], processor: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> Classifier:
    architecture = hugging_face.architecture_of(config)
    layers = _WITH_TEACHER if f"{_WITH_TEACHER[0]}.weight" in weights else ("classifier",)
    if f"{layers[0]}.weight" not in weights:
        raise InputError(HEADLESS)
    heads = [(weights[f"{layer}.weight"], weights[f"{layer}.bias"]) for layer in layers]
    dino = config["model_type"].startswith("dinov2")
    labels = config.get("id2label", {})
    return Classifier(
        architecture.filled(hugging_face.to_timm_weights(weights)),
        architecture,
        _preprocessing(config, processor),
        "class+patches" if dino else "class+distillation" if len(heads) == 2 else "class",
        heads,
        [str(labels.get(str(row), f"LABEL_{row}")) for row in range(len(heads[0][1]))],
        {
            "library": "transformers",
            "config": {
                key: value
                for key, value in config.items()
                if key not in ("id2label", "label2id", "_name_or_path")
            },
        },
        hugging_face.antialiases_positions(config),
    )


def to_files(model: AudoFormer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The two JSON files and the weights, for `from_pretrained`."""
    assert model.origin is not None
    how = model.preprocessing
    config = {key: value for key, value in model.origin["config"].items() if not key.endswith("dtype")} | {
        "image_size": how.image_size,
        "id2label": dict(enumerate(model.rows)),
        "label2id": {name: row for row, name in enumerate(model.rows)},
    }
    config.pop("num_labels", None)
    family = "Bit" if how.keep_aspect else "DeiT" if how.margin else "ViT"
    processor = {
        "image_processor_type": f"{family}ImageProcessor",
        "do_resize": True,
        "size": {"shortest_edge": how.side} if how.keep_aspect else {"height": how.side, "width": how.side},
        "resample": Image.Resampling[how.interpolation.upper()].value,
        "do_normalize": True,
        "image_mean": how.mean,
        "image_std": how.std,
    }
    if family != "ViT":
        processor |= {
            "do_center_crop": True,
            "crop_size": {"height": how.image_size, "width": how.image_size},
        }
    layers = _WITH_TEACHER if model.backbone.pooling == "class+distillation" else ("classifier",)
    weights = hugging_face.from_timm_weights(model.backbone.vit.state_dict(), config) | head_weights(
        model, layers
    )
    return {"config.json": config, "preprocessor_config.json": processor}, weights


def _preprocessing(config: Mapping[str, Any], processor: Mapping[str, Any]) -> Preprocessing:
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
    usual = {"vit": "ViT", "deit": "DeiT"}.get(config["model_type"], "Bit")
    family = next((name for name in _PROCESSORS if kind.startswith(name)), usual)
    stated = {key: value for key, value in processor.items() if value is not None}
    how = {"size": config["image_size"], **_PROCESSORS[family], **stated}
    if not processor and usual == "DeiT":
        how |= {"size": config["image_size"] * 8 // 7, "crop_size": config["image_size"]}
    size = how["size"]
    keep_aspect = "shortest_edge" in size if isinstance(size, dict) else family == "Bit"
    side = _side(size)
    crop = _side(how.get("crop_size", side)) if how["do_center_crop"] else side
    if crop > side or not how.get("do_resize", True) or (keep_aspect and not how["do_center_crop"]):
        raise InputError("its preprocessing must resize to a square, or resize and then crop a square.")
    interpolation = Image.Resampling(how["resample"]).name.lower()
    return Preprocessing(
        crop, *hugging_face.normalisation(config, processor), side, keep_aspect, interpolation
    )


def _side(size: Any) -> int:
    lengths = set(size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]) - {
        None
    }
    if len(lengths) != 1:
        raise InputError(f"only square inputs are supported, not {size}.")
    return int(lengths.pop())
