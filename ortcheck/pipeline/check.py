"""Samples, judge, blame, locate, reduce, repair."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ortcheck.compare import repeatable
from ortcheck.config import session_file
from ortcheck.config.settings import Settings
from ortcheck.diagnose import defects
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load, sha256
from ortcheck.graph.model import Model
from ortcheck.graph.save import save
from ortcheck.inputs import given
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.hunt import Bench
from ortcheck.isolate.investigate import Investigation
from ortcheck.pipeline import coverage, figures, findings
from ortcheck.pipeline.fixes import Fixer
from ortcheck.pipeline.record import Recorder
from ortcheck.pipeline.tools import ToolCheck, wanted
from ortcheck.repair.edits import Rewrite, edited
from ortcheck.report import files
from ortcheck.results import CPU, FIXED_MODEL, Fix, Origin, Result, RuntimeInfo
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants import tools
from ortcheck.variants.interface import Choice
from ortcheck.variants.levels import levels, misspelt, shipped

_MOST_PROOFS = 3


@dataclass
class Check:
    path: Path
    runtime: Runtime
    settings: Settings
    folder: Path
    """Where the reproducers and fixes go."""
    progress: Callable[[str], None] = lambda _: None
    depth: int = 0
    """How many repairs this model is away from the user's."""

    def run(self) -> Result:
        self.progress("reading the model")
        self.notes: list[str] = []
        model = load(self.path, self.runtime.folder)
        info = RuntimeInfo(self.runtime.version, self.runtime.provider.name)
        self.result = Result(str(self.path), sha256(self.path), info, "pass", notes=self.notes)
        try:
            self._check(model)
        except UncheckedError as error:
            self.result = replace(
                self.result, verdict="unchecked", reason=str(error), lacks=getattr(error, "lack", None)
            )
        stages = {finding.stage for finding in self.result.findings if finding.severity == "error"}
        return replace(self.result, verdict="broken" if "model" in stages else "fault") if stages else self.result

    def _check(self, model: Model) -> None:
        settings = self.settings
        tool_names = wanted(settings, model)
        for name in tool_names:
            tools.start(self.runtime, name)  # their imports take seconds, which the levels can use
        for name in tool_names if settings.model_type else ():
            with contextlib.suppress(UncheckedError):
                tools.check_model_type(self.runtime, name, str(settings.model_type))
        sampling = Sampling(model, self.runtime, settings, given.read(model, settings.inputs, settings.expected))
        self.notes += sampling.given.notes
        if settings.session:
            self.notes += misspelt(self.runtime, sorted(session_file.read(settings.session).options.disabled))
        bench = Bench.of(self.runtime, settings)

        self.progress("running it unoptimized")
        self._draw(bench, sampling)
        drawn = sampling.drawn
        diagnosis = defects.examine(sampling, bench)
        if diagnosis.edits and not settings.no_fix and self.depth < _MOST_PROOFS:
            self._repair_export(model, diagnosis.edits)
        repaired = edited(model, diagnosis.edits) if self.result.fixes else None
        self.result.findings.extend(
            replace(f, drawings=figures.of_defect(f, model, repaired)) if f.severity == "error" else f
            for f in diagnosis.findings
        )
        if diagnosis.is_broken and not drawn.accepted:
            return

        self.runtime.require_provider(model)
        self.progress("running each optimization level")
        found = self._first_investigation(bench, sampling)
        fixer = None
        if found.errors and not settings.no_fix and not diagnosis.is_broken:
            try:
                found, fixer = self._fix(found, sampling)
            except UncheckedError as error:  # the fault stands all the same
                self.result.fixes.clear()
                files.discard_fixes(self.folder)
                self.notes.append(f"No fix was proved: {error}")
        self._report(found, fixer)
        unchecked = [reason for name in tool_names if (reason := self._check_tool(name, found, sampling))]
        self._require_conclusion(found)
        defects.require_evidence(drawn, found.samples)
        if unchecked:
            raise UncheckedError(" ".join(unchecked))

    def _require_conclusion(self, found: Investigation) -> None:
        """What could not be told is never a pass. Beside an error, or of a few invented samples, it is a note."""
        if not found.errors and (reason := found.why_inconclusive()):
            raise UncheckedError(reason)
        if found.interruption:
            self.notes.append(f"The search stopped early, so there may be more faults: {found.interruption}")
        for sample, doubt in list(found.doubts.items())[:1]:
            self.notes.append(f"Of the samples, {len(found.doubts)} could not be judged. On {sample.name}, {doubt}.")

    def _fix(self, found: Investigation, sampling: Sampling) -> tuple[Investigation, Fixer]:
        """A sample that breaks a fix shows a fault that the search has not seen, so it starts again with that."""
        self.progress("repairing, and proving the repair")
        for stream in range(1, _MOST_PROOFS + 1):
            fixer = Fixer(found, sampling.unseen(stream))
            files.discard_fixes(self.folder)
            self.result.fixes[:] = filter(None, [fixer.fix(self.folder, self.path, self.result.sha256)])
            lessons = [sample for sample in fixer.unseen if any(s.sample is sample for s in fixer.counterexamples)]
            if not lessons or stream == _MOST_PROOFS:
                break
            found = self._investigation(found.bench, found.model, [*found.samples, *lessons]).run()
        if not (self.result.fixes and (self.result.fixes[0].model or self.settings.session)):
            self.notes.append("No edit of the model could be proved to cure it.")
        return found, fixer

    def _repair_export(self, model: Model, edits: list[Rewrite]) -> None:
        """The original is no reference here, so the edited model must pass a whole check of its own."""
        self.progress("repairing the export, and checking the result")
        path = self.folder / FIXED_MODEL
        save(edited(model, edits), path)
        settings = replace(self.settings, seed=self.settings.seed + 1, samples=self.settings.samples or 4)
        if (fix := Check(path, self.runtime, settings, self.folder, depth=self.depth + 1).mend_in_place()) is None:
            files.discard_model(path)
            self.notes.append("A rule's edit was tried, but the model did not pass with it; export it again.")
        else:
            described = [edit.describe(model) for edit in edits]
            self.result.fixes.append(replace(fix, edits=described + fix.edits))

    def mend_in_place(self) -> Fix | None:
        """For a file of ortcheck's own: check it, and replace it by its fix if it needs one. None if it is no good."""
        with tempfile.TemporaryDirectory(dir=self.runtime.folder) as folder:
            result = replace(
                self, settings=replace(self.settings, tool=("none",), session=None), folder=Path(folder)
            ).run()
            invented = sum(sample.origin == Origin.ORDINARY for sample in result.coverage.samples)
            if result.verdict == "pass":
                return Fix(model=FIXED_MODEL, new_samples=invented, proved_on=[self.runtime.version])
            if not (result.fixes and result.fixes[0].model):
                return None
            for part in Path(folder).glob(f"{FIXED_MODEL}*"):
                shutil.move(part, self.path.with_name(part.name))
            return replace(result.fixes[0], session=None, session_file=None, snippets={})

    def _check_tool(self, name: str, session: Investigation, sampling: Sampling) -> str | None:
        """Why a tool that the user named went unchecked, if it did."""
        self.progress(f"running {name}")
        check = ToolCheck(name, session, self.settings)
        try:
            tool, found = check.investigate()
        except UncheckedError as error:
            reason = f"--tool {name} was not checked: {error}"
            self.notes += [] if check.is_named else [reason.removeprefix("--tool ")]
            return reason if check.is_named else None
        try:
            self.result.tools.append(check.summary(tool, found))
            if found.errors and not self.settings.no_fix:
                self.progress(f"running {name} without the guilty steps, and proving the result")
                self.result.fixes.extend(filter(None, [check.fix(tool, found, sampling.unseen(1), self.folder)]))
        except UncheckedError as error:  # the faults stand all the same
            files.discard_model(self.folder / files.fixed_by(name))
            self.notes.append(f"No fix for {name} was proved: {error}")
        is_fixed = any(fix.tool == name for fix in self.result.fixes)
        self._record(Recorder(found, self.folder, is_fixed=is_fixed), found.faults)
        if check.is_named and not found.errors and (doubt := found.why_inconclusive()):
            return f"--tool {name} was not checked: {doubt}"
        return None

    def _investigation(self, bench: Bench, model: Model, samples: list[Sample]) -> Investigation:
        optimizers, start = levels(self.runtime), Choice()
        if self.settings.session:
            level, start = shipped(self.runtime, session_file.read(self.settings.session).options)
            optimizers = [level]
        return Investigation(
            bench, optimizers, model, samples, self.settings.strict, start=start, progress=self.progress
        )

    def _draw(self, bench: Bench, sampling: Sampling) -> None:
        """While one core runs the samples, the other loads what will be wanted whatever those show."""
        early = self._investigation(bench, sampling.model, sampling.given.samples)
        work: list[Callable[[], object]] = [lambda: _repeat(sampling)]
        if self.runtime.provider.name == CPU:
            work.append(lambda: early.optimizers[-1].apply(early.model, early.samples, early.start))
        self.runtime.map(lambda job: job(), work)

    def _first_investigation(self, bench: Bench, sampling: Sampling) -> Investigation:
        samples = list(sampling.drawn.accepted)
        doubts = {}
        if unrepeated := _unrepeatable(sampling):
            doubts = dict.fromkeys(unrepeated, repeatable.why_not(self.runtime, sampling.model, unrepeated[0]))
            if len(unrepeated) == len(samples):
                raise UncheckedError(f"{doubts[unrepeated[0]]}. So no optimizer can be judged; try another release.")
            samples = [sample for sample in samples if sample not in unrepeated]
        if sampling.is_thinned:
            self.notes.append("This model is costly to run, so it got fewer samples; --samples gives it more.")
        return replace(self._investigation(bench, sampling.model, samples), doubts=doubts).run()

    def _report(self, found: Investigation, fixer: Fixer | None) -> None:
        known = {name for fault in found.faults for name in fault.culprits}
        later = [fault for fault in (fixer.mender.found if fixer else ()) if not known.issuperset(fault.culprits)]
        faults = sorted([*found.faults, *later], key=lambda fault: not fault.is_error)
        self._record(Recorder(found, self.folder, fixer, is_fixed=bool(fixer and self.result.fixes)), faults)
        if found.unconfirmed:
            self.notes.append("An inner tensor changed, but no output did, nor any piece of the model run by itself.")
        baseline = found.baseline()
        self.result = replace(
            self.result,
            levels=findings.level_states(found),
            coverage=coverage.measure(self.runtime, found.model, baseline, found.outcomes),
        )

    def _record(self, recorder: Recorder, faults: list[Fault]) -> None:
        for fault in faults:
            self.result.findings.append(recorder.finding(fault, len(self.result.findings) + 1))
        self.result.profiles.extend(figures.profile(recorder.found))


def _repeat(sampling: Sampling) -> Outcome:
    """A second unoptimized run, in the load that saves the reference graph. Of a costly model, on one sample only."""
    samples = list(sampling.drawn.accepted)[: 1 if sampling.is_costly else None]
    return sampling.runtime.run(sampling.model, samples, save=True, dirty_memory=True)


def _unrepeatable(sampling: Sampling) -> list[Sample]:
    """The samples on which two unoptimized runs disagree."""
    first, model = sampling.drawn.accepted, sampling.model
    if not first or not repeatable.unrepeated(first, _repeat(sampling)):
        return []
    # That was the working copy, so ask the user's very file too.
    again = sampling.runtime.run_afresh(model.source or model, list(first), dirty_memory=True)
    return repeatable.unrepeated(first, again)
