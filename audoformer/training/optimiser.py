"""Nesterov SGD with the field's usual schedule, and a rate for the backbone that suits any model.

No one rate does: a step that a ResNet hardly notices wrecks DINOv2. So unless a rate is given, the backbone
trains by Adam, at the rate at which its first step moves the embeddings by a set share of their spread.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from audoformer.models.network import AudoFormer
from audoformer.settings import USUAL_RATE, Settings

LONGEST_MOVE = 0.5
"""The largest share of their spread by which a first step is asked to move the embeddings."""
_FIRST_GUESS = 1e-5
_TRIALS = 3
_MOST_CORRECTION = 30.0


class Optimiser:
    """SGD trains the new layers. The backbone trains by Adam if a `first_move` is given, else by SGD too."""

    def __init__(
        self,
        model: AudoFormer,
        own_parameters: Sequence[nn.Parameter],
        settings: Settings,
        total_steps: int,
        first_move: float | None,
        device: torch.device,
        precision: str,
    ) -> None:
        """`own_parameters` are the method's, which train beside the model's."""
        in_backbone = set(model.backbone.parameters())
        trained = [weight for weight in model.parameters() if weight.requires_grad] + list(own_parameters)
        new_layers = [weight for weight in trained if weight not in in_backbone]
        self._backbone = [weight for weight in trained if weight in in_backbone]
        self._finds_rate = bool(first_move) and bool(self._backbone)
        fused = None if settings.reference else True

        sgd_groups = [new_layers] if self._finds_rate else [new_layers, self._backbone]
        sgd = torch.optim.SGD(
            [{"params": group} for group in sgd_groups],
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=True,
            fused=fused,
        )
        self._optimisers: list[torch.optim.Optimizer] = [sgd]
        if self._finds_rate:
            adam = torch.optim.AdamW(
                self._backbone,
                betas=(settings.momentum, 0.999),
                eps=1e-6,  # or a gradient that is only rounding, as a key's bias has, takes full steps
                weight_decay=settings.weight_decay,
                fused=fused,
            )
            self._optimisers.append(adam)

        self._tensors = {f"own.{at}": weight.data for at, weight in enumerate(own_parameters)}
        """What a checkpoint holds, by name."""
        # The moments are made now, since a fused step leaves them unset if fp16 overflows.
        for at, weight in enumerate(trained):
            momentum = self._tensors[f"momentum.{at}"] = torch.zeros_like(weight)
            if self._finds_rate and weight in in_backbone:
                variance = self._tensors[f"variance.{at}"] = torch.zeros_like(weight)
                count = self._tensors[f"count.{at}"] = torch.zeros((), device=device if fused else "cpu")
                adam.state[weight] = {"step": count, "exp_avg": momentum, "exp_avg_sq": variance}
            else:
                sgd.state[weight]["momentum_buffer"] = momentum

        self._rate = settings.lr or USUAL_RATE
        self._backbone_rate = 0.0 if self._finds_rate else self._rate * settings.backbone_lr_scale
        self._first_move = (first_move or 0) * settings.backbone_lr_scale / Settings.backbone_lr_scale
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        self._total_steps = total_steps
        self.steps = 0

    def state(self) -> dict[str, Tensor]:
        scaler = self._scaler.state_dict()
        numbers = [self.steps, scaler.get("scale", 1), scaler.get("_growth_tracker", 0)]
        if self._finds_rate:
            numbers.append(self._backbone_rate)
        return self._tensors | {"numbers": torch.tensor(numbers, dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(state[name])
        steps, scale, growth, *found_rate = state["numbers"].tolist()
        self.steps = int(steps)
        if found_rate:
            self._backbone_rate = found_rate[0]
        self._scaler.load_state_dict(
            self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(growth)}
        )

    @property
    def rates(self) -> dict[str, float]:
        """The learning rates of the latest step."""
        new_layers, backbone = self._groups
        return {"lr": float(new_layers["lr"]), "backbone_lr": float(backbone["lr"])}

    def step(self, loss: Tensor, embed: Callable[[], Tensor]) -> None:
        """`embed` gives the batch's embeddings by the current weights, for finding the backbone's rate."""
        self._scaler.scale(loss).backward()
        if self._finds_rate and self._first_move and not self._backbone_rate:
            self._backbone_rate = rate_that_moves(self._first_move, self._backbone, embed)
        decay = (1 + 10 * self.steps / self._total_steps) ** -0.75
        new_layers, backbone = self._groups
        new_layers["lr"] = self._rate * decay
        backbone["lr"] = self._backbone_rate * decay
        for optimiser in self._optimisers:
            if any(group["params"] for group in optimiser.param_groups):
                self._scaler.step(optimiser)
                optimiser.zero_grad()
        self._scaler.update()
        self.steps += 1

    def skip(self, loss: Tensor) -> None:
        """Count a step that changes no weight. The other processes may still wait for a backward pass."""
        if loss.requires_grad:
            loss.backward()
        for optimiser in self._optimisers:
            optimiser.zero_grad()
        for group in self._groups:
            group["lr"] = 0.0
        self.steps += 1

    @property
    def _groups(self) -> list[dict[str, float]]:
        """The parameter group of the new layers, and that of the backbone."""
        return [group for optimiser in self._optimisers for group in optimiser.param_groups]


@torch.no_grad()
def rate_that_moves(share: float, weights: Sequence[Tensor], embed: Callable[[], Tensor]) -> float:
    """The rate at which Adam's first step moves the embeddings by this `share` of their spread.

    That step is the gradient's sign times the rate, and the embeddings move about in proportion to it.
    The result is 0 where the gradient tells nothing, as when fp16 has overflowed.
    """
    gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
    if not 0 < torch.nn.utils.get_total_norm(list(gradients.values()), torch.inf) < torch.inf:
        return 0.0
    originals = [weight.clone() for weight in gradients]
    first = embed()
    spread = (first - first.mean(dim=0)).norm()
    rate = _FIRST_GUESS
    for _ in range(_TRIALS):
        for weight, gradient in gradients.items():
            weight.sub_(gradient.sign(), alpha=rate)
        correction = (share * spread / (embed() - first).norm()).nan_to_num(nan=0.0, posinf=1.0)
        rate *= float(correction.clamp(1 / _MOST_CORRECTION, _MOST_CORRECTION))
        for weight, original in zip(gradients, originals, strict=True):
            weight.copy_(original)
    return rate
