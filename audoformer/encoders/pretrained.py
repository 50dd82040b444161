"""Load a backbone by timm name, by Hugging Face name or from a folder."""

from dataclasses import dataclass
from typing import Any

from timm.models.vision_transformer import VisionTransformer

from audoformer.encoders import hugging_face, timm_format
from audoformer.encoders.model_files import ModelFiles, loading, names_files
from audoformer.model.architecture import Architecture


@dataclass(frozen=True)
class Pretrained:
    vit: VisionTransformer
    architecture: Architecture
    mean: tuple[float, ...]
    std: tuple[float, ...]
    antialias_positions: bool = True


def load_pretrained(name: str) -> Pretrained:
    with loading(f"the backbone '{name}'"):
        if not names_files(name):
            architecture = Architecture(name.partition(".")[0])
            return _from_timm(Architecture(name).build(pretrained=True), architecture, {})
        files = ModelFiles(name)
        config = files.config()
        if "architecture" in config:
            architecture = timm_format.architecture_of(config)
            vit = architecture.filled(timm_format.without_head(files.weights()))
            return _from_timm(vit, architecture, config.get("pretrained_cfg", config))
        architecture = hugging_face.architecture_of(config)
        vit = architecture.filled(hugging_face.to_timm_weights(files.weights()))
        statistics = hugging_face.normalisation(config, files.json("preprocessor_config.json") or {})
        return Pretrained(vit, architecture, *statistics, hugging_face.antialiases_positions(config))


def _from_timm(vit: Any, architecture: Architecture, stored: dict[str, Any]) -> Pretrained:
    statistics = vit.pretrained_cfg | stored
    return Pretrained(vit, architecture, tuple(statistics["mean"]), tuple(statistics["std"]))
