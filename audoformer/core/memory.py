"""A bounded random sample of all the images met so far, and a change to the head that spares them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.evidence import NO_LABEL, Evidence
from audoformer.core.head import HeadUpdate
from audoformer.errors import InputError
from audoformer_kernels import knn_search

_LEAST_ROWS = 2048  # past this, more rows hardly change the head
_ROWS_A_CLASS = 10  # with many classes, what each needs to form a cluster
_RIDGE = 1e-3


def capacity(classes: int) -> int:
    """How many rows a memory keeps."""
    return max(_LEAST_ROWS, _ROWS_A_CLASS * classes)


class Memory(NamedTuple):
    """A reservoir sample: each row draws a random key, and the rows with the lowest keys are kept.

    So every image has the same chance, however the images were batched or sorted.
    """

    evidence: Evidence
    keys: Tensor
    """Below 0 for a row that has a true label, so that those are kept first."""
    seen: int
    """How many images have been met in all."""

    def lowest(self, count: int) -> Tensor:
        """The `count` rows with the lowest keys, in their own order."""
        return self.keys.topk(min(count, len(self.keys)), largest=False).indices.sort().values

    def bounded(self) -> "Memory":
        """A copy that holds at most `capacity` rows."""
        rows = self.lowest(capacity(self.evidence.logits.shape[1]))
        return Memory(self.evidence.rows(rows), self.keys[rows], self.seen)


def joined(earlier: Memory | None, batch: Evidence, seed: int) -> Memory:
    """The `earlier` rows followed by the `batch`. Without earlier rows, the batch is not copied."""
    seen = earlier.seen if earlier else 0
    device = batch.labels.device
    generator = torch.Generator().manual_seed(hash((seed, seen)))
    keys = torch.rand(len(batch.labels), generator=generator).to(device)
    keys -= (batch.labels != NO_LABEL).float()
    if earlier is None:
        return Memory(batch, keys, len(keys))

    parts = {}
    for name, old, new in zip(Evidence._fields, earlier.evidence, batch, strict=True):
        if _width(old) != _width(new):
            raise InputError(f"`{name}`: the earlier images had {_width(old)}, and these have {_width(new)}.")
        if old is not None and new is not None:
            parts[name] = torch.cat([old.to(device), new])
    return Memory(Evidence(**parts), torch.cat([earlier.keys.to(device), keys]), seen + len(keys))


def _width(part: Tensor | None) -> str:
    return "none" if part is None else f"{part[0].numel():,} columns"


def limit_forgetting(head: HeadUpdate, now: Evidence, earlier: Evidence, wanted: Tensor) -> HeadUpdate:
    """Correct `head` so that it changes the logits of the `earlier` images as little as it can.

    The result is a least-squares compromise: near to `head` on the images of `now`, and near to no change on
    the protected earlier ones. An earlier image is protected if it has a true label or is unlike the new
    images. `wanted` marks the classes that are still in use; a class that is given up is given up for all
    images. `Sample.gain_held_back` says what the correction costs.
    """
    mean = now.embeddings.mean(dim=0)
    earlier = earlier.map(lambda part: part.to(mean.device))
    new = now.embeddings - mean
    old = earlier.embeddings - mean
    protected = _are_unlike(old, new) | (earlier.labels >= 0)
    if not protected.any():
        return head
    unwanted_change = earlier.embeddings[protected] @ head.weight + head.bias

    # Ridge regression of that change, and of 0 on the new images. The last column stands for the bias.
    unit = new.square().mean().sqrt() + 1e-12
    new_rows = F.pad(new / unit, (0, 1), value=1.0)
    old_rows = F.pad(old[protected] / unit, (0, 1), value=1.0)
    moments = new_rows.T @ new_rows / len(new) + old_rows.T @ old_rows / len(old)
    moments += _RIDGE * moments.diagonal().mean() * torch.eye(len(moments), device=mean.device)
    correction = torch.linalg.solve(moments, old_rows.T @ unwanted_change / len(old)) * wanted

    weight = correction[:-1] / unit
    bias = correction[-1] - mean @ weight
    return HeadUpdate(head.weight - weight, head.bias - bias, head.scale)


def _are_unlike(old: Tensor, new: Tensor) -> Tensor:
    """Which `old` rows are further from every `new` row than nine in ten new rows are from each other."""
    own_rows = torch.arange(len(new), device=new.device)
    among_new, _ = knn_search(new, new, 1, exclude=own_rows)
    to_new, _ = knn_search(old, new, 1)
    return to_new[:, 0] < among_new[:, 0].sort().values[len(new) // 10]
