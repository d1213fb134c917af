"""What goes into a trial, and what comes out."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin

# The parts of ONNX Runtime's error messages.
_STATUS_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_WHILE_RUNNING = re.compile(r"Non-zero status code returned while running (\w+) node. Name:('.*?') Status Message:")
_NODE_NAME = re.compile(r"Name:'(.+?)' Status|Node \((?!\))(.+?)\) |[Nn]ode with name '(.+?)'|In Node, \(\"(.+?)\"")
_QUOTED_BRACKETED_OR_PATH = re.compile(r"'[^']*'|\"[^\"]*\"|\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]|\S*/\S*")
# A C++ file and line, and then the function's signature or its bare name.
_SOURCE_LINE = re.compile(
    r"(?<!\S)\S+\.(?:cc|h|cpp):\d+ (?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? |\w+ )?"
)
NO_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory|MemoryError")
_LONGEST_MESSAGE = 4000  # characters that a summary is made from
_LONGEST_SUMMARY = 600
_WORDS_IN_SIGNATURE = 40

Values = Mapping[str, Any]
"""Arrays by name. A sequence is a list of arrays, and a map is a dict."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One set of inputs for a model. Samples compare by identity, so they serve as keys."""

    name: str
    values: Values
    origin: Origin = Origin.ORDINARY


@dataclass(frozen=True)
class Failure:
    """Why a model did not load, or a sample gave no outputs."""

    kind: Kind
    """`load-error`, `run-error`, `crash` or `hang`."""
    message: str
    waited: float = field(default=0, compare=False)
    """For a hang, the time limit in seconds."""
    exception: str | None = None
    """The Python exception that a tool raised. It counts as a crash, though the process lives."""

    def may_end_within(self, seconds: float) -> bool:
        """Whether this is a hang that was given less time than that, and so says nothing of it."""
        return self.kind is Kind.HANG and self.waited < seconds

    @property
    def is_out_of_memory(self) -> bool:
        """Whether an allocation failed, which may say more about the machine than about the model."""
        return NO_MEMORY.search(self.message) is not None

    @property
    def summary(self) -> str:
        """The message without its status code, source paths and C++ signatures."""
        text = _STATUS_CODE.sub("", self.message[:_LONGEST_MESSAGE])
        text = _WHILE_RUNNING.sub(r"\1 \2:", text)
        text = _SOURCE_LINE.sub("", text)
        text = text.replace(" '':", ":")  # a node without a name
        return text.strip()[:_LONGEST_SUMMARY]

    @property
    def signature(self) -> str:
        """The failure without the names and sizes that change as a model is cut down."""
        text = _QUOTED_BRACKETED_OR_PATH.sub(" ", self.message)
        words = re.findall(r"\b[A-Za-z]+\b", text)
        return " ".join([self.kind, *words[:_WORDS_IN_SIGNATURE]])

    @property
    def node(self) -> str | None:
        """The name of the node that ONNX Runtime complains of."""
        match = _NODE_NAME.search(self.message)
        if match is None:
            return None
        return next(name for name in match.groups() if name)


@dataclass(frozen=True, eq=False)
class Outcome:
    """What came of a trial: of loading one model with one set of options, and running samples on it."""

    failure: Failure | None = None
    """Why the model did not load."""
    runs: Mapping[Sample, Values | Failure] = field(default_factory=dict)
    """The outputs of each sample, or how it failed."""
    graph: Model | None = None
    """The graph as it ran, if it was asked for and the runtime can save it."""
    steps: tuple[str, ...] = ()
    """The optimizers that were applied, in order."""
    fired: tuple[str, ...] = ()
    """Those of them that changed the graph."""
    seconds: Mapping[Sample, float] = field(default_factory=dict)
    """How long each sample ran."""

    def result(self, sample: Sample) -> Values | Failure:
        """The sample's outputs, or the failure of its run or of the load."""
        return self.failure or self.runs[sample]

    def outputs(self, sample: Sample) -> Values | None:
        """The sample's outputs, or None if it failed."""
        result = self.result(sample)
        return None if isinstance(result, Failure) else result

    def accepted(self, samples: Iterable[Sample]) -> list[Sample]:
        """Those of these samples that ran."""
        return [sample for sample in samples if self.outputs(sample) is not None]

    def successes(self) -> list[Values]:
        """The outputs of each sample that ran."""
        return [result for result in self.runs.values() if not isinstance(result, Failure)]

    def without_hangs_under(self, seconds: float) -> "Outcome | None":
        """What is still known if trials may take this long. None if even the load must be tried again."""
        if self.failure:
            return None if self.failure.may_end_within(seconds) else self
        still_known = {}
        for sample, result in self.runs.items():
            deserves_more_time = isinstance(result, Failure) and result.may_end_within(seconds)
            if not deserves_more_time:
                still_known[sample] = result
        if len(still_known) == len(self.runs):
            return self
        return replace(self, runs=still_known)
