"""A difference is accepted only by an account of that difference. Otherwise it is a fault, or unchecked."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import NORM_CONSTANTS, ONE_BAD_NORM, TODAY, integers, norm, numbers, text, write

import ortcheck
from ortcheck.api import check_paths
from ortcheck.compare.difference import close, difference_of
from ortcheck.compare.judge import Judge
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load
from ortcheck.isolate import fault
from ortcheck.isolate.hunt import Bench
from ortcheck.repair.prove import Prover
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants.interface import Choice
from ortcheck.variants.levels import Level

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((64, 32), "f4")
IGNORES_FIRST_FEATURE = "{" + ", ".join(["0"] * 8) + ", " + integers(248, -100, 100)[1:]
LOSSY_CONSTANTS = f"""int8[32,8] w = {IGNORES_FIRST_FEATURE}, float[8] ws = {numbers(8, 0, 0.01)},
    int8[8] wz = {{0,0,0,0,0,0,0,0}}, float zero = {{0}}"""
LOSSY = "wf = DequantizeLinear<axis=1>(w, ws, wz) m = MatMul(x, wf)"


def check(source, python, inputs=None, **options):
    if inputs:
        np.savez("in.npz", **inputs)
        options["inputs"] = "in.npz"
    options = {"tool": "none", "no_fix": True, **options}
    return ortcheck.check(write(source), python=python, **options).results[0]


@pytest.mark.parametrize("huge", [[1e6], [-1e9] * 500, [1e2, 1e3, 1e4, 1e5, 1e6], [3e38]])
def test_huge_values_do_not_inflate_the_scale_of_the_others(huge):
    want = np.array([*np.linspace(-2, 2, 20), *huge], "f4")
    got = want.copy()
    got[3] += 0.5
    assert 0.249 < difference_of(want, got).peak <= 0.5


@pytest.mark.parametrize("size", [10, 100, 10_000])
def test_large_values_that_cross_zero_share_one_scale(size):
    """Their rounding errors are as large near zero as at the peak."""
    for _ in range(200):
        want = 3000 * RANDOM.standard_normal(size)
        assert difference_of(want, want + 0.01).peak == pytest.approx(0.01 / np.abs(want).max())


@pytest.mark.parametrize(
    ("dtype", "atol", "rtol", "is_close"),
    [
        ("int64", 0, 0.1, False),
        ("int64", 1, 0, False),
        ("uint16", 0, 0.1, False),
        ("uint8", 1, 0, True),
        ("float32", 0, 0.1, True),
    ],
)
def test_a_tolerance_covers_amounts_and_never_ids(dtype, atol, rtol, is_close):
    assert close(np.array([200], dtype), np.array([201], dtype), atol, rtol) == is_close


@pytest.mark.parametrize(
    ("want", "got", "loss"),
    [
        ([True] * 4, [True, True, True, False], 0.25),
        ([50000] * 4, [50000, 50000, 50001, 50001], 0.5),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), 0.5),
        ([1.0] * 1000, [1.0] * 999 + [np.nan], np.inf),
        (np.uint8([100, 100]), np.uint8([101, 99]), 0.01),
    ],
)
def test_the_loss_of_labels_is_the_share_that_changes(want, got, loss):
    assert difference_of(np.array(want), np.array(got)).loss == pytest.approx(loss)


def test_the_reproducer_of_a_fault_beside_a_huge_column_fails(runtime):
    source = text(f"""g (float[4,8] x) => (float[4,8] y) <{NORM_CONSTANTS}, float[8] far = {{0,0,0,0,0,0,0,1e7}}>
        {{ {norm("x", "y", "four").replace("shift", "far")} }}""")
    (finding,) = check(source, runtime(TODAY), out="out").findings
    assert "huge values aside" in finding.message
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
    assert check(source, runtime("1.27.0"), inputs).verdict == "fault"
    assert check(source, runtime(TODAY), inputs).verdict == "pass"


def judged_without_regions(ort, source, values, change):
    """As a provider's run is judged, which saves no graph."""
    model, sample = load(write(text(source)), ort.folder), Sample("", values, "given")
    judge = Judge(ort, model, [sample])
    outcome = Outcome(runs={sample: {"y": change(judge.baseline.outputs(sample)["y"].copy())}})
    return [mismatch.kind for mismatch in judge.mismatches(outcome)], list(judge.doubts(outcome).values())


def test_a_few_ties_in_an_integer_output_excuse_no_more_than_a_few(ort):
    source = "g (float[N] x) => (uint8[N] y) <float white = {255}> { m = Mul(x, white) y = Cast<to=2>(m) }"
    values = {"x": RANDOM.random(300_000, "f4")}

    def one_tie(pixels):
        pixels[0] ^= 1
        return pixels

    assert judged_without_regions(ort, source, values, one_tie) == ([], [])
    assert judged_without_regions(ort, source, values, np.zeros_like) == (["values"], [])
    assert judged_without_regions(ort, source, values, lambda pixels: pixels[1:]) == (["shape"], [])


def test_an_output_that_is_all_noise_cannot_be_judged(ort):
    source = "g (float[N] x) => (float[N] y) <float far = {1e8}> { m = Mul(x, far) y = Sin(m) }"
    mismatches, (doubt,) = judged_without_regions(ort, source, {"x": RANDOM.random(100, "f4")}, np.zeros_like)
    assert (mismatches, "a fault would not show" in doubt) == ([], True)


def test_rounding_that_the_model_magnifies_is_no_fault(runtime):
    source = text(f"""g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}, float far = {{1e7}}>
        {{ {norm("x", "h")} t = Tanh(h) m = Mul(t, far) y = Sin(m) }}""")
    result = check(source, runtime(TODAY))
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
    assert check(source, runtime(TODAY), {"x": X}).verdict == "pass"
    spoilt = X.copy()
    spoilt[: 1 if element == "float" else None, 0] = 1e4  # the rest of such a row is rounded to zero
    assert check(source, runtime(TODAY), {"x": spoilt}).verdict == "fault"


def test_a_fault_in_labels_beside_a_quantizer_is_found(ort):
    source = text("""g (float[64,32] x) => (bool[64,32] y) <float s = {0.01}, uint8 z = {128}, float bar = {0.1}>
        { t = Tanh(x) q = QuantizeLinear(t, s, z) d = DequantizeLinear(q, s, z) y = Greater(d, bar) }""")
    planted = source.replace("q = QuantizeLinear(t", "n = Neg(t) q2 = QuantizeLinear(n").replace("(q, ", "(q2, ")
    planted = planted.replace(" d = ", " d2 = ").replace("(d, ", "(d2, ")
    model, sample = load(write(source), ort.folder), Sample("", {"x": X})
    outcome = ort.run(load(write(planted, "planted.onnx"), ort.folder), [sample], save=True)
    assert [mismatch.tensor for mismatch in Judge(ort, model, [sample]).mismatches(outcome)] == ["y"]


@pytest.mark.parametrize(
    ("start", "word"), [("u = Log(early)", "NaN"), ("u = Relu(early)", "one value")], ids=["NaN", "zeros"]
)
@pytest.mark.parametrize("options", [{}, {"atol": 1e-4}], ids=["measured", "tolerance"])
def test_samples_that_exercise_nothing_are_no_evidence(runtime, start, word, options):
    source = text(f"""g (float[N,8] x) => (int64[N,1] y) <{NORM_CONSTANTS}, float epoch = {{1e6}}>
        {{ early = Sub(x, epoch) {start} {norm("u", "h")} y = ArgMax<axis=1>(h) }}""")
    result = check(source, runtime(TODAY), **options)
    assert (result.verdict, word in result.reason) == ("unchecked", True)
    assert check(source, runtime(TODAY), {"x": 1e6 + 100 * np.abs(X[:, :8])}, **options).verdict == "pass"


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc can fill new memory")
def test_a_reference_that_reads_stray_memory_blames_no_optimizer(runtime):
    """This release writes nothing for an edge Pad that has cropped its whole axis."""
    source = text(f"""g (float[4,8] x) => (float[4,8] y)
        <float half = {{0.5}}, float[8,2] w = {numbers(16)}, int64[4] pads = {{0,-2,0,8}}> {{
        t = Tanh(x) h = Mul(t, half) m = MatMul(h, w) s = Sigmoid(m)
        [unwritten] p = Pad<mode="edge">(s, pads) y = Tanh(p) }}""")
    result = check(source, runtime("1.23.2"), {"x": X[:4, :8]}, no_fix=False)
    assert (result.verdict, result.findings, result.fixes) == ("unchecked", [], [])
    assert "from unwritten on" in result.reason


def test_a_session_option_that_only_the_first_session_obeys_is_obeyed(runtime, tmp_path):
    source = text("""g (float[4] x) => (float[4] y) <float[4] faint = {1e-20, 1e-20, 1e-20, 1e-20}>
        { s = Sigmoid(x) a = Mul(s, faint) b = Mul(a, faint) total = ReduceSum(b) y = Div(b, total) }""")
    for value, culprits in (("0", []), ("1", ["session.set_denormal_as_zero=1"])):
        (tmp_path / "session.json").write_text(json.dumps({"config": {"session.set_denormal_as_zero": value}}))
        result = check(source, runtime(TODAY), {"x": X[0, :4]}, session="session.json")
        assert [name for finding in result.findings for name in finding.culprits] == culprits


@pytest.mark.parametrize("step", ["locate", "blame_on", "reduce", "disguise"])
def test_a_fault_that_was_seen_outlasts_trouble_in_the_search(runtime, monkeypatch, step):
    def run_out_of_memory(*_):
        raise UncheckedError("a trial ran out of memory; try --jobs 1 or smaller inputs.")

    monkeypatch.setattr(fault, step, run_out_of_memory)
    result = check(ONE_BAD_NORM, runtime(TODAY))
    assert result.verdict == "fault"
    assert bool(result.findings[0].culprits) == (step in ("reduce", "disguise"))


def test_a_hang_is_tried_again_under_a_longer_limit(ort):
    source = text("""g (float[1] x, int64 trips) => (float[1] y) { y = Loop(trips, "", x) <body =
        b (int64 i, bool go, float[1] a) => (bool on, float[1] c) { on = Identity(go) c = Sin(a) }> }""")
    model, sample = load(write(source), ort.folder), Sample("", {"x": X[0, :1], "trips": np.array(200_000)})
    assert ort.run(model, [sample], timeout=0.02).result(sample).kind == "hang"
    assert ort.run(model, [sample]).outputs(sample) is not None


def test_a_fix_is_also_run_with_the_trade_offs_that_it_ships_with(ort):
    path = write(text(f"g (float[N,32] x) => (float[N,8] m) <{LOSSY_CONSTANTS}> {{ {LOSSY} }}"))
    model = load(path, ort.folder)
    precise = Choice().plus(settings=Level(ort, "all").settings(model))
    outlier = np.where(np.arange(32) == 0, 1e4, X).astype("f4")
    for x, holds in ((X, True), (outlier, False)):
        assert Prover(Bench(ort), model, [Sample("", {"x": x}, "given")]).file(path, precise).holds == holds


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
    result = check(text("g (bfloat16[3] x) => (float[3] y) { y = Cast<to=1>(x) }"), runtime("1.17.3"))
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
    assert check_paths([path], {"inputs": "x.npy", "expected": "y.npy"}, exact_shapes=True).exit_status == 1
