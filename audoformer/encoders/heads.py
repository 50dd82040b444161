"""Find a classifier's last linear layer, and prove that the logits are that layer's."""

from contextlib import ExitStack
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
        if (scale := _scale_after(module, layers, images, logits)) is None:
            continue
        described = [_described(names[layer], layer, scale) for layer in layers]
        biases = [torch.zeros(logits.shape[1]) if layer.bias is None else layer.bias for layer in layers]
        # The module goes on scaling, now the head's input, so only the bias is left to scale.
        bias = scale * torch.stack(biases).mean(dim=0)
        head = Head(described, torch.cat(list(map(_matrix, layers)), dim=1), bias)
        put_slots(module, described)
        if _reproduces(module, head, images, logits):
            _freeze_temperature(module, [names[layer] for layer in layers], images)
            return head
        for layer in layers:
            module.set_submodule(names[layer], layer)
    cause = "a softmax comes after it" if are_probs(logits) else "something comes after it"
    raise InputError(
        f"its outputs are not those of its last linear layer, `{names[fitting[-1]]}`: {cause}. "
        "Give a model that returns its logits, alone or first; it may divide them by a temperature."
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


def _described(name: str, layer: Any, scale: float) -> dict[str, Any]:
    kind = {"convolution": isinstance(layer, nn.Conv2d), "bias": layer.bias is not None}
    return {"name": name, "width": _matrix(layer).shape[1], **kind} | ({"scale": scale} if scale != 1 else {})


def _scale_after(module: nn.Module, layers: list[nn.Module], images: Tensor, logits: Tensor) -> float | None:
    """The factor from these layers' outputs to the logits, such as 1 / T; None if it is more than a factor.

    A ReLU or a clamp after the head may leave the probe's logits alone, but not a large change to them.
    """
    change = -10 * (1 + float(logits.abs().max()))

    def moved(by: float) -> Tensor:
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: output + by))
            return logits_of(module, images)

    if agree(changed := moved(change), logits + change):
        return 1.0
    scale = float((changed - logits).mean()) / change
    return scale if scale > 0 and agree(moved(change / scale), logits + change) else None


def _freeze_temperature(module: nn.Module, slots: list[str], images: Tensor) -> None:
    """A learnt one becomes a buffer. If it trained, the head would no longer go back as it came."""
    scalars = {name: weight for name, weight in module.named_parameters() if weight.numel() == 1}
    if not scalars:
        return
    with torch.enable_grad(), ExitStack() as hooks:
        for slot in map(module.get_submodule, slots):
            hooks.enter_context(slot.register_forward_hook(lambda _, __, output: output.detach()))
        weights = [weight.requires_grad_() for weight in scalars.values()]
        if not (total := scores_of(module(images), len(images)).sum()).requires_grad:
            return
        gradients = torch.autograd.grad(total, weights, allow_unused=True)
    for (name, weight), gradient in zip(scalars.items(), gradients, strict=True):
        if gradient is not None:
            owner, _, leaf = name.rpartition(".")
            delattr(module.get_submodule(owner), leaf)
            module.get_submodule(owner).register_buffer(leaf, weight.detach())


def _reproduces(module: nn.Module, head: Head, images: Tensor, logits: Tensor) -> bool:
    try:
        return agree(logits_of(module, images) @ head.weight.T + head.bias, logits)
    except (InputError, RuntimeError):
        return False
