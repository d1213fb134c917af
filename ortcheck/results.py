"""The report. Its fields are those of `report.json`, which `docs/report.md` describes."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

SCHEMA = 1
CPU = "CPUExecutionProvider"
FIXED_MODEL = "model.fixed.onnx"
FLOAT16_MODEL = "model.float16.onnx"
FINDINGS = "findings"
PRIVATE = "private"  # for the reproducers that hold real values
IN_MEMORY = " (in memory)"  # ends the name of a model that has no file
SESSION = "session.json"
FIXED_SESSION = "session.fixed.json"
REDUCED_MODEL = "model.onnx"
OPTIMIZED_MODEL = "optimized.onnx"
_DISPLAY_ONLY = ("drawings", "profiles", "title", "counts_sites", "ranges")  # fields that report.json leaves out


class _Word(StrEnum):
    """A member equals its string, and prints as that string in a list or a dataclass too."""

    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(_Word):
    """The answer for one model on one runtime."""

    PASS = "pass"
    FAULT = "fault"
    """An optimizer or a tool changes the result, or makes the model fail."""
    BROKEN = "broken"
    """The model is wrong with optimization off too."""
    UNCHECKED = "unchecked"


class Stage(_Word):
    """Whose doing a finding is. Each offline tool is a stage too, made from its name: `Stage("onnxsim")`."""

    MODEL = "model"
    SESSION = "session"
    FUSION = "fusion"
    FLOAT16 = "float16"
    REFERENCE = "reference"
    RELEASE = "release"

    @classmethod
    def _missing_(cls, value: object) -> "Stage":
        stage = str.__new__(cls, value)
        stage._name_ = stage._value_ = str(value)
        return stage


class Severity(_Word):
    """Only an error changes the verdict."""

    ERROR = "error"
    WARNING = "warning"


class Kind(_Word):
    """How a run goes wrong."""

    LOAD_ERROR = "load-error"
    RUN_ERROR = "run-error"
    CRASH = "crash"
    HANG = "hang"
    SHAPE = "shape"
    DTYPE = "dtype"
    VALUES = "values"
    PRECISION = "precision"
    """Wrong values that are a trade-off."""
    UNFUSED = "unfused"
    """Right values, but a required fusion did not fire."""


class Level(_Word):
    """ONNX Runtime's optimization levels, the lowest first."""

    DISABLE = "disable"
    BASIC = "basic"
    EXTENDED = "extended"
    LAYOUT = "layout"
    ALL = "all"


class Origin(_Word):
    """Where a sample comes from."""

    GIVEN = "given"
    ORDINARY = "ordinary"
    """Invented to be like real data."""
    EDGE = "edge"
    """Invented to be unusual, so a fault that needs it is only a warning."""


@dataclass(frozen=True)
class Box:
    """A node, or with no operator a tensor at which a drawing starts or ends."""

    operator: str
    name: str
    shape: str
    role: str
    detail: str = ""


@dataclass(frozen=True)
class Drawing:
    """A small graph for report.html. An arrow is a pair of positions in `boxes`."""

    title: str
    boxes: list[Box]
    arrows: list[tuple[int, int]]
    note: str = ""


@dataclass(frozen=True)
class Point:
    """One rewritten region: its position in the graph, its output, and its error beside the rounding noise."""

    place: int
    tensor: str
    error: float
    noise: float
    is_wrong: bool


@dataclass(frozen=True)
class Profile:
    """The error of each rewritten region, in the graph's order. Of many, `points` has the worst of each stretch."""

    title: str
    regions: int
    wrong: int
    points: list[Point]


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong: who did it (`stage`, `culprits`), where (`nodes`), and how it shows (`kind`)."""

    stage: Stage
    severity: Severity
    kind: Kind
    level: Level
    culprits: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    reproducer: str | None = None
    message: str = ""
    sample: str | None = None
    setting: str | None = None
    explanation: str | None = None
    source: str | None = None
    trace: list[str] = field(default_factory=list)
    real_values: list[str] | None = None
    drawings: list[Drawing] = field(default_factory=list, repr=False, compare=False)
    reference_nodes: list[str] = field(default_factory=list)
    """Those of `nodes` that are in the file of `--reference`."""
    provider: str | None = None
    """Set if the CPU has no such fault. With `culprits`, it takes both."""
    outputs: list[str] = field(default_factory=list)
    """All that are beyond the limit of `--expected`, or of a lossy `--reference`."""
    exception: str | None = None
    """For a tool's `crash`, the Python exception that it raised, if that is all that happened."""
    is_accepted: bool = False
    """Whether it would be an error, had the report of `--accept` not held it already."""


@dataclass(frozen=True)
class ReportedSession:
    """The session options that cure a model, as the report states them."""

    level: Level
    disabled_optimizers: list[str]
    config: dict[str, str]


@dataclass(frozen=True)
class Fix:
    """What to ship instead: a fixed model, session options for the original, or both. Each was proved by a run."""

    tool: str | None = None
    model: str | None = None
    session: ReportedSession | None = None
    edits: list[str] = field(default_factory=list)
    new_samples: int = 0
    fusions: dict[str, dict[str, int]] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    recipe: str | None = None
    session_file: str | None = None
    snippets: dict[str, str] = field(default_factory=dict)
    proved_on: list[str] = field(default_factory=list)
    node_block_list: list[str] = field(default_factory=list)
    nodes_to_exclude: list[str] = field(default_factory=list)
    """Always empty: ortcheck cannot run the user's quantizer, so it offers no such list. Format 1 has the field."""
    nodes_on_cpu: list[str] = field(default_factory=list)
    """Those that `session_file` keeps away from the provider."""
    unfixed: list[str] = field(default_factory=list)
    """What is still wrong or unchecked with the fix in place. Empty if it passes the command that wrote it."""


@dataclass(frozen=True)
class Fusion:
    """One step of an offline tool: at how many sites it fired, and whether the result was right."""

    name: str
    step: str
    sites: int
    state: str


@dataclass(frozen=True)
class TensorRange:
    """The largest and the least magnitude in a tensor, zeros aside."""

    tensor: str
    peak: float
    least: float
    is_faulty: bool = False


@dataclass(frozen=True)
class Float16Run:
    """How a model did with every float16 tensor rounded. The figures are None unless it was right."""

    was_converted: bool
    """False for a model that is float16 already."""
    error: float | None
    largest_tensor: str | None
    headroom: float | None
    """How many times larger that tensor could be."""
    ranges: list[TensorRange] = field(default_factory=list, repr=False, compare=False)


@dataclass(frozen=True)
class ToolRun:
    """What an offline tool did to the model."""

    name: str
    arguments: Mapping[str, str | int]
    fusions: list[Fusion]
    retyped_inputs: dict[str, str]
    is_named: bool = True
    """Whether the user asked for this tool."""
    title: str = ""
    """What to call the tool in a sentence. Without one, its name serves."""
    counts_sites: bool = True
    """If not, the `sites` of its steps say only whether each changed anything."""
    float16: Float16Run | None = None
    """For that tool, which has no steps."""
    is_on_whole_model: bool = True
    """If not, it was tried on one of each distinct site, and its steps count only those."""


@dataclass(frozen=True)
class RuntimeInfo:
    """The release of ONNX Runtime and the execution provider that a result holds for."""

    version: str
    provider: str = CPU

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version as numbers, for sorting."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


@dataclass(frozen=True)
class SampleInfo:
    """A sample that ran, with the shape of each input but none of its values."""

    name: str
    origin: Origin
    shapes: dict[str, list[int]]


@dataclass(frozen=True)
class Missed:
    """The sites of a pattern that were not fused for one reason."""

    nodes: list[str]
    reason: str
    sites: int


@dataclass(frozen=True)
class PatternCount:
    """At how many sites a model computes a pattern, such as LayerNorm, and how many of those ended up fused."""

    name: str
    sites: int
    fused: int
    missed: list[Missed]
    fused_by_tool: dict[str, int]
    """The same count in the result of each offline tool that ran."""


@dataclass(frozen=True)
class Placement:
    """Which nodes of the optimized graph the provider under test runs, and which fall back to the CPU."""

    nodes: int
    """How many it took."""
    compiled_parts: int
    """Into how many opaque nodes it compiled those; 0 if it runs them one by one."""
    cpu_nodes: list[str]
    cpu_operators: dict[str, int]
    copies: int
    """How many nodes ONNX Runtime added to move tensors between the two."""


@dataclass(frozen=True)
class Coverage:
    """What a check exercised and what it did not, which says how much a pass is worth."""

    samples: list[SampleInfo] = field(default_factory=list)
    fired: list[str] = field(default_factory=list)
    fused: dict[str, int] = field(default_factory=dict)
    branches_not_taken: list[str] = field(default_factory=list)
    constant_outputs: list[str] = field(default_factory=list)
    patterns: list[PatternCount] = field(default_factory=list)
    placement: Placement | None = None


@dataclass(frozen=True)
class OutputDifference:
    """How far the outputs were from those of one thing that the model was compared with."""

    against: str
    output: str
    """The worst one."""
    error: float | None
    """As a share of its peak. None if it has no size, as for another shape or label, or a new NaN."""
    relative_l2: float | None
    """For labels, the share that changed."""
    limit: float | None = None
    """None where each region is held against its own noise."""
    limit_on: str = "error"
    top_class_agreement: float | None = None
    kl_divergence: float | None = None
    """The mean over the rows of class scores, in nats."""
    loss: float | None = None
    """Of a quantized or float16 model: see `compare/metrics/loss.py`. None for another model, or if it has no size."""


@dataclass(frozen=True)
class LayerDamage:
    """How far the outputs of a lossy file move, in relative L2, if only this layer of the reference is converted."""

    name: str
    nodes: list[str]
    damage: float | None
    """None if it has no size."""
    is_guilty: bool
    """Whether it is among the worst ones, which must be put back."""
    place: int
    """Its position along the model."""


@dataclass(frozen=True)
class Result:
    """All that was learnt about one model on one runtime."""

    model: str
    sha256: str
    runtime: RuntimeInfo
    verdict: Verdict
    reason: str | None = None
    lacks: str | None = None
    levels: dict[Level, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    tools: list[ToolRun] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    notes: list[str] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list, repr=False, compare=False)
    differences: list[OutputDifference] = field(default_factory=list)
    layers: list[LayerDamage] = field(default_factory=list)
    milliseconds: float | None = None
    """Of one run, where several releases were compared, or several models with one reference."""
    size_bytes: int | None = None
    """Of the model with its external data, where several were compared with one reference."""
    tested_files: list[str] = field(default_factory=list)
    """The converted models that passed, as they were tested."""

    def with_files_moved(self, moved: Callable[[str | None], str | None]) -> "Result":
        """Return the result with a new name, or None, for each of its files and reproducers."""
        findings = [replace(finding, reproducer=moved(finding.reproducer)) for finding in self.findings]
        fixes = [replace(fix, model=moved(fix.model), session_file=moved(fix.session_file)) for fix in self.fixes]
        tested = list(filter(None, map(moved, self.tested_files)))
        return replace(self, findings=findings, fixes=fixes, tested_files=tested)

    def below(self, folder: str) -> "Result":
        """Return the result with its files in a subfolder."""
        return self.with_files_moved(lambda name: name and f"{folder}/{name}") if folder else self

    def without_files(self) -> "Result":
        """Return the result of a run that wrote no files."""
        return self.with_files_moved(lambda _: None)


@dataclass(frozen=True)
class StoredFix:
    """A file in a results folder that users may ship."""

    name: str
    model: str
    sha256: str
    """Of the model that it was made for."""
    record: str
    """`report.json` or `tuning.json`, whichever offered it."""


@dataclass(frozen=True)
class Refusal:
    """A model that was not checked because of bad usage or an unreadable file."""

    model: str
    message: str


class Document:
    """A dataclass that is stored as a JSON file."""

    def to_dict(self) -> dict[str, Any]:
        """What `to_json` writes, as plain lists, dicts and strings."""
        return dict(json.loads(self.to_json()))

    def to_json(self) -> str:
        """The text of the stored file."""

        def published(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: value for name, value in fields if name not in _DISPLAY_ONLY}

        document = {"schema": SCHEMA, **asdict(self, dict_factory=published)}  # type: ignore[call-overload]
        return json.dumps(document, indent=1, allow_nan=False) + "\n"


@dataclass(frozen=True)
class Report(Document):
    """The outcome of a whole run: a result for each model and runtime."""

    results: list[Result]
    errors: list[Refusal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """What else was written to the results folder."""
    digests: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of those files. A later run replaces only what still has it."""
    seal: str | None = None
    """The same for the report itself, once it is written."""
    kept: list[StoredFix] = field(default_factory=list)
    """The fixes of earlier runs that were left in the folder. `digests` covers them too."""

    @property
    def exit_status(self) -> int:
        """1 for a fault or a broken model, else 2 for a refused file, else 3 for an unchecked model, else 0."""
        verdicts = {result.verdict for result in self.results}
        if verdicts & {Verdict.FAULT, Verdict.BROKEN}:
            return 1
        if self.errors:
            return 2
        if Verdict.UNCHECKED in verdicts:
            return 3
        return 0
