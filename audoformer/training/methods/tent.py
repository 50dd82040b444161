"""Tent (Wang et al., 2021): minimise the entropy through the normalisation layers alone."""

from torch import Tensor, nn

from audoformer.errors import InputError
from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.methods.losses import entropy

_MOMENTUM = 0.1


class Tent(Adaptation):
    name = "tent"
    title = "Tent"

    def start(self) -> None:
        # By name, since timm and transformers have such layers that share no base class with torch's.
        norms = [
            module
            for module in self.model.modules()
            if "norm" in type(module).__name__.lower()
            and any(weight.requires_grad for weight in module.parameters(recurse=False))
        ]
        if not norms:
            raise InputError("--method tent trains normalisation layers, and finds none that can train here.")
        self.model.requires_grad_(False)
        for norm in norms:
            for weight in norm.parameters(recurse=False):
                weight.requires_grad_(True)
        self.batch_norms = [
            norm.train() for norm in norms if isinstance(norm, nn.modules.batchnorm._BatchNorm)
        ]

    def losses(self, step: Step) -> Tensor:
        for norm in self.batch_norms:
            norm.momentum = _MOMENTUM if step.number else 1.0  # the source's statistics are discarded
        return entropy(step.forward().logits).mean()
