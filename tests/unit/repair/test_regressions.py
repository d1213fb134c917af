import numpy as np
import pytest
from models import text
from onnx import parser

from ortcheck.graph.model import Model
from ortcheck.repair.regressions import BeforeAndAfter, changed_interface
from ortcheck.results import Kind, Origin
from ortcheck.runtime.trial import Failure, Outcome, Sample

SOURCE = text("g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
RIGHT = [np.float32([[1, 2]]), np.float32([[3, 4]])]
NAN = [RIGHT[0], np.float32([[3, np.nan]])]
FAILS = [RIGHT[0], Failure(Kind.RUN_ERROR, "no")]
ZEROS = [np.zeros((1, 2), "f4")] * 2
BIAS = [RIGHT[0]] * 2


def runs(tmp_path, baseline, original, fixed, origin=Origin.ORDINARY):
    samples = [Sample(f"sample {i}", {"x": -y}, origin) for i, y in enumerate(RIGHT)]
    outcomes = [
        Outcome(runs={s: y if isinstance(y, Failure) else {"y": y} for s, y in zip(samples, results, strict=True)})
        for results in (baseline, original, fixed)
    ]
    return BeforeAndAfter(Model(parser.parse_model(SOURCE), tmp_path), samples, *outcomes)


def test_a_fix_must_run_what_the_original_ran(tmp_path):
    assert "fails on sample 1" in runs(tmp_path, RIGHT, RIGHT, FAILS).new_failure()
    assert runs(tmp_path, RIGHT, FAILS, FAILS).new_failure() is None


def test_a_fix_brings_no_nan_even_if_the_baseline_has_it_except_on_an_edge_sample(tmp_path):
    usual, edge = (runs(tmp_path, NAN, RIGHT, NAN, origin) for origin in (Origin.GIVEN, Origin.EDGE))
    assert ("NaN" in usual.new_nan(usual.samples), edge.new_nan(edge.samples)) == (True, None)
    worse = runs(tmp_path, RIGHT, RIGHT, NAN, Origin.EDGE)
    assert "NaN" in worse.new_nan(worse.samples)


@pytest.mark.parametrize(
    ("baseline", "is_trusted", "original", "fixed", "is_worse"),
    [
        (ZEROS, False, RIGHT, ZEROS, True),
        (ZEROS, True, RIGHT, ZEROS, False),
        (RIGHT, True, RIGHT, BIAS, True),
        (ZEROS, False, ZEROS, ZEROS, False),
    ],
)
def test_a_fix_brings_no_constant_but_that_of_a_trusted_baseline(
    tmp_path, baseline, is_trusted, original, fixed, is_worse
):
    assert bool(runs(tmp_path, baseline, original, fixed).new_constant(trusts_baseline=is_trusted)) == is_worse


def test_a_fix_has_the_shapes_of_the_original_optimized_or_not(tmp_path):
    flat = [y.ravel() for y in RIGHT]
    assert "has shape [2]" in runs(tmp_path, RIGHT, RIGHT, flat).new_shape()
    assert runs(tmp_path, RIGHT, flat, RIGHT).new_shape() is None


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("y", "z", "different inputs"),
        ("float[N,2] x", "double[N,2] x", "type"),
        ("[N,2] x", "[1,2] x", "dynamic dimension"),
    ],
)
def test_a_fix_keeps_the_interface(tmp_path, old, new, words):
    original, fixed = (Model(parser.parse_model(source), tmp_path) for source in (SOURCE, SOURCE.replace(old, new)))
    assert words in changed_interface(original, fixed, compares_types=True, compares_shapes=False)
    assert changed_interface(original, original, compares_types=True, compares_shapes=True) is None
