"""The latest outputs for every target image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer_kernels import knn_search


def as_bank_rows(outputs: Outputs) -> Outputs:
    """A copy without gradients, with both features at unit length."""
    parts = {name: part.detach() for name, part in outputs.present().items()}
    return outputs._replace(
        **{
            name: (F.normalize if name.endswith("features") else torch.clone)(part)
            for name, part in parts.items()
        }
    )


def write_rows(banks: Outputs, indices: Tensor, outputs: Outputs) -> None:
    """If the ADM did not run, its banks keep what they hold."""
    for name, rows in as_bank_rows(outputs).present().items():
        getattr(banks, name).index_copy_(0, indices, rows)


def nearest_rows(banks: Outputs, indices: Tensor, k: int, reference: bool) -> Tensor:
    """[B, k]: each of these rows' nearest other rows, or all the others if there are fewer."""
    rows, backend = banks.features, "reference" if reference else "auto"
    return knn_search(rows[indices], rows, min(k, len(rows) - 1), exclude=indices, backend=backend)[1]


def neighbours_probs(banks: Outputs, indices: Tensor, k: int, reference: bool) -> Tensor:
    """[B, k, classes]: the stored softmax of each of these rows' nearest other rows."""
    return banks.logits[nearest_rows(banks, indices, k, reference)].softmax(dim=2)
