"""Runs a float16 model on the CPU as a GPU or an NPU would, with the result of every node rounded to float16.

ONNX Runtime's CPU provider computes most float16 nodes in float32, and removes the Casts between two such nodes even
with optimization disabled. But it has a float16 kernel for Identity, and leaves two Identity nodes in a row alone. So
two are inserted after each node to force the rounding, as in `Mul -> Identity -> Identity -> ReduceMean`.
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
"""The factor by which a tensor should stay below the float16 maximum, as a margin for inputs that were not tested.

It is a power of two, so that scaling by it is exact.
"""

_OVERFLOWING = """
<ir_version: 4, opset_import: ["": 9]>
square_and_root (float16[1] x) => (float16[1] y) { square = Mul(x, x) y = Sqrt(square) }
"""


@dataclass(frozen=True)
class Rounded(Variant):
    """A way to run a model that forces the result of every float16 node to be rounded to float16.

    It saves no graph, so only the model's outputs can be compared.
    """

    tight: frozenset[str] = frozenset()
    """The tensors that are made to overflow float16 early, as if they were `HEADROOM` times as large."""

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        return self.runtime.run(self.product(), samples, timeout=timeout)

    def product(self) -> Model:
        """Return the model with the rounding nodes inserted.

        Its functions are inlined, and its tensors have the unique names that `model.scopes` gives them.
        """
        return self._with_rounding

    @cached_property
    def _with_rounding(self) -> Model:
        proto = walk.copy(self.model.scopes.proto)
        # Edit inner graphs first: rebuilding a node list copies each node, together with its subgraphs.
        for body in reversed(list(walk.bodies(proto))):
            nodes = []
            for node in body.node:
                nodes += [node, *self._rounding_after(node)]
            body.ClearField("node")
            body.node.extend(nodes)
        return self.model.derive(proto)

    def _rounding_after(self, node: NodeProto) -> list[NodeProto]:
        """Return the nodes that round each output of `node` that may be float16.

        Those outputs of `node` are renamed in place, and the new nodes produce the original names.
        """
        added = []
        for slot, name in enumerate(node.output):
            if name and node.op_type != "Constant" and self._may_be_half(name):
                node.output[slot] = f"{name}#unrounded"
                added += _rounding(node.output[slot], name, self.tight if self._is_half(name) else ())
        return added

    def _is_half(self, name: str) -> bool:
        return self.model.scopes.element_type(name) == TensorProto.FLOAT16

    def _may_be_half(self, name: str) -> bool:
        """Return True if the tensor `name` is float16 or its type is unknown.

        ONNX cannot infer the types of tensors that come after one of ONNX Runtime's contrib operators.
        """
        known = self.model.scopes.type_of(name)
        if known is None or known.WhichOneof("value") is None:
            return True
        return self._is_half(name)

    def __str__(self) -> str:
        return "rounding forced, with headroom" if self.tight else "rounding forced"


def _rounding(source: str, result: str, tight: Collection[str]) -> list[NodeProto]:
    """Build the nodes that round the tensor `source` to float16 and output it under the name `result`.

    If `result` is in `tight`, the tensor is also scaled up by `HEADROOM` and back, so that it overflows early.
    """
    build = Builder(f"{result}#rounding", opset=0)
    half = np.dtype(np.float16)
    if result in tight:
        grown = build.add("Mul", source, build.floats(HEADROOM, half))
        rounded = build.add("Identity", build.add("Identity", grown))
        source = build.add("Mul", rounded, build.floats(1 / HEADROOM, half))
    build.add("Identity", build.add("Identity", source))
    return build.ending_in(result)


def require_rounding(runtime: Runtime) -> None:
    """Raise `UncheckedError` if the inserted Identity nodes do not force float16 rounding on this ONNX Runtime release.

    The test squares 300, which must overflow float16, and then takes the square root.
    """
    model = Model(parser.parse_model(_OVERFLOWING), runtime.folder)
    sample = Sample("", {"x": np.array([300], np.float16)})
    outputs = Rounded(runtime, model).run([sample]).outputs(sample)
    if outputs is None or np.isfinite(outputs["y"]).all():
        raise UncheckedError(f"onnxruntime {runtime.version} cannot be made to round to float16; try a newer release.")
