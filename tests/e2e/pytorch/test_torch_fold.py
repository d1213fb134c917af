"""`fold` at any size and padding, with ONNX's operator and without."""

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from modules import Function, assert_matches  # noqa: E402

from ortcheck.torch import export  # noqa: E402

functional = torch.nn.functional
pytestmark = pytest.mark.usefixtures("without_dynamo")


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": (3, 1), "padding": (1, 0)},
        {"kernel_size": (2, 3), "padding": (0, 2), "stride": (3, 2), "dilation": (2, 1)},
    ],
    ids=["uneven padding", "strided and dilated"],
)
def test_blocks_are_summed_into_an_image_of_any_size(window, opset):
    module = Function(lambda x: functional.fold(functional.unfold(x, **window).tanh(), x.shape[2:], **window))
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    report = export(module, torch.randn(1, 2, 9, 12), "m.onnx", dynamic_axes=axes, opset=opset)

    assert report.results[0].notes[0].endswith("with ortcheck's translation of fold.")
    assert_matches(module, "m.onnx", torch.randn(2, 2, 14, 5), torch.randn(3, 2, 7, 21))


@pytest.mark.parametrize("opset", [17, 20])
def test_without_a_batch_axis(opset):
    module = Function(lambda x: functional.fold(x, (1, 2 * x.shape[1] + 2), (1, 4), stride=2).squeeze(1))
    export(module, torch.randn(8, 10), "m.onnx", dynamic_axes={"x": {1: "frames"}}, opset=opset)
    assert_matches(module, "m.onnx", torch.randn(8, 3))
