"""Represents a complex tensor as two real tensors, and routes PyTorch's functions on it to real implementations.

The TorchScript exporter does not support complex tensors. So during a trace the model is given a "pair" (`ComplexPair`)
in place of each one. A "handler" implements one PyTorch function on pairs with real operations, which the exporter then
records.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

DispatchFunction = TypeVar("DispatchFunction", bound=Callable[..., Any])
HANDLERS: dict[str, Callable[..., Any]] = {}
"""The handler for each torch function, method or property, by name. Filled by `arithmetic`, `structure`, `fourier`."""
_PLACEHOLDER = torch.empty(0, dtype=torch.complex64)  # the empty tensor that every `ComplexPair` wraps
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


class NoRealFormError(NotImplementedError):
    """The error raised for an operation on complex tensors that ortcheck cannot rewrite with real operations."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"ortcheck cannot rewrite {operation} on complex tensors in real arithmetic")
        self.operation = operation


class ComplexPair(Tensor):
    """A replacement for a complex tensor during tracing, which keeps its values in the real tensors `re` and `im`.

    Every torch function that is called on a pair goes to `dispatch`. The class derives from Tensor only so that
    `isinstance` checks in the model's code pass.
    """

    re: Tensor
    im: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(name_of(func), args, kwargs or {})

    def __iter__(self) -> Iterator[Tensor]:
        return map(pair, self.re, self.im)

    def __hash__(self) -> int:
        return id(self)


def pair(re: Tensor, im: Tensor) -> ComplexPair:
    """Build a `ComplexPair` from a real part and an imaginary part of the same shape."""
    with untraced():
        made = Tensor._make_subclass(ComplexPair, _PLACEHOLDER)
    made.re = re
    made.im = im
    return made


def is_complex(value: Any) -> bool:
    """Return True if `value` is a `ComplexPair`, a complex tensor or a complex number."""
    return isinstance(value, ComplexPair | complex) or (isinstance(value, Tensor) and value.is_complex())


def parts(value: Any) -> tuple[Any, Any]:
    """Return the (real, imaginary) parts of a tensor or a number. The imaginary part is None for a real value."""
    if isinstance(value, ComplexPair):
        return value.re, value.im
    if not is_complex(value):
        return value, None
    with untraced():  # this is a complex weight or constant, which the exporter could not split itself
        if isinstance(value, Tensor):
            value = value.resolve_conj()
            return value.real.detach().clone(), value.imag.detach().clone()
        return value.real, value.imag


def lift(value: Tensor) -> ComplexPair:
    """Convert any tensor to a `ComplexPair`. A real tensor gets an imaginary part of zeros."""
    if isinstance(value, ComplexPair):
        return value
    re, im = parts(value)
    if im is None:
        im = torch.zeros_like(re)
    return pair(re, im)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Pause TorchScript tracing inside the `with` block, so that tensors computed there are traced as constants."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def handles(names: str) -> Callable[[DispatchFunction], DispatchFunction]:
    """Return a decorator that registers a function as the complex-tensor handler for the torch functions in `names`.

    `names` is separated by spaces.
    """

    def register(handler: DispatchFunction) -> DispatchFunction:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def name_of(func: Any) -> str:
    """Return the name of the function, method or property `func` that was passed to `__torch_function__`."""
    name = getattr(func, "__name__", str(func))
    is_property = name == "__get__" and hasattr(func.__self__, "__name__")
    if is_property:
        return str(func.__self__.__name__)
    return str(name)


def dispatch(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the torch function `name` on complex operands through its registered handler, and return the result.

    Raises `NoRealFormError` if there is no handler, if `out=` is given, or if an in-place function would modify
    anything but a `ComplexPair`.
    """
    kwargs = dict(kwargs)
    if kwargs.pop("out", None) is not None:
        raise NoRealFormError(name)
    if not args:
        args = _pop_first_argument(kwargs)

    handler_name, is_in_place = _parse_name(name)
    if handler_name not in HANDLERS:
        raise NoRealFormError(name)
    handler = HANDLERS[handler_name]
    if not is_in_place:
        return handler(*args, **kwargs)

    target = args[0]
    if not isinstance(target, ComplexPair):  # a weight or a real tensor has no parts to replace
        raise NoRealFormError(name)
    result = handler(*args, **kwargs)
    target.re = result.re
    target.im = result.im
    return target


def _pop_first_argument(kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Remove a torch function's first argument from `kwargs`, and return it in a tuple, which is empty if it is absent.

    Handlers take their first argument by position, but a model may pass it as `input=` or `tensors=`.
    """
    for key in ("input", "tensors"):
        if key in kwargs:
            return (kwargs.pop(key),)
    return ()


def _parse_name(name: str) -> tuple[str, bool]:
    """Return (handler name, whether the call is in place) for the name of a torch function.

    For example, `add`, `__add__`, `add_` and `__iadd__` all use the handler `add`, and the last two are in place.
    """
    if name in _IN_PLACE_OPERATORS:
        return name.removeprefix("__i").removesuffix("__"), True
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name.strip("_"), is_in_place
