"""Get the embeddings, which are the input of a classifier's head, out of the classifier's own forward pass.

There are three ways, and a `HeadLayer` says which applies:

- With a `name`, a `HeadSlot` has replaced that layer, so the module itself returns the embeddings.
- With a `product`, the head is still in the module, and its input is noted as the module runs.
- With a `link` as well, the logits are not linear in that input, so they are appended to the embeddings.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)


class HeadLayer(TypedDict, total=False):
    """One linear layer of a head, as a run's `config.json` stores it. A distilled model has two."""

    width: int
    """How many columns of the embeddings are this layer's."""
    bias: bool | str
    """Whether it has a bias or, beside `weight`, the bias's key in the state dict."""

    name: str
    """The layer that a `HeadSlot` has replaced."""
    convolution: bool

    product: Sequence[int]
    """The `Product.place` at which the layer runs. Empty if the head has no product at all."""
    outputs: int
    scale: float
    """What the module multiplies the layer's result by, such as one over a temperature."""
    weight: str
    """The weight's key in the state dict. It is absent if no weight there can hold any matrix."""
    transposed: bool
    magnitude: str
    """Under `weight_norm`, the magnitude's key. `weight` is then the direction's."""

    link: str
    """The name in `LINKS` of the function that the module applies to its logits."""
    output: int
    """Which of the module's outputs that is."""


class Link(NamedTuple):
    """A function that a model may apply to its logits, and its inverse."""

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
    """Stands where a head's layer stood, and passes its input on.

    A distilled model averages two heads. Each slot then pads its input with zeros in the other's columns.
    """

    def __init__(self, layer: HeadLayer, before: int, after: int) -> None:
        super().__init__()
        self.padding = (0, 0, 0, 0, before, after) if layer["convolution"] else (before, after)

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, self.padding) if any(self.padding) else x


class Product(NamedTuple):
    """One call of a linear layer, a 1 x 1 convolution or a product with a matrix."""

    place: tuple[int, int, int]
    """Identifies the call in any pass: its outputs, its width, and how many of that shape ran before it."""
    inputs: Tensor
    """With the channels last."""
    weight: Tensor
    """[outputs, width]"""
    bias: Tensor | None
    convolution: bool

    def pooled_inputs(self) -> Tensor:
        """[images, width]: the mean over any positions or tokens."""
        return self.inputs.flatten(1, -2).mean(dim=1) if self.inputs.ndim > 2 else self.inputs


class ProductInterceptor(TorchFunctionMode):
    """Within this context, `visit` gets each `Product` and its result. The model gets what it returns."""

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
        arguments: Any = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        inputs = arguments["input"]
        weight = arguments.get("weight", arguments.get("other", arguments.get("mat2")))
        if func is F.conv2d and weight.shape[1:] == (inputs.shape[1], 1, 1):
            inputs = inputs.movedim(1, -1)
            weight = weight.flatten(1)
        if weight.ndim != 2:
            return result
        if func in _MATMULS:
            weight = weight.T
        shape = weight.shape[0], weight.shape[1]
        place = (*shape, self._counts[shape])
        self._counts[shape] += 1
        return self._visit(Product(place, inputs, weight, arguments.get("bias"), func is F.conv2d), result)


def outputs_of(output: Any) -> list[Tensor]:
    """The floating-point tensors in what a model returns. If one is called `logits`, that one alone."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    output = getattr(output, "logits", output)
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.ndim else []
    if is_dataclass(output):
        output = list(vars(output).values())
    if not isinstance(output, tuple | list):
        return []
    return [tensor for part in output for tensor in outputs_of(part)]


def embeddings(
    module: Callable[[Tensor], Any], heads: Sequence[HeadLayer], images: Tensor, count: int
) -> Tensor:
    """Run the module and return [count, width]. Without `heads`, that is the module's first output."""
    if not heads or "name" in heads[0]:
        return outputs_of(module(images))[0].reshape(count, -1)
    places = [tuple(layer["product"]) for layer in heads if layer["product"]]
    inputs_at: dict[tuple[int, ...], Tensor] = {}

    def note(product: Product, result: Tensor) -> Tensor:
        if product.place in places:
            inputs_at[product.place] = product.pooled_inputs()
        return result

    with ProductInterceptor(note):
        outputs = outputs_of(module(images))
    first = heads[0]
    parts = [inputs_at[place] * (first.get("scale", 1) / len(heads)) for place in places]
    if "link" in first:
        output = outputs[first["output"]].reshape(count, -1).float()
        parts.append(LINKS[first["link"]].invert(output))
    return torch.cat(parts, dim=1)


def put_slots(module: nn.Module, heads: Sequence[HeadLayer]) -> None:
    """Replace each of the head's layers that has a `name` by a `HeadSlot`."""
    widths = [layer["width"] for layer in heads]
    for index, layer in enumerate(heads):
        if "name" in layer:
            slot = HeadSlot(layer, before=sum(widths[:index]), after=sum(widths[index + 1 :]))
            module.set_submodule(layer["name"], slot)
