"""Samples from the graph alone."""

import pytest
from models import text, write

import ortcheck
from ortcheck.config.settings import interpret


@pytest.mark.parametrize(
    "body",
    [
        "p = MaxPool<kernel_shape=[32,32], strides=[32,32]>(x) r = Resize(p, , up) y = Add(r, x)",
        'y = Pad<mode="reflect">(x, margins)',
    ],
    ids=["multiples of 32", "a minimum"],
)
def test_a_real_limit_on_sizes_is_found_and_is_no_error(body):
    source = text(f"""g (float[B,1,H,W] x) => (float[B,1,H,W] y)
        <float[4] up = {{1,1,32,32}}, int64[8] margins = {{0,0,40,40,0,0,40,40}}> {{ {body} }}""")
    (result,) = ortcheck.check(write(source), tool="none").results
    assert result.verdict == "pass"
    assert sum(sample.origin == "ordinary" for sample in result.coverage.samples) >= 6
    (warning,) = result.findings
    assert (warning.stage, warning.severity) == ("model", "warning")
    assert "H runs at" in warning.message


def test_with_no_sample_that_runs_the_model_is_unchecked_until_it_is_told():
    path = write(text("""g (float[N] "input:0") => (float[N] y) <int64[1] far = {77776}, int64[1] one = {1}>
        { last = Gather("input:0", far) y = Add("input:0", last) }"""))  # fmt: skip
    report = ortcheck.check(path, tool="none")
    assert (report.exit_status, "--shape" in report.results[0].reason) == (3, True)
    assert ortcheck.check(path, shape={"input:0": [77777]}, tool="none").exit_status == 0
    assert ortcheck.check(path, dim={"N": [77777, 80000]}, tool="none").exit_status == 0


@pytest.mark.parametrize("dims", ["1x3x224x224", "1,3,224,224", "[1,3,224,224]", "(1, 3, 224, 224)"])
@pytest.mark.parametrize("name", ["x", "input:0"])
def test_every_spelling_of_a_shape(name, dims):
    assert interpret({"shape": [f"{name}:{dims}"]}) == {"shape": {name: (1, 3, 224, 224)}}
