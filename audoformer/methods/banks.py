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


def neighbours_chances(banks: Outputs, indices: Tensor, k: int) -> Tensor:
    """[B, k, classes]: the stored softmax of each of these rows' nearest other rows."""
    similarity = (banks.features[indices] @ banks.features.T).scatter_(1, indices[:, None], -2.0)
    return banks.logits[similarity.topk(min(k, len(banks.logits) - 1)).indices].softmax(dim=2)
