"""A second, independent model: a vision-language model that reads the class names, or a plain encoder."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.backbone import Backbone
from audoformer.models.libraries.libraries import open_classifier
from audoformer.models.libraries.model_files import ModelFiles, loading, names_files
from audoformer.models.libraries.splitting import as_backbone
from audoformer.models.module_backbone import ModuleBackbone
from audoformer.models.network import AudoFormer
from audoformer.settings import Settings


class Guide(NamedTuple):
    network: AudoFormer
    """Only its embeddings mean anything."""
    texts: Tensor | None
    """[classes, width], scaled so that their products with a unit embedding are the logits."""

    def evidence(self, embeddings: Tensor) -> dict[str, Tensor]:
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


def open_guide(name: str, classes: Sequence[str], prompt: str | None) -> Guide:
    with loading(f"the guide '{name}'"):
        if files := _of_two_towers(name):
            return _vision_language_guide(files, classes, prompt)
        if prompt is not None:
            raise InputError("it reads no text, so --prompt has no effect.")
        classifier = open_classifier(name, None, {})
        how = classifier.preprocessing
        return _guide(as_backbone(classifier, Settings.attention_decay, how.image_size), how, None)


def reads_text(name: str) -> bool:
    with loading(f"the guide '{name}'"):
        return _of_two_towers(name) is not None


def _of_two_towers(name: str) -> ModelFiles | None:
    files = ModelFiles(name) if names_files(name) else None
    config = (files and files.json("config.json")) or {}
    if "format_version" in config:
        raise InputError("it is a run. A guide is another library's model.")
    return files if {"text_config", "vision_config"} <= config.keys() else None


def _vision_language_guide(files: ModelFiles, classes: Sequence[str], prompt: str | None) -> Guide:
    from audoformer.models.libraries import vision_language  # which takes seconds

    model, how = vision_language.open_towers(files)
    texts = None
    if prompt is not None or not all(re.fullmatch(r"LABEL_\d+", name) for name in classes):
        texts = vision_language.text_head(model, files, classes, prompt)
    width = getattr(model.config, "projection_dim", None) or model.config.vision_config.hidden_size
    del model.text_model
    architecture = Architecture(type(model).__name__, {}, "transformers")
    return _guide(ModuleBackbone(_ImageTower(model), architecture, [], how.input_shape, width), how, texts)


def _guide(backbone: Backbone, how: Preprocessing, texts: Tensor | None) -> Guide:
    with torch.random.fork_rng(devices=[]):
        return Guide(AudoFormer(backbone, how, ["unused"], neck=False).eval(), texts)
