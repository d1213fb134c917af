"""Implements the one-dimensional transforms of `torch.fft` as MatMuls with constant real matrices.

The size of a transform becomes a constant in the exported model.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortcheck.torch import transforms
from ortcheck.torch.pairs import ComplexPair, NoRealFormError, handles, lift, pair, parts

NAMES = ("fft_fft", "fft_ifft", "fft_rfft", "fft_irfft")
_MAX_FFT_SIZE = 4096  # a matrix grows with the square of the size, and takes 67 MB in float32 at this size


@handles("fft_rfft")
def rfft(signal: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    """Implement `torch.fft.rfft`: return the one-sided spectrum of a real signal."""
    size = _checked_size(signal.shape[dim] if n is None else n)
    cosines, sines = np.split(transforms.dft_matrix(size, size // 2 + 1) * _scale(norm, size, is_inverse=False), 2)
    return pair(_product(signal, cosines.T, dim), _product(signal, sines.T, dim))


@handles("fft_irfft")
def irfft(spectrum: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Implement `torch.fft.irfft`: return the real signal for a one-sided spectrum."""
    re, im = parts(lift(spectrum))
    size = _checked_size(2 * (re.shape[dim] - 1) if n is None else n)
    cosines, sines = np.split(transforms.inverse_real_dft_matrix(size) * _scale(norm, size, is_inverse=True), 2)
    return _product(re, cosines, dim) + _product(im, sines, dim)


@handles("fft_fft")
def fft(signal: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    """Implement `torch.fft.fft`: return the full spectrum of a real or complex signal."""
    return _complex_transform(signal, n, dim, norm, is_inverse=False)


@handles("fft_ifft")
def ifft(spectrum: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    """Implement `torch.fft.ifft`: return the complex signal for a full spectrum."""
    return _complex_transform(spectrum, n, dim, norm, is_inverse=True)


def _complex_transform(z: Tensor, n: int | None, dim: int, norm: str | None, *, is_inverse: bool) -> ComplexPair:
    re, im = parts(lift(z))
    size = _checked_size(re.shape[dim] if n is None else n)
    cosines, sines = np.split(transforms.dft_matrix(size, size) * _scale(norm, size, is_inverse=is_inverse), 2)
    if is_inverse:
        sines = -sines
    real = _product(re, cosines, dim) - _product(im, sines, dim)
    imag = _product(re, sines, dim) + _product(im, cosines, dim)
    return pair(real, imag)


def _checked_size(size: Any) -> int:
    """Return an FFT's `size` as an int, or raise `NoRealFormError` if its matrix would be too large."""
    if int(size) > _MAX_FFT_SIZE:
        raise NoRealFormError(f"an FFT of over {_MAX_FFT_SIZE} points")
    return int(size)


def _scale(norm: str | None, size: int, *, is_inverse: bool) -> float:
    """Return the factor that normalizes a forward or inverse FFT of `size` points under PyTorch's `norm` mode."""
    if norm == "ortho":
        return 1 / math.sqrt(size)
    # `norm` names the direction that divides by the size, and the default is "backward".
    if is_inverse:
        divides = norm != "forward"
    else:
        divides = norm == "forward"
    return 1 / size if divides else 1


def _product(tensor: Tensor, matrix: np.ndarray[Any, Any], dim: int) -> Tensor:
    """Multiply `tensor` by `matrix` along axis `dim`, and return the product.

    As in `torch.fft`, the axis is treated as if it were truncated or zero-padded to the matrix's number of rows.
    """
    rows = torch.tensor(np.ascontiguousarray(matrix), dtype=tensor.dtype, device=tensor.device)
    last = tensor.dim() - 1
    moved = tensor.transpose(dim % tensor.dim(), last)[..., : len(matrix)]
    return (moved @ rows[: moved.shape[last]]).transpose(dim % tensor.dim(), last)
