"""Why a real release misses a site, and the rewrite after which it does not."""

import contextlib
import functools

import numpy as np
import pytest
from graphs import FUNCTION, LOCAL, branches, load, run
from models import NORM_CONSTANTS, TODAY, norm, text
from spellings import (
    AFFINE,
    CONV_NORM,
    EACH_UNUSUAL,
    GELU,
    LAYER_NORM,
    POWER,
    ROOT,
    UNUSUAL,
    USUAL,
    VARIANCE,
    gelu_of,
    model,
)

from ortcheck.checks.fusions.experiment import changed
from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.checks.fusions.reasons import explain_misses
from ortcheck.config.session_options import DEFAULTS
from ortcheck.runtime.pool import trial_pool
from ortcheck.runtime.runner import Runtime

X = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)


@pytest.fixture(scope="module")
def release(runtime, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def started(version):
            running = Runtime(trial_pool(runtime(version), 1), tmp_path_factory.mktemp("scratch"))
            return stack.enter_context(contextlib.closing(running))

        yield started


def fused(ort, loaded, options=DEFAULTS):
    return Inventory.of(loaded).count_fused(ort.run(loaded, (), options, save=True).graph)


def misses(ort, source, name, options=DEFAULTS):
    loaded = load(ort, source)
    inventory = Inventory.of(loaded)
    optimized = ort.run(loaded, (), options, save=True).graph
    found = explain_misses(ort, options, inventory, optimized, thorough=inventory.sites)
    return inventory, [miss for miss in found if miss.pattern.name == name]


def repaired(ort, source, name, **inputs):
    """The one miss, whose rewrite must make every site fuse and keep the values."""
    inventory, (miss,) = misses(ort, source, name)
    assert miss.repair, miss.reason
    original = inventory.graph.model
    rewritten = changed(original, miss.repair)
    assert fused(ort, rewritten)[name] == len(inventory.sites[miss.pattern])
    want, got = (run(ort, each, x=X, **inputs)["y"] for each in (original, rewritten))
    np.testing.assert_allclose(got, want, atol=1e-5)
    return miss


@pytest.mark.parametrize("name", USUAL)
def test_the_usual_spelling_fuses(release, name):
    assert fused(release(TODAY), load(release(TODAY), model(USUAL[name])))[name] == 1


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(("name", "body"), EACH_UNUSUAL.values(), ids=EACH_UNUSUAL)
def test_another_spelling_is_missed_at_a_named_node_and_rewritten(release, name, body, opset):
    miss = repaired(release(TODAY), model(body, opset), name)
    assert set(miss.reason.split()) & set(miss.sites[0].labels), miss.reason


@pytest.mark.parametrize(
    ("name", "how", "words"),
    [
        ("LayerNorm", "reciprocal", "inverse is an operation that ONNX Runtime's fusion does not expect there"),
        ("LayerNorm", "channels first", "mean reduces axis 1 of a rank-3 tensor"),
        ("BiasGelu", "a bias of three axes", "The bias of biased has 3 axes"),
    ],
)
def test_the_reason_says_what_departs(release, name, how, words):
    _, (miss,) = misses(release(TODAY), model(UNUSUAL[name][how]), name)
    assert words in miss.reason


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("Gelu", GELU.replace("root_two", "rough_root")),
        ("LayerNorm", f"{VARIANCE} root = Sqrt(var) safe = Add(root, eps) unit = Div(d, safe) {AFFINE}"),
    ],
)
def test_a_formula_that_only_comes_close_is_explained_and_left_alone(release, name, body):
    _, (miss,) = misses(release(TODAY), model(body), name)
    assert "slightly different values" in miss.reason
    assert not miss.repair


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (model(f"{LAYER_NORM} [spy] z = Cos(b_div)", outputs=", float[N,8,8] z"), "b_div is also read by spy"),
        (model(LAYER_NORM, outputs=", float[N,8,1] b_sqrt"), "b_sqrt is also an output of the graph"),
    ],
)
def test_an_inner_tensor_with_a_second_reader_is_not_computed_twice_to_fuse(release, source, words):
    _, (miss,) = misses(release(TODAY), source, "LayerNorm")
    assert words in miss.reason
    assert not miss.repair


def test_a_weight_that_is_also_an_input(release):
    miss = repaired(release(TODAY), model(CONV_NORM, inputs=", float[8,8,1] w"), "ConvBatchNorm")
    assert miss.reason.startswith("The initializer w, which c reads, is also an input")


def test_a_batch_normalization_that_became_a_conv_of_its_own_is_not_fused(release):
    source = model(CONV_NORM, shape="N,8,8,8", outputs=", float[N,8,8,8] c").replace("[8,8,1] w", "[8,8,1,1] w")
    assert fused(release(TODAY), load(release(TODAY), source)) == {"ConvBatchNorm": 0}


def test_an_optimizer_that_gets_there_first(release):
    source = model(f"m = MatMul(a, dense) biased = Add(m, shift) {gelu_of('biased')}", shape="2,8,8")
    assert repaired(release(TODAY), source, "BiasGelu").optimizers == ["MatMulAddFusion"]


@pytest.mark.parametrize(
    ("version", "name", "opset", "body"),
    [
        ("1.20.1", "BiasGelu", 20, "biased = Add(a, shift) b = Gelu(biased)"),
        ("1.23.2", "ConvBatchNorm", 22, CONV_NORM),
    ],
)
def test_an_opset_that_a_release_does_not_match(release, version, name, opset, body):
    miss = repaired(release(version), model(body, opset), name)
    assert f"onnxruntime {version} does not fuse" in miss.reason
    assert f"at opset {opset}, but does at opset {opset - 1}" in miss.reason


def test_options_that_switch_the_fusion_off(release):
    options = DEFAULTS.without(["GeluFusionL1", "GeluFusionL2"])
    _, (miss,) = misses(release(TODAY), model(GELU), "Gelu", options)
    assert miss.reason.startswith("The session options")
    assert not miss.repair


def test_a_site_in_a_larger_fusion_is_fused(release):
    ort = release(TODAY)
    loaded = load(ort, model(f"sum = Add(a, x) {norm('sum', 'b')}"))
    assert "SkipLayerNormalization" in ort.run(loaded, (), DEFAULTS, save=True).graph.operators
    assert fused(ort, loaded) == {"LayerNorm": 1}


def test_sites_with_one_reason_are_one_miss(release):
    def site(x, y):
        return (
            norm(x, y)
            .replace(f"Div({y}_sub, {y}_sqrt)", f"Mul({y}_sub, {y}_inverse)")
            .replace(f"[{y}_div]", f"{y}_inverse = Reciprocal({y}_sqrt) [{y}_div]")
        )

    source = model(f"{site('a', 'p')} q = Cos(p) {norm('q', 'r')} s = Abs(r) {site('s', 'b')}")
    assert [site.result for site in repaired(release(TODAY), source, "LayerNorm").sites] == ["p", "b"]


def test_sites_in_a_function_and_in_a_branch_are_rewritten(release):
    body = f"{POWER} {ROOT} inverse = Reciprocal(root) unit = Mul(a, inverse) scaled = Mul(gain, unit)"
    source = f"""g (bool c, float[N,8,8] x) => (float[N,8,8] y) <{NORM_CONSTANTS}> {{
        h = local.Norm(x, two, eps, gain)
        {branches("a = local.Norm(h, two, eps, gain)", "b = Neg(h)")} }}
        {FUNCTION} Norm (a, two, eps, gain) => (b) {{ {body} b = Neg(scaled) }}"""
    assert len(repaired(release(TODAY), text(source, domains=LOCAL), "RMSNorm", c=np.array(True)).sites) == 2
