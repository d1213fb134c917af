"""A difference is accepted only if measured rounding explains it. Otherwise it is a fault, or unchecked."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import LOSSY, LOSSY_CONSTANTS, NORM_CONSTANTS, ONE_BAD_NORM, TODAY, check_text, norm, numbers, text, write

import ortcheck
from ortcheck.api import check_paths
from ortcheck.config.settings import ExportSettings
from ortcheck.errors import UncheckedError
from ortcheck.isolate import fault

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((64, 32), "f4")


def test_the_reproducer_of_a_fault_beside_a_huge_column_fails(runtime):
    source = text(f"""g (float[4,8] x) => (float[4,8] y) <{NORM_CONSTANTS}, float[8] far = {{0,0,0,0,0,0,0,1e7}}>
        {{ {norm("x", "y", "four").replace("shift", "far")} }}""")
    (finding,) = check_text(source, runtime(TODAY), out="out").findings
    assert "not counting huge values" in finding.message
    done = subprocess.run([runtime(TODAY), f"out/{finding.reproducer}/repro.py"], capture_output=True)
    assert b"Not equal to tolerance" in done.stderr


@pytest.mark.parametrize("narrow", ["beside", "branch"])
def test_float16_elsewhere_does_not_loosen_a_region(runtime, narrow):
    """This release fuses the norm with its default epsilon, which is off by a few parts in ten thousand."""
    faint = f"small = Mul(x, tenth) {norm('small', 'h')}".replace("Add(h_var, eps)", "Add(tiny, h_var)")
    body = {
        "beside": f"{faint} y = Neg(h) n = Cast<to=10>(tenth) w = Cast<to=1>(n) other = Add(x, w)",
        "branch": f"""other = Neg(x) y = If(yes) <then_branch = a () => (float[4,8] h) {{ {faint} }},
            else_branch = b () => (float[4,8] e) {{ n = Cast<to=10>(x) s = Sin(n) e = Cast<to=1>(s) }}>""",
    }[narrow]
    source = text(f"""g (float[4,8] x, bool yes) => (float[4,8] y, float[4,8] other)
        <{NORM_CONSTANTS}, float tenth = {{0.1}}, float tiny = {{1e-12}}> {{ {body} }}""")
    inputs = {"x": X[:4, :8], "yes": np.array(True)}
    assert check_text(source, runtime("1.27.0"), inputs).verdict == "fault"
    assert check_text(source, runtime(TODAY), inputs).verdict == "pass"


def test_rounding_that_the_model_magnifies_is_no_fault(runtime):
    source = text(f"""g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}, float far = {{1e7}}>
        {{ {norm("x", "h")} t = Tanh(h) m = Mul(t, far) y = Sin(m) }}""")
    result = check_text(source, runtime(TODAY))
    assert (result.verdict, result.findings) == ("pass", [])


@pytest.mark.parametrize(
    ("element", "ending"),
    [
        ("bool", "y = Greater(m, zero)"),
        ("int64", "y = ArgMax<axis=1>(m)"),
        ("float", "y = Div(m, m)"),
    ],
)
def test_a_trade_off_that_flips_many_labels_or_makes_nan_is_a_fault(runtime, element, ending):
    source = text(f"g (float[N,32] x) => ({element}[N,M] y) <{LOSSY_CONSTANTS}> {{ {LOSSY} {ending} }}")
    assert check_text(source, runtime(TODAY), {"x": X}).verdict == "pass"
    spoilt = X.copy()
    spoilt[: 1 if element == "float" else None, 0] = 1e4  # the rest of such a row is rounded to zero
    assert check_text(source, runtime(TODAY), {"x": spoilt}).verdict == "fault"


@pytest.mark.parametrize(
    ("start", "word"), [("u = Log(early)", "NaN"), ("u = Relu(early)", "one repeated value")], ids=["NaN", "zeros"]
)
@pytest.mark.parametrize("options", [{}, {"atol": 1e-4}], ids=["measured", "tolerance"])
def test_samples_that_exercise_nothing_are_no_evidence(runtime, start, word, options):
    source = text(f"""g (float[N,8] x) => (int64[N,1] y) <{NORM_CONSTANTS}, float epoch = {{1e6}}>
        {{ early = Sub(x, epoch) {start} {norm("u", "h")} y = ArgMax<axis=1>(h) }}""")
    result = check_text(source, runtime(TODAY), **options)
    assert (result.verdict, word in result.reason) == ("unchecked", True)
    assert check_text(source, runtime(TODAY), {"x": 1e6 + 100 * np.abs(X[:, :8])}, **options).verdict == "pass"


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc can fill new memory")
@pytest.mark.parametrize("ending", ["y = Tanh(p)", "c = Greater(p, half) y = Cast<to=1>(c)"], ids=["bare", "threshold"])
def test_a_reference_that_reads_stray_memory_blames_no_optimizer(runtime, ending):
    """This release writes nothing for an edge Pad that has cropped its whole axis."""
    source = text(f"""g (float[4,8] x) => (float[4,8] y)
        <float half = {{0.5}}, float[8,2] w = {numbers(16)}, int64[4] pads = {{0,-2,0,8}}> {{
        t = Tanh(x) h = Mul(t, half) m = MatMul(h, w) s = Sigmoid(m)
        [unwritten] p = Pad<mode="edge">(s, pads) {ending} }}""")
    result = check_text(source, runtime("1.23.2"), {"x": X[:4, :8]}, no_fix=False)
    assert (result.verdict, result.findings, result.fixes) == ("unchecked", [], [])
    assert "starting at unwritten" in result.reason


def test_a_session_option_that_only_the_first_session_obeys_is_obeyed(runtime, tmp_path):
    source = text("""g (float[4] x) => (float[4] y) <float[4] faint = {1e-20, 1e-20, 1e-20, 1e-20}>
        { s = Sigmoid(x) a = Mul(s, faint) b = Mul(a, faint) total = ReduceSum(b) y = Div(b, total) }""")
    for value, culprits in (("0", []), ("1", ["session.set_denormal_as_zero=1"])):
        (tmp_path / "session.json").write_text(json.dumps({"config": {"session.set_denormal_as_zero": value}}))
        result = check_text(source, runtime(TODAY), {"x": X[0, :4]}, session="session.json")
        assert [name for finding in result.findings for name in finding.culprits] == culprits


@pytest.mark.parametrize("step", ["locate", "blame", "reduce", "randomize"])
def test_a_fault_that_was_seen_outlasts_trouble_in_the_search(runtime, monkeypatch, step):
    def run_out_of_memory(*_):
        raise UncheckedError("a trial ran out of memory; try --jobs 1 or smaller inputs.")

    monkeypatch.setattr(fault, step, run_out_of_memory)
    result = check_text(ONE_BAD_NORM, runtime(TODAY))
    assert result.verdict == "fault"
    assert bool(result.findings[0].culprits) == (step in ("reduce", "randomize"))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_inputs_of_types_that_numpy_lacks_reach_the_runtime_with_their_values(runtime, name):
    x = np.array([[1, 2, 3], [4, 6, 0], [2, 1, 3]]).astype(getattr(ml_dtypes, name))
    source = text(f"g ({name.replace('_', '')}[3,3] x) => (float[3,3] y) {{ y = Cast<to=1>(x) }}", 21)
    onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), "x.pb")
    np.save("y.npy", x.astype("f4"))
    path, python = write(source), runtime(TODAY)
    assert ortcheck.check(path, inputs="x.pb", expected="y.npy", samples=2, python=python).exit_status == 0
    assert ortcheck.check(path, python=python).exit_status == 0


def test_a_release_that_cannot_be_fed_a_type_is_unchecked(runtime):
    result = check_text(text("g (bfloat16[3] x) => (float[3] y) { y = Cast<to=1>(x) }"), runtime("1.17.3"))
    assert (result.verdict, "bfloat16" in result.reason) == ("unchecked", True)


def test_expected_outputs_are_loosened_only_by_what_they_are_computed_from():
    path = write(
        text("""g (float[4] x) => (float[4] y, float[4] coarse) <float s = {0.1}, uint8 z = {128}>
        { y = Neg(x) q = QuantizeLinear(x, s, z) coarse = DequantizeLinear(q, s, z) }""")
    )
    x = X[0, :4]
    np.savez("in.npz", x=x)
    for factor, verdict in ((1, "pass"), (1.02, "broken")):
        np.savez("out.npz", y=-factor * x, coarse=x)
        assert ortcheck.check(path, inputs="in.npz", expected="out.npz").results[0].verdict == verdict


def test_an_export_that_adds_a_batch_axis_is_not_as_expected():
    path = write(text("g (float[1,3] x) => (float[1,3] y) { y = Neg(x) }"))
    np.save("x.npy", X[:1, :3])
    np.save("y.npy", -X[0, :3])
    assert check_paths([path], {"inputs": "x.npy", "expected": "y.npy"}, export=ExportSettings()).exit_status == 1
