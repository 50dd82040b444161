"""The auxiliary domain module: a small CNN over the global attention (Equation 2 and Table 6)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEATURE_WIDTH = 256


class Shard(NamedTuple):
    """This process's part of a batch, padded to a fixed number of rows."""

    real: Tensor
    """[B], false for the padding."""
    total: Callable[[Tensor], Tensor]
    """Sums a tensor over the processes, differentiably."""


class ShardedBatchNorm(nn.BatchNorm2d):
    """BatchNorm whose statistics are those of the whole batch, however it is padded or shared out.

    Its running statistics begin as a plain mean of the batches, so that after a short run they hold nothing
    of their initial values.
    """

    def forward(self, x: Tensor, shard: Shard | None = None) -> Tensor:
        if not self.training:
            return super().forward(x)
        shard = shard or Shard(torch.ones(len(x), device=x.device), torch.clone)
        x = x.float()
        real = shard.real.to(x.dtype)[:, None, None, None]
        own_count = real.sum().reshape(1) * x.shape[2] * x.shape[3]
        sums = shard.total(torch.cat([(x * real).sum((0, 2, 3)), own_count]))
        count = sums[-1]
        mean = sums[:-1] / count
        centred = x - mean[:, None, None]
        variance = shard.total((centred.square() * real).sum((0, 2, 3))) / count
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None and self.momentum is not None
        with torch.no_grad():
            momentum = self.num_batches_tracked.add_(1).reciprocal().clamp(min=self.momentum)
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(variance * count / (count - 1), momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return centred * scale[:, None, None] + self.bias[:, None, None]


class AuxiliaryDomainModule(nn.Module):
    def __init__(self, width: int, num_classes: int, feature_width: int = FEATURE_WIDTH) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, 512, 3, stride=2, padding=1, bias=False)
        self.norm1 = ShardedBatchNorm(512)
        self.conv2 = nn.Conv2d(512, 256, 3, padding=1, bias=False)
        self.norm2 = ShardedBatchNorm(256)
        self.conv3 = nn.Conv2d(256, feature_width, 3, padding=1, bias=False)
        self.norm3 = ShardedBatchNorm(feature_width)
        self.hidden = nn.Linear(feature_width, 256)
        self.output = nn.Linear(256, num_classes)

    def forward(self, attention: Tensor, shard: Shard | None = None) -> tuple[Tensor, Tensor]:
        """The auxiliary features and logits: f_a and z_a in the paper."""
        x = F.relu(self.norm1(self.conv1(attention), shard))
        x = F.relu(self.norm2(self.conv2(x), shard))
        features = self.norm3(self.conv3(x), shard).mean((2, 3))
        return features, self.output(F.relu(self.hidden(features)))
