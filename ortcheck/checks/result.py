"""The one result type that every check returns.

A check reports what it judged and what it found, and proposes remedies. It reaches no verdict and writes no file:
`pipeline/verdict.py` and `pipeline/fix.py` do that for all checks alike.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Judgement
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import (
    Coverage,
    Finding,
    Fix,
    Kind,
    LayerDamage,
    Level,
    OutputDifference,
    PatternCount,
    Profile,
    Severity,
    Stage,
    ToolRun,
)
from ortcheck.runtime.trial import Sample, Values


@dataclass(frozen=True)
class SampleCoverage:
    """How each sample fared in a check. A sample that is in none of the three groups was not judged."""

    agreed: Collection[Sample] = ()
    differed: Mapping[Sample, str] = field(default_factory=dict)
    """With how each differed."""
    doubts: Mapping[Sample, str] = field(default_factory=dict)
    """The samples that could not be judged, with the reason."""
    outputs: Mapping[Sample, Values] = field(default_factory=dict)
    """What the model was compared with, if only outputs were compared. The verdict asks whether they vary."""
    source: Model | None = None
    """The model that gave `outputs`, unless they were recorded elsewhere."""
    is_for_expected_only: bool = False
    """Whether the check has nothing to compare generated samples with."""

    @classmethod
    def of(cls, *judgements: Judgement) -> "SampleCoverage":
        """Combine comparisons of the same samples. A sample agrees if it does in all of them."""
        first = judgements[0]
        differed = {found.sample: str(found) for one in judgements for found in one.mismatches if found.sample}
        doubts = {sample: why for one in judgements for sample, why in one.doubts.items() if sample not in differed}
        agreed = [sample for sample in first.agreed if all(sample in one.agreed for one in judgements)]
        outputs = {sample: first.baseline.outputs(sample) or {} for sample in (*agreed, *differed)}
        return cls(agreed, differed, doubts, outputs)

    @classmethod
    def joined(cls, parts: Iterable["SampleCoverage"]) -> "SampleCoverage":
        """Combine the coverage of different samples."""
        whole = cls()
        for part in parts:
            whole = cls(
                [*whole.agreed, *part.agreed],
                {**whole.differed, **part.differed},
                {**whole.doubts, **part.doubts},
                {**whole.outputs, **part.outputs},
            )
        return whole

    def with_doubts(self, doubts: Mapping[Sample, str]) -> "SampleCoverage":
        """Return the coverage with these samples in doubt, unless they are known to differ."""
        new = {sample: why for sample, why in doubts.items() if sample not in self.differed}
        return replace(self, agreed=[one for one in self.agreed if one not in new], doubts={**self.doubts, **new})

    @property
    def judged(self) -> list[Sample]:
        """The samples that agreed or differed."""
        return [*self.agreed, *self.differed]


Requirement = Callable[[Task, SessionOptions], SampleCoverage]
"""Compares a fixed model with the one that it was made from. The options are the shipped ones, without trade-offs."""


@dataclass(frozen=True)
class Remedy:
    """An edited model, or other session options, that may remove a check's errors. It is not yet written or proved."""

    model: Model | None = None
    options: SessionOptions | None = None
    description: Fix = field(default_factory=Fix)
    """What the report says of it, such as its edits and its recipe."""
    requirement: Requirement | None = None
    """None if nothing holds the fix to the model that it was made from."""
    changes_results: bool = False
    """Whether the unoptimized model was wrong, so that the fix must give other results."""
    changes_declarations: bool = False
    """Whether it may correct the declared shape of an input or output, or the name of an axis."""
    is_for_speed: bool = False
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class CheckResult:
    """What one check found out."""

    findings: Sequence[Finding] = ()
    judged: SampleCoverage | None = None
    """None for a check that does not compare samples."""
    unchecked: str | None = None
    """Why the check could not be completed."""
    is_optional: bool = False
    """Whether the user did not ask for the check. What it could not judge is then only a note."""
    differences: Sequence[OutputDifference] = ()
    remedies: Callable[[], Iterable[Remedy]] = tuple
    """Yields them, the best first."""
    notes: Sequence[str] = ()

    # For the checks that follow.
    corrected: Task | None = None
    """The task without a wrong kernel, whose unoptimized run is a sound baseline."""
    sound_options: SessionOptions | None = None
    """The shipped options, with the faulty optimizers and the trade-offs switched off."""
    right_only_as_shipped: Collection[str] = ()
    """The outputs that the check found wrong unoptimized, and right as shipped."""
    has_blank_baseline: bool = False
    """Whether the baseline has one value throughout where a fault shows, and nothing confirms that value."""
    explained: Sequence[Finding] = ()
    """Findings of earlier checks that this check's own findings replace."""
    product: Model | None = None
    """What a tool makes of the model."""

    # Sections of the report.
    reproducers: Sequence[tuple[Finding, Callable[[Path], list[str]]]] = ()
    """For a finding, a function that writes its folder and returns the tensors there that hold the user's values."""
    files: Mapping[str, Model] = field(default_factory=dict)
    """Converted models to write if the verdict is a pass, by their names."""
    tool: ToolRun | None = None
    levels: Mapping[Level, str] = field(default_factory=dict)
    coverage: Coverage | None = None
    patterns: Sequence[PatternCount] = ()
    layers: Sequence[LayerDamage] = ()
    profiles: Sequence[Profile] = ()

    @property
    def errors(self) -> list[Finding]:
        """The findings that fail the check."""
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]


@dataclass(frozen=True)
class Results:
    """The results of the checks that have run on one model, in order."""

    by_check: Mapping[object, CheckResult] = field(default_factory=dict)

    @property
    def all(self) -> list[CheckResult]:
        """In running order."""
        return list(self.by_check.values())

    @property
    def errors(self) -> list[Finding]:
        """The errors of all checks."""
        return [finding for result in self.all for finding in result.errors]

    @property
    def is_baseline_wrong(self) -> bool:
        """Whether the unoptimized model gives wrong results. No fix may then be made to agree with it."""
        of_the_file = [found for found in self.errors if found.stage in (Stage.MODEL, Stage.REFERENCE)]
        return any(found.kind in (Kind.VALUES, Kind.SHAPE, Kind.DTYPE) for found in of_the_file)

    @property
    def sound_options(self) -> SessionOptions | None:
        """None if the levels could not be checked."""
        return next((result.sound_options for result in self.all if result.sound_options), None)

    def corrected(self, task: Task) -> Task:
        """Return the task whose unoptimized run is the best baseline that is known."""
        return next((result.corrected for result in reversed(self.all) if result.corrected), task)
