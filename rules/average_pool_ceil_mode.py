"""With ceil_mode and count_include_pad, this runtime's AveragePool divides a last, partial window by the size of the
whole kernel. It does so at every level, and only where the windows do not fit the input exactly.

    AveragePool<count_include_pad=1>(x)  ->  AveragePool<count_include_pad=0>(x) * share of each window that is not pad
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortcheck.compare.difference import VISIBLE, worst_output
from ortcheck.graph import inline, shapes, tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.graph.scopes import Scopes
from ortcheck.rules import Evidence, Site

STAGE = "model"
EXAMPLE = """
<ir_version: 7, opset_import: ["": 13]>
example (float[N,2,T] x) => (float[N,2,S] y)
{
    y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[4], strides=[4], pads=[1,1]>(x)
}
"""
_WINDOW = ("kernel_shape", "strides", "dilations", "ceil_mode")


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    if "AveragePool" not in model.operators:
        return
    scopes = model.scopes
    sites = []
    for tag, uses in scopes.nodes("AveragePool"):
        if any(_is_exposed(use) and _overhangs(use, shapes.dims(scopes.type_of(use.input[0]))) for use in uses):
            element, *others = {_element_type(scopes, use) for use in uses}
            sites.append(Site(frozenset([tag]), None if others else element))
    if not sites or not _is_wrong(evidence, model):
        return
    exact = walk.copy(model.proto)
    for site in sites:
        rewrite(exact, site)
    # A partial window may hold only zeros, or go unused. It is a fault of this model once an output moves.
    before, after = (evidence.runtime.run(m, evidence.samples) for m in (model.source or model, model.derive(exact)))
    pairs = ((sample, before.outputs(sample), after.outputs(sample)) for sample in evidence.samples)
    moved = next((sample for sample, a, b in pairs if a and b and worst_output(b, a)[1].size > VISIBLE / 10), None)
    declared = (shapes.dims(value.type) or [None] for value in model.index.inputs.values())
    if moved or not all(isinstance(dim, int) for dims in declared for dim in dims):
        yield from (replace(site, sample=moved, is_certain=bool(moved)) for site in sites)


def rewrite(proto: ModelProto, site: Site) -> None:
    """The site's details are the pool's element type, or None if the calls of its function differ in that."""
    (tag,) = site.nodes
    body, position = tags.locate(proto, tag)
    references = {attribute.name for attribute in body.node[position].attribute if attribute.ref_attr_name}
    if site.details and references.issubset(_WINDOW):
        for body, position in tags.places(proto, tag):
            pool = body.node[position]
            if references or _is_exposed(pool):
                _exclude_pads(proto, body, position, site.details)
        return
    # No one edit suits every call of the function.
    inline.expand_calls_that_reach(proto, tag)
    scopes = Scopes(proto)
    for body, position in tags.places(proto, tag):
        pool = body.node[position]
        if _is_exposed(pool):
            _exclude_pads(proto, body, position, _element_type(scopes, pool))


def _element_type(scopes: Scopes, pool: NodeProto) -> int:
    return scopes.element_type(pool.input[0]) or TensorProto.FLOAT


def _exclude_pads(proto: ModelProto, body: walk.Body, position: int, element: int) -> None:
    """Exact for any window, with or without ceil_mode, so the window may be left to a function's caller."""
    pool = body.node[position]
    next(a for a in pool.attribute if a.name == "count_include_pad").i = 0
    pads = walk.attribute(pool, "pads", [])
    if not any(pads):
        return
    half, result, build = len(pads) // 2, pool.output[0], Builder(f"{pool.output[0]}/ceil_mode", walk.opset(proto))
    pool.output[0] = f"{result}/unpadded"
    spatial = build.add("Gather", build.add("Shape", pool.input[0]), build.ints(list(range(2, 2 + half))))
    zero, one = (helper.make_tensor("value", element, shape, [value]) for shape, value in (([1], 0), ([], 1)))
    zeros = build.add("ConstantOfShape", build.add("Concat", build.ints([1, 1]), spatial, axis=0), value=zero)
    margins, unit = [0, 0, *pads[:half], 0, 0, *pads[half:]], build.add("Constant", value=one)
    # The pads are the ones, and not the data: an optimizer would fold pads of zeros back into the pool.
    if build.opset >= 11:
        padded = build.add("Pad", zeros, build.ints(margins), unit)
    else:
        padded = build.add("Pad", zeros, pads=margins, value=1.0)
    padding_share = build.add("AveragePool", padded)
    build.nodes[-1].attribute.extend(attribute for attribute in pool.attribute if attribute.name in _WINDOW)
    share = build.add("Sub", unit, padding_share)
    # Pads that have become data may earn a window of their own, which the original does not have.
    trimmed = build.add("Slice", share, build.ints([0] * (2 + half)), build.add("Shape", pool.output[0]))
    build.add("Mul", pool.output[0], trimmed)
    walk.insert(body, position + 1, build.ending_in(result))


def _is_exposed(node: NodeProto) -> bool:
    flags = (walk.attribute(node, name) for name in ("ceil_mode", "count_include_pad"))
    return bool(node.input) and all(flags) and walk.attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"


def _is_wrong(evidence: Evidence, model: Model) -> bool:
    """Every average of ones is one."""
    question = f"""<ir_version: {min(model.proto.ir_version, 8)}, opset_import: ["": {walk.opset(model.proto)}]>
        question (float[1,1,3] x) => (float[1,1,2] y)
        {{ y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[2], strides=[2]>(x) }}"""
    answer = evidence.run(question, {"x": np.ones((1, 1, 3), np.float32)})
    return answer is not None and not np.allclose(answer["y"], 1)


def _overhangs(node: NodeProto, dims: shapes.Dims | None) -> bool:
    """Whether a last window reaches past the pads, or could at a size that is not known."""
    kernel = walk.attribute(node, "kernel_shape", [])
    rank = len(kernel)
    strides, dilations = (walk.attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = walk.attribute(node, "pads", [0] * 2 * rank)
    sizes = dims[2:] if dims else [None] * rank
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank} or 0 in strides:
        return False  # the node is invalid, and the runtime says so
    for axis, size in enumerate(sizes):
        if not isinstance(size, int):
            if strides[axis] > 1:
                return True
            continue
        room = size + pads[axis] + pads[rank + axis] - (dilations[axis] * (kernel[axis] - 1) + 1)
        if room % strides[axis] and -(-room // strides[axis]) * strides[axis] < size + pads[axis]:
            return True
    return False
