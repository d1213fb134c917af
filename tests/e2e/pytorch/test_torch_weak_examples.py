"""An example that leaves an output unchanged neither stops a correct export nor lets a wrong one pass."""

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
