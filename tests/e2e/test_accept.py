"""`--accept`: the findings of an earlier report pass, and no others."""

import shutil

import numpy as np
import pytest
from models import NORM_CONSTANTS, TODAY, norm, text, write
from refusal import refused

import ortcheck

X = np.random.default_rng(0).standard_normal((2, 3, 8), "f4")


def norms(second="two", end="y = Tanh(b)"):
    """The first norm is always fused wrongly."""
    return text(f"""g (float[2,3,8] x) => (float[] y) <{NORM_CONSTANTS}, float[1,1,1,1] one = {{1}}>
        {{ {norm("x", "a", "four")} t = Tanh(a) {norm("t", "b", second)} {end} }}""")


@pytest.fixture
def check(runtime):
    def run(source, **options):
        options = {"inputs": {"x": X}, "python": runtime(TODAY), "tool": "none", "no_fix": True, **options}
        return ortcheck.check(write(source), out="out", **options).results[0]

    assert run(norms()).verdict == "fault"
    shutil.copy("out/report.json", "known.json")
    return run


def test_a_known_finding_passes_and_is_listed(check):
    result = check(norms(), accept="known.json", strict=True)
    assert (result.verdict, [finding.is_accepted for finding in result.findings]) == ("pass", [True])

    shutil.copy("out/report.json", "known.json")
    assert check(norms(), accept="known.json").verdict == "pass"


def test_a_known_finding_at_more_nodes_fails(check):
    assert check(norms(second="ten"), accept="known.json").verdict == "fault"


def test_a_new_finding_fails_beside_a_known_one(check):
    result = check(norms(end="r = Div(one, t) y = Mul(r, b)"), accept="known.json")
    assert result.verdict == "fault"
    assert {finding.kind: finding.is_accepted for finding in result.findings} == {"shape": False, "values": True}


def test_the_report_that_the_run_would_replace_is_refused(check):
    assert "would replace" in refused("model.onnx", "--accept", "out/../out/report.json")


def test_a_file_that_is_no_report_is_refused():
    assert "not an ortcheck report" in refused(write(norms()), "--accept", "model.onnx")


def test_another_wrong_output_fails_though_it_is_not_the_worst():
    model = write(text("g (float[2,3,8] x) => (float[2,3,8] a, float[2,3,8] b) { a = Neg(x) b = Abs(x) }"))
    options = {"inputs": {"x": X}, "tool": "none", "no_fix": True}
    ortcheck.check(model, expected={"a": 9 * X, "b": abs(X)}, out="known", **options)
    for offset, status in ((0, 0), (0.1, 1)):
        expected = {"a": 9 * X, "b": abs(X) + offset}
        assert ortcheck.check(model, expected=expected, accept="known/report.json", **options).exit_status == status
