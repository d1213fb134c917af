"""Observes a run of a PyTorch model for events that its outputs do not show."""

import contextlib
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only

Tensors = dict[str, Tensor]

_MAX_CONVERSIONS = 16  # each costs three runs; the last ones are tried, as they are nearest to the outputs
_FALSE_FLOATS = (60000, 0, -60000)  # on both sides of most thresholds, and within the range of float16
_CONVERSIONS = frozenset("item tolist numpy __array__ __bool__ __float__ __index__ __int__".split())


def gives_nan(run: Callable[[], object]) -> bool:
    """Call `run`, and return True if any PyTorch operation gives a NaN before it returns or raises."""
    with _NanWatch() as watch, contextlib.suppress(Exception):
        run()
    return bool(watch.has_seen_nan)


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


def outputs_via_python(run: Callable[[Tensors], Tensors], inputs: Tensors) -> set[str]:
    """Return the outputs of `run` that depend on `inputs` through a Python or NumPy value, which a trace freezes.

    Each conversion to such a value is given a false result in turn, to see which outputs change.
    """
    exact, count = _run_with_false_conversion(run, inputs, None, 0)
    found = set()
    for number, false_float in product(range(count)[-_MAX_CONVERSIONS:], _FALSE_FLOATS):
        outputs, _ = _run_with_false_conversion(run, inputs, number, false_float)
        found |= {name for name in exact if name in outputs and not torch.equal(exact[name], outputs[name])}
    return found


def _run_with_false_conversion(
    run: Callable[[Tensors], Tensors], inputs: Tensors, number: int | None, false_float: float
) -> tuple[Tensors, int]:
    """Call `run` with a false result for the conversion with this number. Return the outputs and the conversion count.

    There are no outputs if `run` raises, as it does when the conversion belongs to an assertion.
    """
    count = 0

    class FromInput(Tensor):
        """A tensor that depends on the inputs. PyTorch gives the same class to every result computed from it."""

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal count
            if getattr(func, "__name__", "") in _CONVERSIONS:
                if count == number:
                    args = (_falsified(args[0], false_float), *args[1:])
                count += 1
            return super().__torch_function__(func, types, args, kwargs)

    outputs = {}
    with contextlib.suppress(Exception):
        outputs = run({name: tensor.as_subclass(FromInput) for name, tensor in inputs.items()})
    return {name: tensor.as_subclass(Tensor) for name, tensor in outputs.items()}, count


def _falsified(tensor: Tensor, false_float: float) -> Tensor:
    """Return `tensor` filled with `false_float` or, if it holds no floats, with each element logically negated."""
    return torch.full_like(tensor, false_float) if tensor.is_floating_point() else (tensor == 0).to(tensor.dtype)
