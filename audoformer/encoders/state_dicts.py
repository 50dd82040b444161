"""Match a state dict to a model."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from audoformer.errors import InputError, some_of

HEADLESS = "it has no linear classification head. To train one, give it to `source` as --backbone."
# A number of outputs that no layer but the head has, which is how the head's weights are told apart.
_MARKED_OUTPUTS = 997


class Matched(NamedTuple):
    weights: dict[str, Tensor]
    """Under the model's names."""
    outputs: int
    """Of the head; 0 if there is none."""
    renamed: dict[str, str]
    """The names that the head's weights came under, where they differ."""


def without_prefix(weights: Mapping[str, Tensor], expected: Collection[str]) -> dict[str, Tensor]:
    """The model's own part of `weights`, which a wrapper may have prefixed and put others' beside."""
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    prefixes = Counter(
        key[:start]
        for key in weights
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in expected
    )
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    parts = {key.partition(".")[0] for key in expected}
    own = {key for key in weights if key.startswith(prefix)}
    inner = {key.removeprefix(prefix): value for key, value in weights.items() if key in own}
    # A loss's class weights and a metric's counts are vectors. A matrix is another layer, or another model.
    others = [
        key for key in weights.keys() - own if weights[key].ndim > 1 and weights[key].is_floating_point()
    ]
    outside = (weights.keys() - own) | {key for key in inner if key.partition(".")[0] not in parts}
    if others := others + [key for key in outside - set(others) if re.search(r"(mean|std)$", key)]:
        raise InputError(
            f"beside the model it has other layers ({some_of(sorted(others), 3)}). In "
            "Python, give the module. "
            "Or save the inner model's state dict, and give any normalisation as --mean and --std."
        )
    return {key: value for key, value in inner.items() if value.ndim > 1 or key.partition(".")[0] in parts}


def match(build: Callable[[int], nn.Module], weights: Mapping[str, Tensor]) -> Matched:
    """`build` makes the model for a number of outputs."""
    expected = {key: value.shape for key, value in build(_MARKED_OUTPUTS).state_dict().items()}
    state, renamed = without_prefix(weights, expected), {}
    head = [key for key, shape in expected.items() if shape[:1] == (_MARKED_OUTPUTS,)]
    for key in head:
        # A head of `Sequential(Dropout, Linear)` has its layer's position in its names.
        found = [other for other in state if _unnumbered(other) == _unnumbered(key) and other not in expected]
        if key not in state and len(found) == 1:
            state[key], renamed[key] = state.pop(found[0]), found[0]
    return Matched(state, next((len(state[key]) for key in head if key in state), 0), renamed)


def fill(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """The module, in eval mode, with a copy of these weights."""
    own = module.state_dict()
    weights = {key: torch.tensor(0) for key in own if key.endswith("num_batches_tracked")} | dict(weights)
    unsaved = {name for name, _ in module.named_buffers()} - own.keys()  # older releases saved some
    weights = {key: value for key, value in weights.items() if key not in unsaved}
    shapes = [{(key, tensor.shape) for key, tensor in state.items()} for state in (own, weights)]
    if odd := sorted({key for key, _ in shapes[0] ^ shapes[1]}):
        raise InputError(f"its weights do not match its architecture, at {some_of(odd, 3)}.")
    copies = {key: value.detach().to("cpu", own[key].dtype, copy=True) for key, value in weights.items()}
    module.load_state_dict(copies, assign=True)
    return module.eval()


def _unnumbered(key: str) -> str:
    return re.sub(r"\.\d+\.", ".", key)
