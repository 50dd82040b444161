"""`crop_flip_normalise`: its argument checks, its registered op and its choice of back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from audoformer_kernels import cpp
from audoformer_kernels.augment import reference
from audoformer_kernels.transforms import is_plain_eager, is_transformed
from audoformer_kernels.triton_support import fused_or_reference

_OP = "audoformer::crop_flip_normalise"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def crop_flip_normalise(
    images: Tensor,
    indices: Tensor,
    corners: Tensor,
    flips: Tensor,
    size: int,
    mean: Sequence[float],
    std: Sequence[float],
    *,
    dtype: torch.dtype = torch.float32,
    backend: str = "auto",
) -> Tensor:
    """Cuts a [B, 3, size, size] batch out of `images` and returns `(pixels / 255 - mean) / std`.

    Args:
        images: uint8 [N, H, W, 3].
        indices: int64 [B], the image of each crop.
        corners: int64 [B, 2], the top and left of each crop.
        flips: bool [B], the crops to mirror left to right.
        mean, std: three numbers each, on the scale from 0 to 1.
        backend: "auto", "reference", "cpu" or "triton".

    A crop that lies outside `images` is an IndexError on the CPU. Checking that would stall a GPU's host,
    so there the crop comes out as NaN.
    """
    _check_tensors(images, indices, corners, flips)
    if not 0 < size <= min(images.shape[1], images.shape[2]):
        raise ValueError(f"cannot crop {size} pixels from images of {images.shape[1]} x {images.shape[2]}")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ValueError(f"mean and std must be three numbers each, std positive, got {mean} and {std}")
    if dtype not in _DTYPES:
        raise TypeError(f"dtype must be one of {_DTYPES}, got {dtype}")
    scales = [1 / (255 * deviation) for deviation in std]
    shifts = [-centre / deviation for centre, deviation in zip(mean, std, strict=True)]
    backend = resolve_backend(images.device, backend)
    arguments = (images, indices, corners, flips, size, scales, shifts, dtype, backend)
    if is_plain_eager(images, indices, corners, flips) and not is_transformed():
        return _run(*arguments)  # This is quicker than the dispatcher.
    return torch.ops.audoformer.crop_flip_normalise(*arguments)


def resolve_backend(device: torch.device, backend: str = "auto") -> str:
    """Names the back end that `crop_flip_normalise` runs on `device`, or raises if the one named cannot."""
    return fused_or_reference("crop_flip_normalise", device, backend, _trial)


def _check_tensors(images: Tensor, indices: Tensor, corners: Tensor, flips: Tensor) -> None:
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise ValueError(f"images must be uint8 [N, H, W, 3], got {images.dtype} {tuple(images.shape)}")
    count = indices.numel()
    for name, tensor, dtype, shape in (
        ("indices", indices, torch.int64, (count,)),
        ("corners", corners, torch.int64, (count, 2)),
        ("flips", flips, torch.bool, (count,)),
    ):
        if tensor.dtype != dtype or tensor.shape != shape:
            raise ValueError(f"{name} must be {dtype} {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
        if tensor.device != images.device:
            raise ValueError(f"images are on {images.device}, but {name} are on {tensor.device}")


def _run(
    images: Tensor,
    indices: Tensor,
    corners: Tensor,
    flips: Tensor,
    size: int,
    scales: list[float],
    shifts: list[float],
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    if images.is_cpu:
        outside = reference.crops_outside(images, indices, corners, size)
        if outside.any():
            raise IndexError(
                f"crops of {size} pixels at images {indices[outside].tolist()}, corners "
                f"{corners[outside].tolist()} lie outside images of shape {tuple(images.shape)}"
            )
    if backend == "reference":
        return reference.crop_flip_normalise(images, indices, corners, flips, size, scales, shifts, dtype)
    if backend == "cpu":
        batch = images.new_empty(len(indices), 3, size, size, dtype=torch.float32)
        arrays = images, indices.contiguous(), corners.contiguous(), flips.contiguous(), batch
        cpp.call(
            "audoformer_crop", *map(cpp.address, arrays), len(batch), size, *images.stride(), *scales, *shifts
        )
        return batch.to(dtype)

    import audoformer_kernels.augment.triton_backend as triton_backend

    return triton_backend.crop_flip_normalise(images, indices, corners, flips, size, scales, shifts, dtype)


def _fake(
    images: Tensor,
    indices: Tensor,
    corners: Tensor,
    flips: Tensor,
    size: int,
    scales: list[float],
    shifts: list[float],
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    return images.new_empty(indices.shape[0], 3, size, size, dtype=dtype)


def _trial(backend: str, device: torch.device, generator: torch.Generator) -> list[Tensor]:
    def draw(below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=generator, device="cpu").to(device)

    crops = (draw(256, 5, 48, 48, 3).byte(), draw(5, 8), draw(9, 8, 2), draw(2, 8).bool())
    return [crop_flip_normalise(*crops, 40, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), backend=backend)]


torch.library.define(
    _OP,
    "(Tensor images, Tensor indices, Tensor corners, Tensor flips, SymInt size, float[] scales, "
    "float[] shifts, ScalarType dtype, str backend) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl(_OP, "default", _run)
torch.library.register_fake(_OP, _fake)
