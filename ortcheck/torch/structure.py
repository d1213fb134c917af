"""Implements creation, indexing, reshaping, casts and STFTs of complex tensors with real operations.

A "pair" is a `ComplexPair`: a complex tensor stored as a real part and an imaginary part. Importing this module
registers its functions in `pairs.HANDLERS`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortcheck.torch import arithmetic, transforms
from ortcheck.torch.pairs import HANDLERS, ComplexPair, NoRealFormError, handles, is_complex, lift, pair, parts

# The Tensor methods that can be applied to the real and the imaginary part separately.
_ON_EACH_PART = """
    chunk clone contiguous cpu cumsum detach diagonal expand flatten flip index_select gather mean moveaxis movedim
    narrow permute repeat repeat_interleave reshape resolve_conj resolve_neg roll select split squeeze sum swapaxes
    swapdims t tile transpose unbind unflatten unfold unsqueeze
"""


def _on_each_part(name: str, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call the Tensor method `name` on the real and the imaginary part of `z` separately, and recombine the results."""
    z = lift(z)
    if name == "split" and "split_size_or_sections" in kwargs:  # `Tensor.split` names this parameter differently
        args = (kwargs.pop("split_size_or_sections"), *args)
    re = getattr(z.re, name)(*args, **kwargs)
    im = getattr(z.im, name)(*args, **kwargs)
    if isinstance(re, Tensor):
        return pair(re, im)
    return tuple(map(pair, re, im))  # the pieces of a split


def _join(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> ComplexPair:
    """Join complex `tensors` with the torch function `name`, such as `cat` or `stack`, one part at a time."""
    join = getattr(torch, name)
    pairs = [lift(tensor) for tensor in tensors]
    re = join([z.re for z in pairs], *args, **kwargs)
    im = join([z.im for z in pairs], *args, **kwargs)
    return pair(re, im)


def _query_real_part(name: str, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return the property or method result `name` of the real part of `z`, for queries such as `shape` or `dim()`."""
    answer = getattr(_real_part(z), name)
    return answer(*args, **kwargs) if callable(answer) else answer


def _shape_as(name: str, z: Tensor, other: Tensor) -> Any:
    """Reshape or expand `z` to the shape of `other` with the Tensor method `name`. Either tensor may be complex."""
    shape = _real_part(other).shape
    if is_complex(z):
        return _on_each_part(name, z, shape)
    return getattr(z, name)(shape)


def _real_part(z: Any) -> Any:
    return parts(z)[0]


def _imaginary_part(z: Any) -> Any:
    return parts(z)[1]


def _complex_dtype(z: Tensor) -> torch.dtype:
    return torch.complex128 if _real_part(z).dtype == torch.float64 else torch.complex64


def _reverse_axes(z: Tensor) -> Any:
    axes = range(_real_part(z).dim())
    return _on_each_part("permute", z, list(reversed(axes)))


for _name in _ON_EACH_PART.split():
    HANDLERS[_name] = functools.partial(_on_each_part, _name)
for _name in ("cat", "concat", "concatenate", "stack", "hstack", "vstack"):
    HANDLERS[_name] = functools.partial(_join, _name)
for _name in ("shape", "size", "dim", "ndim", "ndimension", "numel", "device", "is_cuda", "requires_grad"):
    HANDLERS[_name] = functools.partial(_query_real_part, _name)
HANDLERS.update(
    view=functools.partial(_on_each_part, "reshape"),  # `view` could fail, as the parts have their own strides
    view_as=functools.partial(_shape_as, "reshape"),
    reshape_as=functools.partial(_shape_as, "reshape"),
    expand_as=functools.partial(_shape_as, "expand"),
    getitem=functools.partial(_on_each_part, "__getitem__"),
    real=_real_part,
    imag=_imaginary_part,
    repr=lambda z, **_: f"Pair{parts(z)}",
    format=lambda z, _: f"Pair{parts(z)}",
    len=lambda z: len(_real_part(z)),
    dtype=_complex_dtype,
    is_complex=lambda _: True,
    is_floating_point=lambda _: False,
    T=_reverse_axes,
    mT=lambda z: _on_each_part("transpose", z, -2, -1),
    mH=lambda z: arithmetic.conjugate(_on_each_part("transpose", z, -2, -1)),
    cfloat=lambda z: _on_each_part("to", z, torch.float32),
    cdouble=lambda z: _on_each_part("to", z, torch.float64),
    zeros_like=lambda z, **kwargs: _filled(torch.zeros_like, z, **kwargs),
    empty_like=lambda z, **kwargs: _filled(torch.zeros_like, z, **kwargs),
    ones_like=lambda z, **kwargs: _filled(torch.ones_like, z, **kwargs),
    new_zeros=lambda z, *size, **kwargs: _filled(Tensor.new_zeros, z, *size, **kwargs),
    new_ones=lambda z, *size, **kwargs: _filled(Tensor.new_ones, z, *size, **kwargs),
    zeros=lambda *size, dtype, **kwargs: lift(torch.zeros(*size, dtype=_part_dtype(dtype), **kwargs)),
    ones=lambda *size, dtype, **kwargs: lift(torch.ones(*size, dtype=_part_dtype(dtype), **kwargs)),
)


@handles("complex")
def from_parts(real: Tensor, imag: Tensor) -> ComplexPair:
    """Implement `torch.complex`: build a complex pair from `real` and `imag`, broadcast to one shape."""
    if real.shape != imag.shape:
        return pair(real + torch.zeros_like(imag), imag + torch.zeros_like(real))
    return pair(real.clone(), imag.clone())


@handles("view_as_complex")
def from_last_axis(both: Tensor) -> ComplexPair:
    """Implement `torch.view_as_complex`: build a complex pair from a tensor whose last axis is (real, imaginary)."""
    last = both.dim() - 1
    return pair(both.select(last, 0), both.select(last, 1))


@handles("view_as_real")
def to_last_axis(z: Tensor) -> Tensor:
    """Implement `torch.view_as_real`: return a real tensor whose last axis is (real, imaginary)."""
    return torch.stack(parts(z), -1)


@handles("to type type_as")
def cast(z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Implement `to`, `type` and `type_as`: cast `z` to the dtype that the arguments name, real or complex.

    A device argument is ignored, because an ONNX graph has no devices. A cast to a real dtype keeps the real part.
    """
    arguments = (*args, *kwargs.values())
    given = [value.dtype if isinstance(value, Tensor) else value for value in arguments]
    dtype = next((value for value in given if isinstance(value, torch.dtype)), None)
    if dtype is None:
        return z
    if not dtype.is_complex:
        return lift(z).re.to(dtype)
    return _on_each_part("to", z, _part_dtype(dtype))  # type: ignore[no-any-return]


@handles("setitem")
def assign(z: Tensor, index: Any, value: Any) -> None:
    """Implement `z[index] = value` for a complex pair, or raise `NoRealFormError` if `z` is any other tensor."""
    if not isinstance(z, ComplexPair):
        raise NoRealFormError("an assignment to a weight or a real tensor")
    re, im = _both_parts(value)
    # The parts are often views, and the tracer does not record writes to a view, so copy them first.
    z.re = z.re.clone()
    z.im = z.im.clone()
    z.re[index] = re
    z.im[index] = im


@handles("pad")
def pad(z: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> ComplexPair:
    """Implement `functional.pad` for a complex tensor. The fill `value` is real, so the imaginary part gets 0."""
    z = lift(z)
    return pair(functional.pad(z.re, pad, mode, value), functional.pad(z.im, pad, mode))


@handles("where")
def where(condition: Tensor, input: Any, other: Any) -> ComplexPair:
    """Implement `torch.where` for complex values: take `input` where `condition` is true, and `other` elsewhere."""
    true_re, true_im = _both_parts(input)
    false_re, false_im = _both_parts(other)
    return pair(torch.where(condition, true_re, false_re), torch.where(condition, true_im, false_im))


@handles("masked_fill")
def masked_fill(z: Tensor, mask: Tensor, value: Any) -> ComplexPair:
    """Implement `masked_fill` for a complex tensor: return `z` with `value` wherever `mask` is true."""
    return where(mask, value, z)


@handles("stft")
def stft(signal: Tensor, n_fft: int, *, return_complex: bool | None = None, **options: Any) -> Tensor:
    """Implement `torch.stft` with real convolutions, for a real or complex signal.

    Returns a complex pair, or a real tensor with a last axis of size 2 if `return_complex` is False. `torch.stft`
    forwards all arguments after `n_fft` as keywords, however it was called.
    """
    if options.pop("align_to_window", None) or is_complex(options.get("window")):
        raise NoRealFormError("stft with align_to_window or a complex window")
    re, im = parts(signal)
    if im is None:
        spectrum = pair(*transforms.stft(re, n_fft, **options))
    else:
        # The transform is linear: that of a + bi is A + Bi, where A and B are themselves complex.
        options["onesided"] = False
        a_re, a_im = transforms.stft(re, n_fft, **options)
        b_re, b_im = transforms.stft(im, n_fft, **options)
        spectrum = pair(a_re - b_im, a_im + b_re)
    if return_complex is False:
        return to_last_axis(spectrum)
    return spectrum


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
    """Implement `torch.istft` with real convolutions. The signal is real, unless `return_complex` is set."""
    if is_complex(window):
        raise NoRealFormError("istft with a complex window")
    re, im = parts(spectrum)
    options = (n_fft, hop_length, win_length, window, center, normalized, length)
    if not return_complex:
        return transforms.istft((re, im), *options)
    # `transforms.istft` returns only the real part. The imaginary part is Re(istft(-i * spectrum)).
    times_minus_i = (im, -re)
    signal_re = transforms.istft((re, im), *options, every_bin=True)
    signal_im = transforms.istft(times_minus_i, *options, every_bin=True)
    return pair(signal_re, signal_im)


def _both_parts(value: Any) -> tuple[Any, Any]:
    """Return the (real, imaginary) parts of a tensor or number, with zero as the imaginary part of a real value."""
    return parts(lift(value) if isinstance(value, Tensor) else complex(value))


def _part_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the real dtype of the two parts of a complex `dtype`."""
    return torch.float64 if dtype == torch.complex128 else torch.float32


def _filled(fill: Any, like: Tensor, *size: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    """Create a constant tensor by calling `fill`, such as `torch.zeros_like`, on the real part of `like`.

    The result is a complex pair with a zero imaginary part, unless `dtype` is a real type.
    """
    re = _real_part(like)
    if dtype is not None and not dtype.is_complex:
        return fill(re, *size, dtype=dtype, **kwargs)  # type: ignore[no-any-return]
    part_dtype = _part_dtype(dtype) if dtype else re.dtype
    return lift(fill(re, *size, dtype=part_dtype, **kwargs))
