"""Each rewrite says in the user's words what it did."""

import numpy as np
import pytest
from graphs import RULES, load
from models import text

from ortcheck.repair.edits import Rewrite
from ortcheck.rules import Evidence, Site
from ortcheck.runtime.trial import Sample


@pytest.mark.parametrize(
    ("name", "tags", "words"),
    [
        ("wrong_kernel", [0], "rewrote the AveragePool node y with simpler operators"),
        ("bias_gelu_operand_order", [1], "swapped the operands of the Add biased,"),
        ("frozen_reshape", [0, 1], "made the Reshape split (and 1 other node) follow"),
        ("layer_norm_exponent", [2], "replaced the Pow raised, whose exponent is 4,"),
        ("scatter_nd_int32_indices", [0], "cast the int32 indices of y to int64"),
    ],
)
def test_a_rewrite_names_its_nodes(ort, name, tags, words):
    rewrite = Rewrite(RULES[name], Site(frozenset(tags), details=4))
    assert rewrite.describe(load(ort, RULES[name].example)).startswith(words)


@pytest.mark.parametrize(
    ("axis", "annotations", "words"),
    [
        ("batch", "float[1,4] a, float[1,4] b", "relaxed 2 shape annotations that fixed the batch at 1"),
        ("T", "float[1,4] a, float[T,4] b", "relaxed 1 shape annotation that fixed axis T at 1"),
        ("batch", "float[1,4] a, float[batch,1] b", "relaxed 2 shape annotations that stated wrong sizes"),
        ("batch", "float[1,4] a, float[4] b", "relaxed 2 shape annotations that stated wrong sizes"),
    ],
)
def test_stale_annotations_name_an_axis_only_if_all_froze_it(ort, axis, annotations, words):
    source = f"g (float[{axis},4] x) => (float[{axis},4] y) <{annotations}> {{ a = Neg(x) b = Relu(a) y = Neg(b) }}"
    model = load(ort, text(source))
    rule = RULES["stale_shape_annotations"]
    (site,) = rule.pattern(model, Evidence(ort, [Sample("", {"x": np.ones((3, 4), "f4")})]))
    assert Rewrite(rule, site).describe(model) == words
