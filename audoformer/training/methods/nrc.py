"""NRC (Yang et al., 2021): agree with the nearest images, most with those that hold this one near too."""

import math

import torch
from torch import Tensor

from audoformer.errors import InputError
from audoformer.training.methods.banks import nearest_rows
from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.methods.losses import entropy_of_mean

_LOW_AFFINITY = 0.1  # the paper's r


class ReciprocalNeighbours(Adaptation):
    name = "nrc"
    title = "NRC"
    own_settings = {"neighbours": 3, "expanded_neighbours": 2}  # the paper's K and M

    def start(self) -> None:
        if self.settings.expanded_neighbours < 1:
            raise InputError(
                f"--expanded-neighbours must be at least 1, not {self.settings.expanded_neighbours}."
            )
        self.model.classifier.requires_grad_(True)

    def losses(self, step: Step) -> dict[str, Tensor]:
        logits, bank, settings = step.forward().logits, step.bank, self.settings
        probs = logits.softmax(dim=1)
        near = nearest_rows(bank, step.indices, settings.neighbours, settings.reference)
        expanded = nearest_rows(bank, near.flatten(), settings.expanded_neighbours, settings.reference)
        is_self = expanded.view(*near.shape, -1) == step.indices[:, None, None]

        def agreement(rows: Tensor, affinity: Tensor | float) -> Tensor:
            stored = bank.logits[rows.view(len(probs), -1)].softmax(dim=2)
            return ((stored * probs[:, None]).sum(dim=2) * affinity).sum(dim=1).mean()

        terms = {
            "neighbours": -agreement(near, is_self.any(dim=2).float().clamp(min=_LOW_AFFINITY)),
            "expanded": -agreement(expanded, _LOW_AFFINITY * ~is_self.flatten(1)),
            "self": -agreement(step.indices, 1.0),
            "diversity": math.log(logits.shape[1]) - entropy_of_mean(logits),
        }
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}
