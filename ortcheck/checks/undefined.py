"""Recognizes differences between a target and the host that are not the target's fault.

Either ONNX leaves the result undefined, or the host is the machine that is wrong.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.metrics.difference import worst_output
from ortcheck.graph import tags, walk, weights
from ortcheck.graph.walk import Array
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.oracle import Oracle
from ortcheck.rules.lowerings import NodeWithInputs, by_onnx_reference

_MAX_NODES = 3  # a fault with more nodes has not been narrowed down to one operator
_ADVICE = "so machines may differ. Keep such values away from this node."


def why_not_a_fault(comparison: Comparison, fault: Fault) -> str | None:
    """Explain why the target is not to blame for a difference, or return None if it is."""
    case = fault.case
    if fault.mismatch.failure or fault.culprits or fault.provider is None or not case.samples:
        return None
    nodes = [node for node in case.model.index.nodes if tags.of(node) in fault.nodes]
    if not 0 < len(nodes) <= _MAX_NODES:
        return None
    names = sorted({name for node in nodes for name in node.input if name})
    stored = {
        name: weights.array(tensor, case.model.folder)
        for name, tensor in walk.constants(case.model.proto).items()
        if name in names
    }
    computed = comparison.runtime.probe(case.model, case.samples, [name for name in names if name not in stored])
    values = {**stored, **computed.get(case.samples[0], {})}
    for node in nodes:
        operands = [values.get(name) for name in node.input]
        if not all(isinstance(value, np.ndarray) for name, value in zip(node.input, operands, strict=True) if name):
            return None
        if undefined := _undefined(node, [value for value in operands if value is not None]):
            return f"ONNX does not define {undefined}, {_ADVICE}"
        if len(case.model.index.working) == 1 and _is_host_wrong(comparison, fault, node, operands):
            return f"onnx.reference agrees with {fault.provider}, so it is this machine that is wrong."
    return None


def _undefined(node: NodeProto, operands: Sequence[Array]) -> str | None:
    """Name what ONNX leaves undefined about a node with these input values, or return None if its result is defined."""
    x = operands[0]
    if node.op_type in ("Cast", "CastLike") and x.dtype.kind == "f":
        to = (
            operands[-1].dtype
            if node.op_type == "CastLike"
            else helper.tensor_dtype_to_np_dtype(walk.attribute(node, "to"))
        )
        if to.kind in "iu" and not _fits(np.trunc(x.astype(np.float64)), to):
            return f"the cast of a float that does not fit into {to}"
    if node.op_type == "Pow" and x.dtype.kind in "iu":
        with np.errstate(all="ignore"):
            if not _fits(np.float_power(x, operands[1]), x.dtype):
                return "an integer power that overflows"
    if (
        node.op_type in ("ReduceMax", "ReduceMin", "Hardmax", "ArgMax", "ArgMin")
        and x.dtype.kind == "f"
        and np.isnan(x).any()
    ):
        return f"{node.op_type} of NaN"
    if node.op_type == "TopK" and not walk.attribute(node, "sorted", 1):
        return "the order of a TopK that is not sorted"
    return None


def _fits(values: Array, dtype: np.dtype[np.integer]) -> bool:
    limits = np.iinfo(dtype)
    return bool(((values >= limits.min) & (values <= limits.max)).all())


def _is_host_wrong(comparison: Comparison, fault: Fault, node: NodeProto, operands: Sequence[Array | None]) -> bool:
    """Return True if `onnx.reference` gives exactly the target's result for a single node on integers."""
    if operands[0] is None or operands[0].dtype.kind not in "iu":  # in float16 it would round as the target does
        return False
    reference = by_onnx_reference(NodeWithInputs(node, walk.opset(fault.case.model.proto), operands))
    at_its_level = comparison.against(
        replace(comparison.candidate, options=replace(comparison.candidate.options, level=fault.mismatch.level))
    )
    got = Oracle(at_its_level, fault.mismatch).run(fault.case).outputs(fault.case.samples[0])
    return reference is not None and got is not None and not worst_output({node.output[0]: reference}, got)[1]
