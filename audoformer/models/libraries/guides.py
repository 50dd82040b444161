"""A guide is a second, independent encoder. A vision-language one also reads the class names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.encoder import Encoder
from audoformer.models.libraries.dispatch import open_classifier
from audoformer.models.libraries.model_files import ModelFiles, is_folder_or_hub_name, loading
from audoformer.models.libraries.prompts import class_prompts
from audoformer.models.libraries.splitting import as_backbone
from audoformer.models.module_backbone import ModuleBackbone
from audoformer.settings import Settings

_CPU = torch.device("cpu")


class Guide(NamedTuple):
    encoder: Encoder
    texts: Tensor | None
    """The embedded prompts, [classes, width]. Their products with a unit image embedding are the logits."""
    prompts: list[str]
    """The text that it was asked for each class. Empty if it is used as a plain encoder."""

    def evidence(self, embeddings: Tensor) -> dict[str, Tensor]:
        """The keywords for `Adapter.fit`, from the encoder's embeddings of the images."""
        if self.texts is None:
            return {"guide_embeddings": embeddings}
        logits = F.normalize(embeddings) @ self.texts.to(embeddings.device).T
        return {"guide_embeddings": embeddings, "guide_logits": logits}


class _ImageTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        output = self.model.get_image_features(pixel_values=images)
        return getattr(output, "pooler_output", output)


def open_guide(
    name: str,
    classes: Sequence[str],
    prompt: str | None,
    device: torch.device = _CPU,
    prompts: Sequence[str] | None = None,
) -> Guide:
    """Open a guide, on the CPU.

    Args:
        prompt: the user's --prompt.
        device: where a text tower runs.
        prompts: the texts that an earlier run asked this guide. They replace those made from `classes`.
    """
    with loading(f"the guide '{name}'"):
        files = _vision_language_files(name)
        if files is not None:
            if prompts is None:
                prompts = class_prompts(classes, prompt)
            return _vision_language_guide(files, list(prompts), device)
        if prompt is not None:
            raise InputError("it reads no text, so --prompt has no effect.")
        classifier = open_classifier(name, None, {})
        preprocessing = classifier.preprocessing
        backbone = as_backbone(classifier, Settings.attention_decay, preprocessing.image_size)
        return Guide(Encoder(backbone, preprocessing).eval(), None, [])


def reads_text(name: str) -> bool:
    """Whether the guide of this name is a vision-language model."""
    with loading(f"the guide '{name}'"):
        return _vision_language_files(name) is not None


def _vision_language_files(name: str) -> ModelFiles | None:
    """The guide's files, if its config describes both a text tower and an image tower."""
    if not is_folder_or_hub_name(name):
        return None
    files = ModelFiles(name)
    config = files.json("config.json") or {}
    if "format_version" in config:
        raise InputError("it is a run. A guide is another library's model.")
    return files if "text_config" in config and "vision_config" in config else None


def _vision_language_guide(files: ModelFiles, prompts: list[str], device: torch.device) -> Guide:
    from audoformer.models.libraries import vision_language  # importing it takes seconds

    model, preprocessing = vision_language.open_towers(files)
    texts = vision_language.embed_prompts(model, files, prompts, device) if prompts else None
    for name in vision_language.text_tower_names(model):
        delattr(model, name)
    width = getattr(model.config, "projection_dim", None) or model.config.vision_config.hidden_size
    architecture = Architecture(type(model).__name__, {}, "transformers")
    backbone = ModuleBackbone(_ImageTower(model), architecture, [], preprocessing.input_shape, width)
    return Guide(Encoder(backbone, preprocessing).eval(), texts, prompts)
