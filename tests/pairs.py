"""A small reference model, and conversions of it: healthy ones, and ones that are wrong at a known node."""

from pathlib import Path

import numpy as np
import onnx
from models import write
from onnx import TensorProto, helper, numpy_helper

import ortcheck

WIDTH = 16
X = {"x": np.random.default_rng(0).standard_normal((4, 6, WIDTH), np.float32)}


def blocks(count=3, opset=17):
    """Residual feed-forward blocks. The nodes of block 1 are `norm1`, `up1`, `relu1`, `down1` and `sum1`."""
    random = np.random.default_rng(1)
    nodes, weights, x = [], {}, "x"
    for i in range(count):
        weights |= {f"gain{i}": random.normal(1, 0.1, WIDTH)}
        weights |= {f"{name}{i}": random.normal(0, 0.25, (WIDTH, WIDTH)) for name in ("w_up", "w_down")}
        result = "y" if i == count - 1 else f"sum{i}_out"
        nodes += [
            helper.make_node("LayerNormalization", [x, f"gain{i}"], [f"norm{i}_out"], f"norm{i}"),
            helper.make_node("MatMul", [f"norm{i}_out", f"w_up{i}"], [f"up{i}_out"], f"up{i}"),
            helper.make_node("Relu", [f"up{i}_out"], [f"relu{i}_out"], f"relu{i}"),
            helper.make_node("MatMul", [f"relu{i}_out", f"w_down{i}"], [f"down{i}_out"], f"down{i}"),
            helper.make_node("Add", [x, f"down{i}_out"], [result], f"sum{i}"),
        ]
        x = result
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", "T", WIDTH])] for name in "xy"]
    tensors = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "blocks", *ends, tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def node(model, name):
    return next(found for found in model.graph.node if found.name == name)


def with_weights(model, **changes):
    """Each keyword is a weight, and a function of its values."""
    for tensor in model.graph.initializer:
        if tensor.name in changes:
            values = changes[tensor.name](numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(values, np.float32), tensor.name))
    return model


def renamed(model):
    """With no inner name left. A node's name is in capitals, so that a test still knows it."""
    graph, numbers = model.graph, {}
    kept = {value.name for value in (*graph.input, *graph.output)}

    def new(name):
        return name if name in kept else numbers.setdefault(name, f"t{len(numbers)}")

    for one in graph.node:
        one.name, one.input[:], one.output[:] = one.name.upper(), map(new, one.input), map(new, one.output)
    for tensor in graph.initializer:
        tensor.name = new(tensor.name)
    return model


def check_pair(converted, reference, inputs=X, **options):
    """The result, with its files in `out`."""
    if inputs:
        np.savez("in.npz", **inputs)
        options["inputs"] = "in.npz"
    model = converted if isinstance(converted, Path) else write(converted)
    original = reference if isinstance(reference, Path) else write(reference, "reference.onnx")
    return ortcheck.check(model, reference=original, **{"tool": "none", "out": "out", **options}).results[0]


def outputs(path, inputs=X):
    """At default options, with no part of ortcheck."""
    import onnxruntime

    return onnxruntime.InferenceSession(str(path)).run(None, inputs)


def relative_l2(path, reference="reference.onnx", inputs=X):
    (got, *_), (want, *_) = outputs(path, inputs), outputs(reference, inputs)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def operators(path):
    return [one.op_type for one in onnx.load(path).graph.node]
