"""Loads the lowerings. A lowering is an operator rewritten with simpler operators.

A lowering serves to cross-check the operator's kernel, and replaces the node if the kernel is wrong. Each file here
covers one family of operators, unless its name starts with `_`.
A `use` is a `NodeWithInputs`: a node together with values for its inputs.

A lowering's module defines:

- A docstring that shows the rewrite as an equation.
- `OPERATORS`: the names of the operators that it lowers.
- `covers(node)`: returns True for a valid node whose attributes the lowering supports. No other node is lowered.
- `lower(use, *operands)`: builds the replacement nodes and returns their result as a `Tensor`, or as a list for an
  operator with several outputs. Only the first output is cross-checked. The nodes must be
  correct at every input size, so they may depend only on properties of `use` that the model fixes, such as ranks and
  the kernel shape. It raises `NotCoveredError` for unsupported operands, and where the ONNX specification is ambiguous.
  float16 operands are cast to float32 before the call.

It may also define:

- `DOMAINS`: the operators' domains, if that is not just the standard ONNX domain.
- `is_risky(node)`: returns True if kernels are known to get such a node wrong. Only risky nodes are cross-checked in
  every model. By default, all covered nodes are risky.
- `independent_result(use)`: returns the result computed by numpy or `onnx.reference`, or None. This decides whether the
  kernel or the lowering is right. Without it, a difference is only a warning.
- `grouping_key(use)`: returns a key that is equal for uses that can share one comparison.
  The default is the input shapes.
- `is_unusual(use)`: returns True for inputs that frameworks refuse. If only a generated sample leads to such inputs, a
  difference is only a warning.
- `generated_inputs(use)`: returns other values for the first input, for nodes whose real input cannot be read or
  whose behaviour at other sizes matters. If it cannot be read, the first input of `use` is a placeholder.
"""

import importlib
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, checker, helper, shape_inference

from ortcheck.graph import shapes, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.tensor import Tensor
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample

FIRST_OPSET = 11
"""The oldest opset that has all the operators that lowerings use, such as Range."""
_MAX_SETTING_ELEMENTS = 16  # larger operands count as data, and their values are not part of a node's configuration


class NotCoveredError(Exception):
    """The error raised when no lowering supports a node with the given attributes and operands."""


@dataclass(frozen=True, eq=False)
class NodeWithInputs:
    """A node together with concrete values for its inputs. An omitted optional input has the value None."""

    node: NodeProto
    opset: int
    operands: Sequence[Array | None]
    constants: frozenset[int] = frozenset()
    """The positions of the inputs that are constants in the model."""
    is_generated: bool = False
    """True if the first input was generated, rather than read from a run of the model."""
    sample: Sample | None = None
    """The sample that the model was run on to read the inputs."""
    nudge: float = 0
    """An offset added to nearest-neighbour coordinates before rounding, to detect results that depend on a tie."""

    @property
    def x(self) -> Array:
        """The value of the node's first input."""
        assert self.operands[0] is not None
        return self.operands[0]

    def operand(self, position: int) -> Array | None:
        """Return the value of the input at `position`, or None if that input is omitted or empty.

        For Resize, an empty input means the same as an omitted input.
        """
        value = self.operands[position] if position < len(self.operands) else None
        return value if value is not None and value.size else None

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return the node's attribute `name`, with bytes decoded to `str`, or `default` if it is absent."""
        return attribute(self.node, name, default)

    @property
    def configuration(self) -> Hashable:
        """A key that is equal for uses that a kernel should treat in the same way.

        Raises `NotCoveredError` if the operands are not valid for the node.
        """
        settings = []
        for value in self.operands[1:]:
            if value is not None and _is_setting(value, self.node):
                settings.append(value.tobytes())
        grouping_key = lowering_of(self.node).grouping_key(self)
        return attributes_key(self.node), self.x.dtype, self.x.ndim, len(self.operands), tuple(settings), grouping_key

    @property
    def feeds(self) -> dict[str, Array]:
        """The input values by name, for running the models that `alone` and `lowered` build."""
        return {f"in{position}": value for position, value in enumerate(self.operands) if value is not None}

    def alone(self) -> ModelProto:
        """Build a model that contains only this node."""
        return self._model([self._renamed()], self.opset)

    @property
    def is_valid(self) -> bool:
        """Whether onnx's checker and shape inference accept the node with these operands."""
        model = self.alone()
        model.graph.ClearField("output")  # the output has no declared type, which the checker would reject
        try:
            checker.check_model(model, full_check=True)
        except (checker.ValidationError, shape_inference.InferenceError):
            return False
        return True

    def lowered(self) -> ModelProto:
        """Build a model that contains only this node's lowering, with the same inputs and output as `alone`."""
        opset = max(self.opset, FIRST_OPSET)
        return self._model(replace(self, node=self._renamed()).lowering_nodes(opset), opset)

    def lowering_nodes(self, opset: int) -> list[NodeProto]:
        """Build the nodes that replace this node: they read the same input tensors and write the same output tensor.

        Raises `NotCoveredError` if the lowering does not support the node or its operands.
        """
        if not lowering_of(self.node).covers(self.node):
            raise NotCoveredError
        build = Builder(f"{self.node.output[0]}/lowered", opset)
        operands = []
        for name, value in zip(self.node.input, self.operands, strict=True):
            operand = None if value is None else Tensor(build, name)
            is_half = value is not None and value.dtype == np.float16
            operands.append(operand.to(np.float32) if operand and is_half else operand)
        lowered = lowering_of(self.node).lower(self, *operands)
        for name, result in zip(self.node.output, [lowered] if isinstance(lowered, Tensor) else lowered, strict=False):
            if not name:
                continue
            last = result.to(np.float16) if self.x.dtype == np.float16 else result
            # The last node is renamed, which must not affect a tensor that another output is made from.
            if (
                not build.nodes
                or build.nodes[-1].output[0] != last.name
                or (last is result and any(self.node.output[1:]))
            ):
                last.op("Identity")
            build.ending_in(name)
        if not set(walk.outputs_of([self.node])) <= set(walk.outputs_of(build.nodes)):
            raise NotCoveredError
        return build.nodes

    def _renamed(self) -> NodeProto:
        """Return a copy of the node with its inputs named as in `feeds`, and its first output named "out"."""
        node = NodeProto(op_type=self.node.op_type, domain=self.node.domain, attribute=self.node.attribute)
        node.input.extend("" if value is None else f"in{position}" for position, value in enumerate(self.operands))
        node.output.append("out")
        node.output.extend(name and f"out{position}" for position, name in enumerate(self.node.output[1:], 1))
        return node

    def _model(self, nodes: list[NodeProto], opset: int) -> ModelProto:
        """Wrap `nodes` in a model whose inputs are `feeds`. Only the first input has dynamic sizes."""
        (first, x), *others = self.feeds.items()
        inputs = [shapes.declare(first, x, [None] * x.ndim)]
        inputs += [shapes.declare(name, value, value.shape) for name, value in others]
        graph = helper.make_graph(nodes, "kernel", inputs, [ValueInfoProto(name="out")])
        opsets = [helper.make_opsetid("", opset)]
        ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        opsets += [helper.make_opsetid(node.domain, 1) for node in nodes if node.domain not in walk.STANDARD_DOMAINS]
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of the node's attribute `name`, with bytes decoded to `str`, or `default` if it is absent."""
    value = walk.attribute(node, name, default)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def attributes_key(node: NodeProto) -> Hashable:
    """Return a key that is equal for nodes with the same operator and the same attributes."""
    return _key(node), tuple(sorted((one.name, str(walk.attribute(node, one.name))) for one in node.attribute))


def _is_setting(value: Array, node: NodeProto) -> bool:
    """Return True if an input value configures the node, as sizes, pads and scales do, rather than being a weight."""
    return value.size <= _MAX_SETTING_ELEMENTS and (value.dtype.kind == "i" or node.op_type == "Resize")


def _shapes(use: NodeWithInputs) -> Hashable:
    return tuple(value.shape for value in use.feeds.values())


@dataclass(frozen=True)
class Lowering:
    """The lowering of one family of operators, holding the members of its module. See the package docstring."""

    covers: Callable[[NodeProto], bool]
    is_risky: Callable[[NodeProto], bool]
    lower: Callable[..., Tensor | list[Tensor]]
    independent_result: Callable[[NodeWithInputs], Array | None]
    grouping_key: Callable[[NodeWithInputs], Hashable]
    is_unusual: Callable[[NodeWithInputs], bool]
    generated_inputs: Callable[[NodeWithInputs], list[Array]]


@cache
def lowerings() -> dict[tuple[str, str], Lowering]:
    """Return all lowerings, keyed by domain and operator name."""
    found: dict[tuple[str, str], Lowering] = {}
    for file in pkgutil.iter_modules(__path__):
        if not file.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{file.name}")
            lowering = Lowering(
                module.covers,
                getattr(module, "is_risky", lambda node: True),
                module.lower,
                getattr(module, "independent_result", lambda use: None),
                getattr(module, "grouping_key", _shapes),
                getattr(module, "is_unusual", lambda use: False),
                getattr(module, "generated_inputs", lambda use: []),
            )
            found |= dict.fromkeys(product(getattr(module, "DOMAINS", [""]), module.OPERATORS), lowering)
    return found


def lowering_of(node: NodeProto) -> Lowering:
    """Return the lowering for the node's operator. Raise KeyError if the operator has none."""
    return lowerings()[_key(node)]


def has_lowering(node: NodeProto) -> bool:
    """Return True if the node's operator has a lowering, whether or not that covers this node."""
    return _key(node) in lowerings()


def _key(node: NodeProto) -> tuple[str, str]:
    return "" if node.domain in walk.STANDARD_DOMAINS else node.domain, node.op_type


def by_onnx_reference(use: NodeWithInputs) -> Array | None:
    """Compute the node's result with `onnx.reference`, or return None if that evaluator fails.

    Use this only for operators that the evaluator is known to get right. It is silently wrong for several.
    """
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    try:
        (result,) = ReferenceEvaluator(use.alone()).run(None, use.feeds)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        return None
    return np.asarray(result)
