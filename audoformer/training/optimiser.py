"""Nesterov SGD with the schedule that is usual in domain adaptation."""

from collections.abc import Mapping

import torch
from torch import Tensor

from audoformer.methods.shared.base import Method


class Optimiser:
    def __init__(self, method: Method, total_steps: int, precision: str) -> None:
        model, settings, device = method.model, method.settings, method.device
        pretrained = set(model.backbone.parameters())
        trained = [weight for weight in model.parameters() if weight.requires_grad] + method.own_parameters
        self._rates = (settings.lr, settings.lr * settings.backbone_lr_scale)
        self._total_steps = total_steps
        self._sgd = torch.optim.SGD(
            [
                {"params": [weight for weight in trained if weight not in pretrained]},
                {"params": [weight for weight in trained if weight in pretrained]},
            ],
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=True,
            fused=None if settings.reference else True,
        )
        # Fused SGD leaves these unset if fp16 overflows on the first step. Zeros give the same update.
        for weight in trained:
            self._sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self.steps = 0
        self._carried = {f"own.{at}": weight.data for at, weight in enumerate(method.own_parameters)} | {
            f"momentum.{at}": self._sgd.state[weight]["momentum_buffer"] for at, weight in enumerate(trained)
        }

    def state(self) -> dict[str, Tensor]:
        scale = self._scaler.state_dict()
        numbers = [self.steps, scale.get("scale", 1), scale.get("_growth_tracker", 0)]
        return self._carried | {"numbers": torch.tensor(numbers, dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._carried.items():
            tensor.copy_(state[name])
        steps, scale, growth = state["numbers"].tolist()
        self.steps = int(steps)
        self._scaler.load_state_dict(
            self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(growth)}
        )

    @property
    def rate(self) -> float:
        """Of the new layers, in the latest step."""
        return float(self._sgd.param_groups[0]["lr"])

    def step(self, loss: Tensor) -> None:
        decay = (1 + 10 * self.steps / self._total_steps) ** -0.75
        for group, rate in zip(self._sgd.param_groups, self._rates, strict=True):
            group["lr"] = rate * decay
        self._scaler.scale(loss).backward()
        self._scaler.step(self._sgd)
        self._scaler.update()
        self._sgd.zero_grad()
        self.steps += 1
