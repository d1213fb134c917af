"""A file must match PyTorch on silence too, as far as rounding leaves PyTorch an answer there."""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from modules import AXES, Function, assert_matches  # noqa: E402

from ortcheck.torch import export  # noqa: E402

nn = torch.nn


@pytest.mark.parametrize(
    ("function", "constant"),
    [
        (lambda x: torch.log(x.square() + 1e-9), "1e-09"),
        (lambda x: torch.log((x - 3).square() + 1e-9), "1e-09"),
        (lambda x: torch.atanh(x.clamp(-1, 1) * 0.999999), "0.999999"),
    ],
    ids=["shown by silence", "shown by no sample", "a factor"],
)
def test_a_constant_that_the_dynamo_optimizer_drops_is_kept_and_the_optimizer_is_named(function, constant):
    module = Function(function)
    notes = export(module, torch.randn(2, 30), "m.onnx", dynamic_axes=AXES, dynamo=True).results[0].notes

    assert notes[0] == "Exported by the dynamo exporter, with its optimizer off."
    assert "own optimizer breaks this model" in notes[1]
    assert f"dropped the constant {constant} " in notes[2]
    assert_matches(module, "m.onnx", torch.tensor([[0.0, 3.0, 0.5]]))


def test_the_dynamo_optimizer_stays_on_where_it_keeps_the_epsilon():
    module = Function(lambda x: torch.log(x.square() + 1e-6))
    notes = export(module, torch.randn(2, 30), "m.onnx", dynamo=True).results[0].notes
    assert notes[0] == "Exported by the dynamo exporter."


def test_half_silence_tests_a_model_that_has_no_answer_to_silence(without_dynamo):
    def guarded(x):
        x = x / x.abs().max()
        return x.clamp(min=1).log() if (x == 0).any() else x.abs().log()

    with pytest.raises(RuntimeError, match="with half silence"):
        export(Function(guarded), torch.randn(2, 30), "m.onnx")
    assert not Path("m.onnx").exists()


def standardized_levels(x):
    levels = torch.log(x.square() + 1e-6)
    return (levels - levels.mean(-1, keepdim=True)) / (levels.std(-1, keepdim=True) + 1e-7)


def phase(x):
    return torch.stft(x, 16, window=torch.hann_window(16), center=False, return_complex=True).angle().cos()


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (standardized_levels, "the comparison is loose"),
        (phase, "the comparison is loose"),
        (lambda x: x.topk(5), "no finite and stable result for 'output_1'"),
        (lambda x: x.argsort(), "no finite and stable result for 'output'"),
        (lambda x: x / x.abs().amax(), "no finite and stable result for 'output'"),
    ],
    ids=["cancellation", "sign of zero", "ties in topk", "ties in a sort", "zero over zero"],
)
def test_what_pytorch_leaves_open_on_silence_is_no_fault_and_is_owned_up_to(function, note, without_dynamo):
    notes = export(Function(function), torch.randn(2, 77), "m.onnx", dynamic_axes=AXES).results[0].notes
    assert any(line.startswith("On silence") and note in line for line in notes)


def test_a_loose_comparison_still_refuses_nan(without_dynamo):
    def guarded(x):
        return standardized_levels(x / x.abs().max() if x.any() else x)

    with pytest.raises(RuntimeError, match="with silence: output differs in 154 elements"):
        export(Function(guarded), torch.randn(2, 77), "m.onnx")


def test_masks_and_settings_keep_their_values_on_silence():
    class Pooled(nn.Module):
        def forward(self, x, mask, temperature):
            return (x * mask).sum(1) / mask.sum(1) / temperature

    notes = export(Pooled(), (torch.randn(2, 9), torch.ones(2, 9), torch.ones(1)), "m.onnx").results[0].notes
    assert notes[1:] == [
        "Compared with PyTorch on the example; silence; half silence; the second half of mask changed."
    ]
