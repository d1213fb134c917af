"""Healthy models that look faulty: shared names, attribute references, sparse tensors, and what a release lacks."""

from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from graphs import FUNCTION, LOCAL, RULES, branches, hold, load, pruned, run, weights_of
from models import NORM_CONSTANTS, TODAY, norm, numbers, text, write
from onnx import parser

import ortcheck
from ortcheck.checks.export import advice
from ortcheck.graph import payloads, walk
from ortcheck.isolate.case import Case
from ortcheck.isolate.randomize import randomize
from ortcheck.runtime.trial import Sample

MICROSOFT = ', "com.microsoft": 1'
WRONG_POOLS = "1.23.2"


def check(source, **options):
    return ortcheck.check(write(source), tool="none", out="out", **options).results[0]


# Names in scopes


@pytest.mark.parametrize(("scatter", "gather", "verdict"), [(7, 6, "pass"), (6, 7, "broken")])
def test_indices_are_judged_in_their_own_branch(scatter, gather, verdict):
    choice = branches(
        f"i = Cast<to={scatter}>(slots) [put] a = ScatterND(x, i, new)",
        f"i = Cast<to={gather}>(order) b = Gather(x, i)",
    )
    result = check(
        text(f"""g (float[3] x, bool c) => (float[3] y)
        <int8[1,1] slots = {{1}}, float[1] new = {{5}}, int8[3] order = {{2,1,0}}> {{ {choice} }}""")
    )
    assert result.verdict == verdict
    expected = ["cast the int32 indices of put to int64"] if verdict == "broken" else []
    assert [edit for fix in result.fixes for edit in fix.edits] == expected


@pytest.mark.parametrize(("outer", "passed", "verdict"), [("int32", "int64", "pass"), ("int64", "int32", "broken")])
def test_indices_in_a_function_have_the_type_of_the_argument(outer, passed, verdict):
    source = f"""g (float[3] x) => (float[1] y) <{outer}[3] i = {{2,1,0}}, {passed}[1,1] k = {{1}}>
        {{ h = Gather(x, i) y = local.Pick(h, k) }} {FUNCTION} Pick (d, i) => (r) {{ r = GatherND(d, i) }}"""
    result = check(text(source, domains=LOCAL))
    assert (result.verdict, bool(result.fixes)) == (verdict, verdict == "broken")


# Attribute references


def pools(first, second, attributes):
    return text(
        f"""g (float[1,1,6] x) => (float[1,1,?] y, float[1,1,?] z)
        {{ y = local.Pool<{first}>(x) z = local.Pool<{second}>(x) }}
        {FUNCTION} Pool <k, ceil, margins, count> (x) => (y)
        {{ [pool] y = AveragePool<kernel_shape: ints = @k, strides: ints = @k, {attributes}>(x) }}""",
        domains=LOCAL,
    )


def test_windows_from_the_caller_that_fit_are_no_fault(runtime):
    result = check(pools("k=[2]", "k=[3]", "ceil_mode=1, count_include_pad=1"), python=runtime(WRONG_POOLS))
    assert (result.verdict, result.findings) == ("pass", [])


@pytest.mark.parametrize(
    ("source", "want"),
    [
        (pools("k=[4]", "k=[3]", "ceil_mode=1, count_include_pad=1"), [[2.5, 5.5], [2, 5]]),
        (
            pools("k=[3], ceil=1", "k=[3], ceil=0", "ceil_mode: int = @ceil, count_include_pad=1, pads=[1,1]"),
            [[1, 4, 3], [1, 4]],
        ),
        (
            pools(
                "k=[3], margins=[1,1], count=1",
                "k=[4], margins=[1,0], count=0",
                "ceil_mode=1, count_include_pad: int = @count, pads: ints = @margins",
            ),
            [[1, 4, 3], [2, 5]],
        ),
    ],
    ids=["window", "ceil_mode", "pads"],
)
def test_a_wrong_pool_in_a_function_is_repaired_for_every_call(runtime, source, want):
    python = runtime(WRONG_POOLS)
    result = check(source, python=python)
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["pool"])
    got = outside.run(python, "out/model.fixed.onnx", {"x": np.float32([[[1, 2, 3, 4, 5, 6]]])})
    assert outside.agree([np.float32([[row]]) for row in want], got)


# Sparse tensors, and other places for values


def move_outside(tensor, file):
    Path(file).write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, file, 0, len(tensor.raw_data))
    tensor.ClearField("raw_data")


@pytest.mark.parametrize("size", [8, 256])
def test_a_sparse_tensor_with_external_data_is_no_fault(size):
    model = parser.parse_model(
        text(f"""g (float[2,{size}] x) => (float[2,{size}] y) <float[{size}] b = {numbers(size)}>
        {{ m = MatMul(x, w) a = Add(m, b) y = Relu(a) }}""")
    )
    tensor = pruned("w", weights_of(size, size))
    move_outside(tensor.values, "values.bin")
    model.graph.sparse_initializer.append(tensor)
    Path("model.onnx").write_bytes(model.SerializeToString())
    (result,) = ortcheck.check("model.onnx", tool="none").results
    assert (result.verdict, result.findings) == ("pass", [])


@pytest.mark.parametrize("place", ["initializer", "constant"])
def test_a_reproducer_holds_no_real_sparse_value(runtime, place):
    model = parser.parse_model(
        text(f"g (float[2,8] x) => (float[2,8] y) <{NORM_CONSTANTS}> {{ {norm('x', 'y', 'four')} }}")
    )
    model.graph.initializer.remove(next(tensor for tensor in model.graph.initializer if tensor.name == "gain"))
    gain = weights_of(8)
    hold(model.graph, pruned("gain", gain), place)
    result = check(model, python=runtime(TODAY))
    assert (result.verdict, result.findings[0].real_values) == ("fault", [])
    for name in ("model.onnx", "optimized.onnx"):
        written = Path("out/findings/1", name).read_bytes()
        assert not any(value.tobytes() in written for value in gain[gain != 0])


def disguised(ort, model, holds=lambda case: True):
    case, real = randomize(Case(load(ort, model), (Sample("", {}),)), holds)
    return case.model, real


@pytest.mark.parametrize("by_coordinates", [False, True])
def test_the_disguise_moves_sparse_entries_or_names_the_tensor(ort, by_coordinates):
    dense = weights_of(8, 8)
    proto = parser.parse_model(text("g (float x) => (float[] y) { y = Add(x, w) }"))
    hold(proto.graph, pruned("w", dense, by_coordinates=by_coordinates), "initializer")
    model, real = disguised(ort, proto)
    drawn = run(ort, model, x=np.zeros((), "f4"))["y"]
    assert (real, np.count_nonzero(drawn)) == ([], np.count_nonzero(dense))
    assert not np.array_equal(drawn != 0, dense != 0)
    assert not np.isin(drawn[drawn != 0], dense).any()
    original = proto.graph.sparse_initializer[0]
    assert disguised(ort, proto, lambda case: case.model.proto.graph.sparse_initializer[0] == original)[1] == ["w"]


def test_the_disguise_reaches_attributes_and_defaults(ort):
    source = f"""g (float[1,2] x, string[1] word) => (float[1,2] y, int64[1] id, string[2] words) {{
        s = ai.onnx.ml.Scaler<offset=[3.125, 7.625], scale=[1.375, 9.875]>(x)
        id = ai.onnx.ml.LabelEncoder<keys_strings=["secret", "private"], values_int64s=[1, 2]>(word)
        words = Constant<value_strings=["hidden", "unsaid"]>()
        y = local.Affine<gain = float[2] {{5.375, 6.625}}>(s) }}
        {FUNCTION} Affine <gain, shift: floats = [2.875, 4.125]> (x) => (y) {{
        g = Constant<value: tensor = @gain>() b = Constant<value_floats: floats = @shift>()
        m = Mul(x, g) y = Add(m, b) }}"""
    model, real = disguised(ort, text(source, domains=f'{LOCAL}, "ai.onnx.ml": 2'))
    secrets = [value.tobytes() for value in np.float32([3.125, 7.625, 1.375, 9.875, 5.375, 6.625, 2.875, 4.125])]
    secrets += [b"secret", b"private", b"hidden", b"unsaid"]
    assert (real, [secret for secret in secrets if secret in model.proto.SerializeToString()]) == ([], [])
    assert run(ort, model, x=np.ones((1, 2), "f4"), word=np.array(["a"], object)) is not None


def test_the_layout_of_a_tree_is_named_as_real_and_settings_are_not_data(ort):
    source = """g (float[1,2] x) => (float[1,1] y) { t = Transpose<perm=[0,1]>(x)
        [tree] y = ai.onnx.ml.TreeEnsembleRegressor<nodes_truenodeids=[1,0,0], nodes_values=[0.375,0.0,0.0]>(t) }"""
    model, real = disguised(ort, text(source, domains=', "ai.onnx.ml": 2'))
    assert real == ["tree.nodes_truenodeids"]
    assert [payload.name for payload in payloads.find(model.proto)] == ["tree.nodes_truenodeids", "tree.nodes_values"]
    assert 0.375 not in walk.attribute(model.proto.graph.node[1], "nodes_values")


# What a release lacks

EIGHT_BITS = text(
    """g (float[4,32] x, uint8[8,1,32] w, float[8] s) => (float[4,8] y)
    { y = com.microsoft.MatMulNBits<K=32, N=8, bits=8, block_size=32>(x, w, s) }""",
    domains=MICROSOFT,
)
LATER_ATTRIBUTE = text(
    """g (float[1,2,4] x, int64[1] p, float[4,2] t) => (float[1,2,4] y)
    { y = com.microsoft.RotaryEmbedding<is_packed_batching=0>(x, p, t, t) }""",
    domains=MICROSOFT,
)
BATCH_FIRST = text("""g (float[1,2,3] x, float[1,8,3] w, float[1,8,2] r) => (float[] y)
    { y = LSTM<hidden_size=2, layout=1>(x, w, r) }""")
DOUBLE_LSTM = BATCH_FIRST.replace(", layout=1", "").replace("float", "double")


def single(node, domains=""):
    return text(f"g (float[1,4,2,2] x) => (float[] y) {{ {node} }}", domains=domains)


@pytest.mark.parametrize(
    ("source", "version", "lacks", "remedy"),
    [
        (EIGHT_BITS, "1.20.1", "a feature", "loads it, so test a newer release"),
        (EIGHT_BITS, "1.14.1", "an operator", "loads it, so test a newer release"),
        (LATER_ATTRIBUTE, "1.17.3", "a feature", "loads it, so test a newer release"),
        (BATCH_FIRST, "1.20.1", "a feature", "lacks it too, so export"),
        (BATCH_FIRST, TODAY, "a feature", "no release is known to have it"),
        (DOUBLE_LSTM, TODAY, "a feature", "give --inputs if the generated inputs are the cause"),
        (single("y = com.microsoft.BiasSoftmax<is_inner_broadcast=1>(x, x)", MICROSOFT), "1.20.1", "a kernel", "GPU"),
        (single("y = com.microsoft.ReluGrad(x, x)", MICROSOFT), TODAY, "a training operator", "for inference"),
        (
            single("y = ai.onnx.preview.training.Adam(x)", ', "ai.onnx.preview.training": 1'),
            "1.20.1",
            "a training operator",
            "for inference",
        ),
        (single("y = own.Op(x)", ', "own": 1'), "1.20.1", "a custom operator", "--custom-ops"),
    ],
    ids=["bits", "operator", "attribute", "older", "newest", "run", "gpu", "gradient", "training", "custom"],
)
def test_what_a_release_lacks_is_unchecked_with_advice_that_fits(runtime, source, version, lacks, remedy):
    result = check(source, python=runtime(version))
    assert (result.verdict, result.lacks, result.findings) == ("unchecked", lacks, [])
    assert remedy in result.reason
    for other in ("newer release", "--custom-ops"):
        assert (other in result.reason) == (other in remedy)


def test_a_refusal_of_the_users_own_sample_is_unchecked(runtime):
    np.savez("in.npz", x=np.ones((1, 2, 3)), w=np.ones((1, 8, 3)), r=np.ones((1, 8, 2)))
    result = check(DOUBLE_LSTM, python=runtime(TODAY), inputs="in.npz")
    assert (result.verdict, result.lacks, result.findings) == ("unchecked", "a feature", [])
    assert "does not support double" in result.reason


@pytest.mark.parametrize(
    "source",
    [
        single('y = DepthToSpace<blocksize=2, mode="RDC">(x)'),
        single("y = Gelu(x)"),
        single("y = com.microsoft.Gelu<misspelt=1>(x)", MICROSOFT),
        single('k = Shape(x) ["is not supported"] y = Add(x, k)'),
    ],
    ids=["mode", "opset", "attribute", "name"],
)
def test_an_invalid_model_stays_broken(runtime, source):
    result = check(source, python=runtime("1.20.1"))
    assert (result.verdict, result.lacks) == ("broken", None)


def test_a_failure_that_a_rule_repairs_is_broken_whatever_the_runtime_calls_it(monkeypatch):
    lack = ortcheck.errors.UnsupportedError("a feature", "int32 is not supported", "do without")
    monkeypatch.setattr(advice, "unsupported", lambda *_, **__: lack)
    result = check(RULES["scatter_nd_int32_indices"].example)
    assert (result.verdict, result.lacks, result.fixes[0].model) == ("broken", None, "model.fixed.onnx")


def test_a_release_that_cannot_read_external_sparse_indices_lacks_a_feature(runtime):
    model = parser.parse_model(text("g (float[8] x) => (float[8] y) { y = Add(x, w) }"))
    tensor = pruned("w", weights_of(8))
    move_outside(tensor.indices, "indices.bin")
    model.graph.sparse_initializer.append(tensor)
    Path("model.onnx").write_bytes(model.SerializeToString())
    for version, outcome in (("1.20.1", ("unchecked", "a feature")), (TODAY, ("pass", None))):
        (result,) = ortcheck.check("model.onnx", tool="none", python=runtime(version)).results
        assert (result.verdict, result.lacks) == outcome
