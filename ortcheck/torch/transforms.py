"""The short-time Fourier transform and its inverse, as real convolutions.

The signatures are torch's, but a complex value is its (real, imaginary) parts. While a module is traced its sizes are
tensors: those that go through `int` become constants, so only the sizes of the transform itself may.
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
    n_fft = int(n_fft)
    bins = n_fft if onesided is False else n_fft // 2 + 1
    waves = _waves(n_fft, bins) / (math.sqrt(n_fft) if normalized else 1)
    kernel = _kernel(waves, _frame_window(window, win_length, n_fft, signal))
    batch = signal.unsqueeze(1) if signal.dim() == 2 else signal.reshape(1, 1, -1)
    if center:
        batch = functional.pad(batch, [n_fft // 2, n_fft // 2], pad_mode)
    both = functional.conv1d(batch, kernel, stride=_hop(hop_length, n_fft))
    real, imag = both[:, :bins], both[:, bins:]
    return (real, imag) if signal.dim() == 2 else (real[0], imag[0])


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
    """With `every_bin`, the real part of a complex signal; without, the upper bins mirror the lower, as in torch."""
    n_fft = int(n_fft)
    hop, bins = _hop(hop_length, n_fft), n_fft if every_bin else n_fft // 2 + 1
    is_batch = spectrum[0].dim() == 3
    both = torch.cat([(part if is_batch else part.unsqueeze(0))[:, :bins] for part in spectrum], 1)
    weights = np.full(bins, 1 / (math.sqrt(n_fft) if normalized else n_fft))
    if not every_bin:
        weights[1 : (n_fft + 1) // 2] *= 2  # each stands for its mirror image too
    window = _frame_window(window, win_length, n_fft, both)
    kernel = _kernel(_waves(n_fft, bins) * np.tile(weights, 2)[:, None], window)
    summed = functional.conv_transpose1d(both, kernel, stride=hop)
    squares = (window * window).reshape(1, 1, n_fft)
    envelope = functional.conv_transpose1d(torch.ones_like(both[:1, :1]), squares, stride=hop)

    start = n_fft // 2 if center else 0
    end = (-start or None) if length is None else start + length
    signal = summed[:, 0, start:end] / envelope[:, 0, start:end]
    if length is not None:  # whether the frames fall short of it is not known until the model runs
        signal = torch.cat([signal, signal.new_zeros((signal.shape[0], length))], 1)[:, :length]
    return signal if is_batch else signal[0]


def _hop(hop_length: int | None, n_fft: int) -> int:
    return n_fft // 4 if hop_length is None else int(hop_length)


def _waves(n_fft: int, bins: int) -> np.ndarray[Any, Any]:
    """The DFT matrix: its real rows, then its imaginary rows."""
    steps = np.outer(np.arange(bins), np.arange(n_fft)) % n_fft
    angles = 2 * np.pi / n_fft * steps
    # sin(pi) must be exactly 0, or the phase of the Nyquist bin would flip between pi and -pi.
    return np.concatenate([np.cos(angles), np.where(2 * steps % n_fft, -np.sin(angles), 0.0)])


def _kernel(waves: np.ndarray[Any, Any], window: Tensor) -> Tensor:
    weighted = torch.tensor(waves, dtype=window.dtype, device=window.device) * window
    return weighted.reshape(len(waves), 1, waves.shape[1])  # the exporter refuses a kernel of unknown shape


def _frame_window(window: Tensor | None, win_length: int | None, n_fft: int, like: Tensor) -> Tensor:
    """The window in the middle of `n_fft` samples."""
    width = n_fft if win_length is None else int(win_length)
    window = torch.ones(width, dtype=like.dtype, device=like.device) if window is None else window.to(like.dtype)
    if width == n_fft:
        return window
    left = (n_fft - width) // 2
    pieces = [window.new_zeros(left)] if left else []
    return torch.cat([*pieces, window, window.new_zeros(n_fft - width - left)])
