"""The latest outputs for every target image."""

import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs


def as_bank_rows(outputs: Outputs) -> Outputs:
    """A copy without gradients, with both features at unit length."""
    rows = outputs.map(lambda part: part.detach().clone())
    unit = {name: F.normalize(part) for name, part in rows.present().items() if name.endswith("features")}
    return rows._replace(**unit)


def write_rows(banks: Outputs, indices: Tensor, outputs: Outputs) -> None:
    """If the ADM did not run, its banks keep what they hold."""
    for name, rows in as_bank_rows(outputs).present().items():
        getattr(banks, name).index_copy_(0, indices, rows)


def nearest_rows(banks: Outputs, indices: Tensor, k: int, backend: str = "auto") -> Tensor:
    """[B, k]: each of these rows' nearest other rows, or all the others if there are fewer."""
    similarity = (banks.features[indices] @ banks.features.T).scatter_(1, indices[:, None], -2.0)
    return similarity.topk(min(k, len(banks.logits) - 1)).indices


def neighbours_probs(banks: Outputs, indices: Tensor, k: int) -> Tensor:
    """[B, k, classes]: the stored softmax of each of these rows' nearest other rows."""
    return banks.logits[nearest_rows(banks, indices, k)].softmax(dim=2)
