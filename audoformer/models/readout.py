"""Read the input of a classifier's head out of its own forward pass.

A head is described in JSON, in one of three ways:

- by a `name`: a `HeadSlot` stands where that layer stood, so the module returns the head's input;
- by a `product`: the head is still in the module, and its input is noted as the module runs;
- by a `link` too: the logits are not linear in that input, so they are appended to it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


class Link(NamedTuple):
    """What a model applies to its logits."""

    apply: Callable[[Tensor], Tensor]
    invert: Callable[[Tensor], Tensor]


LINKS = {
    "identity": Link(lambda z: z, lambda y: y),
    "softmax": Link(lambda z: z.softmax(dim=-1), lambda y: y.clamp(min=1e-30).log()),
    "log-softmax": Link(lambda z: z.log_softmax(dim=-1), lambda y: y),
    "sigmoid": Link(torch.sigmoid, lambda y: y.logit(1e-7)),
    "log-sigmoid": Link(F.logsigmoid, lambda y: y.exp().logit(1e-7)),
}


class HeadSlot(nn.Module):
    """A distilled model averages two heads. Each then pads its input with zeros in the other's columns."""

    def __init__(self, layer: Mapping[str, Any], before: int, after: int) -> None:
        super().__init__()
        self.padding = (0, 0, 0, 0, before, after) if layer["convolution"] else (before, after)

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, self.padding) if any(self.padding) else x


class Product(NamedTuple):
    """One call of a linear layer, a 1 x 1 convolution or a product with a matrix."""

    place: tuple[int, int, int]
    """Its outputs, its width, and how many products of that shape ran before it."""
    inputs: Tensor
    """With the channels last."""
    weight: Tensor
    """[outputs, width]"""
    bias: Tensor | None
    convolution: bool

    def features(self) -> Tensor:
        return self.inputs.flatten(1, -2).mean(dim=1) if self.inputs.ndim > 2 else self.inputs


class Products(TorchFunctionMode):
    """Within it, `visit` gets each product and its result, and returns the result that the model gets."""

    def __init__(self, visit: Callable[[Product, Tensor], Tensor]) -> None:
        super().__init__()
        self._visit = visit
        self._counts: Counter[tuple[int, int]] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (F.linear, F.conv2d, *_MATMULS):
            return result
        given: Any = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        x, weight = given["input"], given.get("weight", given.get("other", given.get("mat2")))
        if func is F.conv2d and weight.shape[1:] == (x.shape[1], 1, 1):
            x, weight = x.movedim(1, -1), weight.flatten(1)
        if weight.ndim != 2:
            return result
        weight = weight.T if func in _MATMULS else weight
        shape = weight.shape[0], weight.shape[1]
        product = Product((*shape, self._counts[shape]), x, weight, given.get("bias"), func is F.conv2d)
        self._counts[shape] += 1
        return self._visit(product, result)


def outputs_of(output: Any) -> list[Tensor]:
    """The tensors in what a model returns. One that is called `logits` is the only one."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    output = getattr(output, "logits", output)
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.ndim else []
    parts = list(vars(output).values()) if is_dataclass(output) else output
    return (
        [tensor for part in parts for tensor in outputs_of(part)] if isinstance(parts, tuple | list) else []
    )


def embeddings(module: nn.Module, heads: Sequence[Mapping[str, Any]], images: Tensor, count: int) -> Tensor:
    """[count, width]. Without `heads`, they are the module's first output."""
    if not heads or "name" in heads[0]:
        return outputs_of(module(images))[0].reshape(count, -1)
    places, features = [tuple(head["product"]) for head in heads], {}

    def note(product: Product, result: Tensor) -> Tensor:
        if product.place in places:
            features[product.place] = product.features()
        return result

    with Products(note):
        outputs = outputs_of(module(images))
    parts = [features[place] * (heads[0].get("scale", 1) / len(heads)) for place in places if place]
    if link := heads[0].get("link"):
        parts.append(LINKS[link].invert(outputs[heads[0]["output"]].reshape(count, -1).float()))
    return torch.cat(parts, dim=1)


def put_slots(module: nn.Module, heads: Sequence[Mapping[str, Any]]) -> None:
    widths = [head["width"] for head in heads]
    for at, head in enumerate(heads):
        if "name" in head:
            module.set_submodule(head["name"], HeadSlot(head, sum(widths[:at]), sum(widths[at + 1 :])))
