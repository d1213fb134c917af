"""The edit for a node that a provider gets wrong: the same in plainer operators."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx import ModelProto

from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.rules import Evidence, Site, wrong_kernel
from ortcheck.rules.lowerings import FIRST_OPSET, NotCoveredError, attributes_key
from ortcheck.rules.lowerings._cross_check import Vote, disagreement_on
from ortcheck.rules.lowerings._operands import UseFinder
from ortcheck.runtime.runner import Runtime


@dataclass(frozen=True)
class Lowered:
    """The node with this tag gives way to its lowering."""

    tag: int
    site: Site = field(compare=False)

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Change `proto` in place, unless it is a piece that lacks the node."""
        if tags.find(proto, self.tag):
            wrong_kernel.rewrite(proto, self.site)

    def describe(self, original: Model) -> str:
        """What was done, for the user."""
        return wrong_kernel.describe(original, self.site)


def lowerings_at(runtime: Runtime, nodes: frozenset[int], cases: Sequence[Case]) -> list[Lowered]:
    """For those of these nodes that have one. A lowering takes ranks from the first case that runs its node."""
    found: dict[int, Site] = {}
    for case in cases:
        for use in UseFinder(case.model, Evidence(runtime, case.samples), among=nodes).uses():
            tag = tags.of(use.node)
            assert tag is not None
            with contextlib.suppress(NotCoveredError):
                use.lowering_nodes(max(use.opset, FIRST_OPSET))
                site = found.setdefault(tag, Site(frozenset([tag]), {}))
                site.details.setdefault(attributes_key(use.node), use)
    return [Lowered(tag, site) for tag, site in found.items()]


def is_wrong_on_cpu(runtime: Runtime, nodes: frozenset[int], case: Case) -> bool:
    """Whether the CPU's own kernel is outvoted at one of these nodes. It is then no reference for this sample."""
    uses = UseFinder(case.model, Evidence(runtime, case.samples), among=nodes).uses()
    disagreements = (disagreement_on(runtime, use) for use in uses if not use.is_generated)
    return any(disagreement and disagreement.vote is Vote.OUTVOTED for disagreement in disagreements)
