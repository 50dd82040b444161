"""Soft labels that wait for a later labelling. Of a large target's, only the likeliest classes are kept."""

import torch
from torch import Tensor

from audoformer.core.tiles import by_rows, is_large, tiles

_KEPT = 32  # classes a row; the others share what is left equally
_CLASSES = "_classes"


def store(state: dict[str, Tensor], name: str, probs: Tensor) -> None:
    if not is_large(probs) or probs.shape[1] <= 2 * _KEPT:
        state[name] = probs
        return
    kept = state[name] = probs.new_empty(len(probs), _KEPT)
    classes = state[name + _CLASSES] = torch.empty_like(kept, dtype=torch.int32)
    for tile, tile_kept, tile_classes in tiles(probs, kept, classes):
        tile_kept[:], tile_classes[:] = tile.topk(_KEPT, sorted=False)


def load(state: dict[str, Tensor], name: str, classes: int) -> Tensor:
    """[N, classes]. A row that was all 0 still is."""
    if name + _CLASSES not in state:
        return state[name]

    def widened(kept: Tensor, columns: Tensor) -> Tensor:
        mass = kept.sum(dim=1, keepdim=True)
        rest = (1 - mass).clamp(min=0) * (mass > 0) / (classes - kept.shape[1])
        return rest.expand(-1, classes).scatter(1, columns.long(), kept)

    return by_rows(widened, state[name], state[name + _CLASSES])
