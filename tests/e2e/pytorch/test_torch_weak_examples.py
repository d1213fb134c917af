"""An example that leaves an output unchanged neither stops a correct export nor lets a wrong one pass."""

import warnings
from pathlib import Path

import pytest

from ortcheck.results import Verdict

torch = pytest.importorskip("torch", reason="needs the torch extra")

from modules import AXES, Function, assert_matches  # noqa: E402

from ortcheck.torch import export  # noqa: E402

SMALL = torch.linspace(0.1, 0.9, 24).reshape(2, 12)
IDS = torch.arange(1, 25).reshape(2, 12)


@pytest.mark.parametrize(
    ("function", "example", "added"),
    [
        (torch.relu, -SMALL, "the example times -1"),
        (lambda x: (x.sin(), x > 2), SMALL, "the example times 10"),
        (lambda x: x[x > 20], SMALL, "the example times 100"),
        (lambda x: (x * 2, x != 0), IDS, "the example padded with zeros"),
    ],
    ids=["dead activation", "threshold", "no detection", "padding mask"],
)
def test_other_values_are_found_that_change_the_output(function, example, added):
    (result,) = export(Function(function), example, "m.onnx", dynamic_axes=AXES).results
    assert result.verdict is Verdict.PASS
    assert result.notes[1].endswith(f"; {added}.")


def test_an_output_that_the_trace_made_constant_is_refused(without_dynamo):
    module = Function(lambda x: (x + 1, torch.tensor(x.max().item() > 2)))
    with pytest.raises(RuntimeError, match="with the example times 10: output_1 differs"):
        export(module, SMALL, "m.onnx")


def test_an_example_of_zeros_does_not_hide_a_branch(without_dynamo):
    with pytest.raises(RuntimeError, match="with random values: output differs"):
        export(Function(lambda x: x * 3 if x.any() else x), torch.zeros(2, 12), "m.onnx")


def test_an_output_that_nothing_changes_is_written_but_does_not_pass():
    module = Function(lambda x: x.isnan().float())
    with pytest.warns(UserWarning, match="output is the same on every sample.*give args that change it"):
        report = export(module, SMALL, "m.onnx", dynamic_axes=AXES)

    assert report.results[0].verdict is Verdict.UNCHECKED
    assert report.exit_status == 3
    assert_matches(module, "m.onnx", torch.tensor([[0.0, torch.nan]]))


def test_an_unchanged_output_does_not_excuse_a_wrong_one(without_dynamo):
    module = Function(lambda x: (x * int(x.shape[1]), x.isnan()))
    with pytest.raises(RuntimeError, match="the verdict is broken"):
        export(module, SMALL, "m.onnx", dynamic_axes=AXES)
    assert not Path("m.onnx").exists()


def test_an_example_that_gives_only_nan_is_refused(without_dynamo):
    with pytest.raises(RuntimeError, match="only NaN"):
        export(Function(lambda x: x * torch.nan), SMALL, "m.onnx")


class Pair(torch.nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, x, mask):
        return self.function(x, mask, *self.parts)


def peak_normalized(x):
    return x / max(float(x.abs().max()), 1)


@pytest.mark.parametrize(
    ("module", "args", "axes", "sample"),
    [
        (Function(peak_normalized), torch.zeros(2, 12, dtype=torch.uint8), None, "random values"),
        (Function(lambda x: peak_normalized(x).log1p()), torch.zeros(2, 12), None, "random values"),
        (Function(lambda x: x * int(x.sum())), IDS * 0, None, "the second half of x changed"),
        (Function(lambda x: (x * 2.0, torch.tensor(int(x.count_nonzero())))), IDS, None, "the example padded with"),
        (Pair(lambda x, mask: x * int(mask.sum())), (SMALL, IDS > 0), None, "the second half of mask changed"),
        (Pair(lambda x, y: peak_normalized(x) + y), (SMALL * 0, SMALL), {"mask": [0]}, "random values"),
    ],
    ids=["uint8 zeros", "logarithm", "ids of zeros", "count of ids", "mask of ones", "beside a real input"],
)
def test_a_dummy_input_does_not_hide_a_value_that_the_trace_froze(without_dynamo, module, args, axes, sample):
    with pytest.raises(RuntimeError, match=f"broken on .* with {sample}"):
        export(module, args, "m.onnx", dynamic_axes=axes)


@pytest.mark.parametrize("prepare", [torch.log1p, lambda x: x / x.max()], ids=["negative values", "silence"])
def test_a_label_that_is_picked_from_nan_is_not_compared(without_dynamo, prepare):
    layer = torch.nn.Linear(12, 10)
    layer.bias.data[2] += 5
    module = Function(lambda x, layer: (x + 1, layer(prepare(x)).topk(1).indices), layer)
    with warnings.catch_warnings(action="ignore"):  # the label may stay the same on all samples
        export(module, SMALL * 5, "m.onnx")
    assert Path("m.onnx").exists()


def test_a_nan_is_no_evidence_that_an_output_can_change(without_dynamo):
    with pytest.warns(UserWarning, match="output is the same on every sample"):
        report = export(Function(lambda x: x.sqrt() >= 0), SMALL, "m.onnx")
    assert report.results[0].verdict is Verdict.UNCHECKED


@pytest.mark.parametrize("length", [12, 7])
def test_a_transformer_encoder_is_exported_with_or_without_padding(without_dynamo, length):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    module = Pair(lambda x, mask, encoder: encoder(x, src_key_padding_mask=mask), encoder)
    is_padding = torch.arange(12).repeat(2, 1) >= length
    (result,) = export(module, (torch.randn(2, 12, 8), is_padding), "m.onnx").results
    assert result.verdict is Verdict.PASS
    assert any("without the fast path" in note for note in result.notes)


def test_a_trace_that_reads_no_input_is_a_failed_attempt(without_dynamo):
    with pytest.raises(RuntimeError, match="it turned every output into a constant"):
        export(Function(lambda x: torch.tensor(x.argmax().item())), SMALL, "m.onnx")


@pytest.mark.parametrize("convert", [bool, torch.Tensor.item, torch.Tensor.numpy])
def test_a_frozen_output_that_no_sample_changes_does_not_pass(convert):
    module = Function(lambda x: (x + 1, torch.tensor(convert(x.max() > 1000))))
    with pytest.warns(UserWarning, match="output_1 is a constant in the file"):
        assert export(module, SMALL, "m.onnx", dynamic_axes=AXES).exit_status == 3


def test_an_output_that_is_a_constant_in_pytorch_too_passes():
    def with_constants(x):
        assert x.isfinite().all()
        stride = float(SMALL[0, 0])
        return x + 1, torch.tensor(16000), torch.arange(x.shape[1]) * stride

    assert export(Function(with_constants), SMALL, "m.onnx", dynamic_axes=AXES).exit_status == 0


@pytest.mark.parametrize("fill", [-1e4, -torch.inf])
@pytest.mark.parametrize("rank", [lambda x: x.topk(9).indices, lambda x: x.argsort()], ids=["topk", "argsort"])
def test_ties_among_masked_positions_do_not_stop_an_export(without_dynamo, fill, rank):
    module = Pair(lambda x, mask: rank(x.masked_fill(~mask, fill)))
    assert export(module, (torch.randn(2, 12), IDS > 0), "m.onnx").exit_status == 0


def test_a_nan_that_the_module_discards_keeps_the_negative_values(without_dynamo):
    module = Function(lambda x: torch.where(x > 0, x.sqrt(), x) * (2 if x.min() < 0 else 1))
    with pytest.raises(RuntimeError, match="with random values: output differs"):
        export(module, SMALL * 0, "m.onnx")


def test_random_values_are_compared_though_rounding_flips_some_pixels(without_dynamo):
    def enhance(x):
        scaled = x / 255 if x.max() > 1 else x.float()
        return (scaled * 127.5).round().to(torch.uint8)

    with pytest.raises(RuntimeError, match="with random values: output differs"):
        export(Function(enhance), torch.zeros(64, 64, dtype=torch.uint8), "m.onnx")


def test_a_threshold_on_a_python_value_does_not_pass():
    module = Function(lambda x: (x + 1, torch.tensor(x.max().item() > 1000)))
    with pytest.warns(UserWarning, match="output_1 is a constant in the file"):
        assert export(module, SMALL, "m.onnx").exit_status == 3


def test_ties_that_only_the_random_values_have_do_not_stop_an_export(without_dynamo):
    offsets = torch.linspace(0.01, 0.1, 12)
    module = Function(lambda x: (x * 8 + offsets).relu().topk(11).indices)
    assert export(module, SMALL * 0, "m.onnx").exit_status == 0


def test_a_resized_uint8_image_is_exported(without_dynamo):
    module = Function(lambda x: torch.nn.functional.interpolate(x.float(), scale_factor=1.5, mode="bilinear").byte())
    assert export(module, torch.zeros(1, 3, 32, 32, dtype=torch.uint8), "m.onnx").exit_status == 0
