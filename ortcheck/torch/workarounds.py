"""Works around what PyTorch's ONNX exporters cannot trace, by patching torch instead of changing the model's code."""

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
    """A change to how a module is exported. Each value describes the change in the report's notes."""

    REAL_ARITHMETIC = "complex tensors and STFTs in real arithmetic"
    TRACE_HELPERS = "script_if_tracing helpers traced instead of scripted"
    FOLD = "ortcheck's translation of fold"
    NO_OPTIMIZER = "its optimizer off"


@dataclass
class TorchPatches:
    """The workarounds that are enabled for one export, and a record of which workarounds affect the model."""

    enabled: frozenset[Workaround]
    needed: set[Workaround] = field(default_factory=set)
    """The workarounds that were found to affect this model during the export."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Patch torch with the enabled workarounds for the duration of the `with` block."""
        with contextlib.ExitStack() as stack:
            if Workaround.REAL_ARITHMETIC in self.enabled:
                stack.enter_context(_RealArithmetic(self.needed))
            if torch._C._get_tracing_state():
                stack.enter_context(self._intercepting_script())
            yield

    def register_translations(self) -> None:
        """Register ortcheck's translation of `fold` with the TorchScript exporter, if that workaround is enabled.

        The registration lasts for the rest of the process.
        """

        def translate_fold(*arguments: Any) -> Any:
            self.needed.add(Workaround.FOLD)
            return fold.translate(*arguments)

        if Workaround.FOLD in self.enabled:
            for opset in range(fold.OLDEST_OPSET, defs.onnx_opset_version() + 1):
                torch.onnx.register_custom_op_symbolic("aten::col2im", translate_fold, opset)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _intercepting_script(self) -> Iterator[None]:
        """Patch `torch.jit.script` inside the `with` block, to detect functions that are scripted during a trace.

        If `TRACE_HELPERS` is enabled, such a function is left unscripted, so that it is traced instead.
        """
        original = torch.jit.script

        def script(target: Any, *args: Any, **kwargs: Any) -> Any:
            if inspect.isfunction(target):
                self.needed.add(Workaround.TRACE_HELPERS)
                if Workaround.TRACE_HELPERS in self.enabled:
                    return target
            return original(target, *args, **kwargs)

        # PyTorch's `script_if_tracing` calls `torch.jit._trace.script`; copies in other libraries call the public name.
        with mock.patch("torch.jit.script", script), mock.patch("torch.jit._trace.script", script):
            yield


class _RealArithmetic(TorchFunctionMode):
    """A torch function mode that returns a `ComplexPair` wherever torch would create a complex tensor."""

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
        if any(
            is_complex(leaf) for leaf in tree_leaves(result)
        ):  # later handlers would export this result as a constant
            self._needed.add(Workaround.REAL_ARITHMETIC)
            raise NoRealFormError(name)
        return result


def _constant_window(window: Any, args: Any, kwargs: Any) -> Tensor:
    """Call a `window` function such as `torch.hamming_window` outside the trace, and return its values as a constant.

    The TorchScript exporter supports only the Hann window. The dynamo exporter translates the Hamming window to ONNX's
    HammingWindow, which has different coefficients.
    """
    with untraced(), _disable_current_modes():
        values = window(*args, **kwargs)
        numbers = values.tolist()
        dtype = values.dtype
        device = values.device
    return torch.tensor(numbers, dtype=dtype, device=device)


def _involves_complex(value: Any) -> bool:
    """Return True if `value` is a complex dtype, tensor or number, or a `ComplexPair`."""
    return value.is_complex if isinstance(value, torch.dtype) else is_complex(value)
