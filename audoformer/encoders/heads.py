"""Find a classifier's last linear layer, and prove that the logits are that layer's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from audoformer.errors import InputError, first_line
from audoformer.model.module_backbone import HeadSlot, agree, scores_of


class Head(NamedTuple):
    """The logits, as a function of what the module gives once its head is out."""

    layers: list[dict[str, Any]]
    weight: Tensor
    bias: Tensor


@torch.no_grad()
def take_head(module: nn.Module, images: Tensor) -> Head:
    """Replaces the head by a `HeadSlot`. A distilled model has two heads, whose logits it averages."""
    names = {layer: name for name, layer in module.named_modules() if name and _is_linear(layer)}
    called: list[nn.Module] = []
    hooks = [layer.register_forward_pre_hook(lambda layer, _: called.append(layer)) for layer in names]
    logits = logits_of(module, images)
    for hook in hooks:
        hook.remove()
    fitting: list[Any] = [layer for layer in called if len(_matrix(layer)) == logits.shape[1]]
    if not fitting:
        raise InputError(
            f"it must end in a linear layer, and none of its layers gives its {logits.shape[1]:,} outputs."
        )
    for layers in [fitting[-1:]] + [fitting[-2:]] * (len(fitting) > 1):
        described = [_described(names[layer], layer) for layer in layers]
        biases = [torch.zeros(logits.shape[1]) if layer.bias is None else layer.bias for layer in layers]
        head = Head(described, torch.cat(list(map(_matrix, layers)), dim=1), torch.stack(biases).mean(dim=0))
        if _passes_changes_on(module, layers, images, logits):
            put_slots(module, described)
            if _reproduces(module, head, images, logits):
                return head
            for layer in layers:
                module.set_submodule(names[layer], layer)
    cause = "a softmax comes after it" if are_probs(logits) else "something comes after it"
    raise InputError(
        f"its outputs are not those of its last linear layer, `{names[fitting[-1]]}`: {cause}. "
        "Give a model that returns its logits, alone or first."
    )


def are_probs(outputs: Tensor) -> bool:
    """Or their logarithms."""
    return any(agree(rows.sum(dim=1), torch.ones(len(rows))) for rows in (outputs, outputs.exp()))


def put_slots(module: nn.Module, layers: list[dict[str, Any]]) -> None:
    widths = [layer["width"] for layer in layers]
    for at, layer in enumerate(layers):
        module.set_submodule(layer["name"], HeadSlot(layer, sum(widths[:at]), sum(widths[at + 1 :])))


@torch.no_grad()
def logits_of(module: nn.Module, images: Tensor) -> Tensor:
    try:
        return scores_of(module(images), len(images))
    except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError) as error:
        channels, size, _ = images.shape[1:]
        raise InputError(
            f"it fails on {channels} x {size} x {size} images ({first_line(error)}). "
            "If it takes another size, give --image-size."
        ) from error


def _is_linear(layer: nn.Module) -> bool:
    pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1
    return pointwise or isinstance(layer, nn.Linear)


def _matrix(layer: Any) -> Tensor:
    matrix: Tensor = layer.weight.detach().flatten(1)
    return matrix


def _described(name: str, layer: Any) -> dict[str, Any]:
    kind = {"convolution": isinstance(layer, nn.Conv2d), "bias": layer.bias is not None}
    return {"name": name, "width": _matrix(layer).shape[1], **kind}


def _passes_changes_on(module: nn.Module, layers: list[nn.Module], images: Tensor, logits: Tensor) -> bool:
    """A ReLU or a clamp after the head may leave the probe's logits alone, but not these."""
    change = -10 * (1 + float(logits.abs().max()))
    hooks = [layer.register_forward_hook(lambda _, __, output: output + change) for layer in layers]
    changed = logits_of(module, images)
    for hook in hooks:
        hook.remove()
    return agree(changed, logits + change)


def _reproduces(module: nn.Module, head: Head, images: Tensor, logits: Tensor) -> bool:
    try:
        return agree(logits_of(module, images) @ head.weight.T + head.bias, logits)
    except (InputError, RuntimeError):
        return False
