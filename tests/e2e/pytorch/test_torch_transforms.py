"""The real forms of stft, istft and torch.fft against torch's own, over their arguments."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch", reason="needs the torch extra")

from ortcheck.torch.workarounds import TorchPatches, Workaround  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
many = settings(max_examples=150)


@st.composite
def framings(draw):
    n_fft = draw(st.integers(4, 40))
    win_length = draw(st.none() | st.integers(2, n_fft))
    window = draw(st.sampled_from([None, torch.hann_window, torch.hamming_window, torch.rand]))
    torch.manual_seed(draw(st.integers(0, 99)))
    return {
        "n_fft": n_fft,
        "hop_length": draw(st.none() | st.integers(1, win_length or n_fft)),
        "win_length": win_length,
        "window": window and window(win_length or n_fft, dtype=torch.float64),
        "center": draw(st.booleans()),
        "normalized": draw(st.booleans()),
    }


batches = st.sampled_from([(), (1,), (3,)])


def assert_agrees(function):
    try:
        want = function()
    except RuntimeError:  # arguments that torch refuses
        assume(False)
    patches = TorchPatches(frozenset({Workaround.REAL_ARITHMETIC}))
    with patches.applied():
        got = function()
    assert patches.needed == {Workaround.REAL_ARITHMETIC}
    torch.testing.assert_close(got, want, rtol=1e-8, atol=1e-8)


def as_real(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@many
@given(
    framings(),
    batches,
    st.integers(0, 70),
    st.sampled_from(["reflect", "constant", "replicate", "circular"]),
    st.sampled_from([None, True, False]),
    st.booleans(),
)
def test_stft_of_a_real_signal(framing, batch, extra, pad_mode, onesided, return_complex):
    signal = torch.randn(*batch, framing["n_fft"] + extra, dtype=torch.float64)
    options = framing | {"pad_mode": pad_mode, "onesided": onesided, "return_complex": return_complex}
    assert_agrees(lambda: as_real(torch.stft(signal, **options)))


@many
@given(framings(), batches, st.integers(0, 70))
def test_stft_of_a_complex_signal(framing, batch, extra):
    signal = torch.randn(*batch, framing["n_fft"] + extra, dtype=torch.complex128)
    assert_agrees(lambda: as_real(torch.stft(signal, **framing)))


@many
@given(
    framings(),
    batches,
    st.integers(2, 9),
    st.none() | st.integers(1, 200),
    st.sampled_from(["one side", "both sides", "complex"]),
    st.booleans(),
)
def test_istft_of_any_spectrum(framing, batch, frames, length, kind, says_which):
    """Not only of one that a signal has: a masked spectrum is none, and its first bin need not be real."""
    onesided = kind == "one side"
    bins = framing["n_fft"] // 2 + 1 if onesided else framing["n_fft"]
    spectrum = torch.randn(*batch, bins, frames, dtype=torch.complex128)
    options = {"length": length, "onesided": onesided if says_which else None, "return_complex": kind == "complex"}
    assert_agrees(lambda: as_real(torch.istft(spectrum, **framing, **options)))


def test_positional_arguments_and_methods():
    signal, window = torch.randn(2, 99, dtype=torch.float64), torch.hamming_window(12, dtype=torch.float64)

    def round_trip():
        spectrum = signal.stft(16, 4, 12, window, True, "constant", True, True, True)
        return spectrum.istft(16, 4, 12, window, True, True, True, 90)

    assert_agrees(round_trip)


@pytest.mark.parametrize("n_fft", [8, 9, 400])
def test_the_phase_of_the_real_bins_is_torchs(n_fft):
    torch.manual_seed(0)
    signal = torch.randn(3, 4 * n_fft, dtype=torch.float64)
    assert_agrees(lambda: torch.stft(signal, n_fft, center=False, return_complex=True).angle())


@many
@given(
    name=st.sampled_from(["rfft", "irfft", "fft", "ifft"]),
    shape=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    n=st.none() | st.integers(1, 12),
    dim=st.integers(-3, 2),
    norm=st.sampled_from([None, "forward", "backward", "ortho"]),
    is_complex=st.booleans(),
)
def test_fourier_transforms(name, shape, n, dim, norm, is_complex):
    assume(-len(shape) <= dim < len(shape))
    re, im = torch.randn(2, *shape, dtype=torch.float64)

    def transform():
        result = getattr(torch.fft, name)(torch.complex(re, im) if is_complex else re, n, dim=dim, norm=norm)
        return torch.view_as_real(result) if result.is_complex() else result

    assert_agrees(transform)
