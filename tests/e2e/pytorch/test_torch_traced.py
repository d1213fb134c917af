"""Modules that the user has traced or scripted already."""

import onnx
import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from modules import AXES, Function, assert_matches  # noqa: E402

from ortcheck.torch import export  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


def denoise(x, gate):
    window = torch.hann_window(32)
    spectrum = torch.stft(x, 32, 8, window=window, return_complex=True)
    low, high = spectrum[:, :5], spectrum[:, 5:]
    states, _ = gate(torch.cat([low.real, low.imag], 1).transpose(1, 2).to(torch.float32))
    masked = torch.cat([low, high * states.transpose(1, 2)], 1).view(x.shape[0], 17, -1)
    return torch.istft(masked, 32, 8, window=window, length=x.shape[1])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_traced_stft_is_exported_with_dynamic_axes(is_nested):
    original = Function(denoise, nn.LSTM(10, 12, batch_first=True)).eval()
    module = torch.jit.trace(original, torch.randn(1, 100))
    if is_nested:
        module = Function(lambda x, traced: traced(x), module)

    report = export(module, torch.randn(1, 100), "m.onnx", dynamic_axes=AXES)

    assert "real arithmetic" in report.results[0].notes[0]
    assert_matches(original, "m.onnx", torch.randn(3, 211), torch.zeros(2, 64))


class Branching(nn.Module):
    def forward(self, x):
        spectrum = torch.stft(x, 8, return_complex=True)
        return spectrum.abs() if x.shape[1] > 5 else spectrum.real


def test_where_that_cannot_be_done_the_original_module_is_asked_for():
    with pytest.raises(
        RuntimeError, match=r"every attempt to export Branching failed.*pass the original module"
    ) as raised:
        export(torch.jit.script(Branching()), torch.randn(1, 40), "m.onnx")
    assert "dynamo" not in str(raised.value)


def test_a_traced_module_takes_dynamic_shapes_by_its_parameters():
    traced = torch.jit.trace(nn.Linear(4, 3), torch.randn(2, 4))
    export(traced, torch.randn(2, 4), "m.onnx", dynamic_shapes={"input": {0: "rows"}})
    (value,) = onnx.load("m.onnx").graph.input
    assert (value.name, value.type.tensor_type.shape.dim[0].dim_param) == ("input_0", "rows")


def test_a_scripted_module():
    export(torch.jit.script(nn.Linear(4, 3)), torch.randn(2, 4), "m.onnx", input_names=["x"])
    assert [value.name for value in onnx.load("m.onnx").graph.input] == ["x"]
