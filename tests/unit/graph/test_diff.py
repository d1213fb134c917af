from models import text
from onnx import parser

from ortcheck.graph import diff, tags, walk
from ortcheck.graph.model import Model

SOURCE = text("g (float[2] x) => (float[2] y) { [a] a = Neg(x) [b] b = Abs(a) [c] c = Sin(b) [y] y = Cos(c) }")


def before_and_after(folder, edit):
    proto = parser.parse_model(SOURCE)
    tags.add(proto)
    edited = walk.copy(proto)
    edit(edited.graph.node)
    return Model(proto, folder), Model(edited, folder)


def fuse_first_two(nodes):
    del nodes[0]
    nodes[0].CopyFrom(parser.parse_node("b = Relu(x)"))


def test_fused_nodes_are_the_touched_ones_and_only_their_region_is_rewritten(tmp_path):
    before, after = before_and_after(tmp_path, fuse_first_two)
    found = diff.Diff(before, after)
    assert tags.labels(before.proto, found.touched(frozenset(range(4)))) == ("a", "b")
    assert (found.fusions(), found.new_operators()) == ({"Relu": 1}, ["Relu"])
    assert list(diff.rewritten(before, after, ["b", "c", "y"])) == ["b"]


def test_where_no_node_is_gone_the_rewired_one_is_touched(tmp_path):
    def rewire(nodes):
        nodes[2].input[0] = "a"

    before, after = before_and_after(tmp_path, rewire)
    assert tags.labels(before.proto, diff.Diff(before, after).touched(frozenset(range(4)))) == ("c",)
