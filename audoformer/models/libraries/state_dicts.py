"""Match the keys of a user's state dict to a model's, and load it.

The number of classes is not known beforehand. So the matching is done against a template: the same model,
built with `TEMPLATE_OUTPUTS` outputs.
"""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from audoformer.errors import InputError, some_of
from audoformer.models.libraries import weight_norm
from audoformer.models.libraries.classifier import Classifier

HEADLESS = "it has no linear classification head. To train one, give it to `source` as --backbone."
TEMPLATE_OUTPUTS = 997
"""No layer but the head has this many rows, which is how the head's weights are recognised."""
# What DataParallel, torch.compile, FSDP, activation checkpointing, Fabric and Opacus add to any part's keys.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|(_\w+)?_module)\.")


def match_keys(
    template: nn.Module,
    weights: Mapping[str, Tensor],
    *,
    other_names: Mapping[str, Tensor] | None = None,
    renames: Mapping[str, str] | None = None,
    ignored: re.Pattern[str] | None = None,
) -> dict[str, str]:
    """Map each key of `weights` that belongs to the model to the model's name for it.

    Args:
        other_names: the template's weights under further names that its library accepts.
        renames: patterns in former names of its layers, each with its present form.
        ignored: a pattern of keys that the model does not need.
    """
    expected = template.state_dict() | dict(other_names or {})
    keys = _strip_prefixes(weights, expected, renames or {}, ignored)
    unsaved = _unsaved_buffers(template, expected)
    keys = {key: name for key, name in keys.items() if name not in unsaved}

    head_layers = {_layer_of(name) for name in _head_names(expected)}
    for layer in head_layers - {_layer_of(name) for name in keys.values()}:
        keys |= _keys_of_sequential_head(layer, keys, expected)
    return keys


def under_model_names(
    template: nn.Module, weights: Mapping[str, Tensor], keys: Mapping[str, str]
) -> dict[str, Tensor]:
    """The weights that `match_keys` matched, renamed. A layer under `weight_norm` gets its plain weight."""
    state = {name: weights[key] for key, name in keys.items()}
    expected = template.state_dict()
    for name, (direction, magnitude) in weight_norm.pairs_in(state).items():
        is_by_row = state[magnitude].shape == weight_norm.magnitude_of(state[direction]).shape
        if name in expected and is_by_row:
            state[name] = weight_norm.joined(state.pop(direction), state.pop(magnitude))
    return state


def count_outputs(template_state: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> int:
    """The number of rows that the head has in `state`, or 0 if it has no head."""
    return next((len(state[name]) for name in _head_names(template_state) if name in state), 0)


def head_warnings(template: nn.Module, keys: Mapping[str, str]) -> list[str]:
    """A warning if the head's linear layer came third or later in a `Sequential` that the model lacks."""
    for layer in {_layer_of(name) for name in _head_names(template.state_dict())}:
        for key, name in keys.items():
            unwrapped = _WRAPPERS.sub("", key)
            was_moved = name.startswith(f"{layer}.") and not unwrapped.endswith(name)
            positions = re.findall(r"\.(\d+)(?=\.)", unwrapped)
            if was_moved and positions and int(positions[-1]) > 1:
                return [
                    "The head has layers before its linear one, which a state dict does not show. They are "
                    "taken for dropout; if they are not, give the module in Python."
                ]
    return []


def remember_keys(classifier: Classifier, weights: Mapping[str, Tensor], keys: Mapping[str, str]) -> None:
    """Note on the classifier what an export needs to give back a state dict with the keys of `weights`."""
    if keys != {name: name for name in classifier.module.state_dict()}:
        classifier.origin.keys = dict(keys)
    classifier.unused_weights = {
        key: weight.to("cpu", copy=True) for key, weight in weights.items() if key not in keys
    }


def fill(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Give the module a copy of these weights, and return it in eval mode."""
    # The module's own state dict is refilled, since it carries the layers' versions.
    state: Any = module.state_dict()
    counters = {key: torch.tensor(0) for key in state if key.endswith("num_batches_tracked")}
    weights = counters | dict(weights)
    mismatched = state.keys() ^ weights.keys()
    mismatched |= {key for key in state.keys() & weights.keys() if state[key].shape != weights[key].shape}
    refuse_mismatched(mismatched - _unsaved_buffers(module, state))
    for key, own in list(state.items()):
        state[key] = weights[key].detach().to("cpu", own.dtype, copy=True)
    module.load_state_dict(state, assign=True)
    return module.eval()


def layer_versions(module: nn.Module) -> dict[str, int]:
    """The versions that a state dict must carry: MNASNet refuses one without. BatchNorm needs none."""
    return {
        name: layer._version
        for name, layer in module.named_modules()
        if layer._version != 1 and not hasattr(layer, "running_mean")
    }


def with_versions(
    state: dict[str, Tensor], versions: Mapping[str, int], keys: Mapping[str, str]
) -> dict[str, Tensor]:
    """Attach the `layer_versions` to a state dict, whose `keys` may have wrappers around the layers."""
    if not versions:
        return state
    versioned: Any = OrderedDict(state)
    versioned._metadata = {}
    for layer, version in versions.items():
        for key, name in keys.items():
            if not layer or name.startswith(f"{layer}."):
                wrapped_layer = key.removesuffix(name.removeprefix(layer)).removesuffix(".")
                versioned._metadata[wrapped_layer] = {"version": version}
    return versioned


def refuse_mismatched(keys: Collection[str]) -> None:
    """Raise if there are any `keys` at which the weights and the model differ."""
    if keys:
        raise InputError(f"its weights do not match its architecture, at {some_of(sorted(keys), 3)}.")


def renamed(key: str, renames: Mapping[str, str]) -> str:
    """The key after each of these regular expressions has been replaced, in order."""
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key)
    return key


def _strip_prefixes(
    weights: Mapping[str, Tensor],
    expected: Collection[str],
    renames: Mapping[str, str],
    ignored: re.Pattern[str] | None,
) -> dict[str, str]:
    """Map the model's keys to its names. It may be one attribute of a larger module, as in Lightning."""
    known = {_WRAPPERS.sub("", name): name for name in expected}
    unwrapped = {key: renamed(_WRAPPERS.sub("", key), renames) for key in weights}
    prefix = _commonest_prefix(unwrapped.values(), known)
    # If two models differ only by a wrapper, this keeps one of them, and the other is refused below.
    key_of = {name.removeprefix(prefix): key for key, name in unwrapped.items() if name.startswith(prefix)}

    top_level_names = {name.partition(".")[0] for name in known}
    matched, skipped = {}, set()
    for name, key in key_of.items():
        if name not in known and ignored and ignored.search(name):
            skipped.add(key)
        elif name.partition(".")[0] in top_level_names:
            matched[key] = known.get(name, name)

    leftover = sorted(weights.keys() - matched.keys() - skipped)
    other_layers = [key for key in leftover if _may_change_predictions(key, weights[key])]
    if len(other_layers) > len(matched):  # more likely another architecture than a wrapper
        refuse_mismatched(other_layers)
    if other_layers:
        raise InputError(
            f"beside the model it has other layers ({some_of(other_layers, 3)}). In Python, give the module. "
            "Or save the inner model's state dict, and give any normalisation as --mean and --std."
        )
    return matched


def _commonest_prefix(keys: Collection[str], known: Collection[str]) -> str:
    """The prefix, such as `model.`, whose removal turns the most keys into known names."""
    counts: Counter[str] = Counter()
    for key in keys:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        counts.update(key[:start] for start in starts if key[start:] in known)
    return counts.most_common(1)[0][0] if counts else ""


def _may_change_predictions(key: str, weight: Tensor) -> bool:
    """A loss's class weights and a metric's counts are harmless vectors. A matrix is another layer."""
    return (weight.ndim > 1 and weight.is_floating_point()) or key.endswith(("mean", "std"))


def _keys_of_sequential_head(
    layer: str, keys: Mapping[str, str], expected: Collection[str]
) -> dict[str, str]:
    """Match a head that the user replaced by `Sequential(Dropout, Linear)`: `fc.1.weight` is `fc.weight`."""
    stem = re.sub(r"\.\d+$", "", layer)
    pattern = re.compile(rf"{re.escape(stem)}(?:\.(?P<position>\d+))*(?P<weight>\.\D.*)")
    found, positions = {}, set()
    for key, name in keys.items():
        match = pattern.fullmatch(name)
        if match and name not in expected:
            found[key] = layer + match["weight"]
            positions.add(match["position"])
    return found if len(positions) == 1 else {}


def _head_names(template_state: Mapping[str, Tensor]) -> list[str]:
    return [name for name, weight in template_state.items() if weight.shape[:1] == (TEMPLATE_OUTPUTS,)]


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _unsaved_buffers(module: nn.Module, saved: Collection[str]) -> set[str]:
    """Buffers that the module computes itself. Older releases of its library may have saved them."""
    return {name for name, _ in module.named_buffers() if name not in saved}
