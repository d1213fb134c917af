"""A pattern is found by what it computes."""

import pytest
from graphs import FUNCTION, LOCAL, branches, load
from models import NORM_CONSTANTS, attention, norm, text
from spellings import AFFINE, CENTRED, EACH_UNUSUAL, GELU, MEAN, POWER, ROOT, USUAL, gelu_of, model

from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.config.session_options import DEFAULTS, UNOPTIMIZED
from ortcheck.rules.fusions import patterns

LOOK_ALIKES = {
    "unit length": "length = ReduceL2<axes=[-1]>(a) b = Div(a, length)",
    "a fourth power": f"{CENTRED} high = Pow(d, eight) var = {MEAN}(high) {ROOT} unit = Div(d, root) {AFFINE}",
    "a product with the root": f"{POWER} {ROOT} unit = Mul(a, root) b = Mul(unit, gain)",
    "the statistic of another tensor": f"{POWER} {ROOT} unit = Div(x, root) b = Mul(unit, gain)",
    "instance normalization": f"""{CENTRED} square = Pow(d, two) var = {MEAN}(square) {ROOT} unit = Div(d, root)
        scaled = Mul(unit, gain_c) b = Add(scaled, shift_c)""",
    "QuickGelu": "z = Mul(a, quick) gate = Sigmoid(z) b = Mul(a, gate)",
    "twice a GELU": GELU.replace("half", "one"),
    "a gate for another tensor": GELU.replace("Mul(a,", "Mul(x,"),
    "a Conv with its bias": "c = Conv(a, w) b = Add(c, shift_c)",
    "a scale along the length": "c = Conv(a, w) scaled = Mul(c, gain) b = Add(scaled, shift)",
    "a softmax between two layers": "scores = MatMul(a, dense) p = Softmax(scores) b = MatMul(p, dense)",
}


def counts(ort, source):
    return {pattern.name: len(sites) for pattern, sites in Inventory.of(load(ort, source)).sites.items()}


@pytest.mark.parametrize("pattern", patterns(), ids=lambda pattern: pattern.name)
def test_the_example_of_each_pattern_has_one_site_that_fuses(ort, pattern):
    example = load(ort, pattern.example)
    inventory = Inventory.of(example, [pattern])
    assert len(inventory.sites[pattern]) == 1
    assert inventory.count_fused(ort.run(example, (), DEFAULTS, save=True).graph) == {pattern.name: 1}


@pytest.mark.parametrize("name", USUAL)
def test_nothing_counts_as_fused_with_optimization_off(ort, name):
    usual = load(ort, model(USUAL[name]))
    assert Inventory.of(usual).count_fused(ort.run(usual, (), UNOPTIMIZED, save=True).graph)[name] == 0


@pytest.mark.parametrize(("name", "body"), EACH_UNUSUAL.values(), ids=EACH_UNUSUAL)
def test_any_spelling_is_one_site(ort, name, body):
    also = {"Gelu": 1} if name == "BiasGelu" else {}
    assert counts(ort, model(body)) == {name: 1, **also}


@pytest.mark.parametrize("body", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_what_only_looks_like_a_pattern_is_none(ort, body):
    assert counts(ort, model(body)) == {}


def test_a_bias_along_another_axis_makes_no_bias_gelu(ort):
    assert counts(ort, model(f"biased = Add(a, shift_c) {gelu_of('biased')}")) == {"Gelu": 1}


def test_attention_and_operators_that_the_file_has_already(ort):
    assert counts(ort, attention()) == {"Attention": 1, "LayerNorm": 2}


def test_each_call_of_a_function_and_each_branch_counts(ort):
    source = f"""g (bool c, float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}> {{
        first = local.Norm(x, two, eps, gain, shift)
        h = local.Norm(first, two, eps, gain, shift)
        {branches(norm("h", "a"), norm("h", "b"))} }}
        {FUNCTION} Norm (x, two, eps, gain, shift) => (y) {{ {norm("x", "y")} }}"""
    assert counts(ort, text(source, domains=LOCAL)) == {"LayerNorm": 4}
