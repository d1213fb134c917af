"""MatMulInteger accepts a vector of zero points only for a 2-D weight, but this weight is a stack of matrices.
`quantize_dynamic` writes such nodes when `per_channel` is set. Repeating the zero points for each matrix changes no
value.

    MatMulInteger(x, w[B,K,N], , zero[N])  ->  MatMulInteger(x, w, , zero[B,1,N]), or a scalar if all are equal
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
_WEIGHT, _ZERO_POINTS = 1, 3  # input positions


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each MatMulInteger with a vector of zero points and a weight of more than two axes.

    The model is searched only if a sample failed at a MatMulInteger. The site's details are the new zero points.
    """
    failures = evidence.rejected.items()
    failing = next((sample for sample, failure in failures if "MatMulInteger" in failure.message), None)
    if not failing:
        return
    for tag, (node, *other_calls) in model.scopes.nodes("MatMulInteger"):
        # A node in a function that is called more than once may have different zero points at each call.
        if other_calls or len(node.input) <= _ZERO_POINTS:
            continue
        weight, stored = (model.scopes.constant(node.input[slot]) for slot in (_WEIGHT, _ZERO_POINTS))
        if weight and stored and len(weight.dims) > 2 and list(stored.dims) == weight.dims[-1:] != [1]:
            vector = weights.array(stored, model.folder)
            zero_points = np.broadcast_to(vector, (*weight.dims[:-2], 1, vector.size))
            details = zero_points if np.ptp(vector) else np.asarray(vector[0])
            yield Site(frozenset([tag]), details, kind=Kind.RUN_ERROR, sample=failing)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Give the MatMulInteger a new constant with the reshaped zero points.

    The old tensor is not edited, because another node may read it.
    """
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        node = body.node[position]
        build = Builder(f"{node.output[0]}/zero_points", walk.opset(proto))
        old = node.input[_ZERO_POINTS]
        node.input[_ZERO_POINTS] = build.add("Constant", value=numpy_helper.from_array(site.details))
        walk.insert(body, position, build.nodes)
        walk.drop_if_unread(proto, old)


def describe(model: Model, site: Site) -> str:
    """Tell the user which node's zero points were reshaped."""
    return f"gave the zero points of {site.label(model)} a shape that the MatMulInteger kernel accepts"
