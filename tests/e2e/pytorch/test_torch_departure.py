"""When a file is wrong, the error says at which module and line it starts to be."""

import inspect

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from modules import AXES, Function  # noqa: E402

from ortcheck.torch import export  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.usefixtures("without_dynamo")


def frozen_length(x):
    total = x.cumsum(1)
    mean = total / int(x.shape[1])  # here
    return mean.relu_()


def other_branch(x):
    if x.shape[1] > 25:
        x = x.flip(1)  # here
    return x + 1


def frozen_branch(x):
    if x.shape[1] < 25:
        x = x.flip(1)  # here
    return x + 1


def in_a_spectrum(x):
    spectrum = torch.stft(x, 8, return_complex=True)
    spectrum = spectrum * float(x.shape[1])  # here
    return spectrum.real / 99


@pytest.mark.parametrize(
    ("function", "ending"),
    [
        (frozen_length, ""),
        (in_a_spectrum, ""),
        (other_branch, ", which was not traced: that code is scripted, or is in a branch that the example skips"),
        (frozen_branch, ", which PyTorch skips on this sample: tracing hard-coded a branch or a loop count"),
    ],
)
def test_the_first_wrong_line_is_named_with_its_module(function, ending):
    lines, start = inspect.getsourcelines(function)
    number = start + next(offset for offset, line in enumerate(lines) if "# here" in line)
    module = nn.Sequential(nn.Tanh(), nn.Sequential(nn.ELU(), Function(function)), nn.Tanh())

    with pytest.raises(RuntimeError) as raised:
        export(module, torch.randn(1, 20), "m.onnx", input_names=["x"], dynamic_axes=AXES)

    place = f"in module '1.1' (Function) at test_torch_departure.py:{number}"
    assert str(raised.value).splitlines()[1].endswith(f"It first diverges from PyTorch {place}{ending}")
