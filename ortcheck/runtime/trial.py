"""Define the inputs and results of a trial: one load of a model in a child process, plus its runs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ortcheck.graph.model import Model
from ortcheck.results import Cost, Kind, Origin, SampleInfo

# The parts of ONNX Runtime's error messages.
_STATUS_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_WHILE_RUNNING = re.compile(r"Non-zero status code returned while running (\w+) node. Name:('.*?') Status Message:")
_NODE_NAME = re.compile(r"Name:'(.+?)' Status|Node \((?!\))(.+?)\) |[Nn]ode with name '(.+?)'|In Node, \(\"(.+?)\"")
_QUOTED_BRACKETED_OR_PATH = re.compile(r"'[^']*'|\"[^\"]*\"|\([^()]*\)|\{[^{}]*\}|\[[^\[\]]*\]|\S*/\S*")
# A C++ file and line, and then the function's signature or its bare name.
_SOURCE_LINE = re.compile(
    r"(?<!\S)\S+\.(?:cc|h|cpp):\d+ (?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? |\w+ )?"
)
# The last four come from a device: from the CUDA runtime and its libraries, and from an arena with a limit.
NO_MEMORY = re.compile(
    r"bad_alloc|Failed to allocate memory|MemoryError"
    r"|CUDA failure 2:|OUT_OF_(DEVICE_)?MEMORY|_STATUS_\w*ALLOC\w*_FAILED|Available memory of \d+ is smaller than"
)
_MAX_MESSAGE_CHARS = 4000  # characters of a message that are summarized; this bounds the time spent in regexes
_MAX_SUMMARY_CHARS = 600  # characters; keeps a quoted error to a few lines
_WORDS_IN_SIGNATURE = 40  # two failures count as the same if this many leading words match

Values = Mapping[str, Any]
"""Input or output values by tensor name. A tensor is an array, a sequence is a list, and a map is a dict."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One set of inputs for a model. Samples compare by identity, so they can be used as dictionary keys."""

    name: str
    values: Values
    origin: Origin = Origin.ORDINARY

    def described(self) -> SampleInfo:
        """Return the sample as a report shows it, with shapes but no values."""
        return SampleInfo(self.name, self.origin, {name: _shape(value) for name, value in self.values.items()})


def _shape(value: Any) -> list[int]:
    """Return the shape of an input value. For a sequence of tensors with different shapes, return only its length."""
    if isinstance(value, list) and len({np.shape(item) for item in value}) > 1:
        return [len(value)]
    return list(np.shape(value))


@dataclass(frozen=True)
class Failure:
    """An error, crash or hang that stopped a model from loading or a sample from running."""

    kind: Kind
    """The kind of failure: `load-error`, `run-error`, `crash` or `hang`."""
    message: str
    waited: float = field(default=0, compare=False)
    """For a hang, the time limit in seconds."""
    exception: str | None = None
    """The name of the exception that an offline tool raised. This counts as a crash, though the process survives."""

    def may_end_within(self, seconds: float) -> bool:
        """Return True if this is a hang whose time limit was under `seconds`, so a retry with that limit may finish."""
        return self.kind is Kind.HANG and self.waited < seconds

    @property
    def is_out_of_memory(self) -> bool:
        """Whether a memory allocation failed, which may be the machine's fault rather than the model's."""
        return NO_MEMORY.search(self.message) is not None

    @property
    def summary(self) -> str:
        """The error message without its status code, source paths and C++ signatures."""
        text = _STATUS_CODE.sub("", self.message[:_MAX_MESSAGE_CHARS])
        text = _WHILE_RUNNING.sub(r"\1 \2:", text)
        text = _SOURCE_LINE.sub("", text)
        text = text.replace(" '':", ":")  # a node without a name
        return text.strip()[:_MAX_SUMMARY_CHARS]

    @property
    def signature(self) -> str:
        """A key for recognizing the same failure in a reduced model: its kind and message, without names or sizes."""
        text = _QUOTED_BRACKETED_OR_PATH.sub(" ", self.message)
        words = re.findall(r"\b[A-Za-z]+\b", text)
        return " ".join([self.kind, *words[:_WORDS_IN_SIGNATURE]])

    @property
    def node(self) -> str | None:
        """The name of the node that the error message mentions, or None if it mentions no node."""
        match = _NODE_NAME.search(self.message)
        if match is None:
            return None
        return next(name for name in match.groups() if name)


@dataclass(frozen=True, eq=False)
class Outcome:
    """The result of a trial, which loads one model with one set of session options and runs samples on it."""

    failure: Failure | None = None
    """Why the model did not load, or None if it loaded."""
    runs: Mapping[Sample, Values | Failure] = field(default_factory=dict)
    """The outputs of each sample, or how it failed."""
    graph: Model | None = None
    """The graph after optimization, if it was requested and the runtime could save it."""
    steps: tuple[str, ...] = ()
    """The optimizers that ran, in order."""
    fired: tuple[str, ...] = ()
    """The optimizers that changed the graph."""
    seconds: Mapping[Sample, float] = field(default_factory=dict)
    """The run time of each sample."""
    load_seconds: float = 0
    peak_bytes: int | None = None
    """The most memory that loading and running added to the process. None if the operating system does not say."""

    @property
    def cost(self) -> Cost:
        """The load time and the peak memory, rounded for the report."""
        return cost_of(self.load_seconds, self.peak_bytes)

    def result(self, sample: Sample) -> Values | Failure:
        """Return the sample's outputs, or the `Failure` if the model did not load or the sample did not run."""
        return self.failure or self.runs[sample]

    def outputs(self, sample: Sample) -> Values | None:
        """Return the sample's outputs, or None if the load or the run failed."""
        result = self.result(sample)
        return None if isinstance(result, Failure) else result

    def accepted(self, samples: Iterable[Sample]) -> list[Sample]:
        """Return the members of `samples` that ran successfully."""
        return [sample for sample in samples if self.outputs(sample) is not None]

    def successes(self) -> list[Values]:
        """Return the outputs of every sample that ran successfully."""
        return [result for result in self.runs.values() if not isinstance(result, Failure)]

    def without_hangs_under(self, seconds: float) -> "Outcome | None":
        """Return this outcome without the samples that timed out under a limit shorter than `seconds`.

        Those samples need a retry with the longer limit. Returns None if the load itself needs that retry.
        """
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


@dataclass(frozen=True)
class Benchmark:
    """The speed and the size of one session in a process of its own. Times are in seconds."""

    load: float
    first_run: float
    latencies: Sequence[float]
    """The time of each request after the warm-up."""
    runs_per_second: float
    peak_bytes: int | None


def cost_of(load_seconds: float, peak_bytes: float | None) -> Cost:
    """Convert a load time and a peak memory to the report's units."""
    return Cost(round(1000 * load_seconds, 1), None if peak_bytes is None else round(peak_bytes / 1e6, 1))
