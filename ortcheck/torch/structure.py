"""Making, taking apart, moving and describing complex tensors, on pairs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortcheck.torch import arithmetic, transforms
from ortcheck.torch.pairs import HANDLERS, NoRealFormError, Pair, handles, is_complex, lift, pair, parts

_ON_EACH_PART = """
    chunk clone contiguous cpu cumsum detach diagonal expand flatten flip index_select gather mean moveaxis movedim
    narrow permute repeat repeat_interleave reshape resolve_conj resolve_neg roll select split squeeze sum swapaxes
    swapdims t tile transpose unbind unflatten unfold unsqueeze
"""


def _on_each_part(name: str, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    z = lift(z)
    if name == "split" and "split_size_or_sections" in kwargs:
        args = (kwargs.pop("split_size_or_sections"), *args)
    re, im = (getattr(part, name)(*args, **kwargs) for part in (z.re, z.im))
    return pair(re, im) if isinstance(re, Tensor) else tuple(map(pair, re, im))


def _join(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Pair:
    join, pairs = getattr(torch, name), [lift(tensor) for tensor in tensors]
    return pair(join([z.re for z in pairs], *args, **kwargs), join([z.im for z in pairs], *args, **kwargs))


def _ask_real_part(name: str, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    answer = getattr(parts(z)[0], name)
    return answer(*args, **kwargs) if callable(answer) else answer


def _shape_as(name: str, z: Tensor, other: Tensor) -> Any:
    shape = parts(other)[0].shape
    return _on_each_part(name, z, shape) if is_complex(z) else getattr(z, name)(shape)


for _name in _ON_EACH_PART.split():
    HANDLERS[_name] = functools.partial(_on_each_part, _name)
for _name in ("cat", "concat", "concatenate", "stack", "hstack", "vstack"):
    HANDLERS[_name] = functools.partial(_join, _name)
for _name in ("shape", "size", "dim", "ndim", "ndimension", "numel", "device", "is_cuda", "requires_grad"):
    HANDLERS[_name] = functools.partial(_ask_real_part, _name)
HANDLERS.update(
    view=functools.partial(_on_each_part, "reshape"),  # the parts are not laid out as the complex tensor would be
    view_as=functools.partial(_shape_as, "reshape"),
    reshape_as=functools.partial(_shape_as, "reshape"),
    expand_as=functools.partial(_shape_as, "expand"),
    getitem=functools.partial(_on_each_part, "__getitem__"),
    real=lambda z: parts(z)[0],
    imag=lambda z: parts(z)[1],
    repr=lambda z, **_: f"Pair{parts(z)}",
    format=lambda z, _: f"Pair{parts(z)}",
    len=lambda z: len(parts(z)[0]),
    dtype=lambda z: torch.complex128 if parts(z)[0].dtype == torch.float64 else torch.complex64,
    is_complex=lambda _: True,
    is_floating_point=lambda _: False,
    T=lambda z: _on_each_part("permute", z, list(reversed(range(parts(z)[0].dim())))),
    mT=lambda z: _on_each_part("transpose", z, -2, -1),
    mH=lambda z: arithmetic.conjugate(_on_each_part("transpose", z, -2, -1)),
    cfloat=lambda z: _on_each_part("to", z, torch.float32),
    cdouble=lambda z: _on_each_part("to", z, torch.float64),
    zeros_like=lambda z, **kwargs: _filled(torch.zeros_like, z, **kwargs),
    empty_like=lambda z, **kwargs: _filled(torch.zeros_like, z, **kwargs),
    ones_like=lambda z, **kwargs: _filled(torch.ones_like, z, **kwargs),
    new_zeros=lambda z, *size, **kwargs: _filled(Tensor.new_zeros, z, *size, **kwargs),
    new_ones=lambda z, *size, **kwargs: _filled(Tensor.new_ones, z, *size, **kwargs),
    zeros=lambda *size, dtype, **kwargs: lift(torch.zeros(*size, dtype=_real(dtype), **kwargs)),
    ones=lambda *size, dtype, **kwargs: lift(torch.ones(*size, dtype=_real(dtype), **kwargs)),
)


@handles("complex")
def from_parts(real: Tensor, imag: Tensor) -> Pair:
    if real.shape != imag.shape:
        return pair(real + torch.zeros_like(imag), imag + torch.zeros_like(real))
    return pair(real.clone(), imag.clone())


@handles("view_as_complex")
def from_last_axis(both: Tensor) -> Pair:
    last = both.dim() - 1
    return pair(both.select(last, 0), both.select(last, 1))


@handles("view_as_real")
def to_last_axis(z: Tensor) -> Tensor:
    return torch.stack(parts(z), -1)


@handles("to type type_as")
def cast(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only the type matters: an ONNX graph has no devices."""
    given = [value.dtype if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]
    dtype = next((value for value in given if isinstance(value, torch.dtype)), None)
    if dtype is None:
        return z
    if not dtype.is_complex:
        return lift(z).re.to(dtype)
    return _on_each_part("to", z, _real(dtype))  # type: ignore[no-any-return]


@handles("setitem")
def assign(z: Tensor, index: Any, value: Any) -> None:
    if not isinstance(z, Pair):
        raise NoRealFormError("an assignment to a weight or a real tensor")
    re, im = _both_parts(value)
    z.re, z.im = z.re.clone(), z.im.clone()  # the tracer loses writes to views, which the parts often are
    z.re[index], z.im[index] = re, im


@handles("pad")
def pad(z: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Pair:
    z = lift(z)
    return pair(functional.pad(z.re, pad, mode, value), functional.pad(z.im, pad, mode))


@handles("where")
def where(condition: Tensor, input: Any, other: Any) -> Pair:
    (ar, ai), (br, bi) = _both_parts(input), _both_parts(other)
    return pair(torch.where(condition, ar, br), torch.where(condition, ai, bi))


@handles("masked_fill")
def masked_fill(z: Tensor, mask: Tensor, value: Any) -> Pair:
    return where(mask, value, z)


@handles("stft")
def stft(signal: Tensor, n_fft: int, *, return_complex: bool | None = None, **options: Any) -> Tensor:
    """`torch.stft` hands every other argument over by name, however it was called."""
    if options.pop("align_to_window", None) or is_complex(options.get("window")):
        raise NoRealFormError("stft with align_to_window or a complex window")
    re, im = parts(signal)
    if im is None:
        spectrum = pair(*transforms.stft(re, n_fft, **options))
    else:
        options["onesided"] = False
        of_re, of_im = (transforms.stft(part, n_fft, **options) for part in (re, im))
        spectrum = pair(of_re[0] - of_im[1], of_re[1] + of_im[0])
    return to_last_axis(spectrum) if return_complex is False else spectrum


@handles("istft")
def istft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    if is_complex(window):
        raise NoRealFormError("istft with a complex window")
    re, im = parts(spectrum)
    options = (n_fft, hop_length, win_length, window, center, normalized, length)
    if not return_complex:
        return transforms.istft((re, im), *options)
    return pair(*(transforms.istft(turned, *options, every_bin=True) for turned in ((re, im), (im, -re))))


def _both_parts(value: Any) -> tuple[Any, Any]:
    return parts(lift(value) if isinstance(value, Tensor) else complex(value))


def _real(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.complex128 else torch.float32


def _filled(fill: Any, like: Tensor, *size: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    re = parts(like)[0]
    if dtype is not None and not dtype.is_complex:
        return fill(re, *size, dtype=dtype, **kwargs)  # type: ignore[no-any-return]
    return lift(fill(re, *size, dtype=_real(dtype) if dtype else re.dtype, **kwargs))
