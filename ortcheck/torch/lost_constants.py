"""Runs the dynamo exporter's optimizer, and rejects the result if the optimizer dropped a small constant.

The optimizer removes `x + 0` and `x * 1`, and also does so for a constant that is only close to 0 or 1, such as the
epsilon in `log(x + 1e-9)`. Running the model shows the difference only if `x` is almost zero, so the constants in the
graphs before and after optimization are compared instead.
"""

from typing import Any

import onnx_ir

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}  # the operand that makes each operator a no-op
_NEAR = 1e-4  # wide enough to cover every constant that the optimizer treats as 0 or 1


class LostConstantError(Exception):
    """The error raised when the dynamo exporter's optimizer dropped a constant that affects the result."""


def optimize(program: Any) -> None:
    """Optimize a `torch.onnx.ONNXProgram` in place, and raise `LostConstantError` if a constant near 0 or 1 is lost."""
    before = _nearly_neutral(program.model)
    program.optimize()
    if lost := before - _nearly_neutral(program.model):
        operator, constant = min(lost)
        raise LostConstantError(f"its optimizer dropped the constant {constant} from a node of type {operator}")


def _nearly_neutral(model: onnx_ir.Model) -> set[tuple[str, str]]:
    """Return (operator type, constant) for each Add, Sub, Mul or Div whose scalar constant makes it almost a no-op.

    The constant is rounded to six digits, because folding a Cast may change its later digits.
    """
    found = set()
    for node in model.graph.all_nodes():
        if node.op_type not in _NEUTRAL:
            continue
        scalars = [scalar for scalar in map(_scalar, node.inputs) if scalar is not None]
        if len(scalars) == 1 and 0 < abs(scalars[0] - _NEUTRAL[node.op_type]) < _NEAR:
            found.add((node.op_type, f"{scalars[0]:.6g}"))
    return found


def _scalar(value: onnx_ir.Value | None) -> float | None:
    """Return the value of a single-element float constant, looking through Cast nodes, or None for any other value."""
    while value and (producer := value.producer()) and producer.op_type in ("Cast", "CastLike"):
        value = producer.inputs[0]
    tensor = onnx_ir.convenience.get_const_tensor(value) if value else None
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return None
    return float(tensor.numpy().item())
