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
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.libraries import processors, timm_models
from audoformer.models.libraries.checkpoints import Checkpoint, read_checkpoint
from audoformer.models.libraries.classifier import MERGES_NAMES, Classifier, merging_mark
from audoformer.models.libraries.lora import adapter_weights, with_adapter
from audoformer.models.libraries.model_files import ADAPTER_CONFIG, ModelFiles
from audoformer.models.libraries.state_dicts import MARKED_OUTPUTS, Matched, match, require_matching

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
    if adapter and not (files.find("config.json") and files.weight_files()):
        name, revision = adapter["base_model_name_or_path"], adapter.get("revision")
        base = ModelFiles(f"{name}@{revision}" if revision and not Path(name).is_dir() else name)
    holder = files if files.find("config.json") else base
    config = AutoConfig.from_pretrained(holder.name, trust_remote_code=False, **holder.options)
    require_one_class_an_image(config)
    kind, matched = _class_for(config), None
    if adapter and checkpoint:
        raise InputError(
            "--backbone names an adapter. Give the base model that the checkpoint has weights for."
        )
    if adapter:
        module, missing = _adapted(kind, config, base, files)
    elif checkpoint:
        matched = _matched(kind, config, checkpoint.weights)
        module, missing = loaded(kind, None, config, state_dict=matched.weights)
    else:
        files.weight_files()  # the library would report any failed download as a missing file
        module, missing = loaded(kind, files.name, config, **files.options)
    require_matching([key for key in missing if not _is_of_the_head(key)])
    classifier = _classifier(module, processor_in(files) or processor_in(base), matched)
    stated = {key: checkpoint.stated.get(key) for key in ("mean", "std")} if checkpoint else {}
    return replace(classifier, has_head=not missing, preprocessing=classifier.preprocessing.stating(**stated))


@quietly()
def from_module(module: Any) -> Classifier:
    """As `transformers` would build it again. The caller checks that this is the same function."""
    kind, config = type(module), copy.deepcopy(module.config)
    if getattr(transformers, kind.__name__, None) is not kind:
        raise InputError("it is not one of the library's own classes.")
    matched = _matched(kind, config, module.state_dict())
    config.architectures = [kind.__name__]
    has_head = kind is _class_for(config)
    rebuilt, missing = loaded(_class_for(config), None, config, state_dict=matched.weights)
    if has_head and missing:
        raise InputError("its head is not the library's.")
    return replace(_classifier(rebuilt, processor_of_module(module), matched), has_head=not missing)


@quietly()
def build(architecture: Architecture, weights: Mapping[str, Tensor], names: list[str]) -> nn.Module:
    """With these weights, under the names of its files or of its modules. They may leave out the head."""
    settings = {key: value for key, value in architecture.arguments.items() if _is_of_the_function(key)}
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
    config = AutoConfig.for_model(**settings, **labels, **merging_mark(names))
    config.num_labels = len(names)  # which PVT does not take from `id2label`
    kind = getattr(transformers, architecture.name)
    if not issubclass(kind, transformers.PreTrainedModel):
        raise InputError(f"`transformers` has no model {architecture.name}.")
    module, missing = loaded(kind, None, config, state_dict=dict(weights))
    require_matching([key for key in missing if not _is_of_the_head(key)])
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
    return AutoImageProcessor.from_pretrained(
        files.name, backend="pil", trust_remote_code=False, **files.options
    )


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


def _classifier(module: Any, processor: Any, matched: Matched | None) -> Classifier:
    config = module.config
    names, doubts = class_names(config)
    return Classifier(
        module.eval(),
        Architecture(type(module).__name__, function_of(config), "transformers"),
        preprocessing_of(module, processor),
        names,
        {"processor": processor and processors.config_of(processor)},
        matched,
        warnings=doubts,
        merges_names=hasattr(config, MERGES_NAMES),
        guessed_pixels=processor is None and config.model_type != "timm_wrapper",
    )


def class_names(config: Any) -> tuple[list[str], list[str]]:
    """The names that `id2label` gives the rows, and any warning about them."""
    by_row = {str(row): str(name) for row, name in (config.id2label or {}).items()}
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
    if config.model_type == "shieldgemma2":
        raise InputError("it answers a question in words about a picture, and has no classes of its own.")
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"`transformers` has no image classifier of its type, '{config.model_type}'.")
    kinds = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    kinds = kinds if isinstance(kinds, tuple | list) else (kinds,)
    return next((kind for kind in kinds if kind.__name__ in (config.architectures or ())), kinds[0])


def _matched(kind: Any, config: Any, weights: Mapping[str, Tensor]) -> Matched:
    """It gives `config` as many labels as the head has."""
    marked = copy.deepcopy(config)
    marked.num_labels = MARKED_OUTPUTS
    with torch.device("meta"):
        blank = kind(marked)
    matched = match(blank, weights, saved_as=weights_as_in_files(blank), unused=_UNUSED.pattern)
    if matched.outputs not in (0, config.num_labels):
        config.num_labels = matched.outputs
    return matched


def _adapted(kind: Any, config: Any, base: ModelFiles, adapter: ModelFiles) -> tuple[Any, set[str]]:
    """The model, and the keys that neither the base nor the adapter had weights for."""
    saved = adapter_weights(adapter)
    # Given the folder, the library would apply an adapter that lies in it, and pass over what does not fit.
    weights = {k: v.clone() for file in base.weight_files() for k, v in read_checkpoint(file).weights.items()}
    # An adapter is usually trained with a head of its own, for other classes than the base's.
    heads = {key: w for key, w in saved.items() if "classifier" in key and "lora_" not in key and w.ndim}
    if heads and (outputs := len(list(heads.values())[-1])) != config.num_labels:
        config.num_labels = outputs
    module, missing = loaded(kind, None, config, state_dict={k: weights[k] for k in weights.keys() - heads})
    return with_adapter(module, adapter.json(ADAPTER_CONFIG), saved), missing - saved.keys()


def loaded(kind: Any, name: str | None, config: Any, **options: Any) -> tuple[Any, set[str]]:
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
    require_matching(odd)
    return module, set(report["missing_keys"])


def require_one_class_an_image(config: Any) -> None:
    if config.problem_type in ("multi_label_classification", "regression"):
        raise InputError(
            f"its problem_type is {config.problem_type}, and AudoFormer gives an image one class."
        )


def _is_of_the_head(key: str) -> bool:
    return bool(re.search(r"classifier|head|fc|final_layer\.", key)) and ".mlp." not in key


def function_of(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if _is_of_the_function(key)}


def _is_of_the_function(key: str) -> bool:
    return not key.startswith("_") and key not in _NOT_OF_THE_FUNCTION
