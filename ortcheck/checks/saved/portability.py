"""Warns of a file whose operators are laid out for the CPU that saved it."""

from collections.abc import Sequence
from typing import Self

from onnx import NodeProto

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.graph import walk
from ortcheck.graph.portability import tied_nodes
from ortcheck.results import Finding, Kind, Level, Severity, Stage

_NO_BASELINE = (
    "the file has operators for one kind of CPU, and may be wrong on this one without any sign; "
    "give the original model as --reference, or its outputs as --expected."
)


class PortabilityCheck(Check):
    """The check that a file is not tied to the CPU that saved it."""

    column = "portable"
    depends_on_options = False

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        return [cls()] if tied_nodes(task.model) else []

    def run(self, task: Task, earlier: Results) -> CheckResult:
        nodes = tied_nodes(task.model)
        if not nodes:
            return CheckResult()
        has_baseline = task.settings.reference or task.sampling.given.expected
        return CheckResult(findings=[not_portable(task, nodes)], unchecked=None if has_baseline else _NO_BASELINE)


def not_portable(task: Task, nodes: Sequence[NodeProto]) -> Finding:
    """Build the warning about nodes that are tied to one kind of CPU."""
    return Finding(
        Stage.MODEL,
        Severity.ERROR if task.settings.strict else Severity.WARNING,
        Kind.VALUES,
        Level.DISABLE,
        nodes=[walk.label(node) for node in nodes],
        message=(
            f"Operators such as {nodes[0].domain}.{nodes[0].op_type} are laid out for the CPU that saved the file. "
            "On another CPU they fail or give wrong results. To get a portable file, save the original model at "
            "level ORT_ENABLE_EXTENDED, or convert it to .ort with --optimization_style Runtime."
        ),
        title="The model is not portable",
    )
