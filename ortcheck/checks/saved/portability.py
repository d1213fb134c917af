"""Finds operators that ONNX Runtime writes for one kind of CPU when it saves a model at its highest level.

Their weights are stored in blocks whose size depends on the CPU, and the file does not say which CPU that was. On
another CPU they fail, or silently give wrong results at every optimization level alike.
"""

from collections.abc import Sequence
from typing import Self

from onnx import NodeProto

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.results import Finding, Kind, Level, Severity, Stage

_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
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
        return [cls()] if _tied_nodes(task.model) else []

    def run(self, task: Task, earlier: Results) -> CheckResult:
        nodes = _tied_nodes(task.model)
        if not nodes:
            return CheckResult()
        finding = Finding(
            Stage.MODEL,
            Severity.ERROR if task.settings.strict else Severity.WARNING,
            Kind.VALUES,
            Level.DISABLE,
            nodes=[walk.label(node) for node in nodes],
            message=(
                f"Operators such as {nodes[0].domain}.{nodes[0].op_type} are laid out for the CPU that saved the file. "
                "On another CPU they fail or give wrong results. To get a portable file, save the original model at "
                "level ORT_ENABLE_EXTENDED."
            ),
            title="The model is not portable",
        )
        has_baseline = task.settings.reference or task.sampling.given.expected
        return CheckResult(findings=[finding], unchecked=None if has_baseline else _NO_BASELINE)


def _tied_nodes(model: Model) -> list[NodeProto]:
    nodes = walk.all_nodes(model.proto)
    return [node for node in nodes if node.domain in _LAYOUT_DOMAINS or node.op_type == "NhwcFusedConv"]
