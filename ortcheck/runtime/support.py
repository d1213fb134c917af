"""Decide whether a failure means that the runtime lacks support for something, or that the model is invalid.

The decision is based on ONNX Runtime's error message and on the ONNX operator schemas.
"""

import re
from dataclasses import dataclass
from enum import StrEnum

from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.results import Kind
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure


class Lack(StrEnum):
    """What a runtime does not support. The values appear in the `lacks` field of a report."""

    IR_VERSION = "the IR version"
    OPSET = "the opset"
    OPERATOR = "an operator"
    CUSTOM_OPERATOR = "a custom operator"
    TRAINING_OPERATOR = "a training operator"
    KERNEL = "a kernel"
    FEATURE = "a feature"
    """A kernel exists, but does not support these attributes, types or shapes."""


@dataclass(frozen=True)
class Gap:
    """The support that a runtime is missing to run a model."""

    lack: Lack
    node: NodeProto | None = None
    """A node that uses the unsupported operator, if the error message names an operator."""
    is_certain: bool = True
    """False if the error could also mean an invalid model. Only a release that runs the model can settle that."""


_MISSING = {
    r"Unsupported model IR version|Unknown model file format version": Lack.IR_VERSION,
    r"official support for domain|only \*guarantees\* support": Lack.OPSET,
    r"is not a registered function/op": Lack.CUSTOM_OPERATOR,
    r"Could not find an implementation|Failed to find kernel|not currently registered": Lack.KERNEL,
}
_UNKNOWN_OPERATOR = re.compile(r"No Op registered for (\w+) with domain_version of (\d+)")
_OPERATOR_NAMES = (
    r"(\w+)(?:\(-?\d+\))? is not a registered",
    r"No Op registered for (\w+)",
    r"implementation for (?:the node .*:)?(\w+)\(\d+\)",
    r"Failed to find kernel for (?:[\w.]*\.)?(\w+)",
    r".*while running (\w+) node",  # with nested subgraphs, the innermost node is named last
    r"In Node, \(\".*?\", (\w+),",
    r"Op \((\w+)\)|for operator (\w+)|of operator \((\w+)\)",
)
# Node and tensor names. They are removed before matching, because a name may contain a word such as "unsupported".
_NAMES = re.compile(r"In Node, .* , Error|([Nn]ode|input parameter) \(.*?\)|(?<!\w)'.*?'(?!\w)")
_REFUSAL = re.compile(
    r"\bun(supported|implemented)\b"
    r"|(\bnot|n't)( \w+){0,2} (support|supported|implemented)\b|\bNOT_IMPLEMENTED\b|\bno support\b"
    r"|\bonly\b.{0,120}\b(supports?|supported|implemented)\b|\b(supports?|supported|implemented) only\b",
    re.IGNORECASE,
)
_INVALID = re.compile(r"\b[Ii]nvalid\b|INVALID_GRAPH|InferenceError")
# Load errors that are ambiguous: the node is invalid, or it uses a feature that a later release added to its operator.
_NODE_REJECTED = re.compile(
    r"Exception during initialization|InferenceError|Unrecognized attribute|not in range \[min="
    r"|of operator \(\w+\) .* is invalid|Invalid tensor data type|Sparse indices"
)
_TRAINING_DOMAINS = ("ai.onnx.preview.training", "ai.onnx.training")
_TRAINING_OPERATORS = re.compile(r"\w+(Grad|Grad_\w+|Optimizer|OptimizerV2)|YieldOp|PythonOp|InPlaceAccumulator\w*")
# ONNX Runtime has these operators at every opset, whatever the standard says.
_UNLISTED_OPERATORS = ("LayerNormalization", "SimplifiedLayerNormalization")
_OLDEST_OPSET = 7  # the oldest opset that ONNX Runtime loads
# Name endings of the string attributes that select one of a fixed set of values.
_CHOICES = ("mode", "reduction", "direction", "auto_pad", "approximate")


def lack(failure: Failure) -> Lack | None:
    """Return which IR version, opset, operator or kernel support the failure shows to be missing, as a `Lack`.

    Returns None for any other failure, including a kernel that exists but lacks a feature. `gap` detects that case.
    """
    if unknown := _UNKNOWN_OPERATOR.search(failure.message):
        return Lack.OPERATOR if _exists(unknown[1], int(unknown[2])) else None
    message = _NAMES.sub(" ", failure.message)
    for pattern, what in _MISSING.items():
        if re.search(pattern, message):
            return what
    return Lack.KERNEL if failure.kind == Kind.LOAD_ERROR and "NOT_IMPLEMENTED" in message else None


def gap(model: Model, failure: Failure) -> Gap | None:
    """Return the missing runtime support that explains a load or run failure, or None if it has another cause."""
    if failure.kind not in (Kind.LOAD_ERROR, Kind.RUN_ERROR):
        return None
    node = _node_named_in(model, failure)
    if missing := lack(failure):
        if node and missing is Lack.CUSTOM_OPERATOR:
            missing = _kind_of_operator(node)
        return Gap(missing, node)
    message = _NAMES.sub(" ", failure.message)
    if _REFUSAL.search(message) and not _INVALID.search(message) and not _has_unknown_choice(model, message):
        return Gap(Lack.FEATURE, node)
    if failure.kind == Kind.LOAD_ERROR and _NODE_REJECTED.search(message):
        return Gap(Lack.FEATURE, node, is_certain=False)
    if failure.kind == Kind.RUN_ERROR and node and is_contrib_op(node):
        return Gap(Lack.FEATURE, node, is_certain=False)
    return None


def newest_opset(runtime: Runtime, up_to: int) -> int | None:
    """Return the newest opset, at most `up_to`, at which the runtime loads a one-node model, or None if none loads."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    for opset in range(min(up_to, defs.onnx_opset_version()), _OLDEST_OPSET - 1, -1):
        proto = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
        if runtime.run(Model(proto, runtime.folder), ()).failure is None:
            return opset
    return None


def is_contrib_op(node: NodeProto) -> bool:
    """Return True if the node is in one of ONNX Runtime's contrib operator domains, such as `com.microsoft`.

    Contrib operators gain inputs and attributes without a new version number.
    """
    return node.domain in ("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")


def _exists(op_type: str, version: int) -> bool:
    """Return True if the operator is defined at this opset. Otherwise the model is invalid on every release."""
    if op_type in _UNLISTED_OPERATORS:
        return True
    return any(defs.has(op_type, version, domain) for domain in ("", "ai.onnx.ml"))


def _kind_of_operator(node: NodeProto) -> Lack:
    """Classify a node that the runtime does not know as a training, standard or contrib, or custom operator."""
    if node.domain in _TRAINING_DOMAINS:
        return Lack.TRAINING_OPERATOR
    if is_contrib_op(node) and _TRAINING_OPERATORS.fullmatch(node.op_type):
        return Lack.TRAINING_OPERATOR
    if is_contrib_op(node) or defs.has(node.op_type, node.domain):
        return Lack.OPERATOR
    return Lack.CUSTOM_OPERATOR


def _node_named_in(model: Model, failure: Failure) -> NodeProto | None:
    """Return a node of the operator that the failure's message names, or None if there is no such node.

    The node that the message names is preferred. Next comes a node outside the default domain: if two domains have an
    operator of the same name, the non-standard one is more likely to be missing.
    """
    for pattern in _OPERATOR_NAMES:
        if match := re.search(pattern, failure.message):
            op_type = next(filter(None, match.groups()))
            nodes = [node for node in walk.all_nodes(model.proto) if node.op_type == op_type]
            return max(nodes, key=lambda node: (node.name == failure.node, bool(node.domain)), default=None)
    return None


def _has_unknown_choice(model: Model, message: str) -> bool:
    """Return True if the message mentions an attribute, such as `mode`, whose value the ONNX standard does not list.

    An error such as "only 'DCR' and 'CRD' modes are supported" then means an invalid model, not a missing feature.
    """
    words = message.lower()
    for node in walk.all_nodes(model.scopes.proto):
        version = walk.opset(model.proto)
        if node.domain not in walk.STANDARD_DOMAINS or not defs.has(node.op_type, version):
            continue
        described = defs.get_schema(node.op_type, version).attributes
        for attribute in node.attribute:
            is_choice = attribute.type == AttributeProto.STRING and attribute.name.endswith(_CHOICES)
            if is_choice and attribute.name in described and attribute.name.rpartition("_")[2] in words:
                choices = re.findall(r"\w+", described[attribute.name].description)
                if choices and attribute.s.decode(errors="replace") not in choices:
                    return True
    return False
