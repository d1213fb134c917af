"""Rules tell apart tensors that share a name in different branches or calls."""

import numpy as np
import pytest
from graphs import FUNCTION, LOCAL, RULES, branches, load, rewritten, run
from models import text

from ortcheck.graph import walk
from ortcheck.rules import Evidence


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
