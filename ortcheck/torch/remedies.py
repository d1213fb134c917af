"""What can be changed about a trace without a change to the model's code."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ortcheck.torch import structure  # noqa: F401  # it registers the handlers
from ortcheck.torch.pairs import NoRealFormError, Pair, dispatch, is_complex, name_of, untraced

_MAKE_COMPLEX = {"stft", "istft", "complex", "polar", "view_as_complex", "cfloat", "cdouble"}
_MAKE_CONSTANTS = {"tensor", "as_tensor", "from_numpy"}
_WINDOWS = {f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")}


class Remedy(Enum):
    REAL = "complex tensors and STFTs in real arithmetic"
    UNSCRIPTED = "script_if_tracing helpers traced instead of scripted"


@dataclass
class Treatment:
    remedies: frozenset[Remedy]
    relevant: set[Remedy] = field(default_factory=set)
    """The remedies that the model turned out to have a use for."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if Remedy.REAL in self.remedies:
                stack.enter_context(_RealArithmetic(self.relevant))
            if torch._C._get_tracing_state():
                stack.enter_context(self._watching_script())
            yield

    @contextlib.contextmanager
    def _watching_script(self) -> Iterator[None]:
        original = torch.jit.script

        def script(target: Any, *args: Any, **kwargs: Any) -> Any:
            if inspect.isfunction(target):
                self.relevant.add(Remedy.UNSCRIPTED)
                if Remedy.UNSCRIPTED in self.remedies:
                    return target
            return original(target, *args, **kwargs)

        # torch's own decorator calls the second; the copies of it in other libraries call the first.
        with mock.patch("torch.jit.script", script), mock.patch("torch.jit._trace.script", script):
            yield


class _RealArithmetic(TorchFunctionMode):
    """Hands out a `Pair` wherever torch would make a complex tensor."""

    def __init__(self, relevant: set[Remedy]) -> None:
        super().__init__()
        self._relevant = relevant

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        values = tree_leaves((args, kwargs))
        if name in _WINDOWS and not any(isinstance(value, Tensor) for value in values):
            return _constant(func, args, kwargs)
        if name in _MAKE_CONSTANTS and not any(isinstance(value, Pair) for value in values):
            return func(*args, **kwargs)
        is_phase = name in ("atan2", "arctan2") and Remedy.REAL in self._relevant
        if name in _MAKE_COMPLEX or is_phase or any(map(_involves_complex, values)):
            self._relevant.add(Remedy.REAL)
            return dispatch(name, args, kwargs)
        result = func(*args, **kwargs)
        if any(map(is_complex, tree_leaves(result))):  # it would be taken for a constant
            self._relevant.add(Remedy.REAL)
            raise NoRealFormError(name)
        return result


def _constant(window: Any, args: Any, kwargs: Any) -> Tensor:
    """TorchScript exports only the Hann window, and dynamo gives the Hamming window ONNX's other coefficients."""
    with untraced(), _disable_current_modes():
        values = window(*args, **kwargs)
        numbers, dtype, device = values.tolist(), values.dtype, values.device
    return torch.tensor(numbers, dtype=dtype, device=device)


def _involves_complex(value: Any) -> bool:
    return value.is_complex if isinstance(value, torch.dtype) else is_complex(value)
