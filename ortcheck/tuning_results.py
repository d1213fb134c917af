"""What `ortcheck tune` found. Its fields are those of `tuning.json`."""

from dataclasses import dataclass, field

from ortcheck.results import Document, ReportedSession, RuntimeInfo, StoredFix


@dataclass(frozen=True)
class Candidate:
    """One set of session options that `ortcheck tune` tried, with its time in each round."""

    name: str
    state: str
    error: float | None
    milliseconds: list[float]
    is_chosen: bool
    absolute_error: float | None = None
    """`error` is the same as a share of the output's peak."""


@dataclass(frozen=True)
class OperatorTime:
    """What the nodes of one operator take together in a run."""

    name: str
    nodes: int
    milliseconds: float


@dataclass(frozen=True)
class SlowNode:
    """What one node of the optimized graph takes in a run."""

    name: str
    operator: str
    milliseconds: float


@dataclass(frozen=True)
class RewrittenModel:
    """A proved model in which more sites fuse, raced against the original. It has files only if it won."""

    edits: list[str]
    notes: list[str]
    milliseconds: dict[str, list[float]]
    """The time of each round, for the `original` and the `rewritten` model."""
    is_faster: bool = False
    model: str | None = None
    session_file: str | None = None


@dataclass(frozen=True)
class Tuning(Document):
    """The outcome of `ortcheck tune`. The first candidate is the one that the others had to beat."""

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
    """As in a `Report`."""
    is_conclusive: bool = True
    """False if the timings varied so much that a faster candidate may have gone unseen."""
    given_samples: int = 0
    invented_samples: int = 0
    """The candidates were judged on both. Their errors are those on the given ones, if there are any."""
    atol: float | None = None
    operators: list[OperatorTime] = field(default_factory=list)
    slowest_nodes: list[SlowNode] = field(default_factory=list)
    rewrite: RewrittenModel | None = None
    page: str | None = None
    """The name of the HTML report, if it was written."""
    nodes_on_cpu: list[str] = field(default_factory=list)
    """As in a `Fix`."""
    notes: list[str] = field(default_factory=list)
    kept: list[StoredFix] = field(default_factory=list)
    """As in a `Report`."""
