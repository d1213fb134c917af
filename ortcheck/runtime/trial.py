"""What goes into a trial, and what comes out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin

_SOURCE_LINE = re.compile(
    r"(?<!\S)\S+\.(?:cc|h|cpp):\d+ (?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? |\w+ )?"
)

Values = Mapping[str, Any]
"""Arrays by name. A sequence is a list of arrays, and a map is a dict."""


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    values: Values
    origin: Origin = Origin.ORDINARY


@dataclass(frozen=True)
class Failure:
    kind: Kind
    """`load-error`, `run-error`, `crash` or `hang`."""
    message: str
    waited: float = field(default=0, compare=False)
    """For a hang, the time limit in seconds."""

    def may_end_within(self, seconds: float) -> bool:
        """Whether this is a hang that was given less time than that, and so says nothing of it."""
        return self.kind is Kind.HANG and self.waited < seconds

    @property
    def summary(self) -> str:
        """The message without its status code, source paths and C++ signatures."""
        text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", self.message[:4000])
        text = re.sub(
            r"Non-zero status code returned while running (\w+) node. Name:('.*?') Status Message:", r"\1 \2:", text
        )
        return _SOURCE_LINE.sub("", text).replace(" '':", ":").strip()[:600]

    @property
    def signature(self) -> str:
        """The failure without the names and sizes that change as a model is cut down."""
        text = re.sub(r"'[^']*'|\"[^\"]*\"|\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]|\S*/\S*", " ", self.message)
        return " ".join([self.kind, *re.findall(r"\b[A-Za-z]+\b", text)[:40]])

    @property
    def node(self) -> str | None:
        """The name of the node that ONNX Runtime complains of."""
        match = re.search(
            r"Name:'(.+?)' Status|Node \((.+?)\) |[Nn]ode with name '(.+?)'|In Node, \(\"(.+?)\"", self.message
        )
        return next(filter(None, match.groups())) if match else None


@dataclass(frozen=True, eq=False)
class Outcome:
    failure: Failure | None = None
    """Why the model did not load."""
    runs: Mapping[Sample, Values | Failure] = field(default_factory=dict)
    graph: Model | None = None
    """The graph as it ran, if it was asked for and the runtime can save it."""
    steps: tuple[str, ...] = ()
    """The optimizers that were applied, in order."""
    fired: tuple[str, ...] = ()
    """Those of them that changed the graph."""
    seconds: Mapping[Sample, float] = field(default_factory=dict)

    def result(self, sample: Sample) -> Values | Failure:
        return self.failure or self.runs[sample]

    def outputs(self, sample: Sample) -> Values | None:
        result = self.result(sample)
        return None if isinstance(result, Failure) else result

    def successes(self) -> list[Values]:
        """The outputs of each sample that ran."""
        return [result for result in self.runs.values() if not isinstance(result, Failure)]

    def without_hangs_under(self, seconds: float) -> "Outcome | None":
        """What is still known if trials may take this long. None if even the load must be tried again."""
        if self.failure:
            return None if self.failure.may_end_within(seconds) else self
        hung = {s for s, result in self.runs.items() if isinstance(result, Failure) and result.may_end_within(seconds)}
        return replace(self, runs={s: result for s, result in self.runs.items() if s not in hung}) if hung else self
