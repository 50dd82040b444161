"""The backbone and the ADM as one compiled graph, which gives way to the plain one if it ever fails."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from audoformer.errors import TrainingError, first_line
from audoformer.models.adm import Shard
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.runtime.hardware import autocast
from audoformer.runtime.processes import Processes

Encode = Callable[[Tensor, bool, Shard | None], Tensor]
Gradients = Sequence[Tensor | None]


class CompiledEncoder:
    """If the compiled code fails, `on_failure` is told. Unless it raises, the model goes on uncompiled.

    Failures come late too: the backward pass is compiled when it first runs, and a CUDA graph is captured on
    a later call than the first. Neither raises one of Dynamo's errors.
    """

    def __init__(
        self, model: AudoFormer, processes: Processes, precision: str, on_failure: Callable[[Exception], None]
    ) -> None:
        self._model = model
        self._processes = processes
        self._precision = precision
        self._on_failure = on_failure
        # The ADM's BatchNorm sums over the processes. With such a sum in a CUDA graph, NCCL hangs at exit.
        self._communicates = processes.size > 1 and model.adm_use == "always"
        mode = "reduce-overhead" if processes.device.type == "cuda" and not self._communicates else None
        # Earlier runs' graphs would count towards the compiler's limit on recompiles.
        torch._dynamo.reset_code(AudoFormer.encode.__code__)
        whole = isinstance(model.backbone, ViTBackbone)  # another library's code may need breaks in the graph
        self._compiled: Encode | None = torch.compile(model.encode, fullgraph=whole, dynamic=False, mode=mode)

    def __call__(self, inputs: Tensor, from_state: bool, shard: Shard | None) -> Tensor:
        if self._compiled is None:
            return self._model.encode(inputs, from_state, shard)
        start = inputs.detach().requires_grad_() if inputs.requires_grad else inputs
        try:
            # DistributedDataParallel would otherwise have the graph cut at each of its buckets.
            with torch._dynamo.config.patch(optimize_ddp=False):
                encoded = self._compiled(start, from_state, shard)
        except Exception as error:
            # An error that the plain model makes too is not the compiler's, and is raised here.
            encoded = self._model.encode(inputs, from_state, shard)
            self._give_up(error)
            return encoded
        if not encoded.requires_grad:
            return encoded
        leaves = _leaves_of(encoded)
        again = partial(self._model.encode, start, from_state, shard)
        backward = partial(self._gradients, encoded, leaves, again)
        sources = [inputs if leaf is start else leaf for leaf in leaves]
        guarded: Tensor = _WithBackward.apply(encoded.detach(), backward, *sources)
        return guarded

    def _gradients(
        self, encoded: Tensor, leaves: list[Tensor], again: Callable[[], Tensor], gradient: Tensor
    ) -> Gradients:
        if self._compiled is not None:
            try:
                return torch.autograd.grad(encoded, leaves, gradient, allow_unused=True)
            except Exception as error:
                # One process cannot repeat sums that the others have left behind.
                if self._communicates and not self._processes.all_arrive():
                    raise TrainingError(
                        f"torch.compile failed in one process ({first_line(error)}). Use --no-compile."
                    ) from error
                self._give_up(error)
        # BatchNorm has counted this batch already.
        counted = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        with torch.enable_grad(), autocast(self._processes.device, self._precision):
            encoded = again()
        gradients = torch.autograd.grad(encoded, leaves, gradient, allow_unused=True)
        for buffer, value in counted:
            buffer.data.copy_(value)  # unseen by autograd, which may hold it for another pass of this step
        return gradients

    def _give_up(self, error: Exception) -> None:
        self._on_failure(error)
        self._compiled = None


class _WithBackward(torch.autograd.Function):
    """`encoded`, whose gradients for the `sources` come from a call, in which an error can be caught."""

    @staticmethod
    def forward(
        ctx: Any, encoded: Tensor, backward: Callable[[Tensor], Gradients], *sources: Tensor
    ) -> Tensor:
        ctx.gradients = backward
        return encoded.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Released at once, so that the batch does not stay in memory for as long as its loss.
        backward, ctx.gradients = ctx.gradients, None
        return None, None, *backward(gradient)


def _leaves_of(output: Tensor) -> list[Tensor]:
    leaves, seen = [], set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            waiting += [following for following, _ in node.next_functions]
    return leaves
