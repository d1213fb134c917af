"""The data of `ortcheck tune`. The fields of these dataclasses are those of `tuning.json`."""

from dataclasses import dataclass, field
from enum import StrEnum

from ortcheck.results import Document, ReportedSession, RuntimeInfo, StoredFix


class Goal(StrEnum):
    """What `ortcheck tune` optimizes."""

    LATENCY = "latency"
    """The median time of a request."""
    THROUGHPUT = "throughput"
    """Requests per second."""
    MEMORY = "memory"
    """The peak memory of loading and running."""
    STARTUP = "startup"
    """The time to load the model and answer the first request."""


@dataclass(frozen=True)
class Candidate:
    """One set of session options that `ortcheck tune` tried, with its median request time in each round."""

    name: str
    state: str
    error: float | None
    milliseconds: list[float]
    is_chosen: bool
    absolute_error: float | None = None
    """The max absolute error. `error` is that error divided by the output's largest absolute value."""
    p95_milliseconds: float | None = None
    """Like the figures below, this is the median over the rounds, and None for options that were not measured."""
    runs_per_second: float | None = None
    load_milliseconds: float | None = None
    first_run_milliseconds: float | None = None
    peak_megabytes: float | None = None
    spread: float | None = None
    """The gap between the best and the worst round in the figure that is being tuned, divided by its median."""


@dataclass(frozen=True)
class OperatorTime:
    """The total time of all nodes of one operator type in one run."""

    name: str
    nodes: int
    milliseconds: float


@dataclass(frozen=True)
class SlowNode:
    """The time of one node of the optimized graph in one run."""

    name: str
    operator: str
    milliseconds: float


@dataclass(frozen=True)
class RewrittenModel:
    """A verified rewrite of the model that allows more fusions, timed against the original.

    `model` and `session_file` are set only if the rewrite was faster.
    """

    edits: list[str]
    notes: list[str]
    milliseconds: dict[str, list[float]]
    """The time of each round, for the `original` and the `rewritten` model."""
    is_faster: bool = False
    model: str | None = None
    session_file: str | None = None


@dataclass(frozen=True)
class Tuning(Document):
    """The outcome of `ortcheck tune`. The first candidate holds the starting options, which the others must beat."""

    model: str
    sha256: str
    runtime: RuntimeInfo
    sample: str
    culprits: list[str]
    candidates: list[Candidate]
    session: ReportedSession
    snippets: dict[str, str]
    digests: dict[str, str] = field(default_factory=dict)
    seal: str | None = None
    """The hash of this document's own content. None until it is written."""
    is_conclusive: bool = True
    """False if the timings varied so much that a faster candidate may have gone unseen."""
    given_samples: int = 0
    invented_samples: int = 0
    """The number of generated samples. Reported errors come from the given samples, if there are any."""
    atol: float | None = None
    operators: list[OperatorTime] = field(default_factory=list)
    slowest_nodes: list[SlowNode] = field(default_factory=list)
    rewrite: RewrittenModel | None = None
    page: str | None = None
    """The name of the HTML report, if it was written."""
    nodes_on_cpu: list[str] = field(default_factory=list)
    """The nodes that the chosen options assign to the CPU instead of the execution provider."""
    notes: list[str] = field(default_factory=list)
    kept: list[StoredFix] = field(default_factory=list)
    """The fixes of earlier runs that were left in the folder."""
    goal: Goal = Goal.LATENCY
    concurrency: int = 1
    timed_samples: int = 1
    cpu: str = ""
    cores: int | None = None
    was_busy: bool = False
    """True if other processes took CPU time during the measurement, which makes it inconclusive."""
