"""Observes a run of a PyTorch model for events that its outputs do not show."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only

_CONVERSIONS = frozenset("item tolist numpy __array__ __bool__ __float__ __index__ __int__".split())


def gives_nan(run: Callable[[], object]) -> bool:
    """Call `run`, and return True if any PyTorch operation gives a NaN before it returns or raises."""
    with _NanWatch() as watch, contextlib.suppress(Exception):
        run()
    return bool(watch.has_seen_nan)


def converts_a_tensor(run: Callable[[], object]) -> bool:
    """Call `run`, and return True if it converts a tensor to a Python or NumPy value, which a trace cannot follow."""
    with _ConversionWatch() as watch, contextlib.suppress(Exception):
        run()
    return bool(watch.has_seen_conversion)


class _ConversionWatch(TorchFunctionMode):
    """A torch function mode that records whether the values of any tensor left PyTorch."""

    has_seen_conversion = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_conversion |= getattr(func, "__name__", "") in _CONVERSIONS
        return func(*args, **(kwargs or {}))


class _NanWatch(TorchDispatchMode):
    """A torch dispatch mode that records whether any operation gave a NaN."""

    has_seen_nan = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # These may return memory that nothing has written to yet.
        is_unwritten = func.is_view or "empty" in func.name()
        if not (is_unwritten or self.has_seen_nan):
            self.has_seen_nan = tree_any_only(Tensor, lambda tensor: bool(tensor.isnan().any()), result)
        return result
