"""An adapted model as the state dict or the checkpoint that the user gave: the same keys and entries."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from audoformer.data import label_maps
from audoformer.errors import InputError
from audoformer.models.libraries import vit_conversion, weight_norm
from audoformer.models.libraries.joining import exportable_origin, joined_weights, output_names
from audoformer.models.libraries.state_dicts import with_versions
from audoformer.models.network import AudoFormer


def original_checkpoint(model: AudoFormer) -> dict[str, Any]:
    """The state dict where the user's checkpoint had it, among the same entries, with the present classes."""
    layout = exportable_origin(model).checkpoint
    checkpoint: dict[str, Any] = original_state_dict(model)
    if layout is None:
        return checkpoint
    for key in reversed(layout["path"]):
        checkpoint = {key: checkpoint}
    for key, value in _with_present_classes(ast.literal_eval(layout["entries"]), model).items():
        checkpoint.setdefault(key, value)
    return checkpoint


def original_state_dict(model: AudoFormer) -> dict[str, Tensor]:
    """What the original module's `load_state_dict` takes, once its head has a row for each class.

    A head that had spare rows keeps its size, so that the user's module takes it as it is.
    """
    origin = exportable_origin(model)
    classes = len(output_names(model))
    original_rows = origin.outputs + origin.spare_rows
    rows = original_rows if origin.spare_rows else classes

    if origin.library == "transformers":
        state, weights = _transformers_weights(model, rows - classes)
    else:
        state = joined_weights(model, rows - classes)
        weights = dict(state)
    keys = origin.keys or {origin.renamed.get(name, name): name for name in state}
    for name, (direction, magnitude) in weight_norm.pairs_in(keys.values()).items():
        if name in weights:
            weights[direction] = weights[name]
            weights[magnitude] = weight_norm.magnitude_of(weights[name])

    exported = {}
    for key, name in keys.items():
        if name not in weights:
            raise InputError(f"{origin.library} no longer has a weight {key}. Export it as a folder.")
        exported[key] = weights[name]
    for key, weight in model.backbone.unused_weights.items():
        # An auxiliary head or a loss's class weights fit only as many rows as they came with.
        if rows == original_rows or weight.shape[:1] != (original_rows,):
            exported[key] = weight
    copies = {key: weight.detach().clone().contiguous() for key, weight in exported.items()}
    return with_versions(copies, origin.versions, keys)


def save_state_dict_and_classes(model: AudoFormer, folder: Path) -> None:
    save_file(original_state_dict(model), folder / "model.safetensors", {"format": "pt"})
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in model.rows), encoding="utf-8")


def _transformers_weights(model: AudoFormer, spare_rows: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The module's state dict, and the same with the names in the library's files added."""
    from audoformer.models.libraries import transformers_models  # importing it takes seconds

    module = transformers_models.original_module(model, spare_rows)
    state = module.state_dict()
    weights = state | transformers_models.weights_as_in_files(module)
    config = exportable_origin(model).config
    if config and vit_conversion.is_dinov2(config):
        key = f"{config['model_type']}.embeddings.position_embeddings"
        weights[key] = vit_conversion.positions_at_own_size(weights[key], config)
    return state, weights


def _with_present_classes(entries: Mapping[str, Any], model: AudoFormer) -> dict[str, Any]:
    """Update every entry that named or counted the original classes, at any depth."""
    outputs = exportable_origin(model).outputs
    updated = dict(entries)
    for key, value in entries.items():
        names = label_maps.names_in_order(value) if key in label_maps.KEYS else []
        if len(names) == max(outputs, 2) and len(set(names)) == len(names):
            if names != model.rows:
                updated[key] = _in_form_of(value, model.rows)
        elif key == "num_classes" and value == outputs:
            updated[key] = len(output_names(model))
        elif isinstance(value, Mapping):
            updated[key] = _with_present_classes(value, model)
    return updated


def _in_form_of(original: Any, names: list[str]) -> Any:
    """The names as a list, a mapping from rows to names or one from names to rows, whichever it was."""
    if not isinstance(original, Mapping):
        return type(original)(names)
    first_key, first_value = next(iter(original.items()))
    if not isinstance(first_value, int):
        return {type(first_key)(row): name for row, name in enumerate(names)}
    if len(set(names)) < len(names):
        raise InputError(
            "Its checkpoint gives each class one row, and merged classes have several. Use ONNX."
        )
    return {name: row for row, name in enumerate(names)}
