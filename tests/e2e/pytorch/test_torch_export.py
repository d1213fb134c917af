"""What `export` promises, whatever the model."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import onnx
import pytest

from ortcheck import check

torch = pytest.importorskip("torch", reason="needs the torch extra")

from modules import AXES, Function, assert_matches  # noqa: E402

from ortcheck.torch import child_process, export  # noqa: E402

nn = torch.nn


def lengths(report):
    return [sample.shapes["x"][1] for sample in report.results[0].coverage.samples]


def test_importing_ortcheck_does_not_import_torch():
    code = "import sys, ortcheck; ortcheck.check; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_report_describes_the_file_and_nothing_else_is_left():
    module = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    report = export(module, torch.randn(2, 4), "deep/m.onnx", dynamic_axes={"input": [0], "output": {0: "rows"}})

    (result,) = report.results
    assert (result.verdict, Path(result.model)) == ("pass", Path("deep/m.onnx"))
    assert result.sha256 == hashlib.sha256(Path("deep/m.onnx").read_bytes()).hexdigest()
    names = [sample.name for sample in result.coverage.samples]
    assert names == ["input_0=2", "input_0=4", "input_0=1", "silence", "half silence"]
    assert sorted(map(str, Path().rglob("*"))) == ["deep", str(Path("deep/m.onnx"))]
    graph = onnx.load("deep/m.onnx").graph
    assert [weight.name for weight in graph.initializer] == ["0.weight", "0.bias"]
    assert graph.output[0].type.tensor_type.shape.dim[0].dim_param == "rows"


def test_keywords_of_check_reach_it(runtime):
    pythons = [sys.executable, runtime("1.23.2")]
    report = export(Function(torch.relu), torch.randn(2, 4), "m.onnx", python=pythons, out="results")

    assert [result.verdict for result in report.results] == ["pass", "pass"]
    assert "1.23.2" in [result.runtime.version for result in report.results]
    assert json.loads(Path("results/report.json").read_text())["results"][0]["model"] == "m.onnx"


def test_nested_constant_and_unused_arguments():
    class Mixed(nn.Module):
        def forward(self, pair, scale, unused, *, file, flag=False):
            return {"sum": (pair[0] + pair[1]) * scale, "nothing": None, "rest": [file + flag, file * 2]}

    x = torch.randn(3)
    export(Mixed(), ((x, x + 1), 2.0, x + 2), "m.onnx", kwargs={"file": x + 3, "flag": 1})

    graph = onnx.load("m.onnx").graph
    assert [value.name for value in graph.input] == ["pair_0", "pair_1", "file"]
    assert [value.name for value in graph.output] == ["sum", "rest_0", "rest_1"]


def test_torch_and_the_module_are_left_as_they_were():
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.frozen, self.calls = nn.BatchNorm1d(5), nn.Dropout().eval(), 0

        def forward(self, x):
            self.calls += 1
            torch.rand(1)
            return self.norm(torch.stft(x.mul_(2), 8, return_complex=True).abs())

    def state():
        tensors = [torch.get_rng_state(), x, *module.state_dict().values()]
        modes = [part.training for part in module.modules()]
        return [t.tolist() for t in tensors], modes, module.calls, torch.jit.script, torch.get_num_threads()

    module, x = Restless(), torch.randn(2, 40)
    before = state()
    export(module, x, "m.onnx", dynamic_axes=AXES)
    assert state() == before


def test_sizes_that_pytorch_rejects_give_way_to_others():
    module = Function(lambda x: x.reshape(x.shape[0], -1, 32).sum(2))
    assert set(lengths(export(module, torch.randn(1, 64), "m.onnx", dynamic_axes={"x": [1]}))) == {32, 64, 96}


def test_an_axis_with_one_size_is_owned_up_to():
    report = export(nn.Linear(20, 2), torch.randn(2, 20), "m.onnx", input_names=["x"], dynamic_axes=AXES)
    assert any(note.startswith("Axis 'length' was checked only at size 20") for note in report.results[0].notes)


def test_dim_chooses_the_sizes():
    report = export(Function(torch.relu), torch.randn(1, 9), "m.onnx", dynamic_axes=AXES, dim={"length": [5, 700]})
    assert set(lengths(report)) == {5, 9, 700}


def test_axes_that_must_agree_change_together_and_lengths_follow():
    class Masked(nn.Module):
        def forward(self, x, y, lengths):
            return (x + y) * (torch.arange(lengths.max()) < lengths[:, None])

    args = (torch.randn(2, 12), torch.randn(2, 12), torch.tensor([12, 7]))
    assert set(lengths(export(Masked(), args, "m.onnx", dynamic_axes={"x": {1: "a"}, "y": {1: "b"}}))) == {9, 12, 19}


def test_unnamed_axes_in_the_same_position_change_together():
    class Lenient(nn.Module):
        def forward(self, x, y):
            return x.sum(1) + y.sum(1)

    report = export(Lenient(), (torch.randn(2, 12), torch.randn(2, 12)), "m.onnx", dynamic_axes={"x": [1], "y": [1]})
    assert [sample.shapes["y"][1] for sample in report.results[0].coverage.samples] == lengths(report)
    assert set(lengths(report)) == {12, 19, 9}


def test_a_proved_fix_is_applied_and_the_report_is_of_the_fixed_file(runtime):
    """This release fuses a bias and a GELU into a node that cannot run."""
    module = nn.Sequential(nn.Linear(4, 6), nn.GELU())
    (result,) = export(module, torch.randn(2, 3, 4), "m.onnx", opset=11, python=runtime("1.3.0")).results

    assert result.notes[1].startswith("Applied a verified fix for onnxruntime 1.3.0: ")
    assert (result.verdict, result.sha256) == ("pass", hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest())
    assert check("m.onnx", python=runtime("1.3.0"), tool="none").exit_status == 0


def test_a_size_frozen_by_the_trace_is_caught_even_on_an_example_of_zeros(without_dynamo):
    module = Function(lambda x: x.sum(1) / int(x.shape[1]))
    with pytest.raises(RuntimeError, match=r"broken on onnxruntime .* with batch=1, length=31"):
        export(module, torch.zeros(1, 20), "m.onnx", dynamic_axes=AXES)
    assert not list(Path().iterdir())


def test_a_helper_stays_scripted_when_that_works():
    @torch.jit.script_if_tracing
    def shorten(x):
        return x[:, :15] if x.shape[1] > 25 else x

    report = export(Function(shorten), torch.randn(1, 20), "m.onnx", dynamic_axes=AXES)
    assert report.results[0].notes[0] == "Exported by the TorchScript exporter."
    assert "If" in {node.op_type for node in onnx.load("m.onnx").graph.node}


def test_torchs_own_script_if_tracing_is_lifted_too(caplog):
    caplog.set_level("INFO", "ortcheck.torch")

    @torch.jit.script_if_tracing
    def unscriptable(x):
        return (lambda y: y * 2)(x)

    notes = export(Function(unscriptable), torch.randn(3), "m.onnx").results[0].notes
    assert "helpers traced instead of scripted" in notes[0]
    assert notes[1].startswith("Tried the TorchScript exporter: ")
    assert re.findall(r": (failed|matched) in [\d.]+ s", caplog.text) == ["failed", "matched"]


def test_dynamo_takes_over_and_its_file_loads_on_an_old_runtime(runtime):
    def masked(x):  # TorchScript has no sinh, and dynamo no istft of dynamic length
        window = torch.hamming_window(16)
        spectrum = torch.stft(x, 16, window=window, return_complex=True)
        return torch.istft(spectrum * torch.sinh(spectrum.abs() / 9), 16, window=window, length=x.shape[1])

    report = export(Function(masked), torch.randn(1, 100), "m.onnx", dynamic_axes=AXES, python=runtime("1.17.3"))
    assert report.results[0].notes[0].startswith("Exported by the dynamo exporter, with complex")
    assert onnx.load("m.onnx").ir_version == 9


def test_when_nothing_works_the_error_names_operation_and_module_and_the_old_file_stays():
    Path("m.onnx").write_text("precious")
    module = nn.Sequential(nn.Identity(), nn.Sequential(Function(torch.linalg.eigvalsh)))

    with pytest.raises(RuntimeError) as raised:
        export(module, torch.eye(3), "m.onnx")

    _, torchscript, dynamo = str(raised.value).splitlines()
    assert "aten::linalg_eigvalsh in module '1.0' (Function) at modules.py:" in torchscript
    assert "linalg_eig" in dynamo
    assert "in module '1.0' (Function)" in dynamo
    assert list(Path().iterdir()) == [Path("m.onnx")]
    assert Path("m.onnx").read_text() == "precious"


@pytest.mark.parametrize(
    ("mishap", "words"),
    [(lambda: threading.Event().wait(), "did not finish in 3 s"), (lambda: os._exit(7), "crashed with exit status 7")],
)
def test_an_attempt_that_hangs_or_crashes_is_ended(mishap, words, without_dynamo):
    module = Function(lambda x: mishap() if torch.jit.is_tracing() else x)
    with pytest.raises(RuntimeError, match=f"the TorchScript exporter: it {words}"):
        export(module, torch.randn(3), "m.onnx", timeout=3 if child_process.can_fork() else 60)


def test_it_works_where_processes_cannot_be_forked(monkeypatch):
    monkeypatch.setattr(child_process, "can_fork", lambda: False)

    class Local(nn.Module):
        def forward(self, x):
            return torch.stft(x, 8, return_complex=True)

    report = export(Local(), torch.randn(1, 40), "m.onnx", dynamic_axes=AXES)
    assert "real arithmetic" in report.results[0].notes[0]


def test_a_fourier_transform_of_a_fixed_size_leaves_the_other_axes_dynamic(without_dynamo):
    module = Function(lambda x: torch.fft.irfft(torch.fft.rfft(x, 32) * 2j, dim=1))
    export(module, torch.randn(1, 30), "m.onnx", dynamic_axes=AXES, opset=13)
    assert_matches(module, "m.onnx", torch.randn(4, 11), torch.randn(2, 99))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"module": torch.relu}, "wrap it in a torch.nn.Module"),
        ({"args": torch.zeros(2, 5)}, r"fails on args in PyTorch itself: .*\(Linear\).*cannot be multiplied"),
        ({"args": (3,)}, "no input that is a tensor"),
        ({"path": "."}, "is a folder"),
        ({"input_names": "x"}, "give a list"),
        ({"output_names": ["a", "b"]}, r"one name per output \(1 in all\)"),
        ({"output_names": ["input"]}, "two tensors are named 'input'"),
        ({"dynamic_axes": {"inptu": [0]}}, "did you mean 'input'"),
        ({"dynamic_axes": {"input": [2]}}, "no axis 2"),
        ({"dynamic_axes": {"input": {0: "n", 1: "n"}}}, "'n' has both size 2 and size 4"),
        ({"dim": {"batch": 3}}, "no input has a dynamic axis 'batch'"),
        ({"dynamic_axes": {"input": {1: "n"}}, "dim": {"n": 3}}, "PyTorch itself rejects n=3"),
        ({"opset_version": 17, "opset": 18}, "mean the same"),
        ({"opset_verison": 17}, "did you mean 'opset"),
        ({"path": io.BytesIO()}, "give the name of a file"),
        ({"export_params": False}, "without its weights"),
        ({"dynamic_shapes": {"inptu": {0: "n"}}}, "did you mean 'input'"),
        ({"dynamic_shapes": ({0: "n"}, None)}, "does not match the structure of args"),
        ({"dynamic_shapes": ({2: "n"},)}, "no axis 2"),
        ({"dynamic_shapes": ({0: 1.5},)}, "an axis cannot be 1.5"),
        ({"timeout": 0}, "timeout cannot be 0"),
    ],
)
def test_bad_usage_is_a_value_error_that_says_what_to_do(options, words):
    with pytest.raises(ValueError, match=words):
        export(**{"module": nn.Linear(4, 3), "args": torch.zeros(2, 4), "path": "m.onnx"} | options)
    assert not list(Path().iterdir())
