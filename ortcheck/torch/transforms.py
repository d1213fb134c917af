"""Implements the short-time Fourier transform (STFT) and its inverse as real convolutions.

The parameters follow `torch.stft` and `torch.istft`, but a complex value is a tuple of (real, imaginary) tensors. While
a module is traced, its sizes are tensors, and calling `int` on one turns it into a constant. So `int` is called only on
the transform's own sizes, such as `n_fft`, and never on the length of the signal.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Parts = tuple[Tensor, Tensor]


def stft(
    signal: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Parts:
    """Return the (real, imaginary) parts of the STFT of a real signal, computed with one strided convolution.

    The kernel's rows are the windowed cosine and sine of each frequency bin.
    """
    n_fft = int(n_fft)
    bins = n_fft if onesided is False else n_fft // 2 + 1
    matrix = dft_matrix(n_fft, bins)
    if normalized:
        matrix = matrix / math.sqrt(n_fft)
    kernel = _kernel(matrix, _frame_window(window, win_length, n_fft, signal))

    is_batch = signal.dim() == 2
    batch = signal.unsqueeze(1) if is_batch else signal.reshape(1, 1, -1)
    if center:
        batch = functional.pad(batch, [n_fft // 2, n_fft // 2], pad_mode)
    both_parts = functional.conv1d(batch, kernel, stride=_hop(hop_length, n_fft))
    real = both_parts[:, :bins]
    imag = both_parts[:, bins:]
    if is_batch:
        return real, imag
    return real[0], imag[0]


def istft(
    spectrum: Parts,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    length: Any = None,
    *,
    every_bin: bool = False,
) -> Tensor:
    """Return the real signal for a (real, imaginary) spectrum, using a transposed convolution for the overlap-add.

    By default only the lower half of the bins is read, and the upper half is taken to mirror it, as in `torch.istft`.
    With `every_bin`, all bins are read, and the result is the real part of a complex signal.
    """
    n_fft = int(n_fft)
    hop = _hop(hop_length, n_fft)
    bins = n_fft if every_bin else n_fft // 2 + 1
    is_batch = spectrum[0].dim() == 3
    channels = []
    for part in spectrum:
        batch = part if is_batch else part.unsqueeze(0)
        channels.append(batch[:, :bins])
    both_parts = torch.cat(channels, 1)

    divisor = math.sqrt(n_fft) if normalized else n_fft
    matrix = dft_matrix(n_fft, bins) if every_bin else inverse_real_dft_matrix(n_fft)
    window = _frame_window(window, win_length, n_fft, both_parts)
    summed = functional.conv_transpose1d(both_parts, _kernel(matrix / divisor, window), stride=hop)

    # Each frame was windowed twice, by the STFT and again here, so divide by the overlapped sum of the squared window.
    squares = (window * window).reshape(1, 1, n_fft)
    envelope = functional.conv_transpose1d(torch.ones_like(both_parts[:1, :1]), squares, stride=hop)

    padding = n_fft // 2 if center else 0
    if length is not None:
        end = padding + length
    elif padding:
        end = -padding
    else:
        end = None
    signal = summed[:, 0, padding:end] / envelope[:, 0, padding:end]
    if length is not None:
        # Whether the signal is shorter than `length` is known only at run time, so always pad and then truncate.
        zeros = signal.new_zeros((signal.shape[0], length))
        signal = torch.cat([signal, zeros], 1)[:, :length]
    return signal if is_batch else signal[0]


def _hop(hop_length: int | None, n_fft: int) -> int:
    return n_fft // 4 if hop_length is None else int(hop_length)


def dft_matrix(n_fft: int, bins: int) -> np.ndarray[Any, Any]:
    """Return the first `bins` rows of the DFT matrix as a [2 * bins, n_fft] array: real parts, then imaginary parts."""
    steps = np.outer(np.arange(bins), np.arange(n_fft)) % n_fft
    angles = 2 * np.pi / n_fft * steps
    # sin(pi) must be exactly 0, or the phase of the Nyquist bin would flip between pi and -pi.
    is_multiple_of_pi = 2 * steps % n_fft == 0
    imaginary_rows = np.where(is_multiple_of_pi, 0.0, -np.sin(angles))
    return np.concatenate([np.cos(angles), imaginary_rows])


def inverse_real_dft_matrix(n_fft: int) -> np.ndarray[Any, Any]:
    """Return the unscaled [2 * bins, n_fft] matrix that turns a one-sided spectrum into a real signal.

    The rows are those of `dft_matrix`. A bin that has a mirror image in the omitted upper half counts twice.
    """
    bins = n_fft // 2 + 1
    weights = np.ones(bins)
    weights[1 : (n_fft + 1) // 2] = 2
    return np.asarray(dft_matrix(n_fft, bins) * np.tile(weights, 2)[:, None])


def _kernel(matrix: np.ndarray[Any, Any], window: Tensor) -> Tensor:
    """Multiply each row of `matrix` by `window`, and return the result as a 1-D convolution kernel."""
    weighted = torch.tensor(matrix, dtype=window.dtype, device=window.device) * window
    return weighted.reshape(len(matrix), 1, matrix.shape[1])  # the exporter refuses a kernel of unknown shape


def _frame_window(window: Tensor | None, win_length: int | None, n_fft: int, like: Tensor) -> Tensor:
    """Return the STFT window, centered and zero-padded to `n_fft` elements, in the dtype of `like`."""
    width = n_fft if win_length is None else int(win_length)
    if window is not None:
        window = window.to(like.dtype)
    else:  # torch's default is a rectangle
        window = torch.ones(width, dtype=like.dtype, device=like.device)
    if width == n_fft:
        return window
    left = (n_fft - width) // 2
    right = n_fft - width - left
    pieces = [window.new_zeros(left)] if left else []
    return torch.cat([*pieces, window, window.new_zeros(right)])
