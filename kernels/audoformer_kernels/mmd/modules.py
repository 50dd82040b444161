"""The MMD functions as `nn.Module`s, for code that holds its losses as objects."""

from torch import Tensor, nn

from .api import cmk_mmd, mk_mmd
from .arguments import Numbers


class _KernelLoss(nn.Module):
    bandwidths: Numbers | None
    weights: Numbers | None

    def __init__(
        self, *, bandwidths: Numbers | None = None, weights: Numbers | None = None, backend: str = "auto"
    ) -> None:
        super().__init__()
        self.backend = backend
        for name, values in (("bandwidths", bandwidths), ("weights", weights)):
            if isinstance(values, Tensor):
                self.register_buffer(name, values.detach(), persistent=False)
            else:
                setattr(self, name, values)


class MKMMDLoss(_KernelLoss):
    """`mk_mmd` with its settings fixed."""

    def __init__(
        self,
        *,
        bandwidths: Numbers | None = None,
        weights: Numbers | None = None,
        unbiased: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__(bandwidths=bandwidths, weights=weights, backend=backend)
        self.unbiased = unbiased

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return mk_mmd(
            x,
            y,
            bandwidths=self.bandwidths,
            weights=self.weights,
            unbiased=self.unbiased,
            backend=self.backend,
        )


class CMKMMDLoss(_KernelLoss):
    """`cmk_mmd` with its settings fixed."""

    def forward(self, x: Tensor, x_labels: Tensor, y: Tensor, y_labels: Tensor) -> Tensor:
        return cmk_mmd(
            x, x_labels, y, y_labels, bandwidths=self.bandwidths, weights=self.weights, backend=self.backend
        )
