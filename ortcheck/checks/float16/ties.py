"""Finds near ties: decisions, such as an ArgMax or a threshold, that normal rounding error flipped.

A decision is a node that turns float values into a discrete result. A changed result counts as a near tie if the node's
inputs are correct and only a few elements changed. Such a change is not a float16 fault.
"""

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, helper

from ortcheck.checks.float16.network import SINGLE, Network
from ortcheck.compare.metrics.difference import GROSS, difference_of
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

# In a ranked result, one swap shifts all later entries, so the fraction of changed entries says nothing.
_BY_RANK = frozenset({"NonMaxSuppression", "TopK"})
_DECIDING = _BY_RANK | frozenset(
    "ArgMax ArgMin Cast Ceil Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Round Sign".split()
)


class Ties:
    """A detector of the decision nodes, such as ArgMax, whose result changed only through float16 rounding."""

    def __init__(self, network: Network, baseline: Model, runtime: Runtime) -> None:
        self._network = network
        self._baseline = baseline
        self._runtime = runtime
        index = network.model.index
        self._decisions = [node for node in index.nodes if self._decides(node)]

    def outputs_after(self, candidate: Model, sample: Sample, limit: float) -> frozenset[str]:
        """Return the model outputs that depend on a near tie that `candidate` decides differently on `sample`.

        `limit` is the relative error up to which a decision's inputs count as correct.
        """
        if not self._decisions:
            return frozenset()
        want, got = (self._watch(model, sample) for model in (self._baseline, candidate))
        index = self._network.model.index
        reached: set[str] = set()
        for node in index.nodes:
            if not reached.isdisjoint(walk.reads(node)) or self._is_tie(node, want, got, limit):
                reached.update(node.output)
        return frozenset(reached.intersection(index.outputs))

    def _decides(self, node: NodeProto) -> bool:
        """Return True if the node computes a discrete result from floats that depend on the model's inputs."""
        if node.op_type not in _DECIDING or (node.op_type == "Cast" and self._network.type_of(node.output[0])):
            return False
        return not self._network.model.index.value_dependent.isdisjoint(self._operands(node))

    def _operands(self, node: NodeProto) -> list[str]:
        """Return the node's float inputs that are not constants."""
        return [name for name in node.input if self._network.type_of(name) and name not in self._network.constants]

    def _is_tie(self, node: NodeProto, want: Values, got: Values, limit: float) -> bool:
        """Return True if the node is a decision whose inputs are within `limit`, but whose result changed a little.

        `want` holds the baseline's tensors, and `got` the candidate's.
        """
        result = node.output[-1]
        names = [*self._operands(node), result]
        if node.op_type not in _DECIDING or not all(name in want and name in got for name in names):
            return False
        if np.array_equal(want[result], got[result]):
            return False
        if any(difference_of(want[name], got[name]).size > limit for name in self._operands(node)):
            return False
        if node.op_type in _BY_RANK:
            return True
        return bool(np.count_nonzero(want[result] != got[result]) <= max(GROSS * want[result].size, 1))

    def _watch(self, model: Model, sample: Sample) -> Values:
        """Run `model` on `sample`, and return the inputs and results of all decision nodes, cast to float32."""
        watched = []
        for node in self._decisions:
            watched += [*self._operands(node), node.output[-1]]
        present = _present(model, watched)
        proto = walk.copy(model.proto)
        proto.graph.node.extend(helper.make_node("Cast", [name], [f"{name}#watched"], to=SINGLE) for name in present)
        values = self._runtime.probe(model.derive(proto), [sample], [f"{name}#watched" for name in present])
        return {name: values[sample][f"{name}#watched"] for name in present} if values else {}


def _present(model: Model, names: Iterable[str]) -> list[str]:
    """Return the distinct `names` that are inputs or computed tensors of the model's main graph."""
    return [name for name in dict.fromkeys(names) if name in model.index.producer or name in model.index.inputs]
