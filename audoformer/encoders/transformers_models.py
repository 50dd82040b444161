"""`transformers`' image classifiers: from its files or a live module, and back to its files."""

import copy
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor

from audoformer.data.classes import are_nameless
from audoformer.data.label_maps import names_in_order
from audoformer.data.preprocessing import Preprocessing
from audoformer.encoders import processors, timm_models
from audoformer.encoders.checkpoints import Checkpoint
from audoformer.encoders.classifier import MERGES_NAMES, Classifier, merging_mark
from audoformer.encoders.lora import merged_from_folder
from audoformer.encoders.model_files import ADAPTER_CONFIG, ModelFiles
from audoformer.encoders.state_dicts import match
from audoformer.errors import InputError, some_of
from audoformer.model.architecture import Architecture

_NOT_OF_THE_FUNCTION = (
    "id2label",
    "label2id",
    "num_labels",
    "dtype",
    "torch_dtype",
    "attn_implementation",
    MERGES_NAMES,
)
_UNUSED = re.compile(r"pooler\.|mask_token|relative_position_index|position_ids|num_batches_tracked")


@contextmanager
def quietly() -> Iterator[None]:
    """Without the library's bars and reports, and without drawing on the caller's random state."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except pickle.UnpicklingError as error:
        raise InputError("its pickle is damaged or holds more than weights.") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@quietly()
def from_files(files: ModelFiles, checkpoint: Checkpoint | None) -> Classifier:
    adapter = files.json(ADAPTER_CONFIG)
    base = files
    if adapter and not (files.find("config.json") and _has_weights(files)):
        base = ModelFiles(adapter["base_model_name_or_path"])
    config = AutoConfig.from_pretrained(
        (files if files.find("config.json") else base).name, trust_remote_code=False
    )
    require_one_class_an_image(config)
    kind = _class_for(config)
    renamed: dict[str, str] = {}
    if adapter:
        module, missing = merged_from_folder(kind, config, base, files)
    elif checkpoint:
        weights, outputs, renamed = match(lambda outputs: _blank(kind, config, outputs), checkpoint.weights)
        if outputs not in (0, config.num_labels):
            config.num_labels = outputs
        module, missing = _loaded(kind, None, config, state_dict=weights)
    else:
        module, missing = _loaded(kind, files.name, config)
    if lacking := sorted(key for key in missing if not _is_of_the_head(key)):
        raise InputError(f"its weights do not match its architecture, at {some_of(lacking, 3)}.")
    classifier = _classifier(module, processor_in(files) or processor_in(base), renamed)
    stated = {key: checkpoint.stated.get(key) for key in ("mean", "std")} if checkpoint else {}
    return replace(classifier, has_head=not missing, preprocessing=classifier.preprocessing.stating(**stated))


@quietly()
def from_module(module: Any) -> Classifier:
    """As `transformers` would build it again. The caller checks that this is the same function."""
    kind, config = type(module), copy.deepcopy(module.config)
    if getattr(transformers, kind.__name__, None) is not kind:
        raise InputError("it is not one of the library's own classes.")
    weights, outputs, renamed = match(lambda outputs: _blank(kind, config, outputs), module.state_dict())
    if outputs not in (0, config.num_labels):
        config.num_labels = outputs
    has_head = kind is _class_for(config)
    rebuilt, missing = _loaded(kind if has_head else _class_for(config), None, config, state_dict=weights)
    if has_head and missing:
        raise InputError("its head is not the library's.")
    return replace(_classifier(rebuilt, processor_of_module(module), renamed), has_head=not missing)


@quietly()
def build(architecture: Architecture, weights: Mapping[str, Tensor], names: list[str]) -> nn.Module:
    """With these weights, under the names of its files or of its modules. They may leave out the head."""
    settings = {key: value for key, value in architecture.arguments.items() if _is_of_the_function(key)}
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
    config = AutoConfig.for_model(**settings, **labels, **merging_mark(names))
    kind = getattr(transformers, architecture.name)
    if not issubclass(kind, transformers.PreTrainedModel):
        raise InputError(f"`transformers` has no model {architecture.name}.")
    module, missing = _loaded(kind, None, config, state_dict=dict(weights))
    if lacking := sorted(key for key in missing if not _is_of_the_head(key)):
        raise InputError(f"its weights do not match its architecture, at {some_of(lacking, 3)}.")
    return module


@quietly()
def save(module: Any, how: Preprocessing, processor: Mapping[str, Any] | None, folder: Path) -> None:
    module.save_pretrained(folder)
    if module.config.model_type != "timm_wrapper":  # whose config holds its preprocessing
        processors.processor_for(how, processor).save_pretrained(folder)


@quietly()
def weights_as_in_files(module: Any) -> dict[str, Tensor]:
    """The library renames its modules between releases, and keeps the names in its files."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(module, module.state_dict()))


def processor_in(files: ModelFiles) -> Any:
    if not (files.find("preprocessor_config.json") or files.find("processor_config.json")):
        return None
    return AutoImageProcessor.from_pretrained(files.name, backend="pil", trust_remote_code=False)


def processor_of_module(module: Any) -> Any:
    """That of the folder or the name that it was loaded from, if it was and that is still there."""
    try:
        return processor_in(ModelFiles(module.name_or_path)) if module.name_or_path else None
    except (OSError, ValueError):
        return None


def preprocessing_of(module: Any, processor: Any) -> Preprocessing:
    config = module.config
    channels = getattr(config, "num_channels", 3)
    if config.model_type == "timm_wrapper":
        return timm_models.preprocessing_of(config.pretrained_cfg or {}, None, channels)
    if channels not in (1, 3):
        raise InputError(f"it takes {channels} channels, and pictures have one or three.")
    return processors.preprocessing_of(processor or processors.default_processor(config), channels)


def _classifier(module: Any, processor: Any, renamed: dict[str, str]) -> Classifier:
    config = module.config
    settings = {key: value for key, value in config.to_dict().items() if _is_of_the_function(key)}
    names, doubts = class_names(config)
    return Classifier(
        module.eval(),
        Architecture(type(module).__name__, settings, "transformers"),
        preprocessing_of(module, processor),
        names,
        {"processor": processor and processors.config_of(processor), "renamed": renamed},
        warnings=doubts,
        merges_names=hasattr(config, MERGES_NAMES),
        guessed_pixels=processor is None and config.model_type != "timm_wrapper",
    )


def class_names(config: Any) -> tuple[list[str], list[str]]:
    """The names that `id2label` gives the rows, and any warning about them."""
    by_row = {str(row): str(name) for row, name in config.id2label.items()}
    names = [by_row.get(str(row), f"LABEL_{row}") for row in range(config.num_labels)]
    if not names_in_order(by_row) and by_row:
        return names, ["The model's id2label does not number its rows from 0, so its names may be shifted."]
    stated = {str(row): name for name, row in (config.label2id or {}).items()}
    inverse = names_in_order(stated)
    if len(inverse) != len(names) or inverse == names or are_nameless(inverse):
        return names, []
    if are_nameless(names):
        return inverse, []
    doubt = "The model's id2label and label2id differ in order. As in `transformers`, id2label counts."
    return names, [doubt] * (sorted(inverse) == sorted(names))


def _class_for(config: Any) -> Any:
    """DeiT and a few others have two classifiers, and the config names the one that was saved."""
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"`transformers` has no image classifier of its type, '{config.model_type}'.")
    kinds = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    kinds = kinds if isinstance(kinds, tuple | list) else (kinds,)
    return next((kind for kind in kinds if kind.__name__ in (config.architectures or ())), kinds[0])


def _blank(kind: Any, config: Any, outputs: int) -> nn.Module:
    config = copy.deepcopy(config)
    config.num_labels = outputs
    with torch.device("meta"):
        module: nn.Module = kind(config)
    return module


def _loaded(kind: Any, name: str | None, config: Any, **options: Any) -> tuple[Any, set[str]]:
    """The model, and the keys that it had no weights for."""
    module, report = kind.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    odd = [key for key, *_ in report["mismatched_keys"]]
    if not report["missing_keys"]:  # without a head, it may be a part of any larger model
        odd += [key for key in report["unexpected_keys"] if not _UNUSED.search(key)]
    if odd := sorted(odd):
        raise InputError(f"its weights do not match its architecture, at {some_of(odd, 3)}.")
    return module, set(report["missing_keys"])


def require_one_class_an_image(config: Any) -> None:
    if config.problem_type in ("multi_label_classification", "regression"):
        raise InputError(
            f"its problem_type is {config.problem_type}, and AudoFormer gives an image one class."
        )


def _has_weights(files: ModelFiles) -> bool:
    names = ("model.safetensors", "pytorch_model.bin")
    return any(files.find(name + ending) for name in names for ending in ("", ".index.json"))


def _is_of_the_head(key: str) -> bool:
    return any(word in key for word in ("classifier", "head", "fc")) and ".mlp." not in key


def _is_of_the_function(key: str) -> bool:
    return not key.startswith("_") and key not in _NOT_OF_THE_FUNCTION
