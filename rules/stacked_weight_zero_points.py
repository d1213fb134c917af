"""MatMulInteger takes a vector of zero points only for a weight of two axes, and this weight is a stack of matrices.
`quantize_dynamic` writes that with `per_channel`. Giving each matrix the same zero points is exact.

    MatMulInteger(x, w[B,K,N], , zero[N])  ->  MatMulInteger(x, w, , zero[B,1,N]), or one number if all are equal
"""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, numpy_helper

from ortcheck.graph import tags, walk, weights
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (uint8[2,T,2] x) => (int32[2,T,3] y)
<uint8[2,2,3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, uint8[3] zero = {1, 2, 3}>
{
    y = MatMulInteger(x, w, , zero)
}
"""
_WEIGHT, _ZERO_POINTS = 1, 3  # the operands


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Find each such node, in a model that has failed at a MatMulInteger."""
    failing = next((one for one, why in evidence.rejected.items() if "MatMulInteger" in why.message), None)
    for tag, (node, *other_calls) in model.scopes.nodes("MatMulInteger") if failing else ():
        if other_calls or len(node.input) <= _ZERO_POINTS:
            continue
        weight, stored = (model.scopes.constant(node.input[slot]) for slot in (_WEIGHT, _ZERO_POINTS))
        if weight and stored and len(weight.dims) > 2 and list(stored.dims) == weight.dims[-1:] != [1]:
            vector = weights.array(stored, model.folder)
            zero_points = np.broadcast_to(vector, (*weight.dims[:-2], 1, vector.size))
            details = zero_points if np.ptp(vector) else np.asarray(vector[0])
            yield Site(frozenset([tag]), details, kind=Kind.RUN_ERROR, sample=failing)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Give the node zero points of its own, as another may read the old ones."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        node = body.node[position]
        build = Builder(f"{node.output[0]}/zero_points", walk.opset(proto))
        old = node.input[_ZERO_POINTS]
        node.input[_ZERO_POINTS] = build.add("Constant", value=numpy_helper.from_array(site.details))
        walk.insert(body, position, build.nodes)
        walk.drop_if_unread(proto, old)


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"gave the zero points of {site.label(model)} a shape that its kernel takes"
