"""Builds the sample models beside this file: python samples/build.py

Each is a tiny ConvNeXt-V2 with seeded random weights, laid out as PyTorch exports it.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper


class ConvNext:
    def __init__(self, opset: int, width: int = 16, depth: int = 2) -> None:
        self.opset, self.width, self.depth = opset, width, depth
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def node(self, name: str, *inputs: str, **attributes: Any) -> str:
        """The operator is the name's last part, less a suffix such as `_1`."""
        op = name.rpartition("/")[2].partition("_")[0]
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def constant(self, name: str, value: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def weight(self, name: str, *shape: int, mean: float = 0) -> str:
        return self.constant(name, self.random.normal(mean, 0.2, shape))

    def linear(self, scope: str, x: str, before: int, after: int) -> str:
        product = self.node(f"{scope}/MatMul", x, self.weight(f"{scope}.weight", before, after))
        return self.node(f"{scope}/Add", self.weight(f"{scope}.bias", after), product)

    def layer_norm(self, scope: str, x: str, exponent: int) -> str:
        centred = self.node(f"{scope}/Sub", x, self.node(f"{scope}/ReduceMean", x, axes=[-1]))
        power = self.node(f"{scope}/Pow", centred, self.constant(f"{scope}.exponent", exponent))
        moment = self.node(f"{scope}/ReduceMean_1", power, axes=[-1])
        spread = self.node(f"{scope}/Sqrt", self.node(f"{scope}/Add", moment, self.constant(f"{scope}.eps", 1e-6)))
        normal = self.node(f"{scope}/Div", centred, spread)
        scaled = self.node(f"{scope}/Mul", normal, self.weight(f"{scope}.weight", self.width, mean=1))
        return self.node(f"{scope}/Add_1", scaled, self.weight(f"{scope}.bias", self.width))

    def gelu(self, scope: str, x: str) -> str:
        erf = self.node(f"{scope}/Erf", self.node(f"{scope}/Div", x, self.constant(f"{scope}.root2", 2**0.5)))
        product = self.node(f"{scope}/Mul", x, self.node(f"{scope}/Add", erf, self.constant(f"{scope}.one", 1)))
        return self.node(f"{scope}/Mul_1", product, self.constant(f"{scope}.half", 0.5))

    def energy(self, scope: str, x: str) -> str:
        return self.node(f"{scope}/ReduceL2", x, axes=[1, 2])

    def response_norm(self, scope: str, x: str) -> str:
        energy = self.energy(scope, x)
        mean = self.node(f"{scope}/ReduceMean", energy, axes=[-1])
        share = self.node(f"{scope}/Div", energy, self.node(f"{scope}/Add", mean, self.constant(f"{scope}.eps", 1e-6)))
        gain = self.weight(f"{scope}.weight", 1, 1, 1, 4 * self.width)
        return self.node(f"{scope}/Add_1", self.node(f"{scope}/Mul_1", gain, self.node(f"{scope}/Mul", x, share)), x)

    def block(self, scope: str, x: str, exponent: int) -> str:
        width = self.width
        kernel = self.weight(f"{scope}/dwconv.weight", width, 1, 7, 7)
        y = self.node(f"{scope}/dwconv/Conv", x, kernel, group=width, kernel_shape=[7, 7], pads=[3] * 4)
        y = self.layer_norm(f"{scope}/norm", self.node(f"{scope}/Transpose", y, perm=[0, 2, 3, 1]), exponent)
        y = self.gelu(f"{scope}/act", self.linear(f"{scope}/pwconv1", y, width, 4 * width))
        y = self.linear(f"{scope}/pwconv2", self.response_norm(f"{scope}/grn", y), 4 * width, width)
        return self.node(f"{scope}/Add", x, self.node(f"{scope}/Transpose_1", y, perm=[0, 3, 1, 2]))

    def model(self, batch: int | str, last_exponent: int = 2) -> ModelProto:
        stem = self.weight("/stem.weight", self.width, 3, 4, 4)
        x = self.node("/stem/Conv", "image", stem, kernel_shape=[4, 4], strides=[4, 4])
        for number in range(self.depth):
            x = self.block(f"/blocks.{number}", x, last_exponent if number == self.depth - 1 else 2)
        self.linear("/head", self.node("/ReduceMean", x, axes=[2, 3], keepdims=0), self.width, 10)
        self.nodes[-1].output[0] = "logits"
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [batch, 3, 32, 32])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, 10])
        graph = helper.make_graph(self.nodes, "convnext", [image], [logits], self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=helper.find_min_ir_version_for(opsets), opset_imports=opsets)


class LoudConvNext(ConvNext):
    """Its activations reach the hundreds, as those of trained ones do, and its response norm is written out."""

    def weight(self, name: str, *shape: int, mean: float = 0) -> str:
        gain = 40 if name.endswith(("dwconv.weight", "pwconv1.weight")) else 1
        return self.constant(name, gain * self.random.normal(mean, 0.2, shape))

    def energy(self, scope: str, x: str) -> str:
        squares = self.node(f"{scope}/Pow", x, self.constant(f"{scope}.exponent", 2))
        return self.node(f"{scope}/Sqrt", self.node(f"{scope}/ReduceSum", squares, axes=[1, 2]))


def with_batch_made_dynamic(model: ModelProto) -> ModelProto:
    """What people do to a model that was exported for one image. The inner annotations still say 1."""
    model = onnx.shape_inference.infer_shapes(model)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def build(folder: Path) -> None:
    models = {
        "convnext": ConvNext(11).model("batch"),
        "convnext_dynamic_batch": with_batch_made_dynamic(ConvNext(17).model(1)),
        "convnext_fourth_power": ConvNext(17).model("batch", last_exponent=4),
        "convnext_loud": LoudConvNext(12).model("batch"),
    }
    for name, model in models.items():
        onnx.checker.check_model(model)
        onnx.save(model, folder / f"{name}.onnx")


if __name__ == "__main__":
    build(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
