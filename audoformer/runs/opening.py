"""Open whatever `--model` or `--backbone` names: a run folder, or another library's model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from audoformer.data.class_files import read_class_names
from audoformer.data.image_set import is_location
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.backbone import Backbone
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.guides import reads_text
from audoformer.models.libraries.libraries import open_classifier
from audoformer.models.libraries.live_modules import bare, copy_of
from audoformer.models.libraries.model_files import ADAPTER_CONFIG, loading
from audoformer.models.libraries.splitting import as_backbone, as_model
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone, require_vit
from audoformer.runs.storage import CONFIG, holds_our_model, load_model
from audoformer.settings import INHERITED, Settings, numbers, resolve


class Pretrained(NamedTuple):
    """A backbone for the source stage, and the settings with what it decides."""

    backbone: Backbone
    preprocessing: Preprocessing
    settings: Settings
    warnings: list[str]

    def with_heads(self, classes: Sequence[str]) -> AudoFormer:
        """Under an untrained neck, classifier and, if the settings want one, ADM."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            # An ADM is drawn even if it is then dropped, so that an ablation starts from the same head.
            model = AudoFormer(
                self.backbone, self.preprocessing, classes, adm=isinstance(self.backbone, ViTBackbone)
            )
        if not self.settings.adm:
            model.adm, model.adm_use = None, "never"
        model.warnings = self.warnings
        return model


def open_model(
    model: Any, chosen: Mapping[str, Any], replaced: Mapping[str, Tensor] | None = None
) -> tuple[AudoFormer, Settings]:
    """The model, at the chosen size and with the chosen classes, and the settings with what it hands down."""
    if ours := _our_model(model, replaced):
        _require_prompted_guide(chosen)
        return _as_chosen(*ours, chosen)
    settings = resolve(chosen)
    with loading(f"the model '{model}'" if is_location(model) else "the model"):
        classifier = open_classifier(model, chosen.get("backbone"), chosen, zero_shot=True)
        network = as_model(classifier, settings.attention_decay, chosen.get("image_size"))
    _resize(network, chosen)
    network.warnings = network.warnings + _guess(classifier, network.preprocessing, chosen)
    if classifier.architecture.library != "vision-language":
        _require_prompted_guide(chosen)
        _narrow(network, settings)
    elif settings.prompt and settings.guide and not reads_text(settings.guide):
        settings = replace(settings, prompt=None)  # it is in the head now, and the guide would refuse it
    backbone = chosen.get("backbone", network.backbone.architecture.name)
    return network, replace(settings, backbone=backbone, image_size=network.preprocessing.image_size)


def _require_prompted_guide(chosen: Mapping[str, Any]) -> None:
    if chosen.get("prompt") and not chosen.get("guide"):
        raise InputError("--prompt has no effect without --guide, or a vision-language --model.")


def _our_model(
    model: Any, replaced: Mapping[str, Tensor] | None = None
) -> tuple[AudoFormer, dict[str, Any]] | None:
    """That of a run, or a copy of one that `load` returned; and the settings that it was trained with."""
    if folder := run_folder(model):
        return load_model(folder, replaced)
    if not (isinstance(model, nn.Module) and isinstance(bare(model), AudoFormer)):
        return None
    network = copy_of(model).eval()
    network.warnings = []  # `load` has given them
    return network, {"backbone": network.backbone.architecture.name} | network.inherited


def _as_chosen(
    network: AudoFormer, trained_with: Mapping[str, Any], chosen: Mapping[str, Any]
) -> tuple[AudoFormer, Settings]:
    as_stored = network.preprocessing, network.rows
    network.inherited = {name: trained_with[name] for name in INHERITED if name in trained_with}
    inherited = network.inherited | {"image_size": network.preprocessing.image_size}
    if isinstance(vit := network.backbone, ViTBackbone):
        vit.decay = inherited["attention_decay"] = chosen.get("attention_decay", vit.decay)
    settings = resolve(chosen, inherited)
    if settings.backbone != trained_with.get("backbone", settings.backbone):
        raise InputError(
            f"The model's backbone is {trained_with['backbone']}, and --backbone cannot change it."
        )
    how = network.preprocessing.at_size(settings.image_size)
    network.backbone.resize(settings.image_size)
    network.preprocessing = how.stating(numbers(settings.mean), numbers(settings.std))
    _resize(network, chosen)
    try:
        _narrow(network, settings)
    except InputError as error:
        hint = " This run is narrowed already, and needs no --classes." * bool(trained_with.get("classes"))
        raise InputError(f"{error}{hint}") from error
    if network.detector and as_stored != (network.preprocessing, network.rows):
        network.detector = None
        network.warnings = [
            "With other classes or other pixels, the model no longer finds images of no class."
        ]
    return network, settings


def _resize(network: AudoFormer, chosen: Mapping[str, Any]) -> None:
    rounds_down = (network.origin or {}).get("library") == "transformers"  # as its exported processor will
    network.preprocessing = network.preprocessing.resizing(chosen.get("resize"), round_crop=not rounds_down)


def _guess(classifier: Classifier, how: Preprocessing, chosen: Mapping[str, Any]) -> list[str]:
    if not classifier.guessed_pixels or (chosen.get("mean") and chosen.get("std")):
        return []
    return [
        f"Nothing states this model's preprocessing, so its images are {how.in_words()}. If it was trained "
        "otherwise, or normalises for itself, give --image-size, --resize, --mean and --std."
    ]


def _narrow(network: AudoFormer, settings: Settings) -> None:
    if settings.classes is not None:
        names = read_class_names(settings.classes, network.classes)
        one_logit = network.origin and network.origin.get("one_logit")  # whose sign an export must keep
        network.keep_classes({name: names[name] for name in network.classes} if one_logit else names)


def open_backbone(chosen: Mapping[str, Any], module: Any = None) -> Pretrained:
    """The one that the settings name, or a live `module`. Only a ViT changes its size unasked."""
    _require_prompted_guide(chosen)
    settings = resolve(chosen)
    model, classifier = settings.backbone if module is None else module, None
    if is_location(model) and Path(model).expanduser().is_file():
        raise InputError(
            f"--backbone {model} is a checkpoint, which has no architecture. Make it a folder first, with "
            f"`export --model {model} --backbone NAME --out DIR`."
        )
    if ours := _our_model(model):
        backbone, how = ours[0].backbone, ours[0].preprocessing
        how = how.stating(numbers(settings.mean), numbers(settings.std))
        size = chosen.get("image_size", how.image_size)
        if isinstance(backbone, ViTBackbone):
            backbone.decay = settings.attention_decay
    else:
        with loading(f"the backbone '{model}'" if is_location(model) else "the backbone"):
            classifier = open_classifier(model, None, chosen)
            backbone = as_backbone(classifier, settings.attention_decay, settings.image_size)
        how = classifier.preprocessing
        size = (
            settings.image_size
            if isinstance(backbone, ViTBackbone)
            else chosen.get("image_size", how.image_size)
        )
    how = Preprocessing(size, how.mean, how.std) if how.is_square else how.at_size(size)
    how = how.resizing(chosen.get("resize"))
    backbone.resize(size)
    backbone.unused_weights = {}
    if settings.adm or "attention_decay" in chosen:
        require_vit(backbone, "--adm" if settings.adm else "--attention-decay")
    name = settings.backbone if module is None else backbone.architecture.name
    adm = isinstance(backbone, ViTBackbone) if settings.adm is None else settings.adm
    settings = replace(settings, backbone=name, image_size=size, adm=adm)
    warnings = classifier.warnings + _guess(classifier, how, chosen) if classifier else []
    return Pretrained(backbone, how, settings, warnings)


def model_folder(model: Any) -> Path | None:
    """The folder that holds the model, if it is in one. That of a `run` is its adapted stage."""
    if not is_location(model) or not (root := Path(model).expanduser()).is_dir():
        return None
    for folder in (root, root / "adapted"):
        if (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file():
            return folder
    hint = f" Did you mean {root / 'source'}?" if (root / "source" / CONFIG).is_file() else ""
    raise InputError(f"{model} holds no model: it has no {CONFIG}.{hint}")


def run_folder(model: Any) -> Path | None:
    folder = model_folder(model)
    return folder if folder is not None and holds_our_model(folder) else None
