"""The data of a report. The fields of these dataclasses are those of `report.json`.

`docs/reference/formats.md` describes them for users. Stored fields may be added, but never renamed or removed.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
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
# The fields that report.json leaves out.
_DISPLAY_ONLY = (
    "drawings",
    "profiles",
    "title",
    "counts_sites",
    "ranges",
    "checks",
    "has_further_edits",
    "level_costs",
)


def percent(fraction: float, digits: int = 2) -> str:
    """Format a fraction as a percentage with `digits` significant digits, such as "57%" or "0.0012%"."""
    text = f"{100 * fraction:.{digits}g}"
    if 1e-6 <= float(text) < 1e6:  # outside this range, an exponent is easier to read than the zeros
        text = f"{Decimal(text):f}"
    return f"{text}%"


class _Word(StrEnum):
    """A string enum whose members also print as plain strings inside lists and dataclasses."""

    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(_Word):
    """The overall answer for one model on one runtime."""

    PASS = "pass"
    FAULT = "fault"
    """An optimizer or a tool changes the result, or makes the model fail."""
    BROKEN = "broken"
    """The model is wrong with optimization off too."""
    UNCHECKED = "unchecked"


class Stage(_Word):
    """The part of the workflow that causes a finding.

    Each offline tool is a stage too, created from its name: `Stage("onnxsim")`.
    """

    MODEL = "model"
    SESSION = "session"
    FUSION = "fusion"
    FLOAT16 = "float16"
    REFERENCE = "reference"
    RELEASE = "release"
    SERVING = "serving"
    """Repeated runs, threads, batching or padding, as opposed to one run on one thread."""

    @classmethod
    def _missing_(cls, value: object) -> "Stage":
        stage = str.__new__(cls, value)
        stage._name_ = stage._value_ = str(value)
        return stage


class Severity(_Word):
    """Whether a finding fails the check (an error) or not (a warning)."""

    ERROR = "error"
    WARNING = "warning"


class Kind(_Word):
    """The symptom of a finding, such as a crash or wrong values."""

    LOAD_ERROR = "load-error"
    RUN_ERROR = "run-error"
    CRASH = "crash"
    HANG = "hang"
    SHAPE = "shape"
    DTYPE = "dtype"
    VALUES = "values"
    PRECISION = "precision"
    """A difference that ONNX Runtime accepts on purpose, in exchange for speed."""
    UNFUSED = "unfused"
    """The outputs are correct, but a required fusion was not applied."""
    MEMORY = "memory"
    """The outputs are correct, but an optimizer makes the session much larger."""


class Level(_Word):
    """ONNX Runtime's graph optimization levels, from the lowest to the highest."""

    DISABLE = "disable"
    BASIC = "basic"
    EXTENDED = "extended"
    LAYOUT = "layout"
    ALL = "all"


class Origin(_Word):
    """Whether a sample was given by the user or generated, and for which purpose."""

    GIVEN = "given"
    ORDINARY = "ordinary"
    """Generated to resemble real data."""
    EDGE = "edge"
    """Generated as an edge case, such as an empty batch. A fault that only such samples show is a warning."""


@dataclass(frozen=True)
class Box:
    """One box in a drawing of a graph: a node, or an input or output tensor if `operator` is empty."""

    operator: str
    name: str
    shape: str
    role: str
    detail: str = ""


@dataclass(frozen=True)
class Drawing:
    """A small graph to draw in report.html. Each arrow is a pair of indices into `boxes`."""

    title: str
    boxes: list[Box]
    arrows: list[tuple[int, int]]
    note: str = ""


@dataclass(frozen=True)
class Point:
    """The error and the rounding noise of one optimized graph region, with its position and output tensor."""

    place: int
    tensor: str
    error: float
    noise: float
    is_wrong: bool


@dataclass(frozen=True)
class Profile:
    """The data for the plot of errors along the graph, with one point for each optimized region.

    For a large graph, `points` keeps only the worst point of each group of consecutive regions.
    """

    title: str
    regions: int
    wrong: int
    points: list[Point]


@dataclass(frozen=True)
class Finding:
    """An error or warning: its cause (`stage`, `culprits`), its location (`nodes`) and its symptom (`kind`)."""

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
    """The entries of `nodes` that belong to the `--reference` file."""
    provider: str | None = None
    """The execution provider or `--target`, if the fault does not occur on this CPU. It needs any `culprits` too."""
    outputs: list[str] = field(default_factory=list)
    """Every output that exceeds its limit against `--expected`, or against a higher-precision `--reference`."""
    exception: str | None = None
    """The Python exception that an offline tool raised, for a finding of kind `crash`."""
    is_accepted: bool = False
    """True for an error that became a warning because the `--accept` report lists it."""
    title: str = field(default="", repr=False, compare=False)
    """The headline without the nodes, if the check words it itself."""


@dataclass(frozen=True)
class ReportedSession:
    """Session options as the report shows them."""

    level: Level
    disabled_optimizers: list[str]
    config: dict[str, str]
    intra_op_threads: int | None = None
    inter_op_threads: int | None = None
    execution_mode: str = "sequential"
    enable_mem_pattern: bool = True
    enable_cpu_mem_arena: bool = True


@dataclass(frozen=True)
class Fix:
    """A verified fix: a fixed model, session options for the original model, or both as alternatives."""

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
    """The nodes that `session_file` assigns to the CPU instead of the execution provider."""
    unfixed: list[str] = field(default_factory=list)
    """The problems that remain with the fix applied. Empty if the fix passes the command that wrote it."""
    has_further_edits: bool = field(default=False, repr=False, compare=False)
    """True if the model was edited after the steps in `recipe`, as with no-ops that stop a faulty fusion."""


@dataclass(frozen=True)
class Fusion:
    """One step of an offline tool, with the number of places that it changed and whether its result was correct."""

    name: str
    step: str
    sites: int
    state: str


@dataclass(frozen=True)
class TensorRange:
    """The largest (`peak`) and the smallest (`least`) absolute value in a tensor, ignoring zeros."""

    tensor: str
    peak: float
    least: float
    is_faulty: bool = False


@dataclass(frozen=True)
class Float16Run:
    """The result of simulating float16 hardware. The figures are None if the outputs were wrong."""

    was_converted: bool
    """False for a model that is float16 already."""
    error: float | None
    largest_tensor: str | None
    headroom: float | None
    """The factor by which the values of `largest_tensor` could grow before they overflow float16."""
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
    """The tool's name for use in a sentence. If it is empty, `name` is used."""
    counts_sites: bool = True
    """False if the tool reports no counts. The `sites` of a step then only say whether it changed the model."""
    float16: Float16Run | None = None
    """The result of `--tool float16`, which has no steps. None for other tools."""
    is_on_whole_model: bool = True
    """False if the tool ran on one copy of each repeated block. The counts then cover only those copies."""


@dataclass(frozen=True)
class RuntimeInfo:
    """The release of ONNX Runtime and the execution provider that a result holds for."""

    version: str
    provider: str = CPU
    cpu: str | None = field(default=None, compare=False)
    """The name of the CPU that the check ran on."""
    cpu_features: list[str] = field(default_factory=list, compare=False)

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version as numbers, for sorting."""
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


@dataclass(frozen=True)
class TargetRun:
    """What ran on one `--target`, and the state of each optimization level there."""

    name: str
    version: str
    emulated_cpu: str | None
    """The CPU that qemu emulated. None for the web, and if the host is that kind of machine."""
    cpu_features: list[str]
    levels: dict[Level, str]
    is_on_whole_model: bool
    """False if the whole model was loaded, but only one copy of each repeated block was run."""


@dataclass(frozen=True)
class SampleInfo:
    """A sample that ran, with the shape of each input but none of its values."""

    name: str
    origin: Origin
    shapes: dict[str, list[int]]


@dataclass(frozen=True)
class Missed:
    """The occurrences of a fusion pattern that were left unfused for the same reason."""

    nodes: list[str]
    reason: str
    sites: int


@dataclass(frozen=True)
class PatternCount:
    """How often a pattern such as LayerNorm occurs in the model, and how many occurrences were fused."""

    name: str
    sites: int
    fused: int
    missed: list[Missed]
    fused_by_tool: dict[str, int]
    """The number of fused occurrences in the output of each offline tool that ran."""


@dataclass(frozen=True)
class Placement:
    """Which nodes of the optimized graph the provider under test runs, and which fall back to the CPU."""

    nodes: int
    """The number of nodes that the provider runs."""
    compiled_parts: int
    """The number of subgraphs that the provider compiled its nodes into, or 0 if it does not compile."""
    cpu_nodes: list[str]
    cpu_operators: dict[str, int]
    copies: int
    """How many nodes ONNX Runtime added to move tensors between the two."""


@dataclass(frozen=True)
class Coverage:
    """The samples, optimizers and branches that a check exercised, so that users can see what a pass covers."""

    samples: list[SampleInfo] = field(default_factory=list)
    fired: list[str] = field(default_factory=list)
    fused: dict[str, int] = field(default_factory=dict)
    branches_not_taken: list[str] = field(default_factory=list)
    constant_outputs: list[str] = field(default_factory=list)
    patterns: list[PatternCount] = field(default_factory=list)
    placement: Placement | None = None
    unfolded: dict[str, int] = field(default_factory=dict)
    """The nodes of the optimized graph that still compute constants in every run, counted by operator."""


@dataclass(frozen=True)
class Cost:
    """The time that a session takes to load, and the memory that it adds to its process at its peak."""

    load_milliseconds: float
    peak_megabytes: float | None
    """None where the operating system does not report it."""


@dataclass(frozen=True)
class OutputDifference:
    """The largest difference between the model's outputs and one baseline, which `against` names."""

    against: str
    output: str
    """The name of the output with the largest difference."""
    error: float | None
    """The max error divided by the largest absolute value. None for a changed shape or label, or a new NaN."""
    relative_l2: float | None
    """The relative L2 error or, for labels, the fraction that changed."""
    limit: float | None = None
    """The limit for the field that `limit_on` names. None if measured rounding noise decides instead."""
    limit_on: str = "error"
    top_class_agreement: float | None = None
    kl_divergence: float | None = None
    """The mean Kullback-Leibler divergence over the rows of class scores, in nats."""
    loss: float | None = None
    """The loss of a quantized or float16 model (see `compare/metrics/loss.py`), if it can be measured."""


@dataclass(frozen=True)
class LayerDamage:
    """The error at the outputs when only this one layer of the reference model is quantized or converted."""

    name: str
    nodes: list[str]
    damage: float | None
    """None if the error cannot be measured, as with a new NaN."""
    is_guilty: bool
    """True if the layer must be restored to its original precision to meet the limit."""
    place: int
    """The layer's position in the model's running order."""


@dataclass(frozen=True)
class Result:
    """The verdict, findings, fixes and coverage for one model on one runtime."""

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
    """The time of one run. It is measured only when several releases or several conversions are compared."""
    size_bytes: int | None = None
    """The file size with external data. It is set only when several models share one `--reference`."""
    tested_files: list[str] = field(default_factory=list)
    """The converted models that passed the check and were written to the results folder."""
    checks: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The state of each check that ran, by its column heading. The states are those of `levels`, or `unchecked`."""
    cost: Cost | None = None
    """The load time and peak memory with the deployed options. It is stored only when several releases are compared."""
    level_costs: dict[Level, Cost] = field(default_factory=dict, repr=False, compare=False)
    """The same for each optimization level that was measured."""
    targets: list[TargetRun] = field(default_factory=list)

    def with_files_moved(self, moved: Callable[[str | None], str | None]) -> "Result":
        """Return a copy in which every path to a fix or reproducer is replaced by `moved(path)`."""
        findings = [replace(finding, reproducer=moved(finding.reproducer)) for finding in self.findings]
        fixes = [replace(fix, model=moved(fix.model), session_file=moved(fix.session_file)) for fix in self.fixes]
        tested = list(filter(None, map(moved, self.tested_files)))
        return replace(self, findings=findings, fixes=fixes, tested_files=tested)

    def below(self, folder: str) -> "Result":
        """Return a copy whose file paths start with `folder`."""
        return self.with_files_moved(lambda name: name and f"{folder}/{name}") if folder else self

    def without_files(self) -> "Result":
        """Return a copy without file paths, for a run that wrote no files."""
        return self.with_files_moved(lambda _: None)


@dataclass(frozen=True)
class StoredFix:
    """A fixed model or session file in a results folder, with the model that it was made for."""

    name: str
    model: str
    sha256: str
    """The hash of the original model, not of the fix."""
    record: str
    """The file that offered the fix: `report.json` or `tuning.json`."""


@dataclass(frozen=True)
class Refusal:
    """A model that was not checked because of bad usage or an unreadable file."""

    model: str
    message: str


class Document:
    """A dataclass that is stored as a JSON file."""

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON file as plain lists, dicts and strings."""
        return dict(json.loads(self.to_json()))

    def to_json(self) -> str:
        """Return the text of the JSON file."""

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
    """The other files that were written to the results folder."""
    digests: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each written file. A later run replaces a file only if its hash is unchanged."""
    seal: str | None = None
    """The hash of the report's own content. None until the report is written."""
    kept: list[StoredFix] = field(default_factory=list)
    """The fixes of earlier runs that were left in the folder. `digests` covers them too."""

    @property
    def exit_status(self) -> int:
        """The exit status: 1 for a fault or a broken model, else 2 for a refused file, 3 if unchecked, or 0."""
        verdicts = {result.verdict for result in self.results}
        if verdicts & {Verdict.FAULT, Verdict.BROKEN}:
            return 1
        if self.errors:
            return 2
        if Verdict.UNCHECKED in verdicts:
            return 3
        return 0
