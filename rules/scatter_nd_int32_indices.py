"""ScatterND and GatherND take only int64 indices, and these are int32, as PyTorch's dynamo exporter writes them for
torch.istft. Casting them is exact.

    ScatterND(data, indices, updates)  ->  ScatterND(data, Cast<to=int64>(indices), updates)
"""

from collections.abc import Iterator

from onnx import ModelProto, TensorProto

from ortcheck.graph import tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.rules import Evidence, Site

STAGE = "model"
EXAMPLE = """
<ir_version: 8, opset_import: ["": 18]>
example (float[5] x, float[2] updates) => (float[5] y)
<int32[2,1] indices = {3, 0}>
{
    y = ScatterND(x, indices, updates)
}
"""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    nodes = [
        node for node in walk.all_nodes(model.proto) if node.op_type in ("ScatterND", "GatherND") and not node.domain
    ]
    constants = walk.sure_constants(model.proto) if nodes else {}
    for node in nodes:
        stored, inferred = constants.get(node.input[1]), model.types.get(node.input[1])
        if (stored.data_type if stored else inferred and inferred.tensor_type.elem_type) == TensorProto.INT32:
            yield Site(tags.within([node]), kind="load-error")


def rewrite(proto: ModelProto, site: Site) -> None:
    (tag,) = site.nodes
    body, position = tags.locate(proto, tag)
    node = body.node[position]
    build = Builder(f"{node.output[0]}/indices", walk.opset(proto))
    node.input[1] = build.add("Cast", node.input[1], to=TensorProto.INT64)
    walk.insert(body, position, build.nodes)
