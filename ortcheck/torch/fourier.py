"""`torch.fft`'s transforms along one axis, as products with a real matrix. Their size becomes a constant."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortcheck.torch import transforms
from ortcheck.torch.pairs import ComplexPair, NoRealFormError, handles, lift, pair, parts

NAMES = ("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft")
_LONGEST = 4096  # its matrix takes 67 MB


@handles("fft_rfft")
def rfft(signal: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    """The lower half of the spectrum of a real signal."""
    size = _checked(signal.shape[dim] if n is None else n)
    cosines, sines = np.split(transforms.waves(size, size // 2 + 1) * _scale(norm, size, is_inverse=False), 2)
    return pair(_product(signal, cosines.T, dim), _product(signal, sines.T, dim))


@handles("fft_irfft")
def irfft(spectrum: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The real signal whose spectrum has this lower half."""
    re, im = parts(lift(spectrum))
    size = _checked(2 * (re.shape[dim] - 1) if n is None else n)
    cosines, sines = np.split(transforms.mirrored_waves(size) * _scale(norm, size, is_inverse=True), 2)
    return _product(re, cosines, dim) + _product(im, sines, dim)


@handles("fft_fft")
def fft(signal: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    """The whole spectrum of a real or complex signal."""
    return _complex_transform(signal, n, dim, norm, is_inverse=False)


@handles("fft_ifft")
def ifft(spectrum: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    """The complex signal of a whole spectrum."""
    return _complex_transform(spectrum, n, dim, norm, is_inverse=True)


def _complex_transform(z: Tensor, n: int | None, dim: int, norm: str | None, *, is_inverse: bool) -> ComplexPair:
    re, im = parts(lift(z))
    size = _checked(re.shape[dim] if n is None else n)
    cosines, sines = np.split(transforms.waves(size, size) * _scale(norm, size, is_inverse=is_inverse), 2)
    if is_inverse:
        sines = -sines
    real = _product(re, cosines, dim) - _product(im, sines, dim)
    imag = _product(re, sines, dim) + _product(im, cosines, dim)
    return pair(real, imag)


def _checked(size: Any) -> int:
    if int(size) > _LONGEST:
        raise NoRealFormError(f"an FFT of over {_LONGEST} points")
    return int(size)


def _scale(norm: str | None, size: int, *, is_inverse: bool) -> float:
    """`norm` names the direction that divides by the size."""
    if norm == "ortho":
        return 1 / math.sqrt(size)
    divides = (norm != "forward") if is_inverse else (norm == "forward")
    return 1 / size if divides else 1


def _product(tensor: Tensor, matrix: np.ndarray[Any, Any], dim: int) -> Tensor:
    """Along one axis, which is cut or padded with zeros to the rows of the matrix, as torch does."""
    rows = torch.tensor(np.ascontiguousarray(matrix), dtype=tensor.dtype, device=tensor.device)
    last = tensor.dim() - 1
    moved = tensor.transpose(dim % tensor.dim(), last)[..., : len(matrix)]
    return (moved @ rows[: moved.shape[last]]).transpose(dim % tensor.dim(), last)
