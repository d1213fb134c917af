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
from ortcheck.results import Stage
from ortcheck.rules import Evidence, Site
from ortcheck.runtime.trial import Sample

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 7, opset_import: ["": 13]>
example (float[N,2,T] x) => (float[N,2,S] y)
{
    y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[4], strides=[4], pads=[1,1]>(x)
}
"""
_WINDOW = ("kernel_shape", "strides", "dilations", "ceil_mode")
_LEAST_CHANGE = VISIBLE / 10
_FIRST_WITH_PADS_AS_INPUT = 11  # the opset


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """The pools whose last window may be partial, on a runtime that gets such a window wrong."""
    if "AveragePool" not in model.operators:
        return
    sites = list(_suspects(model.scopes))
    if not sites or not _runtime_is_wrong(evidence, model):
        return
    # A partial window may hold only zeros, or go unused. It is a fault of this model once an output moves.
    witness = _sample_that_changes(model, evidence, sites)
    if witness or _has_dynamic_inputs(model):
        for site in sites:
            yield replace(site, sample=witness, is_certain=witness is not None)


def rewrite(proto: ModelProto, site: Site) -> None:
    """The site's details are the pool's element type, or None if the calls of its function differ in that."""
    (tag,) = site.nodes
    body, position = tags.locate(proto, tag)
    references = {attribute.name for attribute in body.node[position].attribute if attribute.ref_attr_name}
    if site.details and references.issubset(_WINDOW):
        for body, position in tags.places(proto, tag):
            pool = body.node[position]
            if references or _counts_pads_in_ceil_mode(pool):
                _exclude_pads(proto, body, position, site.details)
        return
    # No one edit suits every call of the function.
    inline.expand_calls_that_reach(proto, tag)
    scopes = Scopes(proto)
    for body, position in tags.places(proto, tag):
        pool = body.node[position]
        if _counts_pads_in_ceil_mode(pool):
            _exclude_pads(proto, body, position, _element_type(scopes, pool))


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"rewrote the AveragePool {site.label(model)} so that a partial last window is averaged over its own size"


def _suspects(scopes: Scopes) -> Iterator[Site]:
    def is_at_risk(pool: NodeProto) -> bool:
        return _counts_pads_in_ceil_mode(pool) and _overhangs(pool, shapes.dims(scopes.type_of(pool.input[0])))

    for tag, uses in scopes.nodes("AveragePool"):
        if any(map(is_at_risk, uses)):
            element, *other_elements = {_element_type(scopes, use) for use in uses}
            yield Site(frozenset([tag]), None if other_elements else element)


def _sample_that_changes(model: Model, evidence: Evidence, sites: list[Site]) -> Sample | None:
    """The first sample whose outputs move when the pools are made exact."""
    exact = walk.copy(model.proto)
    for site in sites:
        rewrite(exact, site)
    before = evidence.runtime.run(model.source or model, evidence.samples)
    after = evidence.runtime.run(model.derive(exact), evidence.samples)
    for sample in evidence.samples:
        actual = before.outputs(sample)
        reference = after.outputs(sample)
        if actual and reference:
            _, difference = worst_output(reference, actual)
            if difference.size > _LEAST_CHANGE:
                return sample
    return None


def _has_dynamic_inputs(model: Model) -> bool:
    for value in model.index.inputs.values():
        dims = shapes.dims(value.type)
        if not dims or not all(isinstance(dim, int) for dim in dims):
            return True
    return False


def _element_type(scopes: Scopes, pool: NodeProto) -> int:
    return scopes.element_type(pool.input[0]) or TensorProto.FLOAT


def _exclude_pads(proto: ModelProto, body: walk.Body, position: int, element: int) -> None:
    """Exact for any window, with or without ceil_mode, so the window may be left to a function's caller."""
    pool = body.node[position]
    count_include_pad = next(attribute for attribute in pool.attribute if attribute.name == "count_include_pad")
    count_include_pad.i = 0
    pads = walk.attribute(pool, "pads", [])
    if not any(pads):
        return
    rank = len(pads) // 2  # of the window
    result = pool.output[0]
    build = Builder(f"{result}/ceil_mode", walk.opset(proto))
    pool.output[0] = f"{result}/unpadded"

    # Pool a map that is 1 on the pads and 0 on the data: that gives the pads' share of each window.
    input_shape = build.add("Shape", pool.input[0])
    spatial_shape = build.add("Gather", input_shape, build.ints(list(range(2, 2 + rank))))
    map_shape = build.add("Concat", build.ints([1, 1]), spatial_shape, axis=0)
    zeros = build.add("ConstantOfShape", map_shape, value=helper.make_tensor("value", element, [1], [0]))
    one = build.add("Constant", value=helper.make_tensor("value", element, [], [1]))
    margins = [0, 0, *pads[:rank], 0, 0, *pads[rank:]]
    # The pads are the ones, and not the data: an optimizer would fold pads of zeros back into the pool.
    if build.opset >= _FIRST_WITH_PADS_AS_INPUT:
        padded = build.add("Pad", zeros, build.ints(margins), one)
    else:
        padded = build.add("Pad", zeros, pads=margins, value=1.0)
    padding_share = build.add("AveragePool", padded)
    build.nodes[-1].attribute.extend(attribute for attribute in pool.attribute if attribute.name in _WINDOW)
    share = build.add("Sub", one, padding_share)
    # Pads that have become data may earn a window of their own, which the original does not have.
    trimmed = build.add("Slice", share, build.ints([0] * (2 + rank)), build.add("Shape", pool.output[0]))
    build.add("Mul", pool.output[0], trimmed)
    walk.insert(body, position + 1, build.ending_in(result))


def _counts_pads_in_ceil_mode(node: NodeProto) -> bool:
    flags = (walk.attribute(node, name) for name in ("ceil_mode", "count_include_pad"))
    return bool(node.input) and all(flags) and walk.attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"


def _runtime_is_wrong(evidence: Evidence, model: Model) -> bool:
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
    strides = walk.attribute(node, "strides", [1] * rank)
    dilations = walk.attribute(node, "dilations", [1] * rank)
    pads = walk.attribute(node, "pads", [0] * 2 * rank)
    sizes = dims[2:] if dims else [None] * rank
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank} or 0 in strides:
        return False  # the node is invalid, and the runtime says so
    for axis, size in enumerate(sizes):
        if not isinstance(size, int):
            if strides[axis] > 1:
                return True
            continue
        stride = strides[axis]
        window = dilations[axis] * (kernel[axis] - 1) + 1
        room = size + pads[axis] + pads[rank + axis] - window
        last_start = -(-room // stride) * stride  # rounded up, as ceil_mode does
        # A window that would start in the pads at the end is dropped.
        if room % stride and last_start < size + pads[axis]:
            return True
    return False
