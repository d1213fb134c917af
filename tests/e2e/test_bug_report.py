"""`findings/N/` must stand alone, fail where the fault is, and give little of the user's away."""

import shutil
import subprocess
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from models import TODAY, write
from onnx import numpy_helper

import ortcheck

TEMPLATE_FIELDS = [
    "Describe the issue",
    "To reproduce",
    "Urgency",
    "Platform",
    "OS Version",
    "ONNX Runtime Installation",
    "ONNX Runtime Version or Commit ID",
    "ONNX Runtime API",
    "Architecture",
    "Execution Provider",
    "Execution Provider Library Version",
]
GELU = """<float root = {1.4142135}, float one = {1}, float half = {0.5}, float[8] bias = {1, 2, 3, 4, -1, -2, -3, -4}>
    { n = Neg(x) a = Add(%s) q = Div(a, root) r = Erf(q) t = Add(r, one) u = Mul(a, t) g = Mul(u, half) y = Neg(g) }"""
GEMM = "g (double[2,2] x) => (double[2,2] y) <double[2,2] w = {1, 2, 3, 4}> { m = Gemm(x, w) y = Relu(m) }"


def reproducer(model, python, **options):
    """The finding, and its folder moved away from the other results."""
    options = {"tool": "none", "samples": 1, **options}
    finding = ortcheck.check(write(model), python=python, no_fix=True, out="out", **options).results[0].findings[0]
    return finding, Path(shutil.move(Path("out", finding.reproducer), "attachment"))


def repro(python, folder):
    done = subprocess.run([python, folder / "repro.py"], capture_output=True, text=True, check=False)
    assert "runs the model unoptimized" in done.stdout, done.stderr
    return done


@pytest.mark.parametrize(
    ("source", "faulty", "healthy", "kind"),
    [
        (models.text("g (float[8] x) => (float[8] y)" + GELU % "bias, n", 11), "1.3.0", "1.4.0", "values"),
        (models.text("g (float[3,0] x, float[0] b) => (float[3,0] y)" + GELU % "n, b"), "1.27.0", TODAY, "crash"),
        (models.text(GEMM), "1.17.3", TODAY, "load-error"),
    ],
    ids=["values", "crash", "load-error"],
)
def test_the_script_fails_only_where_the_fault_is(runtime, source, faulty, healthy, kind):
    finding, folder = reproducer(source, runtime(faulty))
    assert finding.kind == kind
    assert repro(runtime(faulty), folder).returncode != 0
    assert repro(runtime(healthy), folder).returncode == 0


def test_the_folder_is_complete_and_holds_nothing_private(runtime):
    model = onnx.parser.parse_model(models.ONE_BAD_NORM)
    model.doc_string = model.graph.doc_string = "secret"
    for node in model.graph.node:
        node.doc_string = 'File "/home/secret/net.py", line 3'
        node.metadata_props.add(key="stack_trace", value="secret")
    np.savez("secret.npz", x=np.random.default_rng(0).standard_normal((2, 3, 8), np.float32))
    finding, folder = reproducer(model, runtime(TODAY), inputs="secret.npz", samples=None)

    assert finding.real_values == []
    everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert b"secret" not in everything
    weights = [numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.dims]
    assert weights and not any(value.tobytes() in everything for weight in weights for value in weight)

    ((name, value),) = np.load(folder / "inputs.npz").items()
    stored = onnx.load_tensor(folder / "test_data_set_0/input_0.pb")
    assert stored.name == name and np.array_equal(numpy_helper.to_array(stored), value)
    assert tuple(onnx.load_tensor(folder / "test_data_set_0/output_0.pb").dims) == value.shape
    issue = (folder / "issue.md").read_text()
    assert [line[4:] for line in issue.splitlines() if line.startswith("### ")] == TEMPLATE_FIELDS
    assert TODAY in issue and finding.culprits[0] in issue and "All weights and inputs are random" in issue
    assert len((folder / "repro.py").read_text().splitlines()) <= 40
    assert "Not equal to tolerance" in repro(runtime(TODAY), folder).stderr


def test_values_that_must_stay_real_are_named(runtime):
    np.savez("zeros.npz", x=np.array([0, 1, -2, 3], np.float32))
    finding, folder = reproducer(models.EDGE_ONLY, runtime(TODAY), inputs="zeros.npz", samples=None)
    (name,) = finding.real_values
    assert name in np.load(folder / "inputs.npz")
    assert f"does not occur with random ones: `{name}`" in (folder / "issue.md").read_text()
    assert f"real values of {name}" in Path("out/report.html").read_text()
    assert repro(runtime(TODAY), folder).returncode != 0


def test_a_fault_of_an_offline_tool_needs_no_tool_to_reproduce(runtime):
    nodes = models.norm("x", "y").replace("[-1]", "[1], keepdims=1")
    nodes = nodes.replace("y_div, gain", "tall, y_div").replace("shift", "tall")
    source = models.text(f"""g (float[1,8,4,4] x) => (float[1,8,4,4] y)
        <{models.NORM_CONSTANTS}, float[8,1,1] tall = {models.numbers(8)}> {{ {nodes} }}""")
    finding, folder = reproducer(source, runtime(TODAY), tool="transformers")
    assert finding.stage == "transformers"
    assert "optimize_model" in (folder / "issue.md").read_text()
    assert "optimize_model" not in (folder / "repro.py").read_text()
    assert "AssertionError" in repro(runtime(TODAY), folder).stderr
    shutil.copy(folder / "model.onnx", folder / "optimized.onnx")
    assert repro(runtime(TODAY), folder).returncode == 0


def test_where_the_tool_itself_fails_the_script_calls_it(runtime):
    source = models.text(f"""g (float[2,4,8] x, float[2,4,8] z) => (float[2,4,8] y) <{models.NORM_CONSTANTS}>
        {{ a = Add(x, z) y = LayerNormalization<epsilon=1e-5>(a, gain) }}""")
    _, folder = reproducer(source, runtime(TODAY), tool="transformers")
    assert "IndexError" in repro(runtime(TODAY), folder).stderr
