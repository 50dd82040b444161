"""Open whatever `--model` or `--backbone` names: a run folder, or another library's model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from audoformer.data.class_files import read_class_names
from audoformer.data.image_set import is_location
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.encoder import Encoder
from audoformer.models.libraries import other_formats
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.dispatch import open_classifier
from audoformer.models.libraries.guides import reads_text
from audoformer.models.libraries.live_modules import copy_of, unwrapped
from audoformer.models.libraries.model_files import ADAPTER_CONFIG, ModelFiles, loading
from audoformer.models.libraries.splitting import as_backbone, as_model
from audoformer.models.network import AudoFormer
from audoformer.models.stored_run import RunRecord
from audoformer.models.vit_backbone import ViTBackbone, require_vit
from audoformer.runs.storage import CONFIG, holds_our_model, load_model
from audoformer.settings import INHERITED, Settings, numbers, resolve

_CPU = torch.device("cpu")


def open_model(
    model: Any,
    chosen: Mapping[str, Any],
    replaced: Mapping[str, Tensor] | None = None,
    device: torch.device = _CPU,
) -> tuple[AudoFormer, Settings]:
    """Open a classifier on the CPU, with the chosen classes and preprocessing.

    Args:
        chosen: the settings that the user gave.
        replaced: weights that take the place of a run's stored ones.
        device: where a vision-language model's text tower runs.

    Returns:
        The model, and the full settings, some of which the model decides.
    """
    ours = _open_our_model(model, replaced)
    if ours is not None:
        _refuse_unused_prompt(chosen)
        return ours, _apply_chosen(ours, chosen)

    settings = resolve(chosen)
    with loading(f"the model '{model}'" if is_location(model) else "the model"):
        classifier = open_classifier(model, chosen.get("backbone"), chosen, text_device=device)
        has_class_file = settings.classes is not None
        network = as_model(classifier, settings.attention_decay, chosen.get("image_size"), has_class_file)
    _apply_resize(network, chosen.get("resize"))
    network.warnings += _preprocessing_warnings(classifier, network.preprocessing, chosen)
    if classifier.architecture.library != "vision-language":
        _refuse_unused_prompt(chosen)
        _keep_classes(network, settings.classes)
    elif settings.prompt and settings.guide and not reads_text(settings.guide):
        settings = replace(settings, prompt=None)  # the model has used it, and this guide would refuse it
    backbone = chosen.get("backbone", network.backbone.architecture.name)
    return network, replace(settings, backbone=backbone, image_size=network.preprocessing.image_size)


def open_encoder(chosen: Mapping[str, Any], module: Any = None) -> tuple[Encoder, Settings]:
    """Open a backbone for `source` to train: a live `module`, or else the one that the settings name.

    A ViT is resized to the default --image-size. Any other backbone keeps its size unless one was chosen.
    Returns the encoder, and the full settings, some of which it decides.
    """
    _refuse_unused_prompt(chosen)
    settings = resolve(chosen)
    model = settings.backbone if module is None else module
    if is_location(model) and Path(model).expanduser().is_file():
        raise InputError(
            f"--backbone {model} is a checkpoint, which has no architecture. Make it a folder first, with "
            f"`export --model {model} --backbone NAME --out DIR`."
        )

    classifier = None
    ours = _open_our_model(model)
    if ours is not None:
        backbone = ours.backbone
        preprocessing = ours.preprocessing.stating(numbers(settings.mean), numbers(settings.std))
        size = chosen.get("image_size", preprocessing.image_size)
        if isinstance(backbone, ViTBackbone):
            backbone.decay = settings.attention_decay
    else:
        with loading(f"the backbone '{model}'" if is_location(model) else "the backbone"):
            classifier = open_classifier(model, None, chosen)
            backbone = as_backbone(classifier, settings.attention_decay, settings.image_size)
        preprocessing = classifier.preprocessing
        default_size = settings.image_size if isinstance(backbone, ViTBackbone) else preprocessing.image_size
        size = chosen.get("image_size", default_size)

    if preprocessing.is_square:  # training brings its own resize and crop
        preprocessing = Preprocessing(size, preprocessing.mean, preprocessing.std)
    else:
        preprocessing = preprocessing.at_size(size)
    backbone.resize(size)
    backbone.unused_weights = {}
    encoder = Encoder(backbone, preprocessing.resizing(chosen.get("resize")))
    if classifier is not None:
        encoder.warnings = classifier.warnings + _preprocessing_warnings(
            classifier, encoder.preprocessing, chosen
        )

    if settings.adm or "attention_decay" in chosen:
        require_vit(backbone, "--adm" if settings.adm else "--attention-decay")
    adm = isinstance(backbone, ViTBackbone) if settings.adm is None else settings.adm
    name = settings.backbone if module is None else backbone.architecture.name
    return encoder, replace(settings, backbone=name, image_size=size, adm=adm)


def with_new_heads(encoder: Encoder, classes: Sequence[str], settings: Settings) -> AudoFormer:
    """The encoder under an untrained neck, classifier and, if the settings ask for one, ADM."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        # A ViT's ADM is drawn even if it is then dropped, so that an ablation starts from the same head.
        is_vit = isinstance(encoder.backbone, ViTBackbone)
        model = AudoFormer(encoder.backbone, encoder.preprocessing, classes, adm=is_vit)
    if not settings.adm:
        model.adm = None
        model.adm_use = "never"
    model.warnings = encoder.warnings
    return model


def model_folder(model: Any) -> Path | None:
    """The folder that holds the model's files, or None if `model` is no folder.

    For the output of the `run` command, that is its `adapted` folder.
    """
    if not is_location(model) or not Path(model).expanduser().is_dir():
        return None
    root = Path(model).expanduser()
    for folder in (root, root / "adapted"):
        if (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file():
            return folder
    with loading(f"the model '{model}'"):
        other_formats.refuse_folder(ModelFiles(str(root)))
    hint = f" Did you mean {root / 'source'}?" if (root / "source" / CONFIG).is_file() else ""
    raise InputError(f"{model} holds no model: it has no {CONFIG}.{hint}")


def run_folder(model: Any) -> Path | None:
    """As `model_folder`, but None unless the folder is one of our runs."""
    folder = model_folder(model)
    return folder if folder is not None and holds_our_model(folder) else None


def run_of_module(model: Any) -> RunRecord | None:
    """The run that `model` was loaded from, if it is a module that `audoformer.load` returned."""
    module = unwrapped(model) if isinstance(model, nn.Module) else None
    return module.run if isinstance(module, AudoFormer) else None


def _open_our_model(model: Any, replaced: Mapping[str, Tensor] | None = None) -> AudoFormer | None:
    """The model of a run, or a copy of a module that `audoformer.load` returned. None for anything else."""
    folder = run_folder(model)
    if folder is not None:
        network, _ = load_model(folder, replaced, name=str(model))
        return network
    if isinstance(model, nn.Module) and isinstance(unwrapped(model), AudoFormer):
        network = copy_of(model).eval()
        network.warnings = []  # `audoformer.load` has shown them
        return network
    return None


def _apply_chosen(network: AudoFormer, chosen: Mapping[str, Any]) -> Settings:
    """Give one of our own models the chosen size, normalisation and classes. Returns the full settings."""
    trained_with = (
        network.run.config["settings"] if network.run else {"backbone": network.backbone.architecture.name}
    )
    inherited = {name: trained_with[name] for name in INHERITED if name in trained_with}
    inherited["image_size"] = network.preprocessing.image_size
    if isinstance(network.backbone, ViTBackbone):
        network.backbone.decay = chosen.get("attention_decay", network.backbone.decay)
        inherited["attention_decay"] = network.backbone.decay
    settings = resolve(chosen, inherited)
    if settings.backbone != trained_with.get("backbone", settings.backbone):
        raise InputError(
            f"The model's backbone is {trained_with['backbone']}, and --backbone cannot change it."
        )

    former_preprocessing = network.preprocessing
    former_rows = network.rows
    resized = network.preprocessing.at_size(settings.image_size)
    network.backbone.resize(settings.image_size)
    network.preprocessing = resized.stating(numbers(settings.mean), numbers(settings.std))
    _apply_resize(network, chosen.get("resize"))
    try:
        _keep_classes(network, settings.classes)
    except InputError as error:
        if trained_with.get("classes"):
            raise InputError(f"{error} This run is narrowed already, and needs no --classes.") from error
        raise
    if network.detector and (network.preprocessing != former_preprocessing or network.rows != former_rows):
        network.detector = None
        network.warnings.append(
            "With other classes or other pixels, the model no longer finds images of no class."
        )
    return settings


def _apply_resize(network: AudoFormer, resize: str | None) -> None:
    # `transformers` rounds a crop's position down, and an exported processor must give the same pixels.
    rounds_down = network.origin is not None and network.origin.library == "transformers"
    network.preprocessing = network.preprocessing.resizing(resize, round_crop=not rounds_down)


def _keep_classes(network: AudoFormer, classes_file: str | None) -> None:
    if classes_file is None:
        return
    names = read_class_names(classes_file, network.classes)
    if network.origin and network.origin.one_logit:  # reordering them would flip the exported logit's sign
        names = {name: names[name] for name in network.classes}
    network.keep_classes(names)


def _refuse_unused_prompt(chosen: Mapping[str, Any]) -> None:
    if chosen.get("prompt") and not chosen.get("guide"):
        raise InputError("--prompt has no effect without --guide, or a vision-language --model.")


def _preprocessing_warnings(
    classifier: Classifier, preprocessing: Preprocessing, chosen: Mapping[str, Any]
) -> list[str]:
    if not classifier.guessed_preprocessing or (chosen.get("mean") and chosen.get("std")):
        return []
    return [
        f"Nothing states this model's preprocessing, so its images are {preprocessing.in_words()}. If it was "
        "trained otherwise, or normalises for itself, give --image-size, --resize, --mean and --std."
    ]
