"""A complex tensor carried as two real ones, and the dispatch of torch's functions on it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Handler = TypeVar("Handler", bound=Callable[..., Any])
HANDLERS: dict[str, Callable[..., Any]] = {}
"""By the name that torch gives a function, a method or a property. `arithmetic` and `structure` fill it."""
_NOTHING = torch.empty(0, dtype=torch.complex64)
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


class NoRealFormError(NotImplementedError):
    def __init__(self, operation: str) -> None:
        super().__init__(f"ortcheck has no real form of {operation} for complex tensors")
        self.operation = operation


class Pair(Tensor):
    """It is a Tensor only to satisfy `isinstance` in the model's code; the values are in `re` and `im`."""

    re: Tensor
    im: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(name_of(func), args, kwargs or {})

    def __iter__(self) -> Iterator[Tensor]:
        return map(pair, self.re, self.im)

    def __hash__(self) -> int:
        return id(self)


def pair(re: Tensor, im: Tensor) -> Pair:
    with untraced():
        made = Tensor._make_subclass(Pair, _NOTHING)
    made.re, made.im = re, im
    return made


def is_complex(value: Any) -> bool:
    return isinstance(value, Pair | complex) or (isinstance(value, Tensor) and value.is_complex())


def parts(value: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a tensor or a number. The second is None if the value is real."""
    if isinstance(value, Pair):
        return value.re, value.im
    if not is_complex(value):
        return value, None
    with untraced():  # a complex weight or constant, which the exporter could not take apart
        if isinstance(value, Tensor):
            value = value.resolve_conj()
            return value.real.detach().clone(), value.imag.detach().clone()
        return value.real, value.imag


def lift(value: Tensor) -> Pair:
    if isinstance(value, Pair):
        return value
    re, im = parts(value)
    return pair(re, torch.zeros_like(re) if im is None else im)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """What is computed here enters a TorchScript trace as a constant."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return str(func.__self__.__name__ if name == "__get__" and hasattr(func.__self__, "__name__") else name)


def dispatch(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if key != "out" or value is not None}
    if not args:
        first = next((key for key in ("input", "tensors") if key in kwargs), None)
        args = (kwargs.pop(first),) if first else ()
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    plain = name[3:-2] if name in _IN_PLACE_OPERATORS else name.strip("_")
    if plain not in HANDLERS or "out" in kwargs or (in_place and not isinstance(args[0], Pair)):
        raise NoRealFormError(name)
    result = HANDLERS[plain](*args, **kwargs)
    if not in_place:
        return result
    args[0].re, args[0].im = result.re, result.im
    return args[0]
