"""Find what --train-blocks counts in any module: a convolutional network's stages, or another's blocks."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import nn


class Blocks(NamedTuple):
    names: list[str]
    parameters: list[list[str]]
    """The parameter names of each block, and then of the layers after the last. The stem's are left out."""


def find_blocks(module: nn.Module, run: Callable[[], object]) -> Blocks:
    """The module's blocks in the order in which they run. `run` must call the module once."""
    call_order = _call_order(module, run)

    def calls_within(block: str) -> list[int]:
        return [order for name, order in call_order.items() if f"{name}.".startswith(f"{block}.")]

    names = [name for name in _numbered_siblings(module) if calls_within(name)]
    names.sort(key=lambda name: min(calls_within(name)))
    starts = [min(calls_within(name)) for name in names]
    starts.append(max(calls_within(names[-1])) + 1 if names else 0)

    # A parameter belongs to the last block that started before its layer ran.
    parameters: list[list[str]] = [[] for _ in starts]
    for key, _ in module.named_parameters():
        layer = key
        while layer and layer not in call_order:
            layer = layer.rpartition(".")[0]
        blocks_started = bisect_right(starts, call_order.get(layer, 0))
        if blocks_started:
            parameters[blocks_started - 1].append(key)
    return Blocks(names, parameters)


def _call_order(module: nn.Module, run: Callable[[], object]) -> dict[str, int]:
    """Number the submodules in the order in which `run` first calls them."""
    order: dict[str, int] = {}

    def note(name: str, *_: object) -> None:
        order.setdefault(name, len(order))

    hooks = [part.register_forward_pre_hook(partial(note, name)) for name, part in module.named_modules()]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    return order


def _numbered_siblings(module: nn.Module, path: str = "") -> list[str]:
    """The outermost numbered series, such as `layer1` to `layer4`, that has most of the weights."""
    series: dict[str, list[tuple[str, nn.Module]]] = defaultdict(list)
    for name, child in module.named_children():
        if _weight_count(child):
            series[re.sub(r"\d+[a-z]?", "", name)].append((path + name, child))
    if not series:
        return [path.removesuffix(".")] if path else []
    heaviest = max(series.values(), key=lambda members: sum(_weight_count(child) for _, child in members))
    if len(heaviest) > 1:
        return [name for name, _ in heaviest]
    name, child = heaviest[0]
    return _numbered_siblings(child, f"{name}.")


def _weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)
