"""Find a classifier's logits and its head, by what they do to a probe batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.errors import InputError, first_line
from audoformer.models.libraries import weight_norm
from audoformer.models.module_backbone import agree
from audoformer.models.readout import LINKS, Product, Products, embeddings, outputs_of, put_slots


class Head(NamedTuple):
    """The logits, as a linear function of the `embeddings` that these `layers` describe."""

    layers: list[dict[str, Any]]
    weight: Tensor
    bias: Tensor
    warnings: list[str]


class _Reading(NamedTuple):
    """One of the model's outputs, taken for its logits."""

    output: int
    products: list[Product]
    link: str
    scale: float | None
    """The logits are this many times the products' mean. None if they are not linear in it."""
    moves: set[int]
    """The outputs that depend on the products."""


@torch.no_grad()
def take_head(module: nn.Module, images: Tensor) -> Head:
    """It changes `module`, which must then be read by `embeddings`. `images` are two."""
    probe = _Probe(module, images)
    readings = [reading for at in range(len(probe.outputs)) if (reading := probe.reading(at))]
    if not readings:
        counts = " or ".join(f"{output.shape[1]:,}" for output in probe.outputs if output.numel()) or "0"
        raise InputError(
            f"it has no classification head: none of its last layers gives its {counts} outputs. "
            "To train one, give it to `source` as --backbone."
        )

    def places(reading: _Reading) -> frozenset[tuple[int, ...]]:
        return frozenset(product.place for product in reading.products)

    def is_features(reading: _Reading) -> bool:
        return any(other.output in reading.moves and places(other) != places(reading) for other in readings)

    chosen = min(readings, key=lambda reading: (is_features(reading), reading.scale is None))
    rivals = [other for other in readings if places(other) != places(chosen)]
    head = _with_logits(probe, chosen) if chosen.scale is None else _linear(probe, chosen, chosen.scale)
    doubts = {
        f"The model returns several tensors that could be its logits. Number {chosen.output + 1}, with "
        f"{len(head.bias):,} columns, is taken for them. If it is another, return that one alone.": any(
            other.scale or not is_features(other) for other in rivals
        ),
        "The model ends in a sigmoid for each class, as a multi-label model does, and is read as giving "
        "one class.": "sigmoid" in chosen.link and len(head.bias) > 1,
        f"The model's {len(head.bias):,} outputs are taken for its logits, but do not come straight from a "
        "linear layer. Once adapted, it can be exported only as ONNX.": chosen.scale is None,
    }
    return head._replace(warnings=[doubt for doubt, applies in doubts.items() if applies])


@torch.no_grad()
def first_output(module: nn.Module, images: Tensor) -> Tensor:
    with _running_on(images):
        return embeddings(module, [], images, len(images))


@contextmanager
def _running_on(images: Tensor) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError, IndexError) as error:
        raise InputError(
            f"it fails on {' x '.join(map(str, images.shape[1:]))} images ({first_line(error)}). "
            "If it takes another size, give --image-size."
        ) from error


class _Probe:
    def __init__(self, module: nn.Module, images: Tensor) -> None:
        self.module, self.images = module, images
        self.products: list[Product] = []
        self._could_be_heads: list[Product] = []

        def note(product: Product, result: Tensor) -> Tensor:
            if product.inputs.ndim > 1 and len(product.inputs) == len(images):
                self.products.append(pooled := product._replace(inputs=product.features().clone()))
                # Layers that work on each position are the trunk's, but for a last convolution with a bias.
                self._could_be_heads = [other for other in self._could_be_heads if not other.convolution]
                if product.inputs.ndim == 2 or (product.convolution and product.bias is not None):
                    self._could_be_heads.append(pooled)
            return result

        self.outputs = self._run(note)

    def reading(self, at: int) -> _Reading | None:
        """A distilled model averages two heads, and an auxiliary head may run after the real one."""
        output = self.outputs[at]
        fitting = [product for product in self.products if len(product.weight) == output.shape[1]]
        singles = [[product] for product in reversed(fitting[-4:])]
        for products in singles[:1] + [fitting[-2:]] * (len(fitting) > 1) + singles[1:]:
            results, answer, moves = self._replacing(products, at)
            for name, link in LINKS.items():
                scale = float(link.invert(answer[0]) @ results[0] / results[0].square().sum())
                scale = 1.0 if abs(scale - 1) < 1e-4 else scale
                if scale > 0 and all(map(agree, link.apply(scale * results), answer)):
                    reading = _Reading(at, products, name, scale, moves)
                    if self._is_slot_or_mean(reading, link.apply(scale * _mean_result(products))):
                        return reading
        heads = [product for product in self._could_be_heads if len(product.weight) == output.shape[1]][-1:]
        if not (heads or self._has_prototypes(output.shape[1])):
            return None
        _, answer, moves = self._replacing(heads, at) if heads else (None, output, set())
        both = torch.cat([output, answer])
        name = "identity"
        if both.min() >= 0 and agree(both.sum(dim=1), torch.ones(len(both))):
            name = "softmax"
        elif heads and both.min() >= 0 and both.max() <= 1:  # even for the large results
            name = "sigmoid"
        return _Reading(at, heads, name, None, moves)

    def _is_slot_or_mean(self, reading: _Reading, from_means: Tensor) -> bool:
        """A model may pick one token's result, and not average them. Only a `HeadSlot` follows that."""
        return agree(from_means, self.outputs[reading.output]) or bool(self.slots(reading, keep=False))

    def slots(self, reading: _Reading, keep: bool) -> list[dict[str, Any]]:
        """The head's layers, if the module returns their input once a `HeadSlot` stands for each."""
        if (reading.output, reading.link, reading.scale) != (0, "identity", 1):
            return []
        layers = {
            name: layer
            for product in reading.products
            for name, layer in self.module.named_modules()
            if name and isinstance(layer, nn.Linear | nn.Conv2d) and _is_only(product, layer)
        }
        if len(layers) != len(reading.products):
            return []
        described = [
            {"name": name, "width": p.place[1], "convolution": p.convolution, "bias": p.bias is not None}
            for name, p in zip(layers, reading.products, strict=True)
        ]
        put_slots(self.module, described)
        works = False
        with suppress(InputError, RuntimeError):
            logits = F.linear(first_output(self.module, self.images), *_weights(reading.products, 1))
            works = agree(logits, self.outputs[0])
        for name, layer in () if works and keep else layers.items():
            self.module.set_submodule(name, layer)
        return described if works else []

    def _replacing(self, products: list[Product], at: int) -> tuple[Tensor, Tensor, set[int]]:
        """Results that are put in the products' place, what output `at` then is, and which outputs move.

        The first image's are small, so that no link saturates. The second's are large, to meet any clamp.
        """
        steps = torch.linspace(-1, 1, len(products[0].weight))
        results = torch.stack([0.02 * steps, 10 * (1 + _mean_result(products).abs().max()) * steps])
        places = {product.place for product in products}

        def replace(product: Product, result: Tensor) -> Tensor:
            if product.place not in places:
                return result
            spread = results.view(2, *[1] * (result.ndim - 2), -1)
            return torch.zeros_like(result) + (spread.movedim(-1, 1) if product.convolution else spread)

        outputs = self._run(replace)
        moves = {at for at, output in enumerate(outputs) if not torch.equal(output, self.outputs[at])}
        return results, outputs[at], moves

    def _has_prototypes(self, count: int) -> bool:
        """A matrix of the model's own with a row for each output, as a head of distances has."""
        own = (
            part for part in self.module.modules() if not isinstance(part, nn.Linear | nn.MultiheadAttention)
        )
        return any(w.ndim == 2 and len(w) == count for part in own for w in part.parameters(recurse=False))

    def _run(self, visit: Callable[[Product, Tensor], Tensor]) -> list[Tensor]:
        """[2, columns] each. One that has no row for each image gets no columns."""
        with _running_on(self.images), Products(visit):
            outputs = outputs_of(self.module(self.images))
        return [output.reshape(2, -1) if len(output) == 2 else torch.empty(2, 0) for output in outputs]


def _linear(probe: _Probe, reading: _Reading, scale: float) -> Head:
    layers = probe.slots(reading, keep=True)
    if not layers:
        layers = [
            {"product": product.place, "width": product.place[1], "outputs": product.place[0]}
            | {"scale": scale, "bias": True}
            | _parameters_of(product, probe.module)
            for product in reading.products
        ]
        _freeze_the_rest(probe.module, layers, probe.images)
    return Head(layers, *_weights(reading.products, scale), [])


def _with_logits(probe: _Probe, reading: _Reading) -> Head:
    """The head passes the model's own logits on, and adaptation adds to them."""
    count = probe.outputs[reading.output].shape[1]
    place = reading.products[0].place if reading.products else ()
    weight = F.pad(torch.eye(count), (place[1] if place else 0, 0))
    layer: dict[str, Any] = {"product": place, "width": weight.shape[1], "bias": True}
    layer |= {"link": reading.link, "output": reading.output, "outputs": count}
    return Head([layer], weight, torch.zeros(count), [])


def _weights(products: list[Product], scale: float) -> tuple[Tensor, Tensor]:
    """The embeddings carry the scale and the averaging, so only the bias is left to take them."""
    biases = [torch.zeros(len(p.weight)) if p.bias is None else p.bias for p in products]
    return torch.cat([p.weight for p in products], dim=1), scale * torch.stack(biases).mean(dim=0)


def _mean_result(products: list[Product]) -> Tensor:
    return torch.stack([F.linear(p.inputs, p.weight, p.bias) for p in products]).mean(dim=0)


def _is_only(product: Product, layer: nn.Module) -> bool:
    own = {weight.data_ptr() for weight in layer.state_dict().values()}
    return own == {weight.data_ptr() for weight in (product.weight, product.bias) if weight is not None}


def _parameters_of(product: Product, module: nn.Module) -> dict[str, Any]:
    """The keys that an export writes the head to. There is no `weight` if they cannot hold any matrix."""
    state = {key: value for key, value in module.state_dict().items() if torch.is_tensor(value)}
    key_at = {value.data_ptr(): key for key, value in state.items()}
    bias = product.bias is not None and key_at.get(product.bias.data_ptr())
    if bias is None:
        return {}
    if (key := key_at.get(product.weight.data_ptr())) and state[key].numel() == product.weight.numel():
        transposed = state[key].flatten(1).stride() != product.weight.stride()
        return {"weight": key, "bias": bias, "transposed": transposed}
    for direction, magnitude in weight_norm.pairs_in(state).values():
        if agree(weight_norm.joined(state[direction], state[magnitude]).flatten(1), product.weight):
            return {"weight": direction, "bias": bias, "magnitude": magnitude}
    return {}


def _freeze_the_rest(module: nn.Module, layers: list[dict[str, Any]], images: Tensor) -> None:
    """The head and what follows it, such as a temperature, become buffers, which are never trained."""
    weights = {name: w.requires_grad_() for name, w in module.named_parameters() if w.is_floating_point()}
    with torch.enable_grad():
        total = embeddings(module, layers, images, len(images)).sum()
    if not total.requires_grad:
        return
    gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        if gradient is None:
            owner, _, leaf = name.rpartition(".")
            del module.get_submodule(owner)._parameters[leaf]
            module.get_submodule(owner).register_buffer(leaf, weight.detach())
