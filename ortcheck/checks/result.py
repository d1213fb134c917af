"""The result type that every check returns.

A check reports which samples it judged and what it found, and proposes remedies. It does not decide the verdict or
write files: `pipeline/verdict.py` and `pipeline/fix.py` do that for all checks.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Judgement
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import (
    Cost,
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
    TargetRun,
    ToolRun,
)
from ortcheck.runtime.trial import Sample, Values


@dataclass(frozen=True)
class SampleCoverage:
    """The samples of a check, grouped as agreeing, differing or inconclusive. Any other sample was not judged."""

    agreed: Collection[Sample] = ()
    differed: Mapping[Sample, str] = field(default_factory=dict)
    """The samples that differed, each with a description of the difference."""
    inconclusive: Mapping[Sample, str] = field(default_factory=dict)
    """The samples whose comparison was inconclusive, each with the reason."""
    outputs: Mapping[Sample, Values] = field(default_factory=dict)
    """The baseline's outputs, if only outputs were compared. For a pass, they must vary between samples."""
    source: Model | None = None
    """The model that produced `outputs`. None if they were recorded elsewhere."""
    is_for_expected_only: bool = False
    """Whether the check can only judge samples that have `--expected` outputs."""

    @classmethod
    def of(cls, *judgements: Judgement) -> "SampleCoverage":
        """Build the coverage of several comparisons on the same samples. A sample agrees only if it agrees in all."""
        first = judgements[0]
        differed: dict[Sample, str] = {}
        for judgement in judgements:
            differed |= {found.sample: str(found) for found in judgement.mismatches if found.sample}
        inconclusive: dict[Sample, str] = {}
        for judgement in judgements:
            inconclusive |= {sample: why for sample, why in judgement.inconclusive.items() if sample not in differed}
        agreed = []
        for sample in first.agreed:
            if all(sample in judgement.agreed for judgement in judgements):
                agreed.append(sample)
        outputs = {sample: first.baseline.outputs(sample) or {} for sample in (*agreed, *differed)}
        return cls(agreed, differed, inconclusive, outputs)

    @classmethod
    def joined(cls, parts: Iterable["SampleCoverage"]) -> "SampleCoverage":
        """Merge the coverages of separate sets of samples into one."""
        whole = cls()
        for part in parts:
            whole = cls(
                [*whole.agreed, *part.agreed],
                {**whole.differed, **part.differed},
                {**whole.inconclusive, **part.inconclusive},
                {**whole.outputs, **part.outputs},
            )
        return whole

    def with_inconclusive(self, inconclusive: Mapping[Sample, str]) -> "SampleCoverage":
        """Return a copy in which the given samples are inconclusive, except those that are known to differ."""
        new = {sample: why for sample, why in inconclusive.items() if sample not in self.differed}
        return replace(
            self, agreed=[one for one in self.agreed if one not in new], inconclusive={**self.inconclusive, **new}
        )

    @property
    def judged(self) -> list[Sample]:
        """The samples that agreed or differed."""
        return [*self.agreed, *self.differed]


Requirement = Callable[[Task, SessionOptions], SampleCoverage]
"""A function that compares a fixed model with the model that it was made from.

It takes the fix's task, and the session options that the fix ships with, with precision trade-offs disabled.
"""


@dataclass(frozen=True)
class Remedy:
    """An edited model or a set of session options that may remove a check's errors. It is not yet verified."""

    model: Model | None = None
    options: SessionOptions | None = None
    description: Fix = field(default_factory=Fix)
    """The remedy's entry in the report, such as its list of edits and the code that recreates it."""
    requirement: Requirement | None = None
    """The comparison with the source model that the fix must pass. None if there is no such comparison."""
    changes_results: bool = False
    """Whether the unoptimized model was wrong, so that the fix must give other results."""
    changes_declarations: bool = False
    """Whether the remedy may correct the declared shape of an input or output, or the name of an axis."""
    is_for_speed: bool = False
    """Whether the remedy only makes the model faster, by letting more nodes fuse."""
    notes: Sequence[str] = ()
    """Notes to add to the report if the remedy ends up in a fix."""


@dataclass(frozen=True)
class CheckResult:
    """The findings, sample coverage, remedies and report sections of one check."""

    findings: Sequence[Finding] = ()
    judged: SampleCoverage | None = None
    """The outcome for each sample. None for a check that does not compare samples."""
    unchecked: str | None = None
    """The reason why the check could not be completed. None if it was completed."""
    is_optional: bool = False
    """Whether the model can pass without this check. Anything that it could not judge is then only a note."""
    differences: Sequence[OutputDifference] = ()
    remedies: Callable[[], Iterable[Remedy]] = tuple
    """A function that yields the remedies, best first. They are built on demand."""
    notes: Sequence[str] = ()

    # For the checks that follow.
    corrected: Task | None = None
    """The task with the model's wrong kernels rewritten, so that its unoptimized run is a valid baseline."""
    options_without_faults: SessionOptions | None = None
    """The session options that the model ships with, with faulty optimizers and precision trade-offs disabled."""
    right_only_as_shipped: Collection[str] = ()
    """The names of the outputs that are wrong unoptimized, but right with the options that the model ships with."""
    has_uniform_baseline: bool = False
    """Whether the baseline gives a uniform tensor at some fault, and `onnx.reference` does not confirm that tensor."""
    explained: Sequence[Finding] = ()
    """Findings of earlier checks that this check's own findings replace."""
    product: Model | None = None
    """The model that an offline tool produced."""

    # Sections of the report.
    reproducers: Sequence[tuple[Finding, Callable[[Path], list[str]]]] = ()
    """Pairs of a finding and a function that writes its reproducer into a folder.

    The function returns the names of the written tensors that contain the user's real values.
    """
    files: Mapping[str, Model] = field(default_factory=dict)
    """Converted models to write to the results folder if the verdict is a pass, by file name."""
    tool: ToolRun | None = None
    target: TargetRun | None = None
    levels: Mapping[Level, str] = field(default_factory=dict)
    costs: Mapping[Level, Cost] = field(default_factory=dict)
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
        """The result of each check, in the order in which the checks ran."""
        return list(self.by_check.values())

    @property
    def errors(self) -> list[Finding]:
        """The errors of all checks."""
        return [finding for result in self.all for finding in result.errors]

    @property
    def is_baseline_wrong(self) -> bool:
        """Whether the unoptimized model gives wrong results. If so, a fix that preserves its results is no fix."""
        of_the_file = [found for found in self.errors if found.stage in (Stage.MODEL, Stage.REFERENCE)]
        return any(found.kind in (Kind.VALUES, Kind.SHAPE, Kind.DTYPE) for found in of_the_file)

    @property
    def options_without_faults(self) -> SessionOptions | None:
        """The session options with all known faults disabled. None if the levels check gave no such options."""
        return next((result.options_without_faults for result in self.all if result.options_without_faults), None)

    def corrected(self, task: Task) -> Task:
        """Return the latest task in which a check has corrected wrong kernels, or `task` if no check has."""
        return next((result.corrected for result in reversed(self.all) if result.corrected), task)
