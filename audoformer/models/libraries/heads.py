"""Find the logits and the head of any module, by experiment.

The module runs on two random images while every matrix product in it is watched. To test whether a product
is the head, its result is replaced by known values, and the module's output must then follow them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.errors import InputError, first_line
from audoformer.models.libraries import weight_norm
from audoformer.models.module_backbone import agree
from audoformer.models.readout import (
    LINKS,
    HeadLayer,
    Product,
    ProductInterceptor,
    embeddings,
    outputs_of,
    put_slots,
)

_MOST_PRODUCTS_TRIED = 4


class Head(NamedTuple):
    """The logits are `embeddings(module, layers, ...) @ weight.T + bias`."""

    layers: list[HeadLayer]
    weight: Tensor
    bias: Tensor
    warnings: list[str]


class _Candidate(NamedTuple):
    """One of the module's outputs that could be its logits, and the head that makes it."""

    output: int
    products: list[Product]
    link: str
    scale: float | None
    """The logits are this many times the products' mean result. None if they are not linear in it."""
    dependent_outputs: set[int]
    """The outputs that change with the products' results."""

    @property
    def places(self) -> set[tuple[int, int, int]]:
        return {product.place for product in self.products}


@torch.no_grad()
def take_head(module: nn.Module, images: Tensor) -> Head:
    """Find the head, from two `images`. This changes `module`, which must then be run by `embeddings`."""
    probe = _Probe(module, images)
    candidates = [probe.candidate(output) for output in range(len(probe.outputs))]
    found = [candidate for candidate in candidates if candidate is not None]
    if not found:
        counts = " or ".join(f"{output.shape[1]:,}" for output in probe.outputs if output.numel()) or "0"
        raise InputError(
            f"it has no classification head: none of its last layers gives its {counts} outputs. "
            "To train one, give it to `source` as --backbone."
        )

    def is_features(candidate: _Candidate) -> bool:
        """Whether another head reads this output, which is then an embedding and not the logits."""
        others = [other for other in found if other.places != candidate.places]
        return any(other.output in candidate.dependent_outputs for other in others)

    chosen = min(found, key=lambda candidate: (is_features(candidate), candidate.scale is None))
    if chosen.scale is None:
        layers, weight, bias = _nonlinear_head(probe, chosen)
    else:
        layers = _linear_layers(probe, chosen, chosen.scale)
        weight, bias = _weight_and_bias(chosen.products, chosen.scale)

    warnings = []
    rivals = [other for other in found if other.places != chosen.places]
    if any(rival.scale is not None or not is_features(rival) for rival in rivals):
        warnings.append(
            f"The model returns several tensors that could be its logits. Number {chosen.output + 1}, with "
            f"{len(bias):,} columns, is taken for them. If it is another, return that one alone."
        )
    if "sigmoid" in chosen.link and len(bias) > 1:
        warnings.append(
            "The model ends in a sigmoid for each class, as a multi-label model does, and is read as giving "
            "one class."
        )
    if chosen.scale is None:
        warnings.append(
            f"The model's {len(bias):,} outputs are taken for its logits, but do not come straight from a "
            "linear layer. Once adapted, it can be exported only as ONNX."
        )
    return Head(layers, weight, bias, warnings)


@torch.no_grad()
def first_output(module: nn.Module, images: Tensor) -> Tensor:
    """The first tensor that the module returns, as [images, columns]."""
    with _explaining_failure(images):
        return embeddings(module, [], images, len(images))


@contextmanager
def _explaining_failure(images: Tensor) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, AssertionError, AttributeError, IndexError) as error:
        raise InputError(
            f"it fails on {' x '.join(map(str, images.shape[1:]))} images ({first_line(error)}). "
            "If it takes another size, give --image-size."
        ) from error


class _Probe:
    """A module, what it computes on two images, and experiments on it."""

    def __init__(self, module: nn.Module, images: Tensor) -> None:
        self.module = module
        self.images = images
        self.products: list[Product] = []
        """Every product that has a row for each image, with its inputs pooled."""
        self._head_like: list[Product] = []
        """Those that work on whole images, and the last one if it is a convolution with a bias."""
        self.outputs = self._run(self._note)

    def candidate(self, output: int) -> _Candidate | None:
        """How this output is made, or None if no head makes it."""
        return self._linear_candidate(output) or self._nonlinear_candidate(output)

    def slot_layers(self, candidate: _Candidate) -> list[HeadLayer]:
        """The head's layers, if the module returns the embeddings once a `HeadSlot` replaces each."""
        if candidate.output != 0 or candidate.link != "identity" or candidate.scale != 1:
            return []
        originals = {
            name: layer
            for product in candidate.products
            for name, layer in self.module.named_modules()
            if name and isinstance(layer, nn.Linear | nn.Conv2d) and _has_only_weights_of(layer, product)
        }
        if len(originals) != len(candidate.products):
            return []
        layers = [
            HeadLayer(
                name=name,
                width=product.place[1],
                convolution=product.convolution,
                bias=product.bias is not None,
            )
            for name, product in zip(originals, candidate.products, strict=True)
        ]
        put_slots(self.module, layers)
        try:
            logits = F.linear(
                first_output(self.module, self.images), *_weight_and_bias(candidate.products, 1)
            )
        except (InputError, RuntimeError):
            return []
        finally:
            for name, layer in originals.items():
                self.module.set_submodule(name, layer)
        return layers if agree(logits, self.outputs[0]) else []

    def _note(self, product: Product, result: Tensor) -> Tensor:
        if product.inputs.ndim > 1 and len(product.inputs) == len(self.images):
            pooled = product._replace(inputs=product.pooled_inputs().clone())
            self.products.append(pooled)
            self._head_like = [earlier for earlier in self._head_like if not earlier.convolution]
            if product.inputs.ndim == 2 or (product.convolution and product.bias is not None):
                self._head_like.append(pooled)
        return result

    def _linear_candidate(self, output: int) -> _Candidate | None:
        """Look for products whose mean result, scaled and put through a link, is the output."""
        columns = self.outputs[output].shape[1]
        fitting = [product for product in self.products if len(product.weight) == columns]
        # The last product is the likeliest. But an auxiliary head may run after the real one, and a
        # distilled model averages the last two.
        trials = [[product] for product in reversed(fitting[-_MOST_PRODUCTS_TRIED:])]
        if len(fitting) > 1:
            trials.insert(1, fitting[-2:])
        for products in trials:
            injected, response, dependent_outputs = self._inject(products, output)
            for name, link in LINKS.items():
                scale = float(link.invert(response[0]) @ injected[0] / injected[0].square().sum())
                if abs(scale - 1) < 1e-4:
                    scale = 1.0
                if not (scale > 0 and all(map(agree, link.apply(scale * injected), response))):
                    continue
                candidate = _Candidate(output, products, name, scale, dependent_outputs)
                # A model may pick one token's result and not average them. Only a slot reproduces that.
                averages = agree(link.apply(scale * _mean_result(products)), self.outputs[output])
                if averages or self.slot_layers(candidate):
                    return candidate
        return None

    def _nonlinear_candidate(self, output: int) -> _Candidate | None:
        """Accept the output if some layer or matrix of prototypes has a row for each of its columns."""
        values = self.outputs[output]
        products = [product for product in self._head_like if len(product.weight) == values.shape[1]][-1:]
        dependent_outputs: set[int] = set()
        if products:
            _, response, dependent_outputs = self._inject(products, output)
            values = torch.cat([values, response])
        elif not self._has_prototypes(values.shape[1]):
            return None
        link = "identity"
        if values.min() >= 0 and agree(values.sum(dim=1), torch.ones(len(values))):
            link = "softmax"
        elif products and values.min() >= 0 and values.max() <= 1:  # even for the large injected values
            link = "sigmoid"
        return _Candidate(output, products, link, None, dependent_outputs)

    def _inject(self, products: list[Product], output: int) -> tuple[Tensor, Tensor, set[int]]:
        """Run the module with known values in place of the products' results.

        Returns those values, what the `output` then is, and which outputs have changed. The first image's
        values are small, so that no link saturates. The second's are large, so that any clamp shows.
        """
        ramp = torch.linspace(-1, 1, len(products[0].weight))
        large = 10 * (1 + _mean_result(products).abs().max())
        injected = torch.stack([0.02 * ramp, large * ramp])
        places = {product.place for product in products}

        def replace(product: Product, result: Tensor) -> Tensor:
            if product.place not in places:
                return result
            at_every_position = injected.view(2, *[1] * (result.ndim - 2), -1)
            if product.convolution:
                at_every_position = at_every_position.movedim(-1, 1)
            return torch.zeros_like(result) + at_every_position

        outputs = self._run(replace)
        changed = {
            index for index, values in enumerate(outputs) if not torch.equal(values, self.outputs[index])
        }
        return injected, outputs[output], changed

    def _has_prototypes(self, count: int) -> bool:
        """Whether the module has a matrix of its own with `count` rows, as a head of distances has."""
        for part in self.module.modules():
            if isinstance(part, nn.Linear | nn.MultiheadAttention):
                continue
            if any(weight.ndim == 2 and len(weight) == count for weight in part.parameters(recurse=False)):
                return True
        return False

    def _run(self, visit: Callable[[Product, Tensor], Tensor]) -> list[Tensor]:
        """The module's outputs, each as [2, columns]. One that has no row for each image gets no columns."""
        with _explaining_failure(self.images), ProductInterceptor(visit):
            outputs = outputs_of(self.module(self.images))
        return [output.reshape(2, -1) if len(output) == 2 else torch.empty(2, 0) for output in outputs]


def _linear_layers(probe: _Probe, candidate: _Candidate, scale: float) -> list[HeadLayer]:
    """Replace the head by slots if that works. Otherwise leave it in the module, frozen."""
    layers = probe.slot_layers(candidate)
    if layers:
        put_slots(probe.module, layers)
        return layers
    for product in candidate.products:
        outputs, width, _ = product.place
        layer = HeadLayer(product=product.place, width=width, outputs=outputs, scale=scale, bias=True)
        layer.update(_state_dict_keys(product, probe.module))
        layers.append(layer)
    _freeze_after_embeddings(probe.module, layers, probe.images)
    return layers


def _nonlinear_head(probe: _Probe, candidate: _Candidate) -> tuple[list[HeadLayer], Tensor, Tensor]:
    """The module's own logits become the embeddings' last columns, and our head starts as their identity."""
    count = probe.outputs[candidate.output].shape[1]
    place = candidate.products[0].place if candidate.products else ()
    input_width = place[1] if place else 0
    layer = HeadLayer(
        product=place,
        width=input_width + count,
        bias=True,
        link=candidate.link,
        output=candidate.output,
        outputs=count,
    )
    return [layer], F.pad(torch.eye(count), (input_width, 0)), torch.zeros(count)


def _weight_and_bias(products: list[Product], scale: float) -> tuple[Tensor, Tensor]:
    """One linear layer for all of the products. `embeddings` scales and averages for the weight's part."""
    weight = torch.cat([product.weight for product in products], dim=1)
    biases = [torch.zeros(len(weight)) if product.bias is None else product.bias for product in products]
    return weight, scale * torch.stack(biases).mean(dim=0)


def _mean_result(products: list[Product]) -> Tensor:
    results = [F.linear(product.inputs, product.weight, product.bias) for product in products]
    return torch.stack(results).mean(dim=0)


def _has_only_weights_of(layer: nn.Module, product: Product) -> bool:
    own = {weight.data_ptr() for weight in layer.state_dict().values()}
    return own == {weight.data_ptr() for weight in (product.weight, product.bias) if weight is not None}


def _state_dict_keys(product: Product, module: nn.Module) -> HeadLayer:
    """The keys that an export writes the product's weight and bias to. Empty if the module computes them."""
    state = {key: value for key, value in module.state_dict().items() if torch.is_tensor(value)}
    key_at_address = {value.data_ptr(): key for key, value in state.items()}
    bias: bool | str = False
    if product.bias is not None:
        if product.bias.data_ptr() not in key_at_address:
            return {}
        bias = key_at_address[product.bias.data_ptr()]
    key = key_at_address.get(product.weight.data_ptr())
    if key and state[key].numel() == product.weight.numel():
        transposed = state[key].flatten(1).stride() != product.weight.stride()
        return {"weight": key, "bias": bias, "transposed": transposed}
    for direction, magnitude in weight_norm.pairs_in(state).values():
        if agree(weight_norm.joined(state[direction], state[magnitude]).flatten(1), product.weight):
            return {"weight": direction, "bias": bias, "magnitude": magnitude}
    return {}


def _freeze_after_embeddings(module: nn.Module, layers: list[HeadLayer], images: Tensor) -> None:
    """Turn the parameters that the embeddings do not depend on into buffers, which are never trained.

    These are the module's own head and what follows it, such as a temperature.
    """
    weights = {name: weight for name, weight in module.named_parameters() if weight.is_floating_point()}
    for weight in weights.values():
        weight.requires_grad_()
    with torch.enable_grad():
        total = embeddings(module, layers, images, len(images)).sum()
    if not total.requires_grad:
        return
    gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        if gradient is None:
            owner, _, attribute = name.rpartition(".")
            del module.get_submodule(owner)._parameters[attribute]
            module.get_submodule(owner).register_buffer(attribute, weight.detach())
