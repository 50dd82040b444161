"""The latest outputs for every target image."""

import torch.nn.functional as F
from torch import Tensor

from audoformer.model.network import Outputs


def as_bank_rows(outputs: Outputs) -> Outputs:
    """A copy without gradients, with both features at unit length."""
    features, logits, aux_features, aux_logits = (part.detach() for part in outputs)
    return Outputs(F.normalize(features), logits.clone(), F.normalize(aux_features), aux_logits.clone())


def write_rows(banks: Outputs, indices: Tensor, outputs: Outputs) -> None:
    for bank, rows in zip(banks, as_bank_rows(outputs), strict=True):
        bank.index_copy_(0, indices, rows)
