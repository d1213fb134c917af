"""Runs ONNX Runtime's float16 converter as an offline tool.

For this tool, `steps` lists the operators that the converter keeps in float32 by default, and `skipped` holds the names
of further nodes to keep in float32.
"""

import textwrap

from onnx import TensorProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.variants.tool import Tool

_IMPORTS = """\
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

"""
# The converter's `node_block_list` takes node names, so unnamed nodes are given one first.
_NAME_NODES = """\
model = onnx.load(source)
for node in model.graph.node:
    node.name = node.name or node.output[0]
onnx.save(model, target{saving})
source = target
"""
# These operators only store, move or cast values, so a float16 result does not mean that they compute in float16.
_DATA_MOVEMENT_OPERATORS = frozenset(
    "Cast Concat Constant Expand Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze".split()
)
_UNDO_ROUNDING = """\
# The converter rounds to float16 between two float32 nodes too. Undo that.
casts = [node for node in model.graph.node if node.name not in names]
wide = {cast.output[0]: cast.input[0] for cast in casts if cast.attribute[0].i == onnx.TensorProto.FLOAT16}
for cast in casts:
    if cast.input[0] in wide:
        cast.CopyFrom(onnx.helper.make_node("Identity", [wide[cast.input[0]]], cast.output, cast.name))
OnnxModel(model).prune_graph()
"""


class Float16(Tool):
    """The float16 converter, `onnxruntime.transformers.float16.convert_float_to_float16`.

    It is taken from ortcheck's own ONNX Runtime, because the environment of another release usually lacks `onnx`.
    """

    title = "float16"
    setup = (
        "import onnxruntime.transformers.onnx_model\n"
        "from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST as steps"
    )
    install_hint = "pip install --upgrade onnxruntime sympy"
    lowers_precision = True

    def script(self) -> str:
        saving = ", save_as_external_data=True" if self.needs_external_data else ""
        ending = f"OnnxModel(model).topological_sort()\nonnx.save(model, target{saving})\n"
        return _IMPORTS + self._conversion(saving) + ending

    def _conversion(self, saving: str) -> str:
        """Return the script lines that convert the model to float16 and keep the `skipped` nodes in float32.

        `saving` holds extra arguments for `onnx.save`. The converter is given a path, because it cannot infer the
        shapes of an in-memory model of over 2 GB.
        """
        if not self.skipped:
            return "model = convert_float_to_float16(source, keep_io_types=True)\n"
        nodes = self.model.proto.graph.node
        listed = "".join(f"{label!a},\n" for label in map(walk.label, nodes) if label in self.skipped)
        naming = "" if all(node.name for node in nodes) else _NAME_NODES.format(saving=saving)
        return (
            naming
            + "names = {node.name for node in onnx.load(source, load_external_data=False).graph.node}\n"
            + f"node_block_list = [\n{textwrap.indent(listed, '    ')}]\n"
            + "model = convert_float_to_float16(source, keep_io_types=True, node_block_list=node_block_list)\n"
            + _UNDO_ROUNDING
        )

    def __str__(self) -> str:
        noun = "node" if len(self.skipped) == 1 else "nodes"
        return f"the float16 converter, with {len(self.skipped)} {noun} kept in float32"


def computes_in_half(model: Model) -> bool:
    """Return True if any node of `model` computes in float16.

    Weights that are only stored in float16, and are cast before use, do not count.
    """
    if not _mentions_half(model):
        return False
    scopes = model.scopes
    nodes = [node for node in walk.all_nodes(scopes.proto) if node.op_type not in _DATA_MOVEMENT_OPERATORS]
    results = [name for name in walk.outputs_of(nodes) if name not in model.index.constant]
    return any(scopes.element_type(name) == TensorProto.FLOAT16 for name in results)


def _mentions_half(model: Model) -> bool:
    """Return True if any input, stored tensor, or `to` or `dtype` attribute of `model` is float16.

    This quick test avoids type inference on a model that is all float32.
    """
    types = [value.type.tensor_type.elem_type for value in model.proto.graph.input]
    types += [tensor.data_type for tensor in walk.all_tensors(model.proto)]
    types += [attribute.i for attribute in walk.all_attributes(model.proto) if attribute.name in ("to", "dtype")]
    return TensorProto.FLOAT16 in types
