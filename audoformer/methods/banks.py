"""The latest outputs for every target image."""

import torch.nn.functional as F
from torch import Tensor

from audoformer.model.network import Outputs


def as_bank_rows(outputs: Outputs) -> Outputs:
    """A copy without gradients, with both features at unit length."""
    features, logits, aux_features, aux_logits, tokens = (part.detach() for part in outputs)
    return Outputs(
        F.normalize(features), logits.clone(), F.normalize(aux_features), aux_logits.clone(), tokens.clone()
    )


def write_rows(banks: Outputs, indices: Tensor, outputs: Outputs, auxiliary: bool = False) -> None:
    """`auxiliary` says whether the ADM ran. If not, its banks keep what they hold."""
    for name, bank, rows in zip(Outputs._fields, banks, as_bank_rows(outputs), strict=True):
        if auxiliary or not name.startswith("aux"):
            bank.index_copy_(0, indices, rows)


def neighbours_chances(banks: Outputs, indices: Tensor, k: int) -> Tensor:
    """[B, k, classes]: the stored softmax of each of these rows' nearest other rows."""
    similarity = (banks.features[indices] @ banks.features.T).scatter_(1, indices[:, None], -2.0)
    return banks.logits[similarity.topk(min(k, len(banks.logits) - 1)).indices].softmax(dim=2)
