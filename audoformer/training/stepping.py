"""Calls a method for the loop: seeded, on whole batches, and with its mistakes named."""

import inspect
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import Stream, generator
from audoformer.data.transfer import to_device
from audoformer.errors import InputError
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.settings import SETTINGS, USUAL_RATE
from audoformer.training.method_state import MethodState, kept, leaves
from audoformer.training.methods.banks import write_rows
from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.plan import Plan
from audoformer.training.runner import Batch, Runner

_IN_EVERY_LOG_LINE = {"event", "epoch", "step", "lr"}


class _ReadOnly(SimpleNamespace):
    def __setattr__(self, name: str, value: object) -> None:
        raise InputError(f"A method cannot change the setting '{name}'. Keep a value that changes on `self`.")


class Stepper:
    runner: Runner

    def __init__(self, plan: Plan, device: torch.device) -> None:
        """Starts the method."""
        method, model, settings = plan.method, plan.model, plan.settings
        self._method, self._model, self._settings = method, model, settings
        values = {name: getattr(settings, name) for name in SETTINGS} | {"lr": settings.lr or USUAL_RATE}
        own = getattr(method, "own_settings", {})
        unset = {name: value for name, value in own.items() if values.get(name) is None}
        method.model, method.device = model, device
        method.settings = _ReadOnly(**values | unset | dict(settings.own))

        frozen = {weight for weight in model.backbone.parameters() if not weight.requires_grad}
        resting = [module for module in model.backbone.modules() if not module.training]
        with seeded(settings.seed, Stream.METHOD, 1, device):
            method.start()
        # The frozen blocks' output may be cached already, so they stay as --train-blocks left them.
        for weight in frozen:
            weight.requires_grad_(False)
        woken = [module for module in resting if module.training]
        self._train_in_steps = [module for module in woken if frozen.isdisjoint(module.parameters(False))]
        for module in woken:
            module.training = False
        if woken:
            model.backbone.require_blocks(0)  # finds the blocks now, since its probe must not move statistics
        self.own_parameters = self._placed_parameters()
        self.state = MethodState(method)

    def refresh(self, epoch: int, bank: Outputs) -> dict[str, float]:
        assert isinstance(self._method, Adaptation)
        with seeded(self._settings.seed, Stream.METHOD, 2 + epoch, self._method.device):
            figures = self._method.refresh(epoch, bank.map(torch.clone))
        return {name: float(figure) for name, figure in self._for_the_log(figures or {}).items()}

    def losses(self, batch: Batch, bank: Outputs | None, number: int, total: int) -> dict[str, Tensor]:
        processes, count, logits, unwritten = self.runner.processes, len(batch.indices), [], bank

        def forward(images: Tensor | None = None) -> Outputs:
            nonlocal unwritten
            outputs: Outputs = self._synchronised(self._own_share(batch, images), batch.real, count)
            # Only once: autograd may have saved the bank by the time of a second call.
            if images is None and unwritten is not None:
                write_rows(unwritten, batch.indices, outputs)
                unwritten = None
            logits.append(outputs.logits)
            return outputs

        def pixels() -> Tensor:
            self._require_pixels("step.pixels()")
            return processes.gather(batch.inputs)[:count]

        step = Step(forward, pixels, batch.indices, bank, number, number / total)  # type: ignore[arg-type]
        with seeded(self._settings.seed, Stream.STEP, number, processes.device):
            terms = self._terms(self._method.losses(step))
        # Processes wait for a gradient of every weight, even where the loss reads the embeddings alone.
        reached = [part for part in logits if part.requires_grad and processes.size > 1]
        return terms | {"loss": terms["loss"] + 0 * reached[-1].sum()} if reached else terms

    @contextmanager
    def training(self) -> Iterator[None]:
        """Layers of the backbone that the method put in train mode are so only within a step."""
        for module in self._train_in_steps:
            module.training = True
        yield
        for module in self._train_in_steps:
            module.training = False
        # Such a BatchNorm sees one process's rows, and all processes must hold one model.
        processes, buffers = (
            self.runner.processes,
            (b for m in self._train_in_steps for b in m.buffers(recurse=False)),
        )
        if processes.size > 1 and (
            statistics := [buffer.data for buffer in buffers if buffer.is_floating_point()]
        ):
            means = processes.total(torch.cat([part.flatten() for part in statistics])) / processes.size
            for part, mean in zip(
                statistics, means.split([part.numel() for part in statistics]), strict=True
            ):
                part.copy_(mean.view_as(part))

    @cached_property
    def _synchronised(self) -> nn.Module:
        if self.runner.processes.size == 1:
            return self.runner.forward
        # The buffers already agree, since every BatchNorm sees the whole batch. Torch renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        # Another library's model may have weights that no prediction uses, such as an auxiliary head's.
        options["find_unused_parameters"] = not isinstance(self._model.backbone, ViTBackbone)
        return DistributedDataParallel(self.runner.forward, gradient_as_bucket_view=True, **options)

    def _own_share(self, batch: Batch, images: Tensor | None) -> Tensor:
        if images is None:
            return batch.inputs
        self._require_pixels("step.forward(images)")
        if len(images) != len(batch.indices):
            raise self._fault(f"gave step.forward {len(images)} images for a batch of {len(batch.indices)}")
        own, _ = self.runner.processes.share(torch.arange(len(images)), len(batch.inputs))
        return images[to_device(own, self.runner.processes.device)].contiguous()

    def _require_pixels(self, call: str) -> None:
        if not self._method.needs_pixels:
            raise self._fault(f"calls {call}, so it must set `needs_pixels = True`")

    def _placed_parameters(self) -> list[nn.Parameter]:
        """The method's own, less any that it has an optimiser for."""
        found: list[nn.Parameter] = []
        taken = set(self._model.parameters())
        for value in leaves(kept(self._method)):
            if isinstance(value, nn.Module | nn.Parameter):
                module = value if isinstance(value, nn.Module) else nn.ParameterList([value])
                found += module.to(self._method.device).parameters()
            elif isinstance(value, torch.optim.Optimizer):
                taken.update(weight for group in value.param_groups for weight in group["params"])
        return [weight for weight in dict.fromkeys(found) if weight.requires_grad and weight not in taken]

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
        return InputError(f"The method {type(self._method).__name__} {what}.")


@contextmanager
def seeded(run_seed: int, stream: Stream, counter: int, device: torch.device) -> Iterator[None]:
    """Python's, NumPy's and torch's global generators, which afterwards are the caller's again."""
    seed = int(generator(run_seed, stream, counter).integers(2**32))
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if accelerator:
        on_device = accelerator.get_rng_state(device)
        accelerator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if accelerator:
            accelerator.set_rng_state(on_device, device)
