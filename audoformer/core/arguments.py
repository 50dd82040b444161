"""Turn what a user hands to `Adapter` into checked fp32 tensors on one device."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from audoformer.core.evidence import NO_LABEL, NONE_OF_THE_CLASSES, Evidence, unlabelled
from audoformer.errors import InputError, first_line

Array: TypeAlias = Tensor | ArrayLike

_LARGEST = 1e15  # sums of squares of anything larger overflow fp32
_ROUNDING = 0.025  # how far from 1 the sum of probabilities that were rounded to two places may be


def as_evidence(
    embeddings: Array,
    logits: Array,
    labels: Array | None = None,
    guide_embeddings: Array | None = None,
    guide_logits: Array | None = None,
) -> Evidence:
    """Check the arguments of a fit or a prediction. Arrays and labels move to the device of the tensors."""
    given = {"embeddings": embeddings, "logits": logits}
    for name, values in given.items():
        if values is None:
            raise InputError(f"`{name}` is None. Pass a matrix with a row for each image.")
    if guide_embeddings is not None:
        given["guide_embeddings"] = guide_embeddings
    if guide_logits is not None:
        given["guide_logits"] = guide_logits

    device = _common_device(given)
    matrices = {name: _matrix(name, values).to(device) for name, values in given.items()}
    count, classes = matrices["logits"].shape
    for name, matrix in matrices.items():
        if len(matrix) != count:
            raise InputError(f"`{name}` has {len(matrix):,} rows and `logits` has {count:,}.")
    if classes < 2:
        raise InputError("`logits` needs a column for each class. For one sigmoid output z, pass [0, z].")
    if guide_logits is not None:
        guide_classes = matrices["guide_logits"].shape[1]
        if guide_classes != classes:
            raise InputError(f"`guide_logits` has {guide_classes:,} classes and `logits` has {classes:,}.")
    for name in ("logits", "guide_logits"):
        if name in matrices and _are_probabilities(matrices[name]):
            raise InputError(
                f"`{name}` holds probabilities: no value is negative, and each row adds up to 1 or 100. "
                "Pass the scores before the softmax, or the logarithms of these, as in np.log(p + 1e-30)."
            )

    if labels is None:
        return Evidence(**matrices, labels=unlabelled(matrices["logits"]))
    return Evidence(**matrices, labels=_labels(labels, count, classes).to(device))


def as_prior(shares: str | Array, classes: int) -> Tensor | None:
    """The class prior that `class_shares` states, or None if it is to be estimated."""
    if isinstance(shares, str):
        if shares == "auto":
            return None
        if shares == "equal":
            return torch.full((classes,), 1 / classes)
        raise InputError(f"`class_shares` is 'auto', 'equal' or a number for each class, not {shares!r}.")
    numbers = as_tensor("class_shares", shares).cpu().double()
    if numbers.shape != (classes,):
        raise InputError(f"`class_shares` has shape {tuple(numbers.shape)}, for {classes:,} classes.")
    if not (numbers.isfinite().all() and (numbers >= 0).all() and numbers.any()):
        raise InputError("`class_shares` must be finite and not negative, and one must be above 0.")
    return (numbers / numbers.sum()).float()


def as_tensor(name: str, values: Array) -> Tensor:
    """A dense tensor of real numbers, which shares the memory of `values` where it can."""
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(_shareable(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"`{name}` is not an array of numbers: {first_line(error)}") from error
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise InputError(f"`{name}` must be a dense array of real numbers.")
    return tensor


def _shareable(values: ArrayLike) -> NDArray[Any]:
    """Copy only an array whose memory torch cannot share, such as a read-only or reversed one."""
    array = np.asarray(values)
    if array.flags.carray and min(array.strides, default=0) >= 0:
        return array
    return array.copy()


def _common_device(given: dict[str, Array]) -> torch.device:
    devices = {name: values.device for name, values in given.items() if isinstance(values, Tensor)}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"`{name}` on {device}" for name, device in devices.items())
        raise InputError(f"The tensors must be on one device, but there are {places}.")
    return next(iter(devices.values()), torch.device("cpu"))


def _matrix(name: str, values: Array) -> Tensor:
    matrix = as_tensor(name, values).float()
    if matrix.ndim != 2 or not matrix.numel():
        raise InputError(f"`{name}` must be a matrix with a row for each image, not {tuple(matrix.shape)}.")
    magnitudes = torch.maximum(matrix.amax(dim=1), -matrix.amin(dim=1))
    unusable = ~(magnitudes < _LARGEST)  # true of NaN too
    if unusable.any():
        raise InputError(f"`{name}` has a NaN, infinite or huge value in row {int(unusable.nonzero()[0])}.")
    return matrix.contiguous()


def _are_probabilities(scores: Tensor) -> bool:
    """Whether every row is a distribution, in fractions or in percent."""
    # One or two rows of real logits, such as [0, 1], can look like that by chance.
    if len(scores) < 3 or scores.amin() < 0:
        return False
    sums = scores.sum(dim=1)
    return any(bool((sums / total - 1).abs().amax() < _ROUNDING) for total in (1, 100))


def _labels(values: Array, count: int, classes: int) -> Tensor:
    given = as_tensor("labels", values).cpu()
    if given.shape != (count,):
        raise InputError(
            f"`labels` has shape {tuple(given.shape)}, for {count:,} images. Use {NO_LABEL} for no label."
        )
    labels = given.long()
    wrong = (labels.to(given.dtype) != given) | (labels < NONE_OF_THE_CLASSES) | (labels >= classes)
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise InputError(
            f"`labels` must be whole numbers from 0 to {classes - 1}, {NO_LABEL} for no label, or "
            f"{NONE_OF_THE_CLASSES} for none of the classes; row {row} has {given[row].item()}."
        )
    return labels
