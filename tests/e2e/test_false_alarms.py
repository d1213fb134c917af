"""Healthy models that look guilty: shared names, attribute references, sparse tensors, and what a release lacks."""

from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from models import NORM_CONSTANTS, TODAY, norm, numbers, text, write
from onnx import helper, numpy_helper, parser

import ortcheck
from ortcheck.diagnose import advice
from ortcheck.graph import cut, inline, payloads, sparse, tags, unfold, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.disguise import disguise
from ortcheck.isolate.hunt import Case
from ortcheck.repair.edits import Rewrite, edited
from ortcheck.repair.fences import Fence
from ortcheck.rules import Evidence, rules_for
from ortcheck.runtime.trial import Sample

RULES = {rule.name: rule for rule in (*rules_for("session"), *rules_for("model"))}
LOCAL = ', "local": 1'
MICROSOFT = ', "com.microsoft": 1'
FUNCTION = '<domain: "local", opset_import: ["": 17, "local": 1]>'
WRONG_POOLS = "1.23.2"


def check(source, **options):
    return ortcheck.check(write(source), tool="none", out="out", **options).results[0]


def load(ort, source):
    proto = parser.parse_model(source) if isinstance(source, str) else source
    tags.add(proto)
    return Model(proto, ort.folder)


def run(ort, model, **values):
    return Evidence(ort, ()).run(model, values)


def rewritten(ort, name, model):
    return edited(model, [Rewrite(RULES[name], site) for site in RULES[name].pattern(model, Evidence(ort, ()))])


def branches(first, second):
    return f"""y = If(c) <then_branch = yes () => (float[] a) {{ {first} }},
                          else_branch = no () => (float[] b) {{ {second} }}>"""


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
    expected = ["rule scatter_nd_int32_indices at put"] if verdict == "broken" else []
    assert [edit for fix in result.fixes for edit in fix.edits] == expected


@pytest.mark.parametrize(("outer", "passed", "verdict"), [("int32", "int64", "pass"), ("int64", "int32", "broken")])
def test_indices_in_a_function_have_the_type_of_the_argument(outer, passed, verdict):
    source = f"""g (float[3] x) => (float[1] y) <{outer}[3] i = {{2,1,0}}, {passed}[1,1] k = {{1}}>
        {{ h = Gather(x, i) y = local.Pick(h, k) }} {FUNCTION} Pick (d, i) => (r) {{ r = GatherND(d, i) }}"""
    result = check(text(source, domains=LOCAL))
    assert (result.verdict, bool(result.fixes)) == (verdict, verdict == "broken")


def test_each_branch_is_rewritten_with_its_own_exponent(ort):
    power = "n = Constant<value_float={}.0>() p = Pow(x, n) {} = ReduceMean(p)"
    choice = branches(power.format(3, "a"), power.format(4, "b"))
    model = load(ort, text(f"g (float[1] x, bool c) => (float[] y) {{ {choice} }}"))
    after = rewritten(ort, "layer_norm_exponent", model)
    assert after.operators == {"If", "Mul", "ReduceMean"}
    assert [run(ort, after, x=np.float32([2]), c=np.array(c))["y"].item() for c in (True, False)] == [8, 16]


@pytest.mark.parametrize(("second", "has_pow", "want"), [(3, False, 16), (4, True, 24)])
def test_a_power_in_a_function_is_rewritten_only_if_its_calls_agree(ort, second, has_pow, want):
    source = f"""g (float[1] x) => (float[] y) {{ a = local.F<n=3.0>(x) b = local.F<n={second}.0>(x) y = Add(a, b) }}
        {FUNCTION} F <n> (x) => (y) {{ e = Constant<value_float: float = @n>() p = Pow(x, e) y = ReduceMean(p) }}"""
    after = rewritten(ort, "layer_norm_exponent", load(ort, text(source, domains=LOCAL)))
    assert ("Pow" in after.operators, run(ort, after, x=np.float32([2]))["y"].item()) == (has_pow, want)


def test_a_true_annotation_is_not_held_against_a_namesake(ort):
    source = """g (float[2,3] x, bool c) => (float[] y) { y = If(c) <
        then_branch = yes () => (float[] a) <float[2,3] h> { h = Relu(x) a = Neg(h) },
        else_branch = no () => (float[] b) <float[%d,2] h> { h = Transpose(x) b = Neg(h) }> }"""
    assert not list(RULES["stale_shape_annotations"].pattern(load(ort, text(source % 3)), Evidence(ort, ())))
    after = rewritten(ort, "stale_shape_annotations", load(ort, text(source % 1)))
    annotated = [graph.value_info[0].type.tensor_type.shape for graph in walk.subgraphs(after.proto.graph.node[0])]
    assert [[dim.dim_value for dim in shape.dim] for shape in annotated] == [[2, 3], [0, 2]]


def test_a_fence_is_annotated_with_the_type_in_its_own_branch(ort):
    choice = branches("h = Relu(x) [fenced] a = Neg(h)", "h = Shape(x) b = Cast<to=1>(h)")
    model = load(ort, text(f"g (float[3] x, bool c) => (float[] y) {{ {choice} }}"))
    tag = next(tags.of(node) for node in walk.all_nodes(model.proto) if node.name == "fenced")
    after = edited(model, [Fence(tag, 0, "reshape")], [model])
    (annotation,) = walk.attribute(after.proto.graph.node[0], "then_branch").value_info
    assert annotation.type == helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [3])
    assert run(ort, after, x=np.float32([1, -2, 3]), c=np.array(True))["y"].tolist() == [-1, 0, -3]


# Attribute references


def test_expansion_passes_on_attributes_and_defaults(ort):
    source = f"""g (float[1] x) => (float[1] y) {{ t = local.Outer(x) y = local.Outer<slope=0.25>(t) }}
        {FUNCTION} Outer <slope> (x) => (y) {{ [call] t = local.Inner<alpha: float = @slope>(x) y = Identity(t) }}
        {FUNCTION} Inner <alpha: float = 0.5> (x) => (y) {{ [leak] y = LeakyRelu<alpha: float = @alpha>(x) }}"""
    model = load(ort, text(source, domains=LOCAL))
    expanded = inline.expand(model.proto).proto
    onnx.checker.check_model(expanded)
    assert not expanded.functions
    assert run(ort, model.derive(expanded), x=np.float32([-8]))["y"].tolist() == [-1]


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
    ("source", "want", "keeps_function"),
    [
        (pools("k=[4]", "k=[3]", "ceil_mode=1, count_include_pad=1"), [[2.5, 5.5], [2, 5]], True),
        (
            pools("k=[3], ceil=1", "k=[3], ceil=0", "ceil_mode: int = @ceil, count_include_pad=1, pads=[1,1]"),
            [[1, 4, 3], [1, 4]],
            True,
        ),
        (
            pools(
                "k=[3], margins=[1,1], count=1",
                "k=[4], margins=[1,0], count=0",
                "ceil_mode=1, count_include_pad: int = @count, pads: ints = @margins",
            ),
            [[1, 4, 3], [2, 5]],
            False,
        ),
    ],
    ids=["window", "ceil_mode", "pads"],
)
def test_a_wrong_pool_in_a_function_is_repaired_for_every_call(runtime, source, want, keeps_function):
    python = runtime(WRONG_POOLS)
    result = check(source, python=python)
    assert (result.verdict, result.findings[0].nodes) == ("broken", ["pool"])
    got = outside.run(python, "out/model.fixed.onnx", {"x": np.float32([[[1, 2, 3, 4, 5, 6]]])})
    assert outside.agree([np.float32([[row]]) for row in want], got)
    assert bool(onnx.load("out/model.fixed.onnx").functions) == keeps_function


# Sparse tensors, and other places for values


def pruned(name, dense, *, by_coordinates=False):
    indices = np.argwhere(dense) if by_coordinates else np.flatnonzero(dense)
    values = numpy_helper.from_array(dense[dense != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices, f"{name}_indices"), dense.shape)


def weights_of(*shape):
    random = np.random.default_rng(3)
    return np.float32(random.standard_normal(shape) * (random.random(shape) < 0.5))


def move_outside(tensor, file):
    Path(file).write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, file, 0, len(tensor.raw_data))
    tensor.ClearField("raw_data")


def hold(body, tensor, place):
    if place == "initializer":
        body.sparse_initializer.append(tensor)
    else:
        body.node.insert(0, helper.make_node("Constant", [], [tensor.values.name], sparse_value=tensor))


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


def test_a_sparse_initializer_of_a_branch_survives_cutting_and_unfolding(ort):
    proto = parser.parse_model(
        text(f"g (float[8] x, bool c) => (float[] y) {{ {branches('a = Add(x, w)', 'b = Neg(x)')} }}")
    )
    hold(proto.graph.node[0].attribute[0].g, pruned("w", weights_of(8)), "initializer")
    model = load(ort, proto)
    assert cut.boundary(model, [0]) == (["c", "x"], ["y"])
    unfolded = unfold.with_branches(model, {"y": True})
    assert run(ort, unfolded, x=np.zeros(8, "f4"), c=np.array(True))["y"].tolist() == weights_of(8).tolist()


@pytest.mark.parametrize("by_coordinates", [False, True])
def test_cropping_a_sparse_tensor_keeps_its_corner(ort, by_coordinates):
    proto = parser.parse_model(text("g (float x) => (float[] y) { y = Add(x, w) }"))
    hold(proto.graph, pruned("w", weights_of(6, 9), by_coordinates=by_coordinates), "initializer")
    sparse.crop(proto.graph.sparse_initializer[0], [6, 4], ort.folder)
    assert run(ort, load(ort, proto), x=np.zeros((), "f4"))["y"].tolist() == weights_of(6, 9)[:, :4].tolist()


def disguised(ort, model, holds=lambda case: True):
    case, real = disguise(Case(load(ort, model), (Sample("", {}),)), holds)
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
        (DOUBLE_LSTM, TODAY, "a feature", "give --inputs if the invented ones are the cause"),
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


def test_a_failure_that_a_rule_cures_is_broken_whatever_the_runtime_calls_it(monkeypatch):
    lack = ortcheck.errors.UnsupportedError("a feature", "int32 is not supported", "do without")
    monkeypatch.setattr(advice, "unsupported", lambda *_: lack)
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
