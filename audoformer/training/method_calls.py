"""Calls into a method, which may be a user's: they are seeded, and its mistakes get a clear message."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import Stream, generator
from audoformer.errors import InputError
from audoformer.models.network import AudoFormer
from audoformer.settings import SETTINGS, USUAL_RATE, Settings
from audoformer.training.method_state import attributes_of, leaves
from audoformer.training.methods.base import Adaptation, Method, Step

_IN_EVERY_LOG_LINE = {"event", "epoch", "step", "lr"}


class _ReadOnlySettings(SimpleNamespace):
    def __setattr__(self, name: str, value: object) -> None:
        raise InputError(f"A method cannot change the setting '{name}'. Keep a value that changes on `self`.")


def start(method: Method, model: AudoFormer, settings: Settings, device: torch.device) -> list[nn.Module]:
    """Give the method its model and settings, and call its `start`.

    Returns the layers of the backbone that it put in train mode. They are back in eval mode, and the trainer
    puts them in train mode only within a step, so that no other pass moves their statistics.
    """
    values = {name: getattr(settings, name) for name in SETTINGS}
    values["lr"] = settings.lr or USUAL_RATE
    for name, default in getattr(method, "own_settings", {}).items():
        if values.get(name) is None:
            values[name] = default
    method.model = model
    method.device = device
    method.settings = _ReadOnlySettings(**values | dict(settings.own))

    frozen = {weight for weight in model.backbone.parameters() if not weight.requires_grad}
    were_in_eval_mode = [layer for layer in model.backbone.modules() if not layer.training]
    with seeded(settings.seed, Stream.METHOD, 1, device):
        method.start()
    # The frozen blocks' output may be cached already, so they stay as --train-blocks left them.
    for weight in frozen:
        weight.requires_grad_(False)
    switched = [layer for layer in were_in_eval_mode if layer.training]
    for layer in switched:
        layer.training = False
    if switched:
        model.backbone.require_blocks(0)  # this finds the blocks by a probe, which must not run in a step
    return [layer for layer in switched if frozen.isdisjoint(layer.parameters(recurse=False))]


def own_parameters(method: Method) -> list[nn.Parameter]:
    """The parameters on a method's `self`, moved to its device, less any that it optimises itself."""
    found: list[nn.Parameter] = []
    taken = set(method.model.parameters())
    for value in leaves(attributes_of(method)):
        if isinstance(value, nn.Module):
            found += value.to(method.device).parameters()
        elif isinstance(value, nn.Parameter):
            found += nn.ParameterList([value]).to(method.device).parameters()
        elif isinstance(value, torch.optim.Optimizer):
            taken.update(weight for group in value.param_groups for weight in group["params"])
    return [weight for weight in dict.fromkeys(found) if weight.requires_grad and weight not in taken]


def refresh(method: Adaptation, epoch: int, bank: Outputs) -> dict[str, float]:
    figures = method.refresh(epoch, bank.map(torch.clone)) or {}
    _require_loggable(method, figures)
    return {name: float(figure) for name, figure in figures.items()}


def losses(method: Method, step: Step) -> dict[str, Tensor]:
    """The method's terms as scalars on the device. One that takes no gradient has a "loss" of 0."""
    returned = method.losses(step)
    terms: dict[str, Any] = {}
    if isinstance(returned, Mapping):
        terms.update(returned)
    elif returned is not None:
        terms["loss"] = returned
    if "loss" not in terms and any(getattr(term, "requires_grad", False) for term in terms.values()):
        raise mistake(method, 'must return from `losses` the tensor to minimise, alone or as "loss"')
    terms.setdefault("loss", 0.0)
    _require_loggable(method, terms)
    scalars = {}
    for name, term in terms.items():
        if isinstance(term, Tensor) and (term.requires_grad or term.device == step.indices.device):
            scalars[name] = term.float().reshape(())
        else:
            scalars[name] = torch.full((), float(term), device=step.indices.device)
    return scalars


def require_pixels(method: Method, call: str) -> None:
    if not method.needs_pixels:
        raise mistake(method, f"calls {call}, so it must set `needs_pixels = True`")


def mistake(method: Method, what: str) -> InputError:
    return InputError(f"The method {type(method).__name__} {what}.")


def _require_loggable(method: Method, figures: Mapping[str, Any]) -> None:
    for name, figure in figures.items():
        if name in _IN_EVERY_LOG_LINE:
            raise mistake(method, f"returned a figure named '{name}', which the log has already")
        if isinstance(figure, Tensor | np.ndarray | np.generic):
            if math.prod(figure.shape) != 1:
                shape = tuple(figure.shape)
                raise mistake(method, f"gave '{name}' the shape {shape}, and it must be a scalar")
        elif not isinstance(figure, int | float):
            raise mistake(method, f"gave '{name}' a {type(figure).__name__}, and it must be a scalar")


@contextmanager
def seeded(run_seed: int, stream: Stream, counter: int, device: torch.device) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's global generators, and afterwards gives them back their state."""
    seed = int(generator(run_seed, stream, counter).integers(2**32))
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    host_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if accelerator:
        device_state = accelerator.get_rng_state(device)
        accelerator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(host_state)
        if accelerator:
            accelerator.set_rng_state(device_state, device)
