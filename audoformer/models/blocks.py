"""Find what --train-blocks counts in any module: a convolutional network's stages, or another's blocks."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from torch import nn


class Blocks(NamedTuple):
    names: list[str]
    parameters: list[list[str]]
    """Those of each block, and last those that run after every block. The stem's are in none."""


def find_blocks(module: nn.Module, run: Callable[[], object]) -> Blocks:
    """`run` calls the module once, which shows the order that its parts work in."""
    called: dict[str, int] = {}

    def note(name: str) -> Callable[..., None]:
        def hook(*_: object) -> None:
            called.setdefault(name, len(called))

        return hook

    hooks = [part.register_forward_pre_hook(note(name)) for name, part in module.named_modules()]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()

    def times(name: str) -> list[int]:
        return [time for inner, time in called.items() if f"{inner}.".startswith(f"{name}.")]

    names = sorted(filter(times, _numbered_siblings(module)), key=lambda name: min(times(name)))
    starts = [min(times(name)) for name in names] + [max(times(names[-1])) + 1 if names else 0]
    parameters: list[list[str]] = [[] for _ in starts]
    for key, _ in module.named_parameters():
        owner = key
        while owner and owner not in called:
            owner = owner.rpartition(".")[0]
        if block := bisect_right(starts, called.get(owner, 0)):
            parameters[block - 1].append(key)
    return Blocks(names, parameters)


def _numbered_siblings(module: nn.Module, path: str = "") -> list[str]:
    """The outermost series, such as `layer1` to `layer4`, on the way to where most of the weights are."""
    series: dict[str, list[tuple[str, nn.Module]]] = defaultdict(list)
    for name, child in module.named_children():
        if _size(child):
            series[re.sub(r"\d+[a-z]?", "", name)].append((path + name, child))
    if not series:
        return [path.removesuffix(".")] if path else []
    heaviest = max(series.values(), key=lambda members: sum(_size(child) for _, child in members))
    if len(heaviest) > 1:
        return [name for name, _ in heaviest]
    return _numbered_siblings(heaviest[0][1], f"{heaviest[0][0]}.")


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)
