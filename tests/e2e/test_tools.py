"""The offline optimizers."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, NORM_CONSTANTS, SAMPLES, TODAY, attention, norm, numbers, text, write

import ortcheck
from ortcheck.variants.tool import Tool, named

CHANNELS_FIRST = norm("x", "n").replace("[-1]", "[1], keepdims=1").replace("gain", "tall").replace("shift", "tall")
TWO_NORMS = text(f"""g (float[1,8,4,4] x) => (float[1,4,4,8] y) <{NORM_CONSTANTS}, float[8,1,1] tall = {numbers(8, 3)}>
    {{ {CHANNELS_FIRST} t = Transpose<perm=[0,2,3,1]>(n) {norm("t", "y")} }}""")
RESIDUAL = text(f"""g (float[2,4,8] x, float[2,4,8] z) => (float[2,4,8] y) <{NORM_CONSTANTS}>
    {{ a = Add(x, z) y = LayerNormalization<epsilon=1e-5>(a, gain) }}""")


def check(source, python, tool="transformers", **options):
    path = source if isinstance(source, Path) else write(source)
    return ortcheck.check(path, python=python, tool=tool, out="out", samples=3, **options).results[0]


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def fix_of(result, tool):
    return next(fix for fix in result.fixes if fix.tool == tool)


def errors(result):
    return [(finding.stage, finding.culprits) for finding in result.findings if finding.severity == "error"]


def test_a_step_without_a_flag_is_left_out_and_the_recipe_makes_the_same_model(runtime):
    result = check(TWO_NORMS, runtime(TODAY))
    assert errors(result) == [("transformers", ["fuse_simplified_layer_norm"])]
    states = {fusion.name: (fusion.sites, fusion.state) for fusion in result.tools[0].fusions}
    assert [states[name] for name in ("LayerNorm", "SimplifiedLayerNorm", "Attention")] == [
        (1, "right"),
        (1, "wrong"),
        (0, "not fired"),
    ]
    fix = fix_of(result, "transformers")
    subprocess.run([runtime(TODAY), "-c", fix.recipe], check=True)
    assert operators("optimized.onnx") == operators(Path("out", fix.model))
    assert operators("optimized.onnx").count("LayerNormalization") == 1
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 8, 4, 4), "f4")}
    reference = outside.run(runtime(TODAY), "model.onnx", feeds, level="disable")
    assert outside.agree(reference, outside.run(runtime(TODAY), Path("out", fix.model), feeds))


def test_a_setting_that_keeps_the_fusion_is_preferred(runtime):
    result = check(attention(), runtime(TODAY))
    assert errors(result) == [("transformers", ["fuse_attention"])]
    assert "left-padded" in next(finding.sample for finding in result.findings if finding.severity == "error")
    assert result.tools[0].arguments == {"model_type": "bert", "num_heads": 2, "hidden_size": 8}
    fix = fix_of(result, "transformers")
    assert "use_raw_attention_mask(True)" in fix.recipe
    assert "Attention" in operators(Path("out", fix.model))


def test_by_default_a_fault_of_the_tool_is_a_warning(runtime):
    result = check(TWO_NORMS, runtime(TODAY), tool=None)
    assert (result.verdict, [(f.stage, f.severity) for f in result.findings]) == ("pass", [("transformers", "warning")])
    assert not result.fixes
    assert not check(HEALTHY, runtime(TODAY), tool=None).tools


def test_by_default_a_tool_that_times_out_is_a_note_and_never_a_strict_pass(runtime, monkeypatch):
    run_script = Tool._run_script
    monkeypatch.setattr(Tool, "_run_script", lambda self, timeout: run_script(self, 1e-6))
    result = check(TWO_NORMS, runtime(TODAY), tool=None)
    assert (result.verdict, result.findings, "raise --timeout" in result.notes[0]) == ("pass", [], True)
    assert check(TWO_NORMS, runtime(TODAY), tool=None, strict=True).verdict == "unchecked"


def deep(axes):
    """A table of tokens, and then a written-out norm over each axis."""
    norms = [norm(f"t{k}", f"n{k + 1}").replace("[-1]", f"[{axis}]") for k, axis in enumerate(axes)]
    blocks = "".join(f"t{k} = Neg(n{k}) {one}" for k, one in enumerate(norms))
    model = onnx.parser.parse_model(
        text(f"""g (int64[B,S] ids) => (float[B,S,8] y) <{NORM_CONSTANTS}>
            {{ n0 = Gather(table, ids) {blocks} y = Relu(n{len(axes)}) }}""")
    )
    table = np.random.default_rng(0).standard_normal((20_000, 8), "f4")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model


def test_by_default_a_deep_model_is_tried_on_one_of_each_distinct_site(runtime):
    options = {"tool": None, "inputs": np.array([[7, 19_999, 600], [3, 4, 5]])}
    (tool,) = check(deep([-1] * 24), runtime(TODAY), **options).tools
    (sites,) = (fusion.sites for fusion in tool.fusions if fusion.name == "LayerNorm")
    assert (tool.is_on_whole_model, 0 < sites < 8) == (False, True)

    (warning,) = check(deep([-1] * 15 + [1] + [-1] * 8), runtime(TODAY), **options).findings
    assert (warning.severity, warning.culprits, "n16_pow" in warning.nodes) == ("warning", ["fuse_layer_norm"], True)


def test_an_exception_in_the_tool_is_a_finding(runtime):
    result = check(RESIDUAL, runtime(TODAY))
    assert errors(result) == [("transformers", ["fuse_skip_layer_norm"])]
    assert "IndexError" in result.findings[0].message
    assert fix_of(result, "transformers").model


def test_the_tools_fix_also_repairs_a_fault_of_a_level(runtime):
    source = RESIDUAL.replace("z) =>", "z, float[8,4] m, float[8] v) =>").replace("8] y)", "8] y, float[4] p)")
    result = check(source.replace("{ a =", "{ t = Transpose(m) p = MatMul(t, v) a ="), runtime(TODAY))
    assert errors(result) == [("session", ["MatmulTransposeFusion"]), ("transformers", ["fuse_skip_layer_norm"])]
    shapes = {"x": (2, 4, 8), "z": (2, 4, 8), "m": (8, 4), "v": 8}
    feeds = {name: np.random.default_rng(0).standard_normal(shape, "f4") for name, shape in shapes.items()}
    reference = outside.run(runtime(TODAY), "model.onnx", feeds, level="disable")
    assert outside.agree(
        reference, outside.run(runtime(TODAY), Path("out", fix_of(result, "transformers").model), feeds)
    )


def test_a_runtime_without_the_optimizer_is_a_note_or_unchecked(runtime):
    assert "not checked" in check(SAMPLES / "convnext.onnx", runtime("1.4.0"), tool=None).notes[0]
    assert check(SAMPLES / "convnext.onnx", runtime("1.4.0")).verdict == "unchecked"


def test_a_result_without_a_kernel_is_no_fault(runtime):
    result = check(SAMPLES / "convnext.onnx", runtime(TODAY), model_type="unet")
    assert (result.verdict, errors(result)) == ("unchecked", [])


def test_onnxsim_is_blamed_down_to_the_pass():
    source = text(
        f"""g (float[1,2,5,5] x) => (float[1,2,H,W] y)
        <float[2,2,1,1] w = {numbers(4)}, int64[8] pads = {{0,0,1,2,0,0,1,2}}, int64[4] axes = {{0,1,3,2}}>
        {{ p = Pad(x, pads, "", axes) y = Conv(p, w) }}""",
        18,
    )
    result = check(source, None, "onnxsim")
    subprocess.run([sys.executable, "-m", "onnxsim", "model.onnx", "plain.onnx"], check=True, capture_output=True)
    feeds = {"x": np.ones((1, 2, 5, 5), "f4")}
    reference = outside.run(sys.executable, "model.onnx", feeds, level="disable")
    if outside.agree(reference, outside.run(sys.executable, "plain.onnx", feeds, level="disable")):
        assert "onnxsim" not in dict(errors(result))  # this onnxsim has fixed it
        return
    assert dict(errors(result))["onnxsim"] == ["fuse_pad_into_conv"]
    subprocess.run([sys.executable, "-m", *fix_of(result, "onnxsim").recipe.split()], check=True, capture_output=True)
    assert outside.agree(reference, outside.run(sys.executable, "optimized.onnx", feeds, level="disable"))


@pytest.mark.skipif(not find_spec("onnxruntime_tools"), reason="needs the onnxruntime-tools extra")
def test_the_old_tools_fuse_a_residual_of_rank_4(runtime):
    source = RESIDUAL.replace("2,4,8", "1,2,4,8").replace("gain) }", "gain, shift) }")
    source = source.replace("a = Add(x, z)", "p = Sin(x) q = Cos(z) a = Add(p, q)")
    result = check(source, runtime(TODAY), "onnxruntime-tools")
    assert errors(result) == [("onnxruntime-tools", ["fuse_skip_layer_norm"])]
    assert fix_of(result, "onnxruntime-tools").model


SIMPLIFIERS = {
    "onnxslim": (
        text("""g (float[N,4] x) => (float[N,4] y) <float zero = {0}, float k = {0.25}> {
            [above] a = Clip(x, zero, "") [below] b = Clip(x, "", zero) m = Mul(b, k) y = Add(a, m) }"""),
        "subexpression_elimination",
        "onnxslim.core.pattern.registry",
    ),
    "onnxscript": (
        text("""g (float[N,4] x) => (float[N,4] y) <float tiny = {1e-9}> {
            r = Relu(x) [below] s = Add(tiny, r) y = Log(s) }"""),
        "add_0_rule",
        "onnxscript.optimizer._constant_folding",
    ),
}
"""For each: a model that it breaks, the faulty step, and a private module that ortcheck imports."""


def simplifier(name):
    pytest.importorskip(name, reason=f"needs the extra {name}")
    return SIMPLIFIERS[name]


@pytest.mark.parametrize("name", SIMPLIFIERS)
def test_a_simplifier_is_blamed_by_step_and_its_recipe_is_right(name):
    source, step, _ = simplifier(name)
    result = check(source, None, name)
    assert errors(result) == [(name, [step])] and "below" in result.findings[0].nodes
    fix = fix_of(result, name)
    subprocess.run([sys.executable, "-c", fix.recipe], check=True)
    feeds = {"x": np.random.default_rng(0).standard_normal((3, 4), "f4")}
    reference = outside.run(sys.executable, "model.onnx", feeds, level="disable")
    for path in ("optimized.onnx", Path("out", fix.model)):
        assert outside.agree(reference, outside.run(sys.executable, path, feeds))


@pytest.mark.parametrize("name", SIMPLIFIERS)
def test_a_simplifier_whose_internals_moved_is_still_compared(name, monkeypatch):
    source, _, private = simplifier(name)
    tool = named(name)
    monkeypatch.setattr(tool, "setup", f"import sys, {private}\nsys.modules[{private!r}] = None\n{tool.setup}")
    result = check(source, None, name)
    assert result.verdict == "fault" and "below" in result.findings[0].nodes
    assert any("faulty pass could not be named" in note for note in result.notes)
    assert check(HEALTHY, None, name).verdict == "pass"
