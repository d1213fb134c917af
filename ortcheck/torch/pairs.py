"""A complex tensor carried as two real ones, and the dispatch of torch's functions on it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

DispatchFunction = TypeVar("DispatchFunction", bound=Callable[..., Any])
HANDLERS: dict[str, Callable[..., Any]] = {}
"""By the name that torch gives a function, a method or a property. `arithmetic` and `structure` fill it."""
_PLACEHOLDER = torch.empty(0, dtype=torch.complex64)  # what a Pair is made from
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


class NoRealFormError(NotImplementedError):
    """The model does something with complex tensors that no handler writes in real arithmetic."""

    def __init__(self, operation: str) -> None:
        super().__init__(f"ortcheck has no real form of {operation} for complex tensors")
        self.operation = operation


class ComplexPair(Tensor):
    """Stands in for a complex tensor while a module is traced. Any function of torch on it goes to `dispatch`.

    It is a Tensor only to satisfy `isinstance` in the model's code; the values are in `re` and `im`.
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
    """The complex tensor with these real and imaginary parts, which must have one shape."""
    with untraced():
        made = Tensor._make_subclass(ComplexPair, _PLACEHOLDER)
    made.re = re
    made.im = im
    return made


def is_complex(value: Any) -> bool:
    """Whether this is a pair, a complex tensor or a complex number."""
    return isinstance(value, ComplexPair | complex) or (isinstance(value, Tensor) and value.is_complex())


def parts(value: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a tensor or a number. The second is None if the value is real."""
    if isinstance(value, ComplexPair):
        return value.re, value.im
    if not is_complex(value):
        return value, None
    with untraced():  # a complex weight or constant, which the exporter could not take apart
        if isinstance(value, Tensor):
            value = value.resolve_conj()
            return value.real.detach().clone(), value.imag.detach().clone()
        return value.real, value.imag


def lift(value: Tensor) -> ComplexPair:
    """Any tensor as a pair. A real one gets an imaginary part of zeros."""
    if isinstance(value, ComplexPair):
        return value
    re, im = parts(value)
    if im is None:
        im = torch.zeros_like(re)
    return pair(re, im)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """What is computed here enters a TorchScript trace as a constant."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def handles(names: str) -> Callable[[DispatchFunction], DispatchFunction]:
    """A decorator that makes a function the real form of torch's functions of these names, separated by spaces."""

    def register(handler: DispatchFunction) -> DispatchFunction:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def name_of(func: Any) -> str:
    """The name of the function, method or property that `__torch_function__` was given."""
    name = getattr(func, "__name__", str(func))
    is_property = name == "__get__" and hasattr(func.__self__, "__name__")
    if is_property:
        return str(func.__self__.__name__)
    return str(name)


def dispatch(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the real form of torch's function of that name, or raise `NoRealFormError`."""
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
    """Handlers take their first argument by position, but a caller may give it by torch's name for it."""
    for key in ("input", "tensors"):
        if key in kwargs:
            return (kwargs.pop(key),)
    return ()


def _parse_name(name: str) -> tuple[str, bool]:
    """The handler's name, and whether the call is in place: `add`, `__add__`, `add_` and `__iadd__` share one."""
    if name in _IN_PLACE_OPERATORS:
        return name.removeprefix("__i").removesuffix("__"), True
    is_in_place = name.endswith("_") and not name.endswith("__")
    return name.strip("_"), is_in_place
