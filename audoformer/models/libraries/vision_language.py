"""CLIP and SigLIP. With class names, each is a linear head on its image tower's unit embeddings."""

import re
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
from audoformer.models.libraries.model_files import ModelFiles
from audoformer.models.libraries.state_dicts import require_matching
from audoformer.models.libraries.transformers_models import function_of, loaded, processor_in, quietly
from audoformer.settings import PROMPT

_TOWERS = {"clip": "CLIPVisionModelWithProjection", "siglip": "SiglipVisionModel"}
_PROMPTS_AT_ONCE = 64


class ZeroShotClassifier(nn.Module):
    def __init__(self, tower: Any, classes: int) -> None:
        super().__init__()
        self.tower = tower
        projects = hasattr(tower, "visual_projection")
        self.head = nn.Linear(tower.config.projection_dim if projects else tower.config.hidden_size, classes)

    def forward(self, images: Tensor) -> Tensor:
        output = self.tower(pixel_values=images)
        logits: Tensor = self.head(F.normalize(_pooled(getattr(output, "image_embeds", output)).float()))
        return logits


def takes_class_names(config: Mapping[str, Any]) -> bool:
    has_head = any(name.endswith("ForImageClassification") for name in config.get("architectures") or ())
    return config.get("model_type") in _TOWERS and not has_head


@quietly()
def from_class_names(files: ModelFiles, classes: str | None, prompt: str | None) -> Classifier:
    if classes is None:
        raise InputError(
            "it is a vision-language model, which has no classes of its own. "
            "Give --classes a file with the name of a class on each line."
        )
    names = read_class_prompts(classes)
    model, how = open_towers(files)
    weight = text_head(model, files, list(names), prompt)
    class_of: dict[bytes, str] = {}
    for row, name in zip(weight, names.values(), strict=True):
        if (other := class_of.setdefault(row.numpy().tobytes(), name)) != name:
            raise InputError(
                f"it reads {other!r} and {name!r} as the same text. Use other words, or check its tokeniser."
            )
    config = function_of(model.config.vision_config)
    if hasattr(
        model, "visual_projection"
    ):  # the tower's own config keeps the default, whatever the model has
        config["projection_dim"] = model.config.projection_dim
    architecture = Architecture(_TOWERS[model.config.model_type], config, "vision-language")
    state = {
        key: value for key, value in model.state_dict().items() if key.startswith(("vision_", "visual_"))
    }
    module = build(architecture, state, len(names))
    bias = weight.new_zeros(len(names)) + getattr(model, "logit_bias", 0)
    module.head.load_state_dict({"weight": weight, "bias": bias})
    return Classifier(module, architecture, how, list(names.values()), {"prompt": prompt}, merges_names=True)


@quietly()
def build(architecture: Architecture, weights: Mapping[str, Tensor], classes: int) -> ZeroShotClassifier:
    """With the tower's `weights`, and an untrained head."""
    if architecture.name not in _TOWERS.values():
        raise InputError(f"{architecture.name} is no image tower.")
    config = transformers.AutoConfig.for_model(**architecture.arguments)
    tower, missing = loaded(getattr(transformers, architecture.name), None, config, state_dict=dict(weights))
    require_matching(sorted(missing))
    return ZeroShotClassifier(tower, classes).eval()


@quietly()
def open_towers(files: ModelFiles) -> tuple[Any, Preprocessing]:
    files.weight_files()  # the library would report any failed download as a missing file
    model, report = transformers.AutoModel.from_pretrained(
        files.name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **files.options
    )
    if not hasattr(model, "get_text_features") or not hasattr(model, "logit_scale"):
        raise InputError(f"it is a {type(model).__name__}, and not a model of CLIP's or SigLIP's kind.")
    require_matching(sorted(report["missing_keys"]))
    return model, processors.preprocessing_of(
        processor_in(files) or processors.default_processor(model.config)
    )


@quietly()
@torch.no_grad()
def text_head(model: Any, files: ModelFiles, names: Sequence[str], prompt: str | None) -> Tensor:
    """[names, width], scaled so that its products with a unit embedding are the logits."""
    tokeniser = transformers.AutoTokenizer.from_pretrained(
        files.name, trust_remote_code=False, **files.options
    )
    prompts = [(prompt or PROMPT).replace("{}", _in_words(name)) for name in names]
    # Both SigLIPs were trained on lower-case texts, padded to their full length and not masked. SigLIP 2's
    # published tokeniser does not see to that.
    siglip = model.config.model_type.startswith("siglip")
    prompts = [prompt.lower() for prompt in prompts] if siglip else prompts
    padding = {"padding": "max_length", "return_attention_mask": False} if siglip else {"padding": True}
    length = model.config.text_config.max_position_embeddings
    parts = []
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        batch = prompts[start : start + _PROMPTS_AT_ONCE]
        tokens = tokeniser(batch, **padding, truncation=True, max_length=length, return_tensors="pt")
        parts.append(_pooled(model.get_text_features(**tokens)))
    weight: Tensor = model.logit_scale.exp() * F.normalize(torch.cat(parts))
    return weight


def _pooled(output: Any) -> Tensor:
    embeddings: Tensor = getattr(output, "pooler_output", output)
    return embeddings


def _in_words(name: str) -> str:
    """`back_pack` is "back pack", `crane (517)` is "crane", and `mug, coffee mug` is "mug"."""
    return re.sub(r" \(\d+\)$", "", name).partition(", ")[0].replace("_", " ")
