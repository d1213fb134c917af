"""Decoders as they are used: a prompt, and then steps that read the model's own cache."""

from pathlib import Path

import decoders
import numpy as np
import outside
import pytest
from models import TODAY, check_text, numbers, text, write
from onnxruntime.quantization import QuantType, quantize_dynamic

import ortcheck
from ortcheck.compare.metrics.difference import difference_of
from ortcheck.compare.regions.measurement import describe
from ortcheck.compare.rounding import propagation
from ortcheck.graph.load import load
from ortcheck.runtime.trial import Sample


def shapes_tried(result, name):
    return [sample.shapes[name] for sample in result.coverage.samples if sample.origin != "edge"]


@pytest.mark.parametrize(
    "model", [decoders.plain(), decoders.merged(), decoders.grouped()], ids=["plain", "merged", "grouped"]
)
def test_a_correct_decoder_passes_on_prompts_and_on_steps(runtime, model):
    result = check_text(model, runtime(TODAY))
    assert (result.verdict, result.findings, result.checks["cache"]) == ("pass", [], "ok")
    tried = zip(shapes_tried(result, "input_ids"), shapes_tried(result, "past_key"), strict=True)
    assert {(True, False), (False, True)} <= {(ids[1] == 1, past[-2] == 0) for ids, past in tried}


@pytest.mark.parametrize(
    ("mistake", "first"),
    [("positions restart", "embed"), ("no causal mask", "softmax"), ("cache in the wrong order", "join")],
)
def test_a_wrong_position_mask_or_cache_is_named_without_a_reference(runtime, mistake, first):
    result = check_text(decoders.plain(**decoders.MISTAKES[mistake]), runtime(TODAY), samples=4)
    assert (result.verdict, result.findings[0].nodes[0]) == ("broken", first)
    assert ("positions" in result.findings[0].nodes) == (mistake == "positions restart")


@pytest.mark.parametrize(
    "renamed",
    [
        {
            "past_key": "k_cache_in",
            "present_key": "k_cache_out",
            "past_value": "v_cache",
            "present_value": "new_v_cache",
        },
        {"past_key": "past_key_values_0_key", "present_key": "present_0_key"},
        {"batch,P,8": "batch,T,8"},
    ],
    ids=["own names", "hub names", "one axis name for tokens and cache"],
)
def test_a_cache_is_paired_however_it_is_named(runtime, renamed):
    def verdict(source):
        for old, new in renamed.items():
            source = source.replace(old, new)
        return check_text(source, runtime(TODAY), samples=4).verdict

    assert (verdict(decoders.plain()), verdict(decoders.plain(**decoders.MISTAKES["positions restart"]))) == (
        "pass",
        "broken",
    )


def test_a_cache_that_does_not_grow_is_broken(runtime):
    result = check_text(decoders.plain(**decoders.MISTAKES["cache is not extended"]), runtime(TODAY), samples=4)
    assert result.verdict == "broken"


def test_a_mistake_in_one_branch_of_a_merged_decoder_is_named(runtime):
    result = check_text(decoders.merged(**decoders.MISTAKES["positions restart"]), runtime(TODAY), samples=4)
    assert (result.verdict, result.findings[0].nodes[0]) == ("broken", "step_embed")


def test_a_decoder_that_is_given_only_prompts_is_also_checked_on_a_step(runtime):
    result = check_text(decoders.plain(), runtime(TODAY), decoders.prompt())
    assert (result.verdict, shapes_tried(result, "past_key")) == ("pass", [[1, 0, 8], [1, 5, 8]])


def test_quantizing_at_run_time_is_only_a_warning(runtime):
    quantize_dynamic(write(decoders.plain(), "float.onnx"), "model.onnx", weight_type=QuantType.QUInt8)
    (result,) = ortcheck.check("model.onnx", python=runtime(TODAY), tool="none", samples=4).results
    assert (result.verdict, [found.stage for found in result.findings]) == ("pass", ["serving"])


def test_a_rejected_combination_of_sizes_quotes_the_kernel(runtime):
    result = check_text(decoders.grouped(), runtime(TODAY), dim={"batch": 2}, samples=4)
    (finding,) = result.findings
    assert "combination of sizes" in finding.message and "batch_size must be 1 when" in finding.message


def test_fusions_are_counted_in_branches_that_share_their_names(runtime):
    gelu = "a = Add(p, bias) d = Div(a, root) e = Erf(d) f = Add(e, one) m = Mul(a, f) g = Mul(m, half)"
    branches = [
        f"{way}_branch={way} () => (float[2,4] z) {{ p = {op}(x) {gelu} z = Neg(g) }}"
        for way, op in (("then", "Sin"), ("else", "Cos"))
    ]
    source = text(f"""g (float[2,4] x, bool c) => (float[2,4] y) <float root = {{1.4142135}}, float one = {{1}},
        float half = {{0.5}}, float[4] bias = {numbers(4)}> {{ y = If<{", ".join(branches)}>(c) }}""")
    patterns = check_text(source, runtime(TODAY), samples=2).coverage.patterns
    assert {pattern.name: (pattern.fused, pattern.sites) for pattern in patterns}["BiasGelu"] == (2, 2)


def test_a_missed_attention_says_how_it_differs(runtime):
    (pattern,) = check_text(decoders.plain(), runtime(TODAY), samples=2).coverage.patterns
    assert "does not scale its scores with a Div" in pattern.missed[0].reason


def test_a_norm_whose_mean_is_a_global_pool_is_counted(runtime):
    source = text(f"""g (float[2,3,8] x) => (float[2,3,8] y) <float eps = {{1e-5}}, float[8] gain = {numbers(8)},
        float[8] bias = {numbers(8, 1)}> {{ m = GlobalAveragePool(x) d = Sub(x, m) p = Mul(d, d)
        v = GlobalAveragePool(p)
        e = Add(v, eps) s = Sqrt(e) n = Div(d, s) g = Mul(n, gain) y = Add(g, bias) }}""")
    (pattern,) = check_text(source, runtime(TODAY), samples=2).coverage.patterns
    assert (pattern.name, pattern.sites) == ("LayerNorm", 1)


def test_a_wrong_attention_kernel_is_repaired(runtime):
    source = text("""g (float[B,Q,8] q, float[B,K,8] k) => (float[B,Q,8] y)
        { [attend] y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(q, k, k) }""", 23)  # fmt: skip
    random = np.random.default_rng(0)
    inputs = {"q": random.standard_normal((2, 1, 8), "f4"), "k": random.standard_normal((2, 5, 8), "f4")}
    result = check_text(source, runtime("1.27.0"), inputs, no_fix=False)
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["attend"])
    (got,) = outside.run(runtime("1.27.0"), Path("model.ortcheck", result.fixes[0].model), inputs)
    np.testing.assert_allclose(got, inputs["k"][:, :1], atol=1e-6)
    assert check_text(source, runtime("1.27.0")).findings[0].nodes == ["attend"]
    assert check_text(source, runtime(TODAY), inputs).findings == []


def test_rounding_can_be_propagated_at_opset_22_which_has_no_random_kernel(ort):
    source = text("g (float[2,600] x) => (float[2,600] y) { h = Tanh(x) y = Neg(h) }", 22)
    model, x = load(write(source), ort.folder), np.ones((2, 600), "f4")
    error = difference_of(x, x * np.float32(1.001))
    disturbed = propagation.with_rounding(model, [describe("h", error, x, x, [x])], boost=1)
    sample = Sample("", {"x": x, propagation.DIRECTION: np.array(1, "f4")})
    assert len(np.unique(ort.run(disturbed, [sample]).outputs(sample)["y"])) > 500
