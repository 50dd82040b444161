"""`transformers`' image classifiers: loaded from its files or a live module, and saved as its files."""

import copy
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
from audoformer.models.libraries import processors, state_dicts, timm_models, vit_conversion
from audoformer.models.libraries.checkpoints import read_state_dict
from audoformer.models.libraries.class_names import MERGES_NAMES, merging_mark, names_fit
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.joining import exportable_origin, joined_weights, output_names
from audoformer.models.libraries.lora import adapter_weights, with_adapter
from audoformer.models.libraries.model_files import ADAPTER_CONFIG, ModelFiles
from audoformer.models.libraries.training_settings import TrainingSettings
from audoformer.models.network import AudoFormer
from audoformer.models.origin import Origin
from audoformer.models.vit_backbone import ViTBackbone

# The entries of a config that are about its classes or about how it runs, and not about its layers.
_NOT_ARCHITECTURE = (
    *("id2label", "label2id", "num_labels", MERGES_NAMES),
    *("dtype", "torch_dtype", "attn_implementation"),
)
# Weights that a checkpoint may have and a classifier may lack.
_UNNEEDED_KEYS = re.compile(r"pooler\.|mask_token|relative_position_index|position_ids|num_batches_tracked")


@contextmanager
def quietly() -> Iterator[None]:
    """Call `transformers` without its progress bars and reports, and leave the random state as it was."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    showed_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except pickle.UnpicklingError as error:
        raise InputError("its pickle is damaged or holds more than weights.") from error
    finally:
        logging.set_verbosity(verbosity)
        if showed_bars:
            logging.enable_progress_bar()


@quietly()
def load(files: ModelFiles, weights: Mapping[str, Tensor] | None, settings: TrainingSettings) -> Classifier:
    """Load a model or a PEFT adapter, with a checkpoint's `weights` or else with its own."""
    has_adapter = files.find(ADAPTER_CONFIG) is not None
    if has_adapter and weights is not None:
        raise InputError(
            "--backbone names an adapter. Give the base model that the checkpoint has weights for."
        )
    base = _base_of_adapter(files) if has_adapter else files
    with_config = files if files.find("config.json") else base
    config = AutoConfig.from_pretrained(with_config.name, trust_remote_code=False, **with_config.options)
    require_single_label(config)
    model_class = _classifier_class(config)

    if weights is not None:
        classifier, missing = _from_weights(model_class, config, weights, processor_in(files))
        classifier.preprocessing = classifier.preprocessing.stating(settings.mean, settings.std)
    else:
        if has_adapter:
            module, missing = _with_merged_adapter(model_class, config, base, files)
        else:
            files.weight_files()  # `transformers` would report any failed download as a missing file
            module, missing = from_pretrained(model_class, files.name, config, **files.options)
        classifier = _as_classifier(module, missing, processor_in(files) or processor_in(base))
    _refuse_missing_backbone_weights(missing)
    return classifier


@quietly()
def load_module(module: Any) -> Classifier:
    """Build a live module again from its config. The caller checks that it computes the same function."""
    own_class = type(module)
    if getattr(transformers, own_class.__name__, None) is not own_class:
        raise InputError("it is not one of the library's own classes.")
    config = copy.deepcopy(module.config)
    config.architectures = [own_class.__name__]
    classifier, missing = _from_weights(own_class, config, module.state_dict(), processor_of_module(module))
    if missing and own_class is _classifier_class(config):
        raise InputError("its head is not the library's.")
    return classifier


@quietly()
def save(model: AudoFormer, folder: Path) -> None:
    """Write the files that `from_pretrained` reads, with an image processor."""
    module = original_module(model)
    module.save_pretrained(folder)
    if module.config.model_type != "timm_wrapper":  # whose config holds its preprocessing
        processor = processors.processor_for(model.preprocessing, exportable_origin(model).processor)
        processor.save_pretrained(folder)


def original_module(model: AudoFormer, spare_rows: int = 0) -> Any:
    """The `transformers` module that computes what `model` does."""
    architecture = model.backbone.architecture
    if isinstance(model.backbone, ViTBackbone):
        config = exportable_origin(model).config | {"image_size": model.preprocessing.image_size}
        with_teacher = model.backbone.pooling == "class+distillation"
        architecture = Architecture(vit_conversion.class_name(config, with_teacher), config, "transformers")
    names = output_names(model) + [f"spare row {row}" for row in range(spare_rows)]
    return build(architecture, joined_weights(model, spare_rows), names)


@quietly()
def build(architecture: Architecture, weights: Mapping[str, Tensor], names: list[str]) -> nn.Module:
    """The model with these weights, named as in its files or as in its modules. They may lack the head."""
    config = AutoConfig.for_model(
        **architecture_entries(architecture.arguments),
        **merging_mark(names),
        id2label=dict(enumerate(names)),
        label2id={name: row for row, name in enumerate(names)},
    )
    config.num_labels = len(names)  # PVT does not take it from `id2label`
    model_class = getattr(transformers, architecture.name)
    if not issubclass(model_class, transformers.PreTrainedModel):
        raise InputError(f"`transformers` has no model {architecture.name}.")
    module, missing = from_pretrained(model_class, None, config, state_dict=dict(weights))
    _refuse_missing_backbone_weights(missing)
    return module


def from_pretrained(model_class: Any, name: str | None, config: Any, **options: Any) -> tuple[Any, set[str]]:
    """The model in fp32, and the keys that it found no weights for. Weights that do not fit are refused."""
    module, report = model_class.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    mismatched = [key for key, *_ in report["mismatched_keys"]]
    if not report["missing_keys"]:  # a model without a head may be one part of any larger model
        mismatched += [key for key in report["unexpected_keys"] if not _UNNEEDED_KEYS.search(key)]
    state_dicts.refuse_mismatched(mismatched)
    return module, set(report["missing_keys"])


@quietly()
def weights_as_in_files(module: Any) -> dict[str, Tensor]:
    """The state dict under its names in saved files. Those stay when a release renames the modules."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(module, module.state_dict()))


def architecture_entries(config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a config that describe the model's layers."""
    return {
        key: value
        for key, value in config.items()
        if not key.startswith("_") and key not in _NOT_ARCHITECTURE
    }


def processor_in(files: ModelFiles) -> Any:
    """The model's image processor, or None if its files have none."""
    if not files.find("preprocessor_config.json", "processor_config.json"):
        return None
    return AutoImageProcessor.from_pretrained(
        files.name, backend="pil", trust_remote_code=False, **files.options
    )


def processor_of_module(module: Any) -> Any:
    """The image processor in the files that a live module was loaded from, if they can still be read."""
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


def require_single_label(config: Any) -> None:
    if config.problem_type in ("multi_label_classification", "regression"):
        raise InputError(
            f"its problem_type is {config.problem_type}, and AudoFormer gives an image one class."
        )


def _as_classifier(module: Any, missing: set[str], processor: Any) -> Classifier:
    config = module.config
    names, warnings = _class_names(config)
    return Classifier(
        module.eval(),
        Architecture(type(module).__name__, architecture_entries(config.to_dict()), "transformers"),
        preprocessing_of(module, processor),
        Origin("transformers", processor=processors.config_of(processor) if processor else None),
        has_head=not missing,
        names=names,
        merges_names=hasattr(config, MERGES_NAMES),
        guessed_preprocessing=processor is None and config.model_type != "timm_wrapper",
        warnings=warnings,
    )


def _from_weights(
    saved_class: Any, config: Any, weights: Mapping[str, Tensor], processor: Any
) -> tuple[Classifier, set[str]]:
    """The classifier with the state dict of a `saved_class`, and the keys that it has no weights for."""
    template_config = copy.deepcopy(config)
    template_config.num_labels = state_dicts.TEMPLATE_OUTPUTS
    with torch.device("meta"):
        template = saved_class(template_config)
    in_files = weights_as_in_files(template)
    keys = state_dicts.match_keys(template, weights, other_names=in_files, ignored=_UNNEEDED_KEYS)
    state = state_dicts.under_model_names(template, weights, keys)
    outputs = state_dicts.count_outputs(template.state_dict() | in_files, state)

    names, _ = _class_names(config)
    if outputs not in (0, config.num_labels):
        config.num_labels = outputs  # which resets the names
    module, missing = from_pretrained(_classifier_class(config), None, config, state_dict=state)
    classifier = _as_classifier(module, missing, processor)
    if names_fit(names, outputs):
        classifier.names = names
    classifier.warnings += state_dicts.head_warnings(template, keys)
    state_dicts.remember_keys(classifier, weights, keys)
    return classifier, missing


def _base_of_adapter(adapter: ModelFiles) -> ModelFiles:
    """The files of the model that an adapter applies to. They may be in the adapter's own folder."""
    if adapter.find("config.json") and adapter.weight_files():
        return adapter
    settings = adapter.json(ADAPTER_CONFIG)
    name = settings["base_model_name_or_path"]
    if settings.get("revision") and not Path(name).is_dir():
        name = f"{name}@{settings['revision']}"
    return ModelFiles(name)


def _with_merged_adapter(
    model_class: Any, config: Any, base: ModelFiles, adapter: ModelFiles
) -> tuple[Any, set[str]]:
    """The model, and the keys that neither the base nor the adapter has weights for."""
    saved = adapter_weights(adapter)
    # An adapter is usually trained with a head of its own, for other classes than the base's.
    head_keys = [key for key in saved if "classifier" in key and "lora_" not in key and saved[key].ndim]
    if head_keys and len(saved[head_keys[-1]]) != config.num_labels:
        config.num_labels = len(saved[head_keys[-1]])
    # We read the weights ourselves. Given the folder, `transformers` would apply an adapter that lies in it,
    # and skip whatever does not fit.
    weights: dict[str, Tensor] = {}
    for file in base.weight_files():
        weights |= {
            key: weight.clone() for key, weight in read_state_dict(file).items() if key not in head_keys
        }
    module, missing = from_pretrained(model_class, None, config, state_dict=weights)
    return with_adapter(module, adapter.json(ADAPTER_CONFIG), saved), missing - saved.keys()


def _class_names(config: Any) -> tuple[list[str], list[str]]:
    """The names that the config gives the head's rows, and any warning about them."""
    id2label = {str(row): str(name) for row, name in (config.id2label or {}).items()}
    names = [id2label.get(str(row), f"LABEL_{row}") for row in range(config.num_labels)]
    if id2label and not names_in_order(id2label):
        return names, ["The model's id2label does not number its rows from 0, so its names may be shifted."]
    from_label2id = names_in_order({str(row): name for name, row in (config.label2id or {}).items()})
    if len(from_label2id) != len(names) or are_nameless(from_label2id):
        return names, []
    if are_nameless(names):
        return from_label2id, []
    if from_label2id != names and sorted(from_label2id) == sorted(names):
        return names, [
            "The model's id2label and label2id differ in order. As in `transformers`, id2label counts."
        ]
    return names, []


def _classifier_class(config: Any) -> Any:
    """DeiT and a few others have two classifier classes, and the config names the one that was saved."""
    if config.model_type == "shieldgemma2":
        raise InputError("it answers a question in words about a picture, and has no classes of its own.")
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"`transformers` has no image classifier of its type, '{config.model_type}'.")
    classes = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if not isinstance(classes, tuple | list):
        return classes
    saved_as = config.architectures or ()
    return next((model_class for model_class in classes if model_class.__name__ in saved_as), classes[0])


def _refuse_missing_backbone_weights(missing: set[str]) -> None:
    def is_in_head(key: str) -> bool:
        return re.search(r"classifier|head|fc|final_layer\.", key) is not None and ".mlp." not in key

    state_dicts.refuse_mismatched([key for key in missing if not is_in_head(key)])
