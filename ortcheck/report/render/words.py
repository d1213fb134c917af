"""The sentences that every form of the report shares."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from ortcheck.results import Coverage, Finding, Fix, Fusion, Origin, Report, Result, Session, ToolRun

VERDICTS = ("fault", "broken", "refused", "unchecked", "pass")  # the worst first
STATES = {
    "ok": "ok",
    "warning": "warning",
    "values": "WRONG",
    "shape": "WRONG",
    "dtype": "WRONG",
    "precision": "WRONG",
    "load-error": "FAILS",
    "run-error": "FAILS",
    "crash": "CRASHES",
    "hang": "HANGS",
}
FUSION_STATES = {
    "right": "right",
    "wrong": "WRONG",
    "warning": "wrong on unusual inputs",
    "unknown": "not told apart",
    "not fired": "fired nowhere",
}
DOES = {
    "values": "changes values",
    "shape": "changes a shape",
    "dtype": "changes a type",
    "precision": "trades precision for speed",
    "load-error": "keeps the model from loading",
    "run-error": "makes the model fail",
    "crash": "crashes the process",
    "hang": "hangs the process",
}
_IS = {
    "load-error": "does not load",
    "run-error": "fails",
    "crash": "crashes the process",
    "hang": "hangs",
}


def printable(text: str) -> str:
    """Control characters, such as newlines and escape codes, are spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(names: Iterable[str], most: int) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def headline(finding: Finding) -> str:
    where = f" at {place(finding.nodes)}" if finding.nodes else ""
    if finding.stage == "model":
        if finding.severity == "warning":
            return f"The model {_IS.get(finding.kind, 'is wrong')}{where} for some inputs, with optimization off too"
        return f"The model {_IS.get(finding.kind, 'is wrong')}{where} with optimization off: no optimizer is to blame"
    who = " + ".join(finding.culprits) or (f"Level {finding.level}" if finding.stage == "session" else "")
    tool = "" if finding.stage == "session" else f"{finding.stage}{': ' * bool(who)}"
    return f"{tool}{who} {DOES[finding.kind]}{where}"


def titled(finding: Finding) -> str:
    return "Warning: " * (finding.severity == "warning") + headline(finding)


def cause(result: Result) -> str:
    """Why the verdict is not a pass."""
    errors = [finding for finding in result.findings if finding.severity == "error"]
    return headline(errors[0]) if errors else result.reason or ""


def answer(result: Result) -> str:
    """The verdict as a sentence."""
    if text := cause(result):
        return text if result.verdict != "unchecked" else text[0].upper() + text[1:]
    warnings = f", with {count(len(result.findings), 'warning')}" * bool(result.findings)
    return f"No error on {tested(result.coverage)}{warnings}"


def tally(report: Report) -> str:
    verdicts = Counter(result.verdict for result in report.results) + Counter(refused=len(report.errors))
    return ", ".join(f"{verdicts[v]} {v}" for v in VERDICTS if verdicts[v])


def place(nodes: Sequence[str]) -> str:
    """The module that the nodes share, or else the first of them."""
    scope = os.path.commonprefix(list(nodes)).rpartition("/")[0]  # noqa: RUF071 - these are no paths
    if len(nodes) > 1 and scope.count("/") > 1:
        return f"{scope} ({count(len(nodes), 'node')})"
    return some(nodes, 3 if sum(map(len, nodes[:3])) < 40 else 1)


def details(finding: Finding) -> list[str]:
    lines = [finding.message + f" (on {finding.sample})" * bool(finding.sample)]
    lines += [f"Setting {finding.setting} removes it."] if finding.setting else []
    lines += [f"From {finding.source}"] if finding.source else []
    lines += [" ".join(finding.trace)] if finding.trace and finding.severity == "error" else []
    return lines + ([finding.explanation] if finding.explanation else [])


def what_session_does(session: Session) -> str:
    parts = [f"lowers the level to {session.level}"] if session.level != "all" else []
    parts += [f"disables {', '.join(session.disabled_optimizers)}"] if session.disabled_optimizers else []
    return ", ".join([*parts, *(f"sets {key}={value}" for key, value in session.config.items())]) or "default options"


def what_is_kept(fix: Fix, part: str) -> str:
    """Fusions and speed of the fixed `model` or the `session`, against default options where those run."""
    kept, default = fix.fusions.get(part, {}), fix.fusions.get("default")
    lost = [f"{kept.get(op, 0)} of {number} {op}" for op, number in (default or {}).items() if kept.get(op, 0) < number]
    total = sum(kept.values())
    parts = (
        [f"keeps {some(lost, 2)} fusions"]
        if lost
        else [f"keeps {'all ' * bool(default)}{count(total, 'fusion')}"] * bool(total)
    )
    if gained := [f"{n - default.get(op, 0)} {op}" for op, n in kept.items() if default and n > default.get(op, 0)]:
        parts += [f"gains {some(gained, 2)}"] * bool(lost)
    time, others = fix.milliseconds.get(part), [name for name in ("default", "unoptimized") if name in fix.milliseconds]
    if time and others and time >= 1:  # shorter runs measure the call, not the model
        parts.append(
            f"{time:.3g} ms a run against {fix.milliseconds[others[0]]:.3g} ms {others[0].replace('default', 'before')}"
        )
    return "; ".join(parts)


def tool_title(tool: ToolRun) -> str:
    return tool.name + (f" as {tool.arguments['model_type']}" if tool.arguments else "")


def tool_state(result: Result, name: str) -> str | None:
    """Like the state of a level; None if the tool did not run."""
    findings = [finding for finding in result.findings if finding.stage == name]
    errors = (finding.kind for finding in findings if finding.severity == "error")
    return next(errors, "warning" if findings else "ok") if any(tool.name == name for tool in result.tools) else None


def listed_fusions(tool: ToolRun) -> list[Fusion]:
    """The steps that fired, then the fusions that did not. Clean-up steps that found nothing are left out."""
    listed = (fusion for fusion in tool.fusions if fusion.state != "not fired" or fusion.name != fusion.step)
    return sorted(listed, key=lambda fusion: (fusion.state == "not fired", fusion.state == "right"))


def fusion_lines(tool: ToolRun) -> list[str]:
    """One for each step that fired, and one for the others."""
    fusions = listed_fusions(tool)
    lines = [f"{f.name}: {count(f.sites, 'site')}, {FUSION_STATES[f.state]}" for f in fusions if f.state != "not fired"]
    idle = [fusion.name for fusion in fusions if fusion.state == "not fired"]
    return lines + [f"Fired nowhere: {', '.join(idle)}"] * bool(idle)


def retyped(tool: ToolRun) -> list[str]:
    return [f"It turns input {name} into {dtype}." for name, dtype in tool.retyped_inputs.items()]


def tested(coverage: Coverage) -> str:
    origins = [sample.origin for sample in coverage.samples]
    parts = [f"{origins.count(origin)} {origin}" for origin in Origin if origin in origins]
    return f"{' and '.join(parts) or 'no'} sample{'s' * (len(origins) != 1)}"


def gaps(coverage: Coverage) -> list[str]:
    lines = [f"Never taken: {some(coverage.branches_not_taken, 2)}"] if coverage.branches_not_taken else []
    return lines + [f"Stayed constant: {some(coverage.constant_outputs, 3)}"] * bool(coverage.constant_outputs)
