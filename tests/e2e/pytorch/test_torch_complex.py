"""Each complex operation, in real arithmetic, against torch's own: directly, and through an exported file."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch", reason="needs the torch extra")

from ortcheck.torch import export  # noqa: E402
from ortcheck.torch.pairs import NoRealFormError  # noqa: E402
from ortcheck.torch.workarounds import TorchPatches, Workaround  # noqa: E402


def in_place(z, w):
    z = z.clone()
    z *= w
    z += 1j
    z /= 2
    z -= w.real
    return z.mul_(3)


def assigned(z, w):
    out = torch.zeros_like(z)
    out[:, :1] = w[:, :1]
    out[:, 1:] += z[:, 1:]
    out[..., 0] = 2j
    return out


OPERATIONS = {
    "parts": lambda z, w: torch.complex(z.imag, torch.real(w)),
    "parts that broadcast": lambda z, w: torch.complex(z.real[:, :1], w.imag),
    "last axis": lambda z, w: torch.view_as_complex(torch.view_as_real(z) * 2),
    "magnitude": lambda z, w: z.abs() + abs(w) + torch.abs(input=z),
    "phase": lambda z, w: z.angle() + torch.atan2(w.imag, w.real),
    "phase on the axes": lambda z, w: torch.complex(z.real.round(), w.real.round() + 0).angle() * (z.real.abs() > 0.5),
    "polar": lambda z, w: torch.polar(z.abs(), w.angle()),
    "rotation": lambda z, w: z.abs() * torch.exp(1j * w.real),
    "conjugate": lambda z, w: z * w.conj(),
    "sums": lambda z, w: z + w - 2 + (1 - z) + (w.real - z) + (z + 2j) + torch.add(z, w, alpha=3) + (-w),
    "sums that broadcast": lambda z, w: z[:, :1] + w.real + (w.imag + 1j),
    "products": lambda z, w: 2 * z * w.real * (1 - 2j),
    "quotients": lambda z, w: z / (w + 9) + 1 / (z + 9) + z / 2j + w.real / (z + 9) + z / (w.abs() + 1),
    "powers": lambda z, w: z**2 + w.square() + z.sqrt() + z.pow(0.3) + w.log() + z.sgn() + (w + 9).reciprocal(),
    "matrices": lambda z, w: z @ w.mH + torch.bmm(z, w.mT) + z.matmul(w.transpose(1, 2).conj()),
    "einsum": lambda z, w: torch.einsum("bft,bgt,bft->bfg", z, w.conj(), w),
    "reductions": lambda z, w: z.sum(1, keepdim=True) + torch.mean(w, dim=-1, keepdim=True) + z.cumsum(2),
    "indexing": lambda z, w: z[:, None, 1:, ::2] + w[..., [0], -1][:, :, None, None],
    "reshaping": lambda z, w: z.reshape(z.shape[0], -1).view_as(w).permute(2, 0, 1).contiguous().flatten(1).T,
    "axes": lambda z, w: torch.unsqueeze(z, 1).expand(-1, 2, -1, -1).repeat(1, 1, 2, 1)[:, :1].squeeze(1).flip(1),
    "joining": lambda z, w: torch.stack([torch.cat([z, w, z.real], dim=1), torch.cat((w, w, z), 1)], -1),
    "splitting": lambda z, w: torch.split(z, [1, 2], dim=1)[1] + w.chunk(3, 1)[2] + z.unbind(1)[0][:, None],
    "padding": lambda z, w: torch.nn.functional.pad(z, (1, 2), value=0.5),
    "choosing": lambda z, w: torch.where(z.real > 0, z, w).masked_fill(w.imag > 0, 0),
    "casts": lambda z, w: z.real.to(w.dtype) + w.to(z.device) + z.imag.type_as(w) + z.to(torch.complex128).cfloat(),
    "filling": lambda z, w: torch.zeros(z.shape, dtype=z.dtype) + w.new_ones(z.size()) + torch.tensor(2j),
    "questions": lambda z, w: z * (z.dim() + w.ndim + torch.is_complex(z) + isinstance(w, torch.Tensor)),
    "printing": lambda z, w: z if f"{z} {w!r}" else w,
    "in place": in_place,
    "assignment": assigned,
}


def outcome(operation, a, b):
    result = operation(torch.view_as_complex(a), torch.view_as_complex(b))
    return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result


@pytest.mark.parametrize("name", OPERATIONS)
@settings(max_examples=15)
@given(batch=st.integers(1, 3), frames=st.integers(1, 6), seed=st.integers(0, 999))
def test_an_operation_agrees_with_torch(name, batch, frames, seed):
    a, b = torch.randn(2, batch, 3, frames, 2, generator=torch.Generator().manual_seed(seed))
    want = outcome(OPERATIONS[name], a, b)
    with TorchPatches(frozenset({Workaround.REAL_ARITHMETIC})).applied():
        got = outcome(OPERATIONS[name], a, b)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def test_every_operation_survives_the_export():
    class Everything(torch.nn.Module):
        def forward(self, z, w):
            return {name: operation(z, w) for name, operation in OPERATIONS.items()}

    torch.manual_seed(0)
    axes = {0: "batch", 2: "frames"}
    example = tuple(torch.randn(2, 2, 3, 11, dtype=torch.complex64))
    report = export(Everything(), example, "all.onnx", dynamic_axes={"z": axes, "w": axes}, atol=1e-4, rtol=1e-4)
    assert (
        report.results[0].notes[0] == f"Exported by the TorchScript exporter, with {Workaround.REAL_ARITHMETIC.value}."
    )


@pytest.mark.parametrize(
    ("operation", "name"),
    [(lambda x: torch.fft.rfft2(x), "fft_rfft2"), (lambda x: torch.linalg.inv(torch.complex(x, x)), "linalg_inv")],
)
def test_an_operation_with_no_real_form_is_refused_by_name(operation, name):
    with TorchPatches(frozenset({Workaround.REAL_ARITHMETIC})).applied(), pytest.raises(NoRealFormError, match=name):
        operation(torch.eye(4))
