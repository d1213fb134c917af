"""Runs the graph of an already traced module node by node in Python, so that export workarounds apply to it.

The workaround for complex tensors intercepts Python calls of torch functions. A traced module runs in C++ and makes no
such calls, so it is replaced with a `Replay`, which does.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_MAKES_COMPLEX = re.compile(r"aten::(stft|istft|complex|polar|view_as_complex|fft_\w+)\(")
_NAMESPACES = (torch._C._VariableFunctions, torch._C._nn, torch._C._fft, torch._C._linalg, Tensor)  # type: ignore[attr-defined]
_DTYPES = (  # a TorchScript graph stores a dtype as an index into this list
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
)
# These parameters do not change the values of a result.
_IGNORED_PARAMETERS = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}


class Replay(nn.Module):
    """A module that computes the same results as a traced module, by interpreting its graph in Python.

    Branches and loops are not supported. Only a scripted module has them.
    """

    def __init__(self, traced: torch.jit.ScriptModule) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, *args: Any) -> Any:
        """Run each node of the traced graph in turn, and return the graph's output."""
        graph = self.traced.inlined_graph
        values = dict(zip(graph.inputs(), (self.traced, *args), strict=True))
        for node in graph.nodes():
            outputs = list(node.outputs())
            result = _run(node, [values[value] for value in node.inputs()])
            is_several = len(outputs) > 1 or node.kind().endswith("Unpack")
            values.update(zip(outputs, result if is_several else [result], strict=False))
        return values[next(graph.outputs())]


def replayed(module: nn.Module) -> nn.Module:
    """Return `module` with every traced or scripted part that creates complex tensors replaced by a `Replay`.

    Submodules are replaced in place.
    """
    if isinstance(module, torch.jit.ScriptModule):
        is_complex = hasattr(module, "forward") and _MAKES_COMPLEX.search(str(module.inlined_graph))
        return Replay(module) if is_complex else module
    for name, child in list(module.named_children()):
        module._modules[name] = replayed(child)
    return module


def _run(node: torch._C.Node, inputs: list[Any]) -> Any:
    """Run one TorchScript node on `inputs` by calling the equivalent Python function, and return the result."""
    kind = node.kind()
    if kind == "prim::Constant":
        return node.output().toIValue()
    if kind == "prim::GetAttr":
        return getattr(inputs[0], node.s("name"))
    if kind in _SPECIAL_CASES:
        return _SPECIAL_CASES[kind](*inputs)
    name = kind.removeprefix("aten::")
    for namespace in _NAMESPACES:
        if hasattr(namespace, name):
            args, kwargs = _arguments(node, inputs)
            return getattr(namespace, name)(*args, **kwargs)
    raise NotImplementedError(f"ortcheck does not support {kind} in a module that is already traced or scripted")


def _arguments(node: torch._C.Node, inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Convert a TorchScript node's inputs to the (args, kwargs) of the equivalent Python function in torch."""
    args = []
    kwargs = {}
    for parameter, value in zip(torch._C.parse_schema(node.schema()).arguments, inputs, strict=True):
        if parameter.name in _IGNORED_PARAMETERS or (parameter.kwarg_only and value == parameter.default_value):
            continue
        if parameter.name == "dtype" and value is not None:
            value = _DTYPES[value]
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return args, kwargs


def _slice(tensor: Tensor, axis: int, start: Any, end: Any, step: int) -> Tensor:
    before = (slice(None),) * (axis % tensor.dim())
    return tensor[(*before, slice(start, end, step))]


def _index(tensor: Tensor, indices: list[Tensor | None]) -> Tensor:
    return tensor[tuple(slice(None) if index is None else index for index in indices)]


def _stft(
    signal: Tensor, n_fft: int, hop: int, width: int, window: Tensor, normalized: bool, onesided: bool, *rest: bool
) -> Tensor:
    """Run a traced `aten::stft` node with `center=False`, because earlier nodes have already padded the signal."""
    options = {"center": False, "normalized": normalized, "onesided": onesided, "return_complex": rest[0]}
    return torch.stft(signal, n_fft, hop, width, window, **options)  # type: ignore[arg-type]


def _identity(value: Any) -> Any:
    return value


# The node kinds that have no Python function in torch with the same name and arguments.
_SPECIAL_CASES: dict[str, Callable[..., Any]] = {
    # A size must stay a tensor, or the new trace would record it as a constant.
    **dict.fromkeys(("prim::NumToTensor", "aten::Int", "aten::ScalarImplicit"), _identity),
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), _identity),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "aten::index": _index,
    "aten::slice": _slice,
    "aten::stft": _stft,
}
