"""Which tensors are on the card, and PyTorch's rules for ops that meet tensors from both sides.

Every tensor is really a CPU tensor. Its side is a mark on its storage, so views, parameters and the tensors
that autograd saves share it. The rules sit in the dispatcher, below autograd, and so hold in backward too.
"""

from contextlib import contextmanager
from enum import Enum

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_BOTH_SIDES = {aten.copy_, aten._foreach_copy_, aten.fill_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index}
_NO_HOST_SCALARS = {aten.stack, aten.cat, aten.index_select, aten.gather}
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)


class Side(Enum):
    HOST = "cpu"
    CARD = "cuda:0"
    # PyTorch's C++ makes its temporaries beside an input, which it takes for a CPU tensor.
    # They join the first tensor that they meet.
    EITHER = "either"


class Card:
    """What the card reports itself as."""

    device = torch.device("cuda", 0)


def _storage(tensor):
    if tensor.layout is not torch.strided:
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()


def side_of(tensor):
    return Side.HOST if tensor.is_mkldnn else getattr(_storage(tensor), "side", Side.HOST)


def on_card(tensor):
    return side_of(tensor) is Side.CARD


def mark(tensor, side):
    if side is Side.CARD and Card.device.type == "mps":
        if tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        if tensor.layout is torch.sparse_csr:
            raise NotImplementedError("Could not run an op with arguments from the 'SparseCsrMPS' backend")
    if not (tensor.is_meta or tensor.is_mkldnn):
        _storage(tensor).side = side
    return tensor


def tensors_in(*values):
    found = []  # by hand, since pytree would take most of a run's time
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list, dict)):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


class Waits:
    """`torch.cuda.set_sync_debug_mode`, of which only "error" has an effect."""

    forbidden = False

    @classmethod
    def set_mode(cls, mode):
        cls.forbidden = mode in ("error", 2)

    @classmethod
    def wait(cls, *_):
        if cls.forbidden:
            raise RuntimeError("called a synchronizing CUDA operation")


def check_generator(generator, side):
    wanted = Card.device.type if side is Side.CARD else "cpu"
    if generator is not None and generator.device.type != wanted:
        raise RuntimeError(
            f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'"
        )


def _written(op, args, kwargs):
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(argument.name) for argument in op._schema.arguments if argument.is_write])


def _check_mixture(op, args, kwargs):
    """Raises as PyTorch does for an op that mixes devices. CPU indices and read-only scalars are allowed."""
    if op.overloadpacket in _INDEXING:
        if side_of(args[0]) is Side.HOST and any(map(on_card, tensors_in(args[1]))):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        Waits.wait()
        args = (args[0], None, *args[2:])
    strays = [tensor for tensor in tensors_in(args, kwargs) if side_of(tensor) is Side.HOST]
    if (
        any(tensor.ndim for tensor in strays)
        or op.overloadpacket in _NO_HOST_SCALARS
        or Side.HOST in map(side_of, _written(op, args, kwargs))
    ):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu! "
            f"({op} got CPU tensors of shapes {[tuple(tensor.shape) for tensor in strays]})"
        )


def _waits_for_values(op, args):
    if op.overloadpacket in _INDEXING:
        by_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        fills = len(args) > 2 and args[2].ndim == 0
        return by_mask and not fills
    return not _WAITING.isdisjoint(op.tags)


class Rules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled on the card, and the guard would slow every op

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket is aten.set_:  # the storage brings its own mark
            return op(*args, **kwargs)
        # A traced module calls ATen's factories.
        if getattr(kwargs.get("device"), "type", None) == Card.device.type:
            result = op(*args, **kwargs | {"device": torch.device("cpu")})
            mark(result, Side.CARD)
            return result
        inputs = tensors_in(args, kwargs)
        sides = [side_of(tensor) for tensor in inputs]
        if op.overloadpacket in _BOTH_SIDES and sides[0] is not Side.EITHER:
            if {Side.HOST, Side.CARD} <= set(sides) and op is aten.copy_.default and not any(args[2:]):
                Waits.wait()
            return op(*args, **kwargs)

        if Side.CARD not in sides:
            placed = (
                side is Side.HOST and (tensor.ndim or Side.EITHER not in sides)
                for tensor, side in zip(inputs, sides, strict=True)
            )
            side = Side.HOST if any(placed) else Side.EITHER
            result = op(*args, **kwargs)
        elif op.namespace != "aten":
            side = Side.CARD
            with applying_rules():  # a custom op's body is Python, and under the same rules
                result = op.redispatch(_CPU_KERNEL, *args, **kwargs)
        else:
            if Side.HOST in sides:
                _check_mixture(op, args, kwargs)
            if Waits.forbidden and _waits_for_values(op, args):
                Waits.wait()
            side = Side.CARD
            result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            mark(tensor, side)
        return result


@contextmanager
def applying_rules():
    """Applies `Rules` in this thread. `with Rules()` would also set global flags, on which threads race."""
    torch._C._push_on_torch_dispatch_stack(Rules())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
