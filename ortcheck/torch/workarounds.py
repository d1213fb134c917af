"""Workarounds for what the exporters cannot trace. They patch torch, so the model's code stays as it is."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from unittest import mock

import torch
from onnx import defs
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ortcheck.torch import fold, fourier, structure  # noqa: F401  # the last two register their handlers
from ortcheck.torch.pairs import ComplexPair, NoRealFormError, dispatch, is_complex, name_of, untraced

_MAKE_COMPLEX = {"stft", "istft", "complex", "polar", "view_as_complex", "cfloat", "cdouble", *fourier.NAMES}
_MAKE_CONSTANTS = {"tensor", "as_tensor", "from_numpy"}
_WINDOWS = {f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")}


class Workaround(Enum):
    """A change to how a module is traced. Its value is how the report's notes describe it."""

    REAL_ARITHMETIC = "complex tensors and STFTs in real arithmetic"
    TRACE_HELPERS = "script_if_tracing helpers traced instead of scripted"
    FOLD = "ortcheck's translation of fold"
    NO_OPTIMIZER = "its optimizer off"


@dataclass
class TorchPatches:
    """Applies some workarounds during one trace, and records which ones the model has a use for."""

    enabled: frozenset[Workaround]
    needed: set[Workaround] = field(default_factory=set)
    """The workarounds that the model turned out to have a use for."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Patch torch for the length of the block."""
        with contextlib.ExitStack() as stack:
            if Workaround.REAL_ARITHMETIC in self.enabled:
                stack.enter_context(_RealArithmetic(self.needed))
            if torch._C._get_tracing_state():
                stack.enter_context(self._watching_script())
            yield

    def register_translations(self) -> None:
        """Replace the TorchScript exporter's faulty translations, for the rest of this process."""

        def translate_fold(*arguments: Any) -> Any:
            self.needed.add(Workaround.FOLD)
            return fold.translate(*arguments)

        if Workaround.FOLD in self.enabled:
            for opset in range(fold.OLDEST_OPSET, defs.onnx_opset_version() + 1):
                torch.onnx.register_custom_op_symbolic("aten::col2im", translate_fold, opset)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _watching_script(self) -> Iterator[None]:
        """Notice each helper function that is scripted in mid-trace, and if so asked leave it to the tracer."""
        original = torch.jit.script

        def script(target: Any, *args: Any, **kwargs: Any) -> Any:
            if inspect.isfunction(target):
                self.needed.add(Workaround.TRACE_HELPERS)
                if Workaround.TRACE_HELPERS in self.enabled:
                    return target
            return original(target, *args, **kwargs)

        # torch's own decorator calls the second; the copies of it in other libraries call the first.
        with mock.patch("torch.jit.script", script), mock.patch("torch.jit._trace.script", script):
            yield


class _RealArithmetic(TorchFunctionMode):
    """Hands out a `ComplexPair` wherever torch would make a complex tensor."""

    def __init__(self, needed: set[Workaround]) -> None:
        super().__init__()
        self._needed = needed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        values = tree_leaves((args, kwargs))
        if name in _WINDOWS and not any(isinstance(value, Tensor) for value in values):
            return _constant_window(func, args, kwargs)
        if name in _MAKE_CONSTANTS and not any(isinstance(value, ComplexPair) for value in values):
            return func(*args, **kwargs)

        # In a model that has used complex tensors, atan2 most likely takes the phase of a spectrum.
        is_phase = name in ("atan2", "arctan2") and Workaround.REAL_ARITHMETIC in self._needed
        if name in _MAKE_COMPLEX or is_phase or any(_involves_complex(value) for value in values):
            self._needed.add(Workaround.REAL_ARITHMETIC)
            return dispatch(name, args, kwargs)

        result = func(*args, **kwargs)
        if any(is_complex(leaf) for leaf in tree_leaves(result)):  # it would be taken for a constant
            self._needed.add(Workaround.REAL_ARITHMETIC)
            raise NoRealFormError(name)
        return result


def _constant_window(window: Any, args: Any, kwargs: Any) -> Tensor:
    """TorchScript exports only the Hann window, and dynamo gives the Hamming window ONNX's other coefficients."""
    with untraced(), _disable_current_modes():
        values = window(*args, **kwargs)
        numbers = values.tolist()
        dtype = values.dtype
        device = values.device
    return torch.tensor(numbers, dtype=dtype, device=device)


def _involves_complex(value: Any) -> bool:
    return value.is_complex if isinstance(value, torch.dtype) else is_complex(value)
