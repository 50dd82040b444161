"""A bounded, even sample of all the images met so far.

It is a flat dict of tensors: `seen` counts the images, and the others have a row for each one that is kept.
"""

import torch
from torch import Tensor

from audoformer.errors import InputError

Memory = dict[str, Tensor]

_LEAST_ROWS = 2048  # past this, more rows hardly change the head
_ROWS_A_CLASS = 10  # with many classes, what each needs to form a cluster


def capacity(classes: int) -> int:
    return max(_LEAST_ROWS, _ROWS_A_CLASS * classes)


def lots(labels: Tensor, seed: int, weight: float = 1.0) -> Tensor:
    """A random number for each image: the lower for a greater `weight`, and below 0 with a true label."""
    drawn = torch.rand(len(labels), generator=torch.Generator().manual_seed(seed))
    return 1 - drawn.to(labels.device) ** (1 / weight) - (labels >= 0).float()


def joined(memory: Memory | None, rows: dict[str, Tensor], seed: int, weight: float = 1.0) -> Memory:
    """`memory` and then `rows`, which hold at least `embeddings`, `logits` and the true `labels`.

    Each row draws a lot, and `bounded` keeps the lowest. So the sample is even however the images are cut
    into batches or sorted (reservoir sampling), but for rows of less `weight`, which are kept less often.
    With no `memory`, the `rows` are not copied.
    """
    seen, labels = 0 if memory is None else int(memory["seen"]), rows["labels"]
    rows = rows | {"lots": lots(labels, hash((seed, seen)), weight)}
    if memory is not None:
        check_fits(memory, rows)
        rows = {name: torch.cat([memory[name].to(part.device), part]) for name, part in rows.items()}
    return rows | {"seen": torch.tensor(seen + len(labels))}


def bounded(memory: Memory) -> Memory:
    most = capacity(memory["logits"].shape[1])
    if len(memory["lots"]) <= most:
        return memory
    kept = memory["lots"].topk(most, largest=False).indices.sort().values
    return {name: part[kept] if part.ndim else part for name, part in memory.items()}


def check_fits(memory: Memory, rows: dict[str, Tensor]) -> None:
    for name in ("embeddings", "logits", "guide_embeddings", "guide_logits"):
        old, new = (f"{part[name].shape[1]:,} columns" if name in part else "none" for part in (memory, rows))
        if old != new:
            raise InputError(f"`{name}`: the earlier images had {old}, and these have {new}.")
