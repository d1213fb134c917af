"""Checks the model that an offline tool produces, with the same fault search as for the optimization levels.

A tool is either named with `--tool` or tried by default. To save time on a large model, the default tool is tried on a
reduced model that keeps one copy of each repeated block.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from ortcheck.checks import faults
from ortcheck.checks.base import Check
from ortcheck.checks.baseline import cross_check
from ortcheck.checks.equivalence import same_results
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.checks.tools import summary
from ortcheck.compare.comparison import Agreement, Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.memo import Memo
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph.diff import Diff
from ortcheck.graph.model import Model
from ortcheck.isolate.distinct_blocks import distinct_blocks_of
from ortcheck.isolate.search import Search, find_faults
from ortcheck.isolate.severity import Policy
from ortcheck.progress import silent
from ortcheck.repair.fewest import EditPlan
from ortcheck.results import Fix, Kind, Origin, Stage
from ortcheck.runtime import support
from ortcheck.variants.tool import Tool, selected

# The number of generated samples that the reduced model gets. The first three cover each kind of attention mask.
_MAX_GENERATED = 3


class _TimedOutError(UncheckedError):
    """A timeout of the default tool.

    It is normally only a note. Under `--strict` the verdict is `unchecked`, because otherwise a slow machine would pass
    a model that a fast machine fails.
    """


class ToolCheck(Check):
    """The check that an offline tool preserves the model's results. Faults of the default tool only warn."""

    converts = True

    def __init__(self, tool: type[Tool], *, is_named: bool) -> None:
        self._tool = tool
        self.is_requested = is_named
        self.name = f"--tool {tool.name()}" if is_named else f"The default offline tool, {tool.name()},"
        self.column = tool.name()
        self._lock = threading.Lock()
        self._searches: dict[Model, Search | UncheckedError] = {}

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        tools = [tool for tool in selected(task.model, task.settings) if not tool.lowers_precision]
        for tool in tools:
            tool.start(task.runtime)  # importing a tool takes seconds, during which the other checks can run
        for tool in tools:
            with contextlib.suppress(UncheckedError):  # `run` reports a tool that cannot start
                tool.check_settings(task.runtime, task.settings)
        return [cls(tool, is_named=bool(task.settings.tool)) for tool in tools]

    def prefetch(self, task: Task) -> None:
        # A tool uses only one core, so it can run at the same time as the levels check.
        if not self.is_requested and task.sampling.drawn.accepted:
            self._search_default_tool(replace(task, progress=silent))

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        options = earlier.options_without_faults
        is_wrong_file = any(error.stage is Stage.REFERENCE for error in earlier.errors)
        if options is None or (is_wrong_file and not self.is_requested):
            return None
        task = earlier.corrected(task)
        task.progress(f"running {self._tool.name()}")
        try:
            search = self._search(task) if self.is_requested else self._search_default_tool(task)
        except _TimedOutError as error:
            return CheckResult(unchecked=str(error), is_optional=not task.settings.strict)

        checked = cross_check(search, earlier)
        result = self._result(task, checked.search)
        result = replace(result, findings=[*result.findings, *checked.findings], notes=[*result.notes, *checked.notes])
        if self.is_requested and result.product and not result.errors:
            return _also_as_shipped(task, result, Stage(self._tool.name()), options, earlier)
        return result

    def _search_default_tool(self, task: Task) -> Search:
        """Return the default tool's fault search, cached by model so that `prefetch` and `run` share it."""
        with self._lock:
            if task.model not in self._searches:
                try:
                    self._searches[task.model] = self._search(replace(task, memo=Memo()))
                except UncheckedError as error:
                    self._searches[task.model] = error
        found = self._searches[task.model]
        if isinstance(found, UncheckedError):
            raise found
        return found

    def _search(self, task: Task) -> Search:
        """Search for the tool's faults. Raise `UncheckedError` if the tool or its output cannot run here."""
        tool = self._tool.for_model(task.runtime, task.model, task.samples, task.settings)
        tool = replace(tool, only_warns=not (self.is_requested or task.settings.strict))
        comparison = task.comparison(tool, task.samples if self.is_requested else task.usual_samples)
        policy = replace(task.policy, only_warns=not self.is_requested)
        if not self.is_requested and (search := _search_distinct_blocks(task, comparison, policy)):
            return search

        failure = comparison.run_candidate().failure
        if failure and isinstance(tool.product(), Model) and (lack := support.lack(failure)):
            raise UncheckedError(f"this runtime lacks {lack} that the tool's output model needs ({failure.summary}).")
        if failure and failure.kind is Kind.HANG and not self.is_requested:  # a slow tool is not the model's fault
            raise _TimedOutError(f"the tool or its output model gave {failure.summary}; raise --timeout.")
        return find_faults([comparison], policy, task.progress, task.unrepeatable)

    def _result(self, task: Task, search: Search) -> CheckResult:
        """Build the check's result from the fault search, with a summary of what the tool did."""
        tool = search.comparison.candidate
        assert isinstance(tool, Tool)
        is_whole = tool.model is task.model
        result = faults.result_of(task, search, tool.stage, EditPlan() if not task.settings.no_fix else None)
        result = replace(result, is_optional=not self.is_requested)
        if is_whole:
            result = replace(result, remedies=partial(_remedies, task, search, tool))
        if search.faults and not tool.steps():
            note = (
                f"The faulty pass could not be named, because this release of {tool.name()} has changed "
                "the internals that ortcheck relies on."
            )
            result = replace(result, notes=[note, *result.notes])
        with contextlib.suppress(UncheckedError):  # the faults are reported even without the summary
            run = replace(summary.of_run(tool, search, is_named=self.is_requested), is_on_whole_model=is_whole)
            product = tool.product() if is_whole else None
            result = replace(result, tool=run, product=product if isinstance(product, Model) else None)
        return result


def _also_as_shipped(
    task: Task, result: CheckResult, stage: Stage, options: SessionOptions, earlier: Results
) -> CheckResult:
    """Return `result` extended with the faults that ONNX Runtime's optimizers cause in the tool's output model.

    So far that model has been run only with optimization disabled, but users will load it with optimization enabled.
    """
    assert result.product
    task.progress(f"running the output of {stage} with optimization enabled")
    checked = cross_check(faults.search_as_shipped(task, result.product, options), earlier)
    search = checked.search
    shipped = faults.result_as_shipped(task, search, stage)
    baseline_findings = [replace(found, stage=stage) for found in checked.findings]
    return replace(
        result,
        findings=[*shipped.findings, *baseline_findings, *result.findings],
        reproducers=[*shipped.reproducers, *result.reproducers],
        judged=result.judged and result.judged.with_inconclusive(search.inconclusive),
        unchecked=result.unchecked or (None if search.errors else search.interruption),
    )


def _remedies(task: Task, search: Search, tool: Tool) -> Iterator[Remedy]:
    """Yield the model that the tool produces with its faulty passes disabled, if the tool then succeeds."""
    repaired = search.repaired(tool)
    product = repaired.product()
    if not isinstance(product, Model):
        return
    edits = [f"left out {step}" for step in sorted(repaired.skipped)]
    edits += [f"set {setting}" for setting in repaired.settings()]
    fusions = {"model": Diff(task.model, product).fusions()}
    description = Fix(tool=tool.name(), edits=edits, fusions=fusions, recipe=repaired.recipe())
    yield Remedy(product, description=description, requirement=same_results(task, search.harmless))


def _search_distinct_blocks(task: Task, whole: Comparison, policy: Policy) -> Search | None:
    """Search for the tool's faults on a reduced model that keeps one copy of each repeated block.

    Return None if the whole model must be searched instead. That is the case if:

    - the model is not reduced, or the reduced model does not run on its samples;
    - the tool changes the reduced model's results, and `--strict` makes that an error, whose fix needs the whole model;
    - the tool changes them and the user gave a tolerance, which applies only to the whole model's outputs;
    - it has a failure that the whole model does not have.
    """
    given = [sample for sample in whole.samples if sample.origin is Origin.GIVEN]
    generated = [sample for sample in whole.samples if sample.origin is not Origin.GIVEN]
    reduced = distinct_blocks_of(task.runtime, whole.candidate.model, given + generated[:_MAX_GENERATED])
    if reduced is None:
        return None
    comparison = replace(whole.on(reduced.model).with_samples(reduced.samples), tolerance=None)
    judgement = compare(comparison, stop_early=True)
    if len(judgement.baseline.accepted(reduced.samples)) < len(reduced.samples):
        return None
    if judgement.agreement is not Agreement.SAME and (policy.strict or whole.tolerance):
        return None
    failure = next((mismatch.failure for mismatch in judgement.mismatches if mismatch.failure), None)
    if failure:
        of_whole = whole.run_candidate().failure
        if of_whole is None or of_whole.signature != failure.signature:
            return None
    return find_faults([comparison], replace(policy, strict=False), task.progress)
