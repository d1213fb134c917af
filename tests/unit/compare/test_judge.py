"""No false alarm on what only rounds differently, no miss of a faint fault, and no pass without an account."""

from dataclasses import replace

import numpy as np
import pytest
from models import NORM_CONSTANTS, norm, text
from toys import TWO_FAULTS, against, loaded, sample, two_files

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare, compare_all, why_untested
from ortcheck.compare.metrics.difference import Difference
from ortcheck.compare.metrics.tolerance import AllClose
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions import batches
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample
from ortcheck.variants import session
from ortcheck.variants.variant import Recorded

RANDOM = np.random.default_rng(0)


def wrong_tensors(comparison):
    return [mismatch.tensor for mismatch in compare(comparison).mismatches]


def test_each_level_of_a_healthy_model_is_the_same(ort):
    model = loaded(ort, text(f"g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}> {{ {norm('x', 'y')} }}"))
    levels = session.levels(ort, model)
    comparison = against(levels[-1], Sample("", {"x": RANDOM.standard_normal((5, 8), "f4")}))
    judgements = compare_all(comparison.against_each(levels))
    assert [judgement.agreement for judgement in judgements] == ["same"] * len(levels)
    assert [measurement.tensor for measurement in judgements[-1].measurements] == ["y"]


@pytest.mark.parametrize(
    ("old", "new", "kind", "node"),
    [
        ("Sin(b)", "Cos(b)", "values", "c"),
        ("Sin(b)", "Flatten<axis=0>(b)", "shape", "y"),
        ("Sin(b)", "Unknown(b)", "load-error", ""),
    ],
)
def test_a_mismatch_says_how_and_where(ort, old, new, kind, node):
    judgement = compare(two_files(ort, TWO_FAULTS, TWO_FAULTS.replace(old, new), sample()))
    (mismatch,) = judgement.mismatches
    assert (judgement.agreement, mismatch.kind) == ("different", kind)
    assert node in (mismatch.tensor, mismatch.output)


@pytest.mark.parametrize(("atol", "agreement"), [(10, "same"), (1e-3, "different")])
def test_with_a_tolerance_outputs_decide(ort, atol, agreement):
    comparison = two_files(ort, TWO_FAULTS, TWO_FAULTS.replace("Sin(b)", "Cos(b)"), sample())
    assert compare(replace(comparison, tolerance=AllClose(atol, 0))).agreement == agreement


def test_a_rewrite_that_only_met_nan_is_untested(ort):
    source = text("g (float[N,4] x) => (bool[N,4] y) { a = Abs(x) b = Neg(a) c = Log(b) d = Sin(c) y = IsNaN(d) }")
    judgement = compare(two_files(ort, source, source.replace("Sin", "Cos"), sample()))
    assert (judgement.mismatches, "only NaN at d" in why_untested(judgement)) == ([], True)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("eps = {1e-5}", "eps = {1e-3}"),
        ("h = Tanh(n)", "t = Tanh(n) h = Mul(t, near)"),
        ("h = Tanh(n)", "t = Tanh(n) h = Add(t, speck)"),
        ("h = Tanh(n)", "t = Tanh(n) h = Div(t, hole)"),
    ],
    ids=["epsilon", "scale", "one element", "infinity"],
)
def test_a_faint_fault_is_found_behind_outputs_that_hide_it(ort, right, wrong):
    source = text(f"""g (float[500,8] x) => (float[500,8] y) <{NORM_CONSTANTS},
        float near = {{1.001}}, float big = {{1e6}},
        float[8] speck = {{0,0,0,1e-3,0,0,0,0}}, float[8] hole = {{1,1,1,0,1,1,1,1}}>
        {{ {norm("x", "n")} h = Tanh(n) s = Sin(h) y = Add(s, big) }}""")
    large = Sample("", {"x": np.random.default_rng(0).standard_normal((500, 8), "f4")})
    assert wrong_tensors(two_files(ort, source, source, large)) == []
    assert wrong_tensors(two_files(ort, source, source.replace(right, wrong), large)) in (["h"], ["n_eps"])


@pytest.mark.parametrize("shape", ["", "size = Shape(x) all = Where(yes, size, size) x0 = Reshape(x, all)"])
def test_regions_are_judged_in_batches_where_their_tensors_are_too_large_together(ort, monkeypatch, shape):
    """With `shape`, inference cannot tell the sizes, and a run has to."""
    layers = "".join(f"n{k} = Neg(x{k}) x{k + 1} = Tanh(n{k}) " for k in range(6))
    source = text(f"g (float[N,8] x) => (float[N,8] x6) <bool yes = {{1}}> {{ {shape or 'x0 = Neg(x)'} {layers} }}")
    changed = source.replace("= Neg(x4)", "= Abs(x4)").replace("= Tanh(n", "= Tanh(m")
    for k in range(6):
        changed = changed.replace(f"n{k} =", f"m{k} =").replace(
            f"x{k + 1} = Tanh(m{k})", f"t{k} = Tanh(m{k}) x{k + 1} = Identity(t{k})"
        )
    large = Sample("", {"x": np.random.default_rng(0).standard_normal((50, 8), "f4")})
    fetched, probe = [], ort.probe

    def counting(*arguments):
        found = probe(*arguments)
        fetched.append(sum(value.size for name, value in found[large].items() if name != "x"))
        return found

    monkeypatch.setattr(ort, "probe", counting)
    monkeypatch.setattr(batches, "MAX_ELEMENTS", 1000)
    assert wrong_tensors(two_files(ort, source, changed, large)) == ["x5"]
    assert max(fetched) <= 1000 + 2 * 400 < sum(fetched)


def test_a_fault_in_labels_beside_a_quantizer_is_found(ort):
    start = "g (float[64,32] x) => (bool[64,32] y) <float s = {0.01}, uint8 z = {128}, float bar = {0.1}>"
    body = "{ t = Tanh(x) q = QuantizeLinear(t, s, z) d = DequantizeLinear(q, s, z) y = Greater(d, bar) }"
    negated = "{ t = Tanh(x) n = Neg(t) r = QuantizeLinear(n, s, z) e = DequantizeLinear(r, s, z) y = Greater(e, bar) }"
    large = Sample("", {"x": RANDOM.standard_normal((64, 32), "f4")})
    assert wrong_tensors(two_files(ort, text(start + body), text(start + negated), large)) == ["y"]


def judged_without_regions(ort, source, values, change):
    """As a run is judged that saves no graph."""
    reference = session.unoptimized(ort, loaded(ort, text(source)))
    given = Sample("", values, Origin.GIVEN)
    changed = change(reference.run([given]).outputs(given)["y"].copy())
    judgement = compare(Comparison(reference, Recorded(ort, reference.model, outputs={given: {"y": changed}}), [given]))
    assert (judgement.agreement == "inconclusive") == bool(judgement.inconclusive)
    return [mismatch.kind for mismatch in judgement.mismatches], list(judgement.inconclusive.values())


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


def test_a_harmless_mismatch_excuses_none_that_moves_an_output():
    harmless = Mismatch("values", None, nodes=frozenset([1]))
    assert Mismatch("values", None, nodes=frozenset([1, 2]), effect=Difference(peak=1e-6)).is_excused_by([harmless])
    assert not Mismatch("values", None, effect=Difference(peak=0.5)).is_excused_by([harmless])


def test_every_sample_is_judged_unless_the_caller_asks_to_stop_early(ort):
    samples = [sample(seed) for seed in range(3)]
    comparison = two_files(ort, TWO_FAULTS, TWO_FAULTS.replace("Exp(", "Abs("), *samples)
    assert [mismatch.sample for mismatch in compare(comparison).mismatches] == samples
    early = compare(comparison, stop_early=True)
    assert (len(early.mismatches), early.skipped, early.agreed) == (1, samples[1:], [])
