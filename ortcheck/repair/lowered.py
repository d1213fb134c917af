"""Replaces a node that an execution provider computes wrongly with its lowering: the same in simpler operators."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx import ModelProto

from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.rules import Evidence, Site, wrong_kernel
from ortcheck.rules.lowerings import FIRST_OPSET, NotCoveredError, attributes_key
from ortcheck.rules.lowerings._cross_check import Conclusion, disagreement_on
from ortcheck.rules.lowerings._operands import UseFinder
from ortcheck.runtime.runner import Runtime


@dataclass(frozen=True)
class Lowered:
    """An edit that replaces the node with the given tag by equivalent, simpler operators."""

    tag: int
    site: Site = field(compare=False)

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Replace the node in `proto` in place. Do nothing if `proto` is a cut-down model without the node."""
        if tags.find(proto, self.tag):
            wrong_kernel.rewrite(proto, self.site)

    def describe(self, original: Model) -> str:
        """Return a phrase that tells the user which node was replaced."""
        return wrong_kernel.describe(original, self.site)


def lowerings_at(runtime: Runtime, nodes: frozenset[int], cases: Sequence[Case]) -> list[Lowered]:
    """Return an edit for each of the tagged `nodes` that can be rewritten with simpler operators.

    A rewrite needs the ranks of the node's inputs, and takes them from the first of the `cases` that runs the node.
    """
    found: dict[int, Site] = {}
    for case in cases:
        for use in UseFinder(case.model, Evidence(runtime, case.samples), among=nodes).uses():
            tag = tags.of(use.node)
            assert tag is not None
            with contextlib.suppress(NotCoveredError):
                use.lowering_nodes(max(use.opset, FIRST_OPSET))  # raises if this use of the operator has no lowering
                site = found.setdefault(tag, Site(frozenset([tag]), {}))
                site.details.setdefault(attributes_key(use.node), use)
    return [Lowered(tag, site) for tag, site in found.items()]


def is_wrong_on_cpu(runtime: Runtime, nodes: frozenset[int], case: Case) -> bool:
    """Return True if a cross-check shows that the CPU's own kernel is wrong at one of the tagged `nodes`.

    That is the case if an independent implementation agrees with the node's lowering and not with the kernel. The CPU's
    run is then not a valid baseline for this sample.
    """
    uses = UseFinder(case.model, Evidence(runtime, case.samples), among=nodes).uses()
    disagreements = (disagreement_on(runtime, use) for use in uses if not use.is_generated)
    return any(disagreement and disagreement.conclusion is Conclusion.KERNEL_WRONG for disagreement in disagreements)
