"""Operators written in plainer ones, one family to a file. A lowering is a second opinion on a kernel, and its repair.

A lowering's module has:

- a docstring, with the rewrite as an equation;
- `OPERATORS`, the names of those that it lowers;
- perhaps `DOMAIN`, if they are not ONNX's own;
- `covers(node)`, true for a valid node whose attributes it knows. No other node is ever lowered;
- perhaps `is_risky(node)`, true for such a node if kernels get it wrong. By default, all are;
- `lower(use, *operands)`, which returns the result as a `Tensor`. It must be right at every size, so it takes from the
  values in `use` only what a model fixes, such as ranks and the shape of a kernel. It raises `NoOpinionError` where the
  specification does not decide. float16 operands reach it as float32;
- perhaps `independent_result(use)`, the result by numpy or `onnx.reference`, or None.
  Without one, a difference only warns;
- perhaps `variety(use)`, which is equal for uses that need only one trial. By default that takes equal shapes;
- perhaps `is_unusual(use)`, true for what frameworks refuse. If only an invented sample leads there, it only warns;
- perhaps `trial_inputs(node, weight)`, first operands to invent, where real ones cannot be had or other sizes matter.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, checker, helper, shape_inference

from ortcheck.graph import shapes, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample

FIRST_OPSET = 11
"""Older ones lack what a lowering is written with, such as Range."""
_SMALL = 16  # elements of an operand whose values are part of a node's configuration


class NotCoveredError(Exception):
    """The node has no lowering for these operands."""


@dataclass(frozen=True, eq=False)
class Use:
    """A node, with values of its operands. An operand that is left out is None."""

    node: NodeProto
    opset: int
    operands: Sequence[Array | None]
    constants: frozenset[int] = frozenset()
    """The positions of the operands that never change."""
    is_generated: bool = False
    """Whether the first operand was made up, and not read from a run."""
    sample: Sample | None = None
    """The sample that the operands were read on."""
    nudge: float = 0
    """Added to a coordinate before it is rounded, to see whether a result hangs on a tie."""

    @property
    def x(self) -> Array:
        """The first operand."""
        assert self.operands[0] is not None
        return self.operands[0]

    def operand(self, position: int) -> Array | None:
        """None if it is left out, or empty, which for Resize means the same."""
        value = self.operands[position] if position < len(self.operands) else None
        return value if value is not None and value.size else None

    def attribute(self, name: str, default: Any = None) -> Any:
        """Text comes as a `str`."""
        return attribute(self.node, name, default)

    @property
    def configuration(self) -> Hashable:
        """Equal for uses that a kernel treats alike. Raises `NoOpinionError` if the operands do not suit the node."""
        settings = [
            value.tobytes() for value in self.operands[1:] if value is not None and _is_setting(value, self.node)
        ]
        variety = lowering_of(self.node).variety(self)
        return attributes_key(self.node), self.x.dtype, self.x.ndim, len(self.operands), tuple(settings), variety

    @property
    def feeds(self) -> dict[str, Array]:
        """For the models of `alone` and `lowered`."""
        return {f"in{position}": value for position, value in enumerate(self.operands) if value is not None}

    def alone(self) -> ModelProto:
        """A model of this node only."""
        return self._model([self._renamed()], self.opset)

    @property
    def is_valid(self) -> bool:
        """Whether onnx's checker and its shape inference accept the node with these operands."""
        model = self.alone()
        model.graph.ClearField("output")  # it has no type, which the checker would object to
        try:
            checker.check_model(model, full_check=True)
        except (checker.ValidationError, shape_inference.InferenceError):
            return False
        return True

    def lowered(self) -> ModelProto:
        """The same model, with the lowering in place of the node."""
        opset = max(self.opset, FIRST_OPSET)
        return self._model(replace(self, node=self._renamed()).lowering_nodes(opset), opset)

    def lowering_nodes(self, opset: int) -> list[NodeProto]:
        """They read the node's operands, and make its result."""
        if not lowering_of(self.node).covers(self.node):
            raise NotCoveredError
        build = Builder(f"{self.node.output[0]}/lowered", opset)
        operands = []
        for name, value in zip(self.node.input, self.operands, strict=True):
            operand = None if value is None else Tensor(build, name)
            is_half = value is not None and value.dtype == np.float16
            operands.append(operand.to(np.float32) if operand and is_half else operand)
        result = lowering_of(self.node).lower(self, *operands)
        if self.x.dtype == np.float16:
            result = result.to(np.float16)
        if not build.nodes or build.nodes[-1].output[0] != result.name:
            result.op("Identity")
        return build.ending_in(self.node.output[0])

    def _renamed(self) -> NodeProto:
        node = NodeProto(
            op_type=self.node.op_type, domain=self.node.domain, output=["out"], attribute=self.node.attribute
        )
        node.input.extend("" if value is None else f"in{position}" for position, value in enumerate(self.operands))
        return node

    def _model(self, nodes: list[NodeProto], opset: int) -> ModelProto:
        (first, x), *others = self.feeds.items()
        inputs = [shapes.declare(first, x, [None] * x.ndim)]
        inputs += [shapes.declare(name, value, value.shape) for name, value in others]
        graph = helper.make_graph(nodes, "kernel", inputs, [ValueInfoProto(name="out")])
        opsets = [helper.make_opsetid("", opset)]
        ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        opsets += [helper.make_opsetid(node.domain, 1) for node in nodes if node.domain not in walk.STANDARD_DOMAINS]
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Text comes as a `str`."""
    value = walk.attribute(node, name, default)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def attributes_key(node: NodeProto) -> Hashable:
    """Equal for nodes of one operator with the same attributes."""
    return node.op_type, tuple(sorted((one.name, str(walk.attribute(node, one.name))) for one in node.attribute))


def _is_setting(value: Array, node: NodeProto) -> bool:
    """Sizes, pads and scales, unlike a small weight."""
    return value.size <= _SMALL and (value.dtype.kind == "i" or node.op_type == "Resize")


def _shapes(use: Use) -> Hashable:
    return tuple(value.shape for value in use.feeds.values())


@dataclass(frozen=True)
class Lowering:
    """The parts of one lowering's module."""

    domains: Collection[str]
    covers: Callable[[NodeProto], bool]
    is_risky: Callable[[NodeProto], bool]
    lower: Callable[..., Tensor]
    independent_result: Callable[[Use], Array | None]
    variety: Callable[[Use], Hashable]
    is_unusual: Callable[[Use], bool]
    trial_inputs: Callable[[NodeProto, Array | None], list[Array]]


@cache
def lowerings() -> dict[str, Lowering]:
    """By operator."""
    found: dict[str, Lowering] = {}
    for file in pkgutil.iter_modules(__path__):
        if not file.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{file.name}")
            lowering = Lowering(
                [module.DOMAIN] if hasattr(module, "DOMAIN") else walk.STANDARD_DOMAINS,
                module.covers,
                getattr(module, "is_risky", lambda node: True),
                module.lower,
                getattr(module, "independent_result", lambda use: None),
                getattr(module, "variety", _shapes),
                getattr(module, "is_unusual", lambda use: False),
                getattr(module, "trial_inputs", lambda node, weight: []),
            )
            found |= dict.fromkeys(module.OPERATORS, lowering)
    return found


def lowering_of(node: NodeProto) -> Lowering:
    """For one of the operators in `lowerings`."""
    return lowerings()[node.op_type]


def by_onnx_reference(use: Use) -> Array | None:
    """Only for an operator that it is known to get right: it is silently wrong on several."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    try:
        (result,) = ReferenceEvaluator(use.alone()).run(None, use.feeds)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        return None
    return np.asarray(result)
