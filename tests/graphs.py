"""Builds, edits and runs small graphs below the level of a whole check."""

import numpy as np
from onnx import helper, numpy_helper, parser

from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.repair.edits import Rewrite, edited
from ortcheck.rules import Evidence, rules_for

RULES = {rule.name: rule for rule in (*rules_for("session"), *rules_for("model"))}
LOCAL = ', "local": 1'
FUNCTION = '<domain: "local", opset_import: ["": 17, "local": 1]>'


def load(ort, source):
    proto = parser.parse_model(source) if isinstance(source, str) else source
    tags.add(proto)
    return Model(proto, ort.folder)


def run(ort, model, **values):
    return Evidence(ort, ()).run(model, values)


def rewritten(ort, name, model):
    return edited(model, [Rewrite(RULES[name], site) for site in RULES[name].pattern(model, Evidence(ort, ()))])


def branches(first, second):
    return f"""y = If(c) <then_branch = yes () => (float[] a) {{ {first} }},
                          else_branch = no () => (float[] b) {{ {second} }}>"""


def pruned(name, dense, *, by_coordinates=False):
    indices = np.argwhere(dense) if by_coordinates else np.flatnonzero(dense)
    values = numpy_helper.from_array(dense[dense != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices, f"{name}_indices"), dense.shape)


def weights_of(*shape):
    random = np.random.default_rng(3)
    return np.float32(random.standard_normal(shape) * (random.random(shape) < 0.5))


def hold(body, tensor, place):
    if place == "initializer":
        body.sparse_initializer.append(tensor)
    else:
        body.node.insert(0, helper.make_node("Constant", [], [tensor.values.name], sparse_value=tensor))
