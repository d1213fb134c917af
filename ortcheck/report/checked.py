"""All that a check hands to the report. Whatever takes a trial has been run, and is here as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ortcheck.compare.mismatch import Mismatch
from ortcheck.diagnose.defects import Diagnosis
from ortcheck.errors import UncheckedError
from ortcheck.float16.causes import Cause
from ortcheck.float16.cure import Cure
from ortcheck.fusion.reasons import Miss
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.search import Search
from ortcheck.reference.files import Parting
from ortcheck.reference.lossy import Layer
from ortcheck.repair.repair import Repair
from ortcheck.results import Finding, Fix, Level, OutputDifference, Placement, RuntimeInfo, Stage, TensorRange, ToolRun
from ortcheck.runtime.trial import Failure, Outcome, Sample
from ortcheck.variants.variant import Variant

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Snapshot:
    """A fault's small model after an optimizer, to be drawn."""

    title: str
    outcome: Outcome
    shapes: Shapes
    """The real ones of its tensors; empty if they are not known."""


@dataclass(frozen=True)
class Exhibit:
    """The runs of a fault's small model that its reproducer and its drawings show."""

    candidate: Variant
    """One that shows the fault, on the small model."""
    product: Model | Failure
    reference: Outcome
    shapes: Shapes
    faulty: Snapshot
    cured: Snapshot | None


@dataclass(frozen=True)
class StageCheck:
    """What came of checking the optimization levels, or one tool."""

    stage: Stage
    search: Search | None = None
    """None if it could not be done."""
    repair: Repair | None = None
    exhibits: dict[Fault, Exhibit | None] = field(default_factory=dict)
    """An entry for each fault to report, in order."""
    notes: list[str] = field(default_factory=list)
    unchecked: str | None = None
    """Why it is no pass, though no error may have been found."""
    branches_not_taken: list[str] = field(default_factory=list)
    placement: Placement | None = None
    trades_precision: bool = False
    """These three are for the levels. The last says that the provider's narrow arithmetic shows in the outputs."""
    tool: ToolRun | None = None
    """For a tool."""
    product: Model | None = None
    """What a tool makes of the model."""


@dataclass(frozen=True)
class FusionCheck:
    """What came of counting the fusions. It is empty if they could not be counted."""

    sites: dict[str, int] = field(default_factory=dict)
    """For each pattern that the model holds, by its name."""
    misses: list[Miss] = field(default_factory=list)
    errors: list[Miss] = field(default_factory=list)
    """The misses of required patterns."""
    level: Level = Level.ALL
    fused_by_tool: dict[str, dict[str, int]] = field(default_factory=dict)
    """By the name of the tool, and then of the pattern."""
    fix: Fix | None = None
    notes: list[str] = field(default_factory=list)
    unchecked: str | None = None
    """Why a required pattern could not be counted."""


@dataclass(frozen=True)
class Float16Check:
    """What came of running the model in real float16. It is empty if that was not done."""

    mismatches: list[Mismatch] = field(default_factory=list)
    is_named: bool = False
    is_error: bool = False
    """Whether a mismatch is one, and not only a warning."""
    is_trade_off: bool = False
    """Whether the mismatches are honest rounding."""
    was_converted: bool = False
    """False for a model that is float16 already."""
    ranges: list[TensorRange] = field(default_factory=list)
    error: float | None = None
    """Of a model that is right."""
    tightest: TensorRange | None = None
    """Its tensor with the least headroom."""
    figure: OutputDifference | None = None
    causes: list[Cause] = field(default_factory=list)
    cure: Cure | None = None
    new_samples: int = 0
    notes: list[str] = field(default_factory=list)
    unchecked: str | None = None


@dataclass(frozen=True)
class Held:
    """How the model did against `--expected` or `--reference`, with the options that it ships with too."""

    figure: OutputDifference | None = None
    only_as_shipped: Finding | None = None
    """If it is within the limit unoptimized, and beyond it with those options."""
    warning: Finding | None = None


@dataclass(frozen=True)
class ReferenceCheck:
    """What came of the comparison with `--reference`. It is empty without one."""

    errors: list[Parting] = field(default_factory=list)
    warnings: list[Parting] = field(default_factory=list)
    is_lossy: bool = False
    layers: list[Layer] = field(default_factory=list)
    """Of a lossy file that is beyond its limit, in running order."""
    mended: Model | None = None
    """With the reference's nodes in place of the errors."""
    binding: Sequence[Sample] = ()
    """The samples on which a difference is an error."""
    held: Held = field(default_factory=Held)
    fix: Fix | None = None
    notes: list[str] = field(default_factory=list)
    unchecked: str | None = None


@dataclass(frozen=True)
class Subject:
    """What was checked."""

    path: Path
    sha256: str
    model: Model
    runtime: RuntimeInfo
    custom_ops: Path | None
    threads: int
    """As the user's own session options have it, or 0."""


@dataclass(frozen=True)
class Checked:
    """One model on one runtime."""

    subject: Subject
    notes: list[str]
    diagnosis: Diagnosis | None = None
    defect_fix: Fix | None = None
    """For a model that is broken with optimization off."""
    stages: list[StageCheck] = field(default_factory=list)
    """The levels, then the tools."""
    fusions: FusionCheck = field(default_factory=FusionCheck)
    float16: Float16Check = field(default_factory=Float16Check)
    reference: ReferenceCheck = field(default_factory=ReferenceCheck)
    expected: Held = field(default_factory=Held)
    stopped: UncheckedError | None = None
    """Why there is not even a diagnosis."""
