"""CLIP and SigLIP. Given class names, each becomes a linear head on its image tower's unit embeddings.

There is no `save`: the text tower is dropped, so such a model can be exported only as ONNX.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from audoformer.data.class_files import read_class_prompts
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.libraries import processors
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.model_files import ADAPTER_CONFIG, ModelFiles
from audoformer.models.libraries.prompts import class_prompts
from audoformer.models.libraries.state_dicts import refuse_mismatched
from audoformer.models.libraries.transformers_models import (
    architecture_entries,
    from_pretrained,
    processor_in,
    quietly,
)
from audoformer.models.origin import Origin

_IMAGE_TOWERS = {"clip": "CLIPVisionModelWithProjection", "siglip": "SiglipVisionModel"}
_PROMPTS_AT_ONCE = 64
_TOKENISER_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)


class ZeroShotClassifier(nn.Module):
    def __init__(self, tower: Any, classes: int) -> None:
        super().__init__()
        self.tower = tower
        projects = hasattr(tower, "visual_projection")
        self.head = nn.Linear(tower.config.projection_dim if projects else tower.config.hidden_size, classes)

    def forward(self, images: Tensor) -> Tensor:
        output = self.tower(pixel_values=images)
        embeddings = output.image_embeds if hasattr(output, "image_embeds") else output.pooler_output
        logits: Tensor = self.head(F.normalize(embeddings.float()))
        return logits


def takes_class_names(files: ModelFiles) -> bool:
    """Whether it is a CLIP or a SigLIP that has neither a head of its own nor an adapter."""
    config = files.json("config.json") or {}
    has_head = any(name.endswith("ForImageClassification") for name in config.get("architectures") or ())
    return config.get("model_type") in _IMAGE_TOWERS and not has_head and not files.find(ADAPTER_CONFIG)


@quietly()
def load(files: ModelFiles, classes_file: str | None, prompt: str | None, device: torch.device) -> Classifier:
    """The image tower, under a head that the text tower makes on `device`."""
    if classes_file is None:
        raise InputError(
            "it is a vision-language model, which has no classes of its own. "
            "Give --classes a file with the name of a class on each line."
        )
    class_of = read_class_prompts(classes_file)
    prompts = class_prompts(list(class_of), prompt)
    if not prompts:
        raise InputError(
            "it needs the classes' names in words, and --classes has only ids. "
            "To ask about the ids themselves, give --prompt."
        )
    model, preprocessing = open_towers(files)
    weight = embed_prompts(model, files, prompts, device)
    _require_distinct_rows(weight, list(class_of.values()))

    config = architecture_entries(model.config.vision_config.to_dict())
    if hasattr(model, "visual_projection"):
        config["projection_dim"] = model.config.projection_dim  # the tower's own config has only the default
    architecture = Architecture(_IMAGE_TOWERS[model.config.model_type], config, "vision-language")
    state = {
        key: value for key, value in model.state_dict().items() if key.startswith(("vision_", "visual_"))
    }
    module = build(architecture, state, len(prompts))
    bias = weight.new_zeros(len(prompts)) + getattr(model, "logit_bias", 0)
    module.head.load_state_dict({"weight": weight, "bias": bias})
    return Classifier(
        module,
        architecture,
        preprocessing,
        Origin("vision-language", prompt=prompt),
        names=list(class_of.values()),
        merges_names=True,
        prompts=prompts,
    )


@quietly()
def build(architecture: Architecture, weights: Mapping[str, Tensor], classes: int) -> ZeroShotClassifier:
    """The image tower with these `weights`, under an untrained head."""
    if architecture.name not in _IMAGE_TOWERS.values():
        raise InputError(f"{architecture.name} is no image tower.")
    config = transformers.AutoConfig.for_model(**architecture.arguments)
    tower_class = getattr(transformers, architecture.name)
    tower, missing = from_pretrained(tower_class, None, config, state_dict=dict(weights))
    refuse_mismatched(missing)
    return ZeroShotClassifier(tower, classes).eval()


@quietly()
def open_towers(files: ModelFiles) -> tuple[Any, Preprocessing]:
    """The whole `transformers` model, with its image tower and its text tower, and its preprocessing."""
    files.weight_files()  # `transformers` would report any failed download as a missing file
    model, report = transformers.AutoModel.from_pretrained(
        files.name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **files.options
    )
    if not hasattr(model, "get_text_features") or not hasattr(model, "logit_scale"):
        raise InputError(f"it is a {type(model).__name__}, and not a model of CLIP's or SigLIP's kind.")
    refuse_mismatched(report["missing_keys"])
    processor = processor_in(files) or processors.default_processor(model.config)
    return model, processors.preprocessing_of(processor)


def text_tower_names(model: nn.Module) -> list[str]:
    """The attributes of a two-tower model that only texts pass through."""
    return [name for name, _ in model.named_children() if name.startswith("text_")]


@quietly()
@torch.no_grad()
def embed_prompts(model: Any, files: ModelFiles, prompts: Sequence[str], device: torch.device) -> Tensor:
    """[prompts, width] on the CPU, scaled so that their products with a unit image embedding are logits.

    The model's text tower is moved to `device`, and runs there.
    """
    if not files.find(*_TOKENISER_FILES):  # `transformers` would make up an empty one
        raise InputError(
            "it has no tokeniser, so it cannot read the class names. Save the tokeniser with it."
        )
    tokeniser = transformers.AutoTokenizer.from_pretrained(
        files.name, trust_remote_code=False, **files.options
    )
    options = {
        "padding": True,
        "truncation": True,
        "max_length": model.config.text_config.max_position_embeddings,
    }
    if model.config.model_type.startswith("siglip"):
        # Both SigLIPs were trained on lower-case texts, padded to their full length and not masked.
        # SigLIP 2's published tokeniser does not see to that.
        prompts = [prompt.lower() for prompt in prompts]
        options |= {"padding": "max_length", "return_attention_mask": False}

    for name in text_tower_names(model):
        model.get_submodule(name).to(device)
    parts = []
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        tokens = tokeniser(list(prompts[start : start + _PROMPTS_AT_ONCE]), **options, return_tensors="pt")
        output = model.get_text_features(**{key: value.to(device) for key, value in tokens.items()})
        parts.append(getattr(output, "pooler_output", output))
    embeddings = torch.cat(parts).cpu()
    if len(embeddings) > 1 and (embeddings == embeddings[0]).all():
        raise InputError(
            "it reads every class's name as the same text. Use other words, or check its tokeniser."
        )
    scaled: Tensor = model.logit_scale.exp() * F.normalize(embeddings)
    return scaled


def _require_distinct_rows(weight: Tensor, classes: Sequence[str]) -> None:
    """Of two classes with the same row, one could never be predicted."""
    class_of_row: dict[bytes, str] = {}
    for row, name in zip(weight, classes, strict=True):
        other = class_of_row.setdefault(row.numpy().tobytes(), name)
        if other != name:
            raise InputError(
                f"it reads {other!r} and {name!r} as the same text. Use other words, or check its tokeniser."
            )
