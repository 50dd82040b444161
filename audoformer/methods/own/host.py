"""Runs a subclass of the public `Adaptation` in the loop, and does its bookkeeping for it."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import Stream, generator
from audoformer.errors import InputError
from audoformer.methods.own import public
from audoformer.methods.own.attributes import leaves, packed, unpacked
from audoformer.methods.shared.banks import as_bank_rows, write_rows
from audoformer.methods.shared.base import Adaptation, Observe, Step
from audoformer.model.network import AudoFormer
from audoformer.settings import SETTINGS, Settings

_GIVEN = ("model", "settings", "device")
_IN_EVERY_LOG_LINE = {"event", "epoch", "step", "lr"}


class _ReadOnly(SimpleNamespace):
    def __setattr__(self, name: str, value: object) -> None:
        raise InputError(f"A method cannot change the setting '{name}'. Keep a value that changes on `self`.")


class Host(Adaptation):
    guest_class: ClassVar[type[public.Adaptation]]
    state_names = ("banks", "attributes")

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device, count)
        with self._seeded(Stream.METHOD, 0):
            self.guest = self.guest_class()
        values = {name: getattr(settings, name) for name in SETTINGS}
        unset = {name: value for name, value in self.guest.own_settings.items() if values.get(name) is None}
        self.guest.settings = _ReadOnly(**values | unset | dict(settings.own))
        self.guest.model, self.guest.device = model, device
        self._train_in_steps: list[nn.Module] = []

    def start(self) -> None:
        backbone = self.model.backbone
        frozen = [weight for weight in backbone.parameters() if not weight.requires_grad]
        resting = [module for module in backbone.modules() if not module.training]
        with self._seeded(Stream.METHOD, 1):
            self.guest.start()
        # The frozen blocks' output may be cached already, so they stay as --train-blocks left them.
        for weight in frozen:
            weight.requires_grad_(False)
        woken = [module for module in resting if module.training]
        fixed = set(frozen)
        self._train_in_steps = [m for m in woken if fixed.isdisjoint(m.parameters(recurse=False))]
        for module in woken:
            module.training = False
        if woken:
            backbone.require_blocks(0)  # finds the blocks now, since its probe must not move statistics
        self.own_parameters = self._placed_parameters()
        self._made = [value for value in leaves(self._kept()) if isinstance(value, Tensor)]

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        self._set_training(False)
        if self.needs_pixels:  # its steps may never run the batch as it is
            self.banks = as_bank_rows(observe())
        else:
            self.fill_banks(epoch, observe)
        with self._seeded(Stream.METHOD, 2 + epoch):
            figures = self.guest.refresh(epoch, self.banks.map(torch.clone))
        return {name: float(figure) for name, figure in self._for_the_log(figures or {}).items()}

    def losses(self, step: Step) -> dict[str, Tensor]:
        self._set_training(True)
        logits: list[Tensor] = []
        unwritten = True

        def forward(images: Tensor | None = None) -> Outputs:
            nonlocal unwritten
            if images is None:
                outputs = step.forward()
            elif not self.needs_pixels:
                raise self._fault("calls step.forward(images), so it must set `needs_pixels = True`")
            elif len(images) != len(step.indices):
                raise self._fault(
                    f"gave step.forward {len(images)} images for a batch of {len(step.indices)}"
                )
            else:
                outputs = step.forward(images)
            # Only once: autograd may have saved the bank by the time of a second call.
            if images is None and unwritten:
                write_rows(self.banks, step.indices, outputs)
                unwritten = False
            logits.append(outputs.logits)
            return outputs

        def pixels() -> Tensor:
            if not self.needs_pixels:
                raise self._fault("calls step.pixels(), so it must set `needs_pixels = True`")
            return step.pixels()

        with self._seeded(Stream.STEP, step.number):
            terms = self._terms(
                self.guest.losses(
                    public.Step(forward, pixels, step.indices, self.banks, step.number, step.progress)
                )
            )
        self._share_statistics()
        # Processes wait for a gradient of every weight, even where the loss reads the embeddings alone.
        reached = [part for part in logits if part.requires_grad]
        return terms | {"loss": terms["loss"] + 0 * reached[-1].sum()} if reached else terms

    def finish(self, observe: Observe) -> Outputs:
        self._set_training(False)
        return observe()

    @property
    def attributes(self) -> dict[str, Tensor]:
        return packed(self._kept(), self.model, self._made)

    @attributes.setter
    def attributes(self, tensors: Mapping[str, Tensor]) -> None:
        vars(self.guest).update(unpacked(tensors, self._kept(), self._made))

    def _kept(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self.guest).items() if name not in _GIVEN}

    def _placed_parameters(self) -> list[nn.Parameter]:
        """The guest's own, less any that it has an optimiser for."""
        found: list[nn.Parameter] = []
        taken = set(self.model.parameters())
        for value in leaves(self._kept()):
            if isinstance(value, nn.Module):
                found += value.to(self.device).parameters()
            elif isinstance(value, nn.Parameter):
                found += nn.ParameterList([value]).to(self.device).parameters()
            elif isinstance(value, torch.optim.Optimizer):
                taken.update(weight for group in value.param_groups for weight in group["params"])
        return [weight for weight in dict.fromkeys(found) if weight.requires_grad and weight not in taken]

    def _set_training(self, mode: bool) -> None:
        for module in self._train_in_steps:
            module.training = mode

    def _share_statistics(self) -> None:
        """A backbone's BatchNorm sees one process's rows, and all processes must hold one model."""
        if not dist.is_initialized():
            return
        buffers = (buffer for module in self._train_in_steps for buffer in module.buffers(recurse=False))
        if statistics := [buffer.data for buffer in buffers if buffer.is_floating_point()]:
            total = torch.cat([part.flatten() for part in statistics])
            dist.all_reduce(total)
            means = (total / dist.get_world_size()).split([part.numel() for part in statistics])
            for part, mean in zip(statistics, means, strict=True):
                part.copy_(mean.view_as(part))

    def _terms(self, returned: object) -> dict[str, Tensor]:
        terms = returned if isinstance(returned, Mapping) else {"loss": returned}
        loss = terms.get("loss")
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise self._fault('must return from `losses` a tensor that has a gradient, alone or as "loss"')
        scalars = {}
        for name, term in self._for_the_log(terms).items():
            on_device = isinstance(term, Tensor) and term.device == loss.device
            scalars[name] = (term if on_device else loss.new_full((), float(term))).float().reshape(())
        return scalars

    def _for_the_log(self, figures: Mapping[str, Any]) -> Mapping[str, Any]:
        if taken := sorted(_IN_EVERY_LOG_LINE.intersection(figures)):
            raise self._fault(f"returned a figure named '{taken[0]}', which the log has already")
        for name, figure in figures.items():
            shaped = isinstance(figure, Tensor | np.ndarray | np.generic)
            if not (math.prod(figure.shape) == 1 if shaped else isinstance(figure, int | float)):
                found = f"the shape {tuple(figure.shape)}" if shaped else f"a {type(figure).__name__}"
                raise self._fault(f"gave '{name}' {found}, and it must be a scalar")
        return figures

    def _fault(self, what: str) -> InputError:
        return InputError(f"The method {self.guest_class.__name__} {what}.")

    @contextmanager
    def _seeded(self, stream: Stream, counter: int) -> Iterator[None]:
        """Python's, NumPy's and torch's global generators, which afterwards are the caller's again."""
        seed = int(generator(self.settings.seed, stream, counter).integers(2**32))
        accelerator = None if self.device.type == "cpu" else torch.get_device_module(self.device)
        python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if accelerator:
            on_device = accelerator.get_rng_state(self.device)
            accelerator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(host)
            if accelerator:
                accelerator.set_rng_state(on_device, self.device)


def hosted(guest: type[public.Adaptation]) -> type[Host]:
    facts = {name: getattr(guest, name) for name in ("name", "title", "needs_pixels")}
    reads = ("live_banks",) * (not guest.needs_pixels) + tuple(guest.own_settings)
    return type(guest.__name__, (Host,), facts | {"reads": reads, "guest_class": guest})
