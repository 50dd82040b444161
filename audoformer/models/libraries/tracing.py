"""Store a module that no library can build as a list of tensor operations, in JSON.

A pickle would need the module's class. `torch.export.load` unpickles what its file asks it to, and passes
the file's shape expressions to `sympify`, so opening a run in that format could run code.
"""

import operator
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from audoformer.errors import InputError, first_line

# Python's own operations, which a trace uses on tuples and on the batch size.
_PYTHON_OPERATIONS = {
    name: getattr(operator, name) for name in ("getitem", "add", "sub", "mul", "floordiv", "truediv")
}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def trace(module: nn.Module, images: Tensor, prefix: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Record the module's forward pass. `prefix` is removed from the names of its tensors.

    Returns the description for `rebuild`, and the tensors that it needs beyond the state dict.
    """
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            batch = torch.export.Dim.DYNAMIC
            program = torch.export.export(module, (images,), dynamic_shapes=({0: batch},), strict=False)
        known: dict[str, Any] = {**dict(module.named_buffers(remove_duplicate=False)), **program.constants}
        known = {name.removeprefix(prefix): tensor for name, tensor in known.items()}
        # The graph's inputs are the module's tensors, each with its name, and the images, with None.
        inputs = {
            spec.arg.name: spec.target.removeprefix(prefix) if spec.target else None
            for spec in program.graph_signature.input_specs
        }
        steps = [_step(node, inputs) for node in program.graph.nodes if not _is_check(node)]
    except Exception as error:  # the exporter raises many types, the module's own among them
        raise InputError(
            "A run cannot store this module, since torch.export cannot record its forward pass "
            f"({first_line(error)})."
        ) from error
    state = {name.removeprefix(prefix): t for name, t in module.state_dict(keep_vars=True).items()}
    extra = {name: known[name] for name in inputs.values() if name is not None and name not in state}
    first_names: dict[int, str] = {}
    tied = {}
    for name, tensor in state.items():
        first_name = first_names.setdefault(id(tensor), name)
        if first_name != name:
            tied[name] = first_name
    description = {
        "steps": steps,
        "parameters": [name for name, tensor in state.items() if isinstance(tensor, nn.Parameter)],
        "tied": tied,
        "extra": list(extra),
    }
    return description, extra


def rebuild(description: Mapping[str, Any], weights: Mapping[str, Tensor]) -> nn.Module:
    """A module that computes what the traced one did, and has the same state dict."""
    tensors = {
        name: nn.Parameter(tensor) if name in description["parameters"] else tensor
        for name, tensor in weights.items()
    }
    tensors |= {name: tensors[first] for name, first in description["tied"].items()}
    module = fx.GraphModule(nn.Module(), fx.Graph())
    for name, tensor in tensors.items():
        *path, leaf = _checked_name(name).split(".")
        owner: nn.Module = module
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        setattr(owner, leaf, tensor if isinstance(tensor, nn.Parameter) else nn.Buffer(tensor))
    module.graph = _graph_of(description["steps"])
    return module


def _graph_of(steps: list[list[Any]]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[str, Any] = {}
    images = graph.placeholder("images")
    device = graph.call_function(getattr, (images, "device"))

    def decoded(value: Any) -> Any:
        match value:
            case list():
                return [decoded(part) for part in value]
            case {"node": name}:
                return nodes[name]
            case {"device": _}:
                return device
            case {"float": text}:
                return float(text)
            case {"torch": name} if isinstance(getattr(torch, name), _CONSTANTS):
                return getattr(torch, name)
            case None | bool() | int() | float() | str():
                return value
        raise ValueError(f"{value!r} is not an argument of a tensor operation")

    for name, kind, arguments, keywords in steps:
        if kind == "input":
            nodes[name] = images if arguments is None else graph.get_attr(_checked_name(arguments))
        elif kind == "output":
            graph.output(decoded(arguments)[0][0])
        else:
            options = {key: decoded(value) for key, value in keywords.items() if key.isidentifier()}
            nodes[name] = graph.call_function(_operation(kind), tuple(decoded(arguments)), options)
    return graph


def _is_check(node: fx.Node) -> bool:
    """Whether the node asserts a dtype, a device or a size. Those are dropped, so that any device works."""
    return "_assert" in str(node.target) or (node.op == "call_function" and _feeds_only_checks(node))


def _feeds_only_checks(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymBool | bool) and all(map(_is_check, node.users))


def _step(node: fx.Node, inputs: Mapping[str, str | None]) -> list[Any]:
    """A node as `[name, operation, arguments, keywords]`."""
    if node.op == "placeholder":
        return [node.name, "input", inputs[node.name], {}]
    if str(node.target).startswith("aten.squeeze") and _rank(node) == _rank(node.all_input_nodes[0]):
        # ONNX refuses a squeeze that removes nothing.
        return [node.name, "aten.alias.default", _encoded(node.args[:1]), {}]
    kind = "output" if node.op == "output" else str(node.target)
    if node.target in _PYTHON_OPERATIONS.values():
        kind = node.target.__name__  # type: ignore[union-attr]
    elif kind != "output":
        _operation(kind)  # raises now if `rebuild` would
    return [node.name, kind, _encoded(node.args), {key: _encoded(part) for key, part in node.kwargs.items()}]


def _rank(node: fx.Node) -> int:
    return int(node.meta["val"].ndim)


def _encoded(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_encoded(part) for part in value]
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, torch.device):
        return {"device": "the input's"}
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    return {"float": str(value)} if isinstance(value, float) else value


def _operation(name: str) -> Any:
    """The operation of this name, if it only computes on tensors. Some in `torch.ops` read or write files."""
    if name in _PYTHON_OPERATIONS:
        return _PYTHON_OPERATIONS[name]
    space, base, overload = [*name.split("."), "", ""][:3]
    qualified = f"aten::{base}" + (f".{overload}" if overload != "default" else "")
    computes = torch._C._dispatch_has_kernel(qualified) and base not in ("from_file", "_print")
    if space != "aten" or not computes:
        raise ValueError(f"{name} is not one of PyTorch's own tensor operations")
    return getattr(getattr(torch.ops.aten, base), overload)


def _checked_name(name: str) -> str:
    """The name, if it is safe for torch.fx to write into Python source."""
    if not all(re.fullmatch(r"(?!__)[\w -]+", part) for part in name.split(".")):
        raise ValueError(f"{name!r} is not the name of a weight")
    return name
