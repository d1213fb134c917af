"""Runs a model as a GPU or an NPU would: with the result of every float16 node rounded to float16.

ONNX Runtime's CPU provider computes most float16 nodes in float32, and drops the casts between two of them even with
optimization off. It does have a float16 Identity, and leaves two in a row alone. So a pair follows each node:

    Mul -> Identity -> Identity -> ReduceMean
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto, TensorProto, parser

from ortcheck.errors import UncheckedError
from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants.variant import Variant

HEADROOM = 4
"""How many times over a tensor should fit into float16. A power of two, so that scaling by it is exact."""

_OVERFLOWING = """
<ir_version: 4, opset_import: ["": 9]>
square_and_root (float16[1] x) => (float16[1] y) { square = Mul(x, x) y = Sqrt(square) }
"""


@dataclass(frozen=True)
class Rounded(Variant):
    """It has no graph to show, so only its outputs are judged."""

    tight: frozenset[str] = frozenset()
    """Tensors that overflow early, as if they were `HEADROOM` times as large."""

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        return self.runtime.run(self.product(), samples, timeout=timeout)

    def product(self) -> Model:
        """Its functions are expanded, and its tensors have the names of `model.scopes`."""
        return self._with_rounding

    @cached_property
    def _with_rounding(self) -> Model:
        proto = walk.copy(self.model.scopes.proto)
        for body in reversed(list(walk.bodies(proto))):  # a subgraph before the node that holds it is copied
            nodes = []
            for node in body.node:
                nodes += [node, *self._rounding_after(node)]
            body.ClearField("node")
            body.node.extend(nodes)
        return self.model.derive(proto)

    def _rounding_after(self, node: NodeProto) -> list[NodeProto]:
        """The nodes take over the names of the outputs."""
        added = []
        for slot, name in enumerate(node.output):
            if name and node.op_type != "Constant" and self._may_be_half(name):
                node.output[slot] = f"{name}#unrounded"
                added += _rounding(node.output[slot], name, self.tight if self._is_half(name) else ())
        return added

    def _is_half(self, name: str) -> bool:
        return self.model.scopes.element_type(name) == TensorProto.FLOAT16

    def _may_be_half(self, name: str) -> bool:
        """onnx infers no types from the runtime's own operators on."""
        known = self.model.scopes.type_of(name)
        if known is None or known.WhichOneof("value") is None:
            return True
        return self._is_half(name)

    def __str__(self) -> str:
        return "rounding forced, with headroom" if self.tight else "rounding forced"


def _rounding(source: str, result: str, tight: Collection[str]) -> list[NodeProto]:
    build = Builder(f"{result}#rounding", opset=0)
    half = np.dtype(np.float16)
    if result in tight:
        grown = build.add("Mul", source, build.floats(HEADROOM, half))
        rounded = build.add("Identity", build.add("Identity", grown))
        source = build.add("Mul", rounded, build.floats(1 / HEADROOM, half))
    build.add("Identity", build.add("Identity", source))
    return build.ending_in(result)


def require_rounding(runtime: Runtime) -> None:
    """Raise `UncheckedError` unless a square that is too large for float16 does overflow on this release."""
    model = Model(parser.parse_model(_OVERFLOWING), runtime.folder)
    sample = Sample("", {"x": np.array([300], np.float16)})
    outputs = Rounded(runtime, model).run([sample]).outputs(sample)
    if outputs is None or np.isfinite(outputs["y"]).all():
        raise UncheckedError(f"onnxruntime {runtime.version} cannot be made to round to float16; try a newer release.")
