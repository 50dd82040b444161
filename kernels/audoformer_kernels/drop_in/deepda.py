"""DeepDA's `MMDLoss` and `LMMDLoss`, and DSAN's `LMMD_loss`, which share one family of kernels."""

import math
import warnings

import torch
from torch import Tensor, nn

from ..mmd import cmk_mmd, mk_mmd
from ..mmd.arguments import Numbers, check_rows
from .distances import mean_squared_distance, zoomed


class _SummedGaussians(nn.Module):
    """`kernel_num` Gaussians whose bandwidths grow by `kernel_mul`, around the mean squared distance."""

    def __init__(self, kernel_type: str, kernel_mul: float, kernel_num: int, fix_sigma: float | None) -> None:
        super().__init__()
        self.kernel_type = kernel_type
        self.kernel_mul = kernel_mul
        self.kernel_num = kernel_num
        self.fix_sigma = fix_sigma

    def _prepared(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Numbers | None]:
        """Returns the rows, perhaps rescaled, and the bandwidths, which are None if they are the default."""
        if (self.kernel_mul, self.kernel_num) == (2, 5) and not self.fix_sigma:
            return source, target, None
        check_rows(source, target)
        if not self.fix_sigma:
            # The bandwidths will scale with the rows, so rescaling changes nothing but avoids overflow.
            _, source, target = zoomed(source, target)
        middle = self.fix_sigma or mean_squared_distance(source, target, with_diagonal=False)
        powers = range(-(self.kernel_num // 2), self.kernel_num - self.kernel_num // 2)
        return source, target, [middle * self.kernel_mul**power for power in powers]

    def _local_mmd(
        self, source: Tensor, target: Tensor, labels: Tensor, probs: Tensor, classes: int
    ) -> Tensor:
        if probs.ndim != 2 or probs.shape[1] != classes:
            raise ValueError(
                f"the target's probabilities must be (rows, {classes}), got {tuple(probs.shape)}"
            )
        weights = probs.detach().to(torch.promote_types(probs.dtype, torch.float32), copy=True)
        # `cmk_mmd` ignores a row of zeros. The original counts it in the bandwidth and takes class 0 for its
        # argmax. A tiny weight on class 0 has the same effect, if that class has any other weight.
        needs_weight = ~weights.any(1) & weights[:, 0].any()
        weights[:, 0] += torch.finfo(weights.dtype).tiny * needs_weight
        one_hot = nn.functional.one_hot(labels.to(source.device, torch.long), classes).float()
        source, target, bandwidths = self._prepared(source, target)
        loss = cmk_mmd(source, one_hot, target, weights.to(target.device), bandwidths=bandwidths)
        return self.kernel_num * loss[None]


class MMDLoss(_SummedGaussians):
    """DeepDA's biased MMD with summed Gaussians. With `kernel_type="linear"` it compares only the means."""

    def __init__(
        self,
        kernel_type: str = "rbf",
        kernel_mul: float = 2.0,
        kernel_num: int = 5,
        fix_sigma: float | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(kernel_type, kernel_mul, kernel_num, _ignore_with_warning(fix_sigma))

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        if self.kernel_type == "linear":
            check_rows(source, target)
            return (source.float().mean(0) - target.float().mean(0)).square().sum()
        if self.kernel_type != "rbf":
            raise ValueError(f"kernel_type must be 'rbf' or 'linear', got {self.kernel_type!r}")
        source, target, bandwidths = self._prepared(source, target)
        return self.kernel_num * mk_mmd(source, target, bandwidths=bandwidths)


class LMMDLoss(_SummedGaussians):
    """DeepDA's local MMD: `LMMD_loss`, times a weight that rises from 0 over the first `max_iter` calls."""

    def __init__(
        self,
        num_class: int,
        kernel_type: str = "rbf",
        kernel_mul: float = 2.0,
        kernel_num: int = 5,
        fix_sigma: float | None = None,
        gamma: float = 1.0,
        max_iter: int = 1000,
        **kwargs: object,
    ) -> None:
        super().__init__(kernel_type, kernel_mul, kernel_num, _ignore_with_warning(fix_sigma))
        self.num_class = num_class
        self.gamma = gamma
        self.max_iter = max_iter
        self.curr_iter = 0

    def forward(self, source: Tensor, target: Tensor, source_label: Tensor, target_logits: Tensor) -> Tensor:
        """Despite its name, `target_logits` holds probabilities."""
        if self.kernel_type != "rbf":
            raise NotImplementedError(f"LMMD has only kernel_type 'rbf', got {self.kernel_type!r}")
        loss = self._local_mmd(source, target, source_label, target_logits, self.num_class)
        ramp = math.tanh(self.gamma * self.curr_iter / self.max_iter / 2)
        self.curr_iter = min(self.curr_iter + 1, self.max_iter)
        return ramp * loss


class LMMD_loss(_SummedGaussians):
    """DSAN's local MMD, between the source's classes and the target's probable ones."""

    def __init__(
        self,
        class_num: int = 31,
        kernel_type: str = "rbf",
        kernel_mul: float = 2.0,
        kernel_num: int = 5,
        fix_sigma: float | None = None,
    ) -> None:
        super().__init__(kernel_type, kernel_mul, kernel_num, fix_sigma)
        self.class_num = class_num

    def get_loss(self, source: Tensor, target: Tensor, s_label: Tensor, t_label: Tensor) -> Tensor:
        """`s_label` holds classes and `t_label` probabilities. The result has the shape (1,)."""
        return self._local_mmd(source, target, s_label, t_label, self.class_num)

    forward = get_loss


def _ignore_with_warning(fix_sigma: float | None) -> float | None:
    if fix_sigma:
        message = (
            "As in DeepDA, the argument `fix_sigma` has no effect. Set the attribute to fix the bandwidth."
        )
        warnings.warn(message, stacklevel=3)
    return None
