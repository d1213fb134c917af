"""With ceil_mode and count_include_pad, this runtime's AveragePool divides a last, partial window by the size of the
whole kernel. It does so at every level, and only where the windows do not fit the input exactly.

    AveragePool<count_include_pad=1>(x)  ->  AveragePool<count_include_pad=0>(x) * share of each window that is not pad
"""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.rules import Evidence, Site

STAGE = "model"
EXAMPLE = """
<ir_version: 7, opset_import: ["": 13]>
example (float[N,2,T] x) => (float[N,2,S] y)
{
    y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[4], strides=[4], pads=[1,1]>(x)
}
"""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    pools = [node for node in walk.all_nodes(model.proto) if _is_exposed(node)]
    if not pools or not _is_wrong(evidence, model):
        return
    reachable = [node.input[0] for node in pools if node.output[0] in model.index.producer]
    seen = evidence.runtime.probe_shapes(model, evidence.samples, reachable)
    for node in pools:
        declared = model.types.get(node.input[0])
        element = (declared and declared.tensor_type.elem_type) or TensorProto.FLOAT
        found = {sample: sizes[node.input[0]] for sample, sizes in seen.items() if node.input[0] in sizes}
        sample = next((sample for sample, shape in found.items() if _overhangs(node, list(shape))), None)
        is_fixed = all(
            isinstance(dim, int) for v in model.index.inputs.values() for dim in shapes.dims(v.type) or [None]
        )
        if sample or (_overhangs(node, shapes.dims(declared)) and not (found and is_fixed)):
            yield Site(tags.within([node]), element, "values", sample, is_certain=bool(sample) or not found)


def rewrite(proto: ModelProto, site: Site) -> None:
    (tag,) = site.nodes
    body, position = tags.locate(proto, tag)
    pool = body.node[position]
    next(a for a in pool.attribute if a.name == "count_include_pad").i = 0
    pads = walk.attribute(pool, "pads", [])
    if not any(pads):
        return
    half, result, build = len(pads) // 2, pool.output[0], Builder(f"{pool.output[0]}/ceil_mode", walk.opset(proto))
    pool.output[0] = f"{result}/unpadded"
    spatial = build.add("Gather", build.add("Shape", pool.input[0]), build.ints(list(range(2, 2 + half))))
    one = helper.make_tensor("one", site.details, [1], [1])
    ones = build.add("ConstantOfShape", build.add("Concat", build.ints([1, 1]), spatial, axis=0), value=one)
    margins = [0, 0, *pads[:half], 0, 0, *pads[half:]]
    padded = build.add("Pad", ones, build.ints(margins)) if build.opset >= 11 else build.add("Pad", ones, pads=margins)
    window = {name: walk.attribute(pool, name) for name in ("kernel_shape", "strides", "dilations", "ceil_mode")}
    share = build.add("AveragePool", padded, **window)
    # Pads that have become data may earn a window of their own, which the original does not have.
    trimmed = build.add("Slice", share, build.ints([0] * (2 + half)), build.add("Shape", pool.output[0]))
    build.add("Mul", pool.output[0], trimmed)
    walk.insert(body, position + 1, build.ending_in(result))


def _is_exposed(node: NodeProto) -> bool:
    flags = (walk.attribute(node, name) for name in ("ceil_mode", "count_include_pad"))
    return node.op_type == "AveragePool" and all(flags) and walk.attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"


def _is_wrong(evidence: Evidence, model: Model) -> bool:
    """Every average of ones is one."""
    question = f"""<ir_version: {min(model.proto.ir_version, 8)}, opset_import: ["": {walk.opset(model.proto)}]>
        question (float[1,1,3] x) => (float[1,1,2] y)
        {{ y = AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[2], strides=[2]>(x) }}"""
    answer = evidence.run(question, {"x": np.ones((1, 1, 3), np.float32)})
    return answer is not None and not np.allclose(answer["y"], 1)


def _overhangs(node: NodeProto, dims: shapes.Dims | None) -> bool:
    """Whether a last window reaches past the pads, or could at a size that is not known."""
    kernel = walk.attribute(node, "kernel_shape")
    rank = len(kernel)
    strides, dilations = (walk.attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = walk.attribute(node, "pads", [0] * 2 * rank)
    for axis, size in enumerate(dims[2:] if dims else [None] * rank):
        if not isinstance(size, int):
            if strides[axis] > 1:
                return True
            continue
        room = size + pads[axis] + pads[rank + axis] - (dilations[axis] * (kernel[axis] - 1) + 1)
        if room % strides[axis] and -(-room // strides[axis]) * strides[axis] < size + pads[axis]:
            return True
    return False
