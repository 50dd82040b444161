"""Replaces the parts of PyTorch's Python API that name a device: asking for it, moving and creating."""

from functools import wraps

import torch
from torch import Tensor

from tests.simulated_card.placement import (
    Card,
    Side,
    Waits,
    check_generator,
    mark,
    on_card,
    side_of,
    tensors_in,
)

_Real = torch._C.TensorBase
_RealGenerator = torch.Generator

_FROM_NOTHING = "arange empty empty_strided eye full linspace logspace normal ones rand randint randn "
_FROM_NOTHING += "randperm scalar_tensor tril_indices triu_indices zeros"
_FROM_A_TENSOR = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
_FROM_DATA = "as_tensor asarray sparse_coo_tensor sparse_csr_tensor tensor"
_NEW = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_DRAWS = "bernoulli_ exponential_ multinomial normal_ random_ uniform_"


def _side_named(device):
    """The side that `device` is on, or None for a device such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return {"cpu": Side.HOST, Card.device.type: Side.CARD}.get(device.type)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, side):
        ctx.origin = side_of(tensor)
        return mark(tensor.clone(), side)

    @staticmethod
    def backward(ctx, gradient):
        return _Copy.apply(gradient, ctx.origin), None


def _move(tensor, side, non_blocking=False):
    if on_card(tensor) == (side is Side.CARD):
        return tensor
    if tensor.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if not non_blocking:
        Waits.wait()
    return _Copy.apply(tensor, side)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    side = None if device is None else _side_named(device)
    options = {"dtype": dtype, "copy": copy, "memory_format": layout or torch.preserve_format}
    if side is None:
        return _Real.to(tensor, device=device, **options)
    return _move(_Real.to(tensor, device="cpu", **options), side, non_blocking)


def _numpy(tensor, *, force=False):
    if on_card(tensor) and not force:
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return _Real.numpy(_move(tensor, Side.HOST), force=force)


def _tolist(tensor):
    return _Real.tolist(_move(tensor.detach(), Side.HOST))


def _pin_memory(tensor):
    if on_card(tensor):
        raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
    return tensor.clone()


def _creating(create):
    @wraps(create)
    def created(*args, device=None, pin_memory=False, **kwargs):
        if device is None:
            tensor = create(*args, **kwargs)
            like = args and isinstance(args[0], Tensor)
            side = side_of(args[0]) if like else Side.HOST
        else:
            side = _side_named(device)
            if side is None:
                return create(*args, device=device, **kwargs)
            tensor = create(*args, device="cpu", **kwargs)
        if not isinstance(tensor, Tensor):  # torch.fx is tracing
            return tensor
        check_generator(kwargs.get("generator"), Side.CARD if side is Side.CARD else Side.HOST)
        return mark(tensor, side)

    return created


def _converting(convert):
    """Wraps a function such as `as_tensor`. Its result may share the data's memory, so it is copied over."""

    @wraps(convert)
    def converted(*args, device=None, **kwargs):
        side = None if device is None else _side_named(device)
        if side is None:
            return convert(*args, **kwargs, **({} if device is None else {"device": device}))
        tensor = convert(*args, device="cpu", **kwargs)
        if not isinstance(tensor, Tensor):
            return tensor
        moved = _move(tensor.detach() if kwargs.get("requires_grad") else tensor, side)
        return moved.requires_grad_() if kwargs.get("requires_grad") else moved

    return converted


def _drawing(draw):
    @wraps(draw)
    def drawn(tensor, *args, **kwargs):
        if kwargs.get("generator") is not None and not tensor.is_meta:
            check_generator(kwargs["generator"], Side.CARD if on_card(tensor) else Side.HOST)
        return draw(tensor, *args, **kwargs)

    return drawn


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _RealGenerator)


class _CardGenerator(_RealGenerator):
    device = property(lambda _: Card.device)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return _CardGenerator() if _side_named(device) is Side.CARD else _RealGenerator(device)


def replacements():
    """(owner, name, value) for each attribute to patch."""
    deep_copy, group = Tensor.__deepcopy__, torch._C._group_tensors_by_device_and_dtype

    def grouped(*args):  # for the optimisers
        groups = group(*args).items()
        return {(tensors_in(members)[0].device, dtype): members for (_, dtype), members in groups}

    methods = {
        "device": property(lambda tensor: Card.device if on_card(tensor) else _Real.device.__get__(tensor)),
        f"is_{Card.device.type}": property(on_card),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "get_device": lambda tensor: 0 if on_card(tensor) else -1,
        "to": _to,
        "cpu": lambda tensor, **options: _to(tensor, "cpu", **options),
        "cuda": lambda tensor, device=None, **options: _to(tensor, device or "cuda", **options),
        "type_as": _to,
        "numpy": _numpy,
        "tolist": _tolist,
        "pin_memory": _pin_memory,
        "record_stream": lambda tensor, stream: None,
        "__deepcopy__": lambda tensor, memo: mark(deep_copy(tensor, memo), side_of(tensor)),
    }
    if Card.device.type == "mps":  # the CPU's code ranks in float64, and that for mps does not
        methods["quantile"] = lambda tensor, *args, **kwargs: _move(
            _Real.quantile(_move(tensor, Side.HOST), *args, **kwargs), side_of(tensor)
        )
    yield from ((Tensor, name, method) for name, method in methods.items())
    for owner, names, wrap in (
        (torch, f"{_FROM_NOTHING} {_FROM_A_TENSOR}", _creating),
        (Tensor, _NEW, _creating),
        (torch, _FROM_DATA, _converting),
        (Tensor, _DRAWS, _drawing),
        (torch, "bernoulli multinomial", _drawing),
    ):
        yield from ((owner, name, wrap(getattr(owner, name))) for name in names.split())
    yield torch, "Generator", _Generator
    yield torch._C, "_group_tensors_by_device_and_dtype", grouped
