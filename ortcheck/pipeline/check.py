"""Samples, judge, blame, locate, reduce, repair."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck import diagnose
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load, sha256
from ortcheck.graph.model import Model
from ortcheck.inputs import given
from ortcheck.optimizers import tools
from ortcheck.optimizers.interface import Choice
from ortcheck.optimizers.levels import levels, shipped
from ortcheck.output import files
from ortcheck.pipeline import coverage, findings
from ortcheck.pipeline.fixes import Fixer
from ortcheck.pipeline.sampling import Sampling
from ortcheck.pipeline.tools import ToolCheck, wanted
from ortcheck.results import Result, RuntimeInfo
from ortcheck.rules import Rule
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.search.fault import Fault
from ortcheck.search.hunt import Bench
from ortcheck.search.investigate import Investigation
from ortcheck.settings import Settings
from ortcheck.stored import session_file

_MOST_PROOFS = 3


@dataclass
class Check:
    path: Path
    runtime: Runtime
    settings: Settings
    folder: Path
    """Where the reproducers and fixes go."""
    progress: Callable[[str], None] = lambda _: None
    notes: list[str] = field(default_factory=list)

    def run(self) -> Result:
        self.progress("reading the model")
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
        bench = Bench.of(self.runtime, settings)

        self.progress("running it unoptimized")
        drawn = sampling.drawn
        self.result.findings.extend(diagnose.defects(model, drawn, sampling.given, bench))
        if drawn.failure:
            return

        self.runtime.require_provider(model)
        self.progress("running each optimization level")
        found = self._investigate(bench, sampling, list(drawn.accepted))
        fixer = None
        for stream in (
            range(1, _MOST_PROOFS + 1) if found.errors and not settings.no_fix and not self.result.findings else ()
        ):
            self.progress("repairing, and proving the repair")
            fixer = Fixer(found, sampling.unseen(stream))
            fix = fixer.fix(self.folder, self.path, self.result.sha256)
            self.result.fixes[:] = [fix] if fix else []
            # A sample that breaks a fix shows a fault that the search has not seen.
            lessons = [sample for sample in fixer.unseen if any(s.sample is sample for s in fixer.counterexamples)]
            if not lessons or stream == _MOST_PROOFS:
                break
            found = self._investigate(bench, sampling, [*found.samples, *lessons])
        self._report(found, fixer)
        unchecked = [reason for name in tool_names if (reason := self._check_tool(name, found, sampling))]
        if not any(sample.origin != "edge" for sample in found.samples):
            raise UncheckedError(diagnose.why_no_sample(drawn))
        if unchecked:
            raise UncheckedError(" ".join(unchecked))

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
        for fault in found.faults:
            self._add(fault, found.model, None)
        self.result.tools.append(check.summary(tool, found))
        if found.errors and not self.settings.no_fix:
            self.progress(f"running {name} without the guilty steps, and proving the result")
            self.result.fixes.extend(filter(None, [check.fix(tool, found, sampling.unseen(1), self.folder)]))
        return None

    def _investigate(self, bench: Bench, sampling: Sampling, samples: list[Sample]) -> Investigation:
        def prepare(samples: list[Sample]) -> Investigation:
            optimizers, start = levels(self.runtime), Choice()
            if self.settings.session:
                level, start = shipped(self.runtime, session_file.read(self.settings.session))
                optimizers = [level]
            strict = self.settings.strict
            return Investigation(
                bench, optimizers, sampling.model, samples, strict, start=start, progress=self.progress
            )

        found = prepare(samples)
        if restless := sampling.unrepeatable(found.baseline()):
            note = f"Unoptimized runs do not repeat on {len(restless)} of {len(samples)} samples"
            if len(restless) == len(samples):
                raise UncheckedError(f"{note}, so no optimizer can be judged; give inputs on which they do.")
            self.notes.append(f"{note}; those were left out.")
            found = prepare([sample for sample in samples if sample not in restless])
        return found.run()

    def _report(self, found: Investigation, fixer: Fixer | None) -> None:
        known = {name for fault in found.faults for name in fault.culprits}
        later = [fault for fault in (fixer.mender.found if fixer else ()) if not known.issuperset(fault.culprits)]
        for fault in sorted([*found.faults, *later], key=lambda fault: not fault.is_error):
            self._add(fault, found.model, fixer.mender.rules.get(fault) if fixer else None)
        if found.unconfirmed:
            self.notes.append("An inner tensor changed, but no output did, nor any piece of the model run by itself.")
        baseline = found.baseline()
        self.result = replace(
            self.result,
            levels=findings.level_states(found),
            coverage=coverage.measure(self.runtime, found.model, baseline, found.outcomes),
        )

    def _add(self, fault: Fault, model: Model, rule: Rule | None) -> None:
        finding = replace(findings.finding(fault, model), explanation=rule.explanation if rule else None)
        if fault.real_values is not None:
            reproducer = f"findings/{len(self.result.findings) + 1}"
            files.write_reproducer(self.folder / reproducer, fault.case)
            finding = replace(finding, reproducer=reproducer, real_values=list(fault.real_values))
        self.result.findings.append(finding)
