"""Real faults of real releases, from the verdict to the fix."""

import json
from dataclasses import replace
from pathlib import Path

import models
import numpy as np
import onnx
import outside
import pytest
from models import NORM_CONSTANTS, SAMPLES, TODAY, norm, text, write

import ortcheck
from ortcheck.repair import fewest
from ortcheck.repair.fences import PREFIX
from ortcheck.rules import rules_for

CONSTANTS = f"<{NORM_CONSTANTS}>"
FUNCTION_CONSTANTS = f"""ten = Constant<value_float=10.0>() eps = Constant<value_float=1e-5>()
    gain = Constant<value=float[8] {models.numbers(8)}>() shift = Constant<value=float[8] {models.numbers(8, 1)}>()"""
NESTED = {
    "If": text(f"""g (bool c, float[2,8] x) => (float[2,8] y) {CONSTANTS} {{ y = If(c) <
        then_branch = t () => (float[2,8] r) {{ [before] s = Sin(x) {norm("s", "n", "ten")} [after] r = Tanh(n) }},
        else_branch = e () => (float[2,8] o) {{ o = Cos(x) }}> }}"""),
    "Loop": text(f"""g (int64 trips, float[2,8] x) => (float[2,8] y) {CONSTANTS} {{ y = Loop(trips, "", x) <
        body = b (int64 i, bool go, float[2,8] h) => (bool on, float[2,8] r) {{
            on = Identity(go) [before] s = Sin(h) {norm("s", "n", "ten")} [after] r = Tanh(n) }}> }}"""),
    "Scan": text(f"""g (float[3,2,8] x) => (float[3,2,8] y) {CONSTANTS} {{ y = Scan(x) <num_scan_inputs = 1,
        body = b (float[2,8] h) => (float[2,8] r) {{
            [before] s = Sin(h) {norm("s", "n", "ten")} [after] r = Tanh(n) }}> }}"""),
    "function": text(
        f"""g (float[2,8] x) => (float[2,8] y) {{ h = local.Norm(x) y = local.Norm(h) }}
        <domain: "local", opset_import: ["": 17]>
        Norm (h) => (r) {{ {FUNCTION_CONSTANTS} [before] s = Sin(h) {norm("s", "n", "ten")} [after] r = Tanh(n) }}""",
        domains=', "local": 1',
    ),
}


def check(source, python, **options):
    path = source if isinstance(source, Path) else write(source)
    (result,) = ortcheck.check(path, python=python, out="out", tool="none", **options).results
    return result


def assert_claims_hold(result, python, feeds):
    """The reproducers fail and both fixes work, when run without ortcheck."""
    for finding in (finding for finding in result.findings if finding.severity == "error"):
        small, inputs = (Path("out", finding.reproducer, name) for name in ("model.onnx", "inputs.npz"))
        reference = outside.run(python, small, inputs, level="disable")
        assert not outside.agree(reference, outside.run(python, small, inputs, level=finding.level))
    reference = outside.run(python, result.model, feeds, level="disable")
    assert not outside.agree(reference, outside.run(python, result.model, feeds))
    assert outside.agree(reference, outside.run(python, "out/model.fixed.onnx", feeds))
    session = json.loads(Path("out/session.json").read_text())
    assert outside.agree(reference, outside.run(python, result.model, feeds, **session))
    onnx.checker.check_model("out/model.fixed.onnx")


def random(dtype="f4", **shapes):
    return {name: np.random.default_rng(5).standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("source", "release", "kind", "level", "culprits", "feeds"),
    [
        (models.WRONG_VALUES, TODAY, "values", "extended", ["MatmulTransposeFusion"], random(x=(8, 4), v=8)),
        (models.WRONG_SHAPE, TODAY, "shape", "basic", ["DivMulFusion"], random(a=4, b=4)),
        (models.LOAD_ERROR, TODAY, "load-error", "basic", ["FuseReluClip"], random("f8", x=6)),
        (models.CRASH, "1.17.3", "crash", "extended", ["AttentionFusion"], random(x=(2, 4, 8))),
        (
            models.NEEDS_TWO_NAMES,
            TODAY,
            "load-error",
            "basic",
            ["ConstantFolding", "EliminateIdentity"],
            {"single": np.array(False), **random(x=(3, 4))},
        ),
    ],
    ids=["values", "shape", "load-error", "crash", "two names"],
)
def test_a_fault_is_blamed_reproduced_and_fixed(runtime, source, release, kind, level, culprits, feeds):
    result = check(source, runtime(release))
    finding = result.findings[0]
    assert (result.verdict, finding.kind, finding.level, sorted(finding.culprits)) == ("fault", kind, level, culprits)
    assert result.fixes[0].session.level == "all"
    assert_claims_hold(result, runtime(release), feeds)


def test_only_the_faulty_site_is_fenced_and_the_fence_is_needed(runtime):
    result = check(models.ONE_BAD_NORM, runtime(TODAY))
    (finding,), (fix,) = [f for f in result.findings if f.severity == "error"], result.fixes
    assert {name[:2] for name in finding.nodes} == {"b_"}
    assert (len(fix.edits), fix.fusions["model"]["LayerNormalization"]) == (1, 2)
    original, fixed = onnx.load("model.onnx"), onnx.load("out/model.fixed.onnx")
    own = [node for node in fixed.graph.node if not node.name.startswith(PREFIX)]
    assert sum(a != b for a, b in zip(original.graph.node, own, strict=True)) == 1
    assert (fixed.graph.input, fixed.graph.initializer) == (original.graph.input, original.graph.initializer)
    assert_claims_hold(result, runtime(TODAY), random(x=(3, 6, 8)))


def test_each_of_several_sites_and_several_faults_is_found(runtime):
    source = text(f"""g (float[2,8] x, float[8,4] m, float[8] v) => (float[2,8] y, float[4] z) {CONSTANTS} {{
        {norm("x", "a", "ten")} t = Tanh(a) {norm("t", "b")} u = Tanh(b) {norm("u", "y", "ten")}
        [T] mt = Transpose(m) [M] z = MatMul(mt, v) }}""")
    result = check(source, runtime(TODAY))
    found = {f.culprits[0]: {name[0] for name in f.nodes} for f in result.findings if f.severity == "error"}
    assert found == {"LayerNormFusionL1": {"a", "y"}, "MatmulTransposeFusion": {"T", "M"}}
    assert len(result.fixes[0].edits) == 3
    assert_claims_hold(result, runtime(TODAY), random(x=(2, 8), m=(8, 4), v=8))


@pytest.mark.parametrize("container", NESTED)
def test_nodes_are_located_and_fenced_inside(runtime, container):
    result = check(NESTED[container], runtime(TODAY))
    assert "n_pow" in result.findings[0].nodes
    assert not {"before", "after"} & set(result.findings[0].nodes)
    extra = {"If": {"c": np.array(True)}, "Loop": {"trips": np.array(3)}}.get(container, {})
    assert_claims_hold(result, runtime(TODAY), random(x=(3, 2, 8) if container == "Scan" else (2, 8)) | extra)


@pytest.mark.parametrize("container", ["Loop", "function"])
def test_a_rule_applies_inside_and_its_nodes_count_as_no_fusion(runtime, container):
    source = NESTED[container].replace("ten = {10}", "ten = {6}").replace("value_float=10.0", "value_float=6.0")
    result = check(source, runtime(TODAY))
    (fix,) = result.fixes
    assert fix.edits == ["replaced the Pow n_pow, whose exponent is 6, by multiplications"]
    assert fix.fusions["model"] == {}
    assert_claims_hold(
        result, runtime(TODAY), random(x=(2, 8)) | ({"trips": np.array(3)} if container == "Loop" else {})
    )


def test_a_rule_does_not_take_a_parameter_for_the_constant_of_its_name(runtime):
    """No sample takes the second call, so no proof would catch it if its square became a fourth power."""
    source = text(
        f"""g (float[N,8] x) => (float[N,8] y) <{NORM_CONSTANTS}, int64 many = {{8000}}> {{
        size = Size(x) few = Less(size, many) y = If(few) <
            then_branch = t () => (float[N,8] a) {{ a = local.Norm(x, four, eps, gain, shift) }},
            else_branch = e () => (float[N,8] b) {{ b = local.Norm(x, two, eps, gain, shift) }}> }}
        <domain: "local", opset_import: ["": 17]>
        Norm (h, four, eps, gain, shift) => (r) {{ {norm("h", "r", "four")} }}""",
        domains=', "local": 1',
    )
    result, many = check(source, runtime(TODAY)), random(x=(2000, 8))
    assert_claims_hold(result, runtime(TODAY), random(x=(3, 8)))
    want = outside.run(runtime(TODAY), result.model, many, level="disable")
    assert outside.agree(want, outside.run(runtime(TODAY), "out/model.fixed.onnx", many))


def test_a_wrong_rule_blames_no_optimizer_and_gives_way_to_a_fence(runtime, monkeypatch):
    (rule,) = (rule for rule in rules_for("session") if rule.name == "layer_norm_exponent")

    def pattern(model, evidence):  # right on the piece that it is tried on, and wrong on the whole model
        return [replace(site, details=6 if model.is_whole else 4) for site in rule.pattern(model, evidence)]

    monkeypatch.setattr(fewest, "rules_for", lambda stage: [replace(rule, pattern=pattern)])
    result = check(models.ONE_BAD_NORM.replace("ten = {10}", "ten = {4}"), runtime(TODAY), samples=2)
    assert [f.culprits for f in result.findings if f.severity == "error"] == [["LayerNormFusionL1"]]
    assert ["inserted a no-op" in edit for edit in result.fixes[0].edits] == [True]


def test_a_fix_is_proved_on_the_same_draws_though_it_moves_a_random_node(runtime):
    body = f"{norm('x', 'z', 'ten')} noise = RandomNormalLike(x) y = Add(z, noise)"
    (fix,) = check(text(f"g (float[N,8] x) => (float[N,8] y) {CONSTANTS} {{ {body} }}"), runtime(TODAY)).fixes
    assert fix.model == "model.fixed.onnx"
    assert [list(n.attribute) for n in onnx.load("out/model.fixed.onnx").graph.node if "Random" in n.op_type] == [[]]


def test_a_load_error_is_cut_out_of_a_long_graph(runtime):
    chain = "".join(f"h{k + 1} = {'Relu' if k == 70 else 'Sin'}(h{k})\n" for k in range(120))
    chain = chain.replace("h72 = Sin(h71)", "h72 = Clip(h71, low, high)")
    source = text(f"g (double[6] h0) => (double[6] h120) <double low = {{-1}}, double high = {{1}}> {{ {chain} }}")
    result = check(source, runtime(TODAY))
    assert result.findings[0].nodes == ["h71", "h72"]
    assert len(onnx.load("out/findings/1/model.onnx").graph.node) == 2
    assert_claims_hold(result, runtime(TODAY), random("f8", h0=6))


def test_the_oldest_runtime_is_blamed_by_its_saved_graph_and_keeps_its_fusions(runtime):
    result = check(SAMPLES / "convnext.onnx", runtime("1.3.0"))
    (finding,), (fix,) = result.findings, result.fixes
    assert (finding.kind, finding.culprits, fix.session.level) == ("run-error", ["BiasGelu"], "basic")
    assert "operands swapped" in finding.explanation
    assert fix.fusions["model"]["BiasGelu"] == 2
    assert_claims_hold(result, runtime("1.3.0"), random(image=(2, 3, 32, 32)))


def test_stale_annotations_are_corrected_without_a_new_node(runtime):
    result = check(SAMPLES / "convnext_dynamic_batch.onnx", runtime(TODAY))
    assert result.findings[0].culprits == ["MatMulAddFusion"]
    assert onnx.load("out/model.fixed.onnx").graph.node == onnx.load(result.model).graph.node
    assert_claims_hold(result, runtime(TODAY), random(image=(5, 3, 32, 32)))


def test_a_fault_on_edge_samples_is_a_warning_unless_strict_or_the_users_own(runtime):
    result = check(models.EDGE_ONLY, runtime(TODAY))
    assert (result.verdict, [(f.severity, f.culprits) for f in result.findings]) == (
        "pass",
        [("warning", ["NoopElimination"])],
    )
    assert check(models.EDGE_ONLY, runtime(TODAY), strict=True).verdict == "fault"
    np.savez("zeros.npz", x=np.zeros(4, "f4"))
    assert_claims_hold(check(models.EDGE_ONLY, runtime(TODAY), inputs="zeros.npz"), runtime(TODAY), "zeros.npz")


def test_a_hang_is_a_finding(runtime):
    """The loop ends when its value has grown, and constant folding takes the declared size for the real one."""
    source = text("""g (float[1] x) => (float[K] y) <bool go = {1}, int64[1] enough = {3}> { y = Loop("", go, x) <
        body = b (int64 i, bool c, float[1] sofar) => (bool on, float[?] more) {
            size = Shape(sofar) short = Less(size, enough) on = Squeeze(short)
            twice = Concat<axis=0>(sofar, x) zero = Constant<value=int64[1] {0}>()
            more = Slice(twice, zero, enough) }> }""")
    np.savez("in.npz", x=np.ones(1, "f4"))
    result = check(source, runtime(TODAY), inputs="in.npz", timeout=1, no_fix=True)
    assert (result.verdict, result.findings[0].kind, result.findings[0].culprits) == (
        "fault",
        "hang",
        ["ConstantFolding"],
    )


def test_a_tolerance_replaces_the_measured_one(runtime):
    assert check(models.WRONG_VALUES, runtime(TODAY), atol=1e5, samples=1, no_fix=True).verdict == "pass"
    assert check(models.WRONG_VALUES, runtime(TODAY), atol=1e-3, samples=1, no_fix=True).verdict == "fault"
    assert not Path("out/model.fixed.onnx").exists()
