"""Makes a finding of each fault, with its drawings and its bug report."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from ortcheck.errors import OutOfTimeError, UncheckedError
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.hunt import Case, Hunt
from ortcheck.isolate.investigate import Investigation
from ortcheck.pipeline import figures, findings
from ortcheck.pipeline.fixes import Fixer
from ortcheck.repair.edits import Edit, Rewrite, edited
from ortcheck.repair.fences import Fence
from ortcheck.report import bug_report
from ortcheck.results import Finding
from ortcheck.rules import Evidence
from ortcheck.runtime.trial import Outcome


@dataclass(frozen=True)
class Recorder:
    found: Investigation
    folder: Path
    fixer: Fixer | None = None
    is_fixed: bool = False

    def finding(self, fault: Fault, number: int) -> Finding:
        rule = self.fixer.mender.rules.get(fault) if self.fixer else None
        finding = replace(findings.finding(fault, self.found.model), explanation=rule.explanation if rule else None)
        with contextlib.suppress(OutOfTimeError, UncheckedError):  # the finding stands without these
            hunt = self._hunt(fault)
            if fault.real_values is not None:
                reproducer = f"findings/{number}"
                real = bug_report.write(self.folder / reproducer, fault, hunt, finding)
                finding = replace(finding, reproducer=reproducer, real_values=real)
            stages = {"After the optimizer": hunt.apply(fault.case)}
            stages |= self._cured(fault, hunt) if self.is_fixed and fault.is_error else {}
            finding = replace(finding, drawings=figures.of_fault(hunt.bench.runtime, fault, stages))
        return finding

    def _hunt(self, fault: Fault) -> Hunt:
        """With the options that show the fault: the user's, or else with the faults found before it switched off."""
        found = self.found
        hunt = Hunt(found.bench, fault.optimizer, found.start, fault.mismatch)
        if fault.real_values is not None and hunt.shows(fault.case):
            return hunt
        earlier = found.faults[: found.faults.index(fault)] if fault in found.faults else []
        return replace(hunt, choice=replace(found, faults=earlier).cure_of_all if earlier else found.tolerated)

    def _cured(self, fault: Fault, hunt: Hunt) -> dict[str, Outcome]:
        """The small case under the same optimizer, with the edits of the fixed model or else the culprits left out."""
        case = fault.case
        if (mended := edited(case.model, self._edits(fault))).path != case.model.path:
            return {"After the fix": hunt.apply(Case(mended, case.samples))}
        if fault.setting or fault.can_switch_off:
            title = f"With {fault.setting.key}" if fault.setting else f"Without {' + '.join(fault.culprits)}"
            return {title: replace(hunt, choice=self.found.cure).apply(case)}
        return {}

    def _edits(self, fault: Fault) -> list[Edit]:
        if not self.fixer:
            return []
        # A fence skips a model that lacks its node, but a rule must find its sites anew.
        edits: list[Edit] = [edit for edit in self.fixer.edits if isinstance(edit, Fence)]
        evidence = Evidence(self.found.bench.runtime, fault.case.samples)
        rules = {edit.rule.name: edit.rule for edit in self.fixer.edits if isinstance(edit, Rewrite)}
        return edits + [Rewrite(r, site) for r in rules.values() for site in r.pattern(fault.case.model, evidence)]
