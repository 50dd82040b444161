"""Match a state dict to a model."""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from audoformer.errors import InputError, some_of
from audoformer.models.libraries import weight_norm

HEADLESS = "it has no linear classification head. To train one, give it to `source` as --backbone."
MARKED_OUTPUTS = 997
"""A number of outputs that no layer but the head has, which is how the head's weights are told apart."""
# What DataParallel, torch.compile, FSDP, activation checkpointing, Fabric and Opacus put around any part.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|(_\w+)?_module)\.")


class Matched(NamedTuple):
    weights: dict[str, Tensor]
    """Under the model's names."""
    outputs: int
    """Of the head; 0 if there is none."""
    keys: dict[str, str]
    """The model's name for each key that it uses."""
    unused: dict[str, Tensor]
    """What else came with them, such as a loss's weights or an auxiliary head."""
    head_position: int
    """Of the head's linear layer, if it came in a `Sequential` that the model does not have."""


def match(
    marked: nn.Module,
    weights: Mapping[str, Tensor],
    *,
    saved_as: Mapping[str, Tensor] | None = None,
    renames: Mapping[str, str] | None = None,
    unused: str = "$^",
) -> Matched:
    """`marked` is the model with `MARKED_OUTPUTS`. Its library may know its weights by other names too.

    Those are `saved_as`, or come from the patterns in `renames`. Keys that match `unused` are set aside.
    """
    expected = marked.state_dict() | dict(saved_as or {})
    unsaved = {name for name, _ in marked.named_buffers()} - expected.keys()  # older releases saved some
    keys = _own_names(weights, expected, renames or {}, unused)
    keys = {key: name for key, name in keys.items() if name not in unsaved}
    head, position = [name for name, value in expected.items() if value.shape[:1] == (MARKED_OUTPUTS,)], 0
    for layer in {name.rpartition(".")[0] for name in head} - {n.rpartition(".")[0] for n in keys.values()}:
        # A head of `Sequential(Dropout, Linear)` has its layer's position in its names.
        stem = re.escape(re.sub(r"\.\d+$", "", layer))
        found = {
            k: m for k, name in keys.items() if (m := re.fullmatch(rf"{stem}(?:\.(\d+))*(\.\D.*)", name))
        }
        found = {key: parts for key, parts in found.items() if parts[0] not in expected}
        if len(positions := {parts[1] for parts in found.values()}) == 1:
            keys |= {key: layer + parts[2] for key, parts in found.items()}
            position = int(positions.pop() or 0)
    state = {name: weights[key] for key, name in keys.items()}
    for name, (direction, magnitude) in weight_norm.pairs_in(state).items():
        if name in expected and state[magnitude].shape == weight_norm.magnitude_of(state[direction]).shape:
            state[name] = weight_norm.joined(state.pop(direction), state.pop(magnitude))
    outputs = next((len(state[name]) for name in head if name in state), 0)
    return Matched(state, outputs, keys, {k: w for k, w in weights.items() if k not in keys}, position)


def fill(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """The module, in eval mode, with a copy of these weights."""
    own: Any = module.state_dict()  # which also tells each layer that its weights are in today's form
    weights = {key: torch.tensor(0) for key in own if key.endswith("num_batches_tracked")} | dict(weights)
    shapes = [{(key, tensor.shape) for key, tensor in state.items()} for state in (own, weights)]
    unsaved = {name for name, _ in module.named_buffers()} - own.keys()
    require_matching({key for key, _ in shapes[0] ^ shapes[1]} - unsaved)
    own.update({key: weights[key].detach().to("cpu", value.dtype, copy=True) for key, value in own.items()})
    module.load_state_dict(own, assign=True)
    return module.eval()


def layer_versions(module: nn.Module) -> dict[str, int]:
    """Those that a state dict must carry: MNASNet refuses one without. BatchNorm needs none."""
    layers = ((name, layer) for name, layer in module.named_modules() if not hasattr(layer, "running_mean"))
    return {name: layer._version for name, layer in layers if layer._version != 1}


def with_versions(
    state: dict[str, Tensor], versions: Mapping[str, int], keys: Mapping[str, str]
) -> dict[str, Tensor]:
    """`keys` has the model's name for each key of `state`, and so shows the wrappers around each layer."""
    if not versions:
        return state
    marked: Any = OrderedDict(state)
    marked._metadata = {
        key.removesuffix(name.removeprefix(layer)).removesuffix("."): {"version": version}
        for layer, version in versions.items()
        for key, name in keys.items()
        if name.startswith(f"{layer}.") or not layer
    }
    return marked


def require_matching(odd_keys: Collection[str]) -> None:
    if odd_keys:
        raise InputError(f"its weights do not match its architecture, at {some_of(sorted(odd_keys), 3)}.")


def renamed(key: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key)
    return key


def _own_names(
    weights: Mapping[str, Tensor], expected: Collection[str], renames: Mapping[str, str], unused: str
) -> dict[str, str]:
    """For the model's own part of `weights`, which wrappers may have prefixed and put others' beside."""
    known = {_WRAPPERS.sub("", name): name for name in expected}
    bare = {key: renamed(_WRAPPERS.sub("", key), renames) for key in weights}
    prefixes = Counter(
        key[:start]
        for key in bare.values()
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in known
    )
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    # Of two models that differ only by a wrapper, one is left outside.
    inner = {name.removeprefix(prefix): key for key, name in bare.items() if name.startswith(prefix)}
    parts = {name.partition(".")[0] for name in known}
    own = {key: known.get(name, name) for name, key in inner.items() if name.partition(".")[0] in parts}
    passed_over = {key for name, key in inner.items() if name not in known and re.search(unused, name)}
    # A loss's class weights and a metric's counts are vectors. A matrix is another layer, or another model.
    others = [
        key
        for key in sorted(weights.keys() - own.keys() - passed_over)
        if (weights[key].ndim > 1 and weights[key].is_floating_point()) or key.endswith(("mean", "std"))
    ]
    if len(others) > len(own):  # another architecture, more likely than a wrapper
        require_matching(others)
    if others:
        raise InputError(
            f"beside the model it has other layers ({some_of(others, 3)}). In Python, give the module. "
            "Or save the inner model's state dict, and give any normalisation as --mean and --std."
        )
    return {key: name for key, name in own.items() if key not in passed_over}
