"""Runs the dynamo exporter's optimizer, and refuses its result if it dropped an epsilon.

That optimizer removes `x + 0` and `x * 1`, and takes a constant that is close to 0 or 1 for the same. A sample shows
the loss only if it makes `x` vanish, so the graph is read instead.
"""

from typing import Any

import onnx_ir

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_NEAR = 1e-4  # the optimizer's own tolerance is within this


class LostConstantError(Exception):
    """The optimized model computes another formula."""


def optimize(program: Any) -> None:
    """Optimize a `torch.onnx.ONNXProgram` in place."""
    before = _nearly_neutral(program.model)
    program.optimize()
    if lost := before - _nearly_neutral(program.model):
        operator, constant = min(lost)
        raise LostConstantError(f"its optimizer dropped the constant {constant} from an operator {operator}")


def _nearly_neutral(model: onnx_ir.Model) -> set[tuple[str, str]]:
    """Each operator and scalar operand that changes the other operand a little. Rounded, as a Cast may be folded."""
    found = set()
    for node in model.graph.all_nodes():
        if node.op_type not in _NEUTRAL:
            continue
        scalars = [scalar for scalar in map(_scalar, node.inputs) if scalar is not None]
        if len(scalars) == 1 and 0 < abs(scalars[0] - _NEUTRAL[node.op_type]) < _NEAR:
            found.add((node.op_type, f"{scalars[0]:.6g}"))
    return found


def _scalar(value: onnx_ir.Value | None) -> float | None:
    while value and (maker := value.producer()) and maker.op_type in ("Cast", "CastLike"):
        value = maker.inputs[0]
    tensor = onnx_ir.convenience.get_const_tensor(value) if value else None
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return None
    return float(tensor.numpy().item())
