"""The sentences that every form of the report shares: about verdicts, levels, findings and fixes."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from ortcheck.config.provider import short_name
from ortcheck.results import (
    Coverage,
    Finding,
    Fix,
    Kind,
    Level,
    Origin,
    Report,
    ReportedSession,
    Result,
    Severity,
    Stage,
    Verdict,
)

REFUSED = "refused"
VERDICTS = (Verdict.FAULT, Verdict.BROKEN, REFUSED, Verdict.UNCHECKED, Verdict.PASS)  # the worst first

# The state of a level is one of these two, or the kind of its first error.
OK = "ok"
WARNING = "warning"
STATES: dict[str, str] = {
    OK: "ok",
    WARNING: "warning",
    Kind.VALUES: "WRONG",
    Kind.SHAPE: "WRONG",
    Kind.DTYPE: "WRONG",
    Kind.PRECISION: "WRONG",
    Kind.LOAD_ERROR: "FAILS",
    Kind.RUN_ERROR: "FAILS",
    Kind.CRASH: "CRASHES",
    Kind.HANG: "HANGS",
}
DOES = {
    Kind.VALUES: "changes values",
    Kind.SHAPE: "changes a shape",
    Kind.DTYPE: "changes a type",
    Kind.PRECISION: "trades precision for speed",
    Kind.LOAD_ERROR: "keeps the model from loading",
    Kind.RUN_ERROR: "makes the model fail",
    Kind.CRASH: "crashes the process",
    Kind.HANG: "hangs the process",
}
"""What a culprit does, for each kind of finding."""
_MODEL_DOES = {
    Kind.LOAD_ERROR: "does not load",
    Kind.RUN_ERROR: "fails",
    Kind.CRASH: "crashes the process",
    Kind.HANG: "hangs",
}
_SHORTEST_TIMING = 1  # milliseconds; a shorter run measures the call, not the model


def printable(text: str) -> str:
    """The text with control characters, such as newlines and escape codes, spelt out."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def capitalized(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the other letters as they are."""
    return text[:1].upper() + text[1:]


def count(number: int, noun: str) -> str:
    """As `1 node` or `2 nodes`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def some(names: Iterable[str], most: int) -> str:
    """The first `most` names and a count of the rest, as `a, b and 3 more`."""
    names = list(names)
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def edits(fix: Fix, most: int) -> str:
    """The first `most` edits and a count of the rest. An edit is a whole phrase, so `and 3 more` would read into it."""
    text = ", ".join(fix.edits[:most])
    if len(fix.edits) > most:
        text += f", and made {count(len(fix.edits) - most, 'more edit')}"
    return text


def clauses(*texts: str) -> str:
    """Those that are not empty, joined by semicolons."""
    return "; ".join(text for text in texts if text)


def rank(result: Result) -> int:
    """A key that sorts the worst verdict first."""
    return VERDICTS.index(result.verdict)


def errors(result: Result) -> list[Finding]:
    """The findings that decide the verdict."""
    return [finding for finding in result.findings if finding.severity == Severity.ERROR]


def cause(result: Result) -> str:
    """Why the verdict is not a pass. Empty if it is one."""
    if found := errors(result):
        return headline(found[0])
    return result.reason or ""


def answer(result: Result) -> str:
    """The verdict as a sentence."""
    text = cause(result)
    if not text:
        return no_error(result, tested(result.coverage))
    if result.verdict == Verdict.UNCHECKED:  # other causes start with a name, whose case matters
        return capitalized(text)
    return text


def no_error(result: Result, samples: str) -> str:
    """A pass as a sentence. `samples` says what it holds for."""
    if result.findings:
        return f"No error on {samples}, with {count(len(result.findings), 'warning')}"
    return f"No error on {samples}"


def tally(report: Report) -> str:
    """How many results have each verdict, as `1 fault, 2 pass`."""
    counts = Counter[str](result.verdict for result in report.results)
    counts[REFUSED] = len(report.errors)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def tested(coverage: Coverage) -> str:
    """How many samples ran, as `6 ordinary and 8 edge samples`."""
    counts = Counter(sample.origin for sample in coverage.samples)
    parts = [f"{counts[origin]} {origin}" for origin in Origin if counts[origin]]
    noun = "sample" if len(coverage.samples) == 1 else "samples"
    return f"{' and '.join(parts) or 'no'} {noun}"


def level_states(result: Result) -> dict[Level, str]:
    """The states that may be shown. A level that only loaded the model, with no sample to run, is not `ok`."""
    if result.coverage.samples:
        return result.levels
    return {level: state for level, state in result.levels.items() if state != OK}


def levels_of(results: Iterable[Result]) -> list[Level]:
    """The columns of a table: each level that has a state in some result, the lowest first."""
    known: set[Level] = set()
    for result in results:
        known.update(level_states(result))
    return [level for level in Level if level in known]


def level_cells(result: Result, levels: Sequence[Level], missing: str) -> list[str]:
    """A row of that table, with `missing` for a level that has no state."""
    states = level_states(result)
    return [STATES[states[level]] if level in states else missing for level in levels]


def does(finding: Finding) -> str:
    """Say what the culprit does, such as "changes values"."""
    return f"raises {finding.exception}" if finding.exception else DOES[finding.kind]


def headline(finding: Finding) -> str:
    """Who does what, and where."""
    if finding.kind == Kind.UNFUSED:
        return finding.message
    where = f" at {_place(finding.nodes)}" if finding.nodes else ""
    if finding.stage == Stage.REFERENCE:
        failure = _MODEL_DOES.get(finding.kind)
        what_happens = f"Unlike the reference, the model {failure}" if failure else "The model parts from the reference"
        return f"{what_happens} at {finding.nodes[0]}" if finding.nodes else what_happens
    if finding.stage != Stage.MODEL:
        return f"{_culprit(finding)} {does(finding)}{where}"
    what_happens = f"The model {_MODEL_DOES.get(finding.kind, 'is wrong')}{where}"
    if finding.severity == Severity.WARNING and not finding.is_accepted:
        return f"{what_happens} for some inputs, with optimization off too"
    return f"{what_happens} with optimization off: no optimizer is to blame"


def _culprit(finding: Finding) -> str:
    steps = " + ".join(finding.culprits)
    if finding.provider:
        provider = short_name(finding.provider)
        return f"{steps} on {provider}" if steps else provider
    if finding.stage == Stage.SESSION:
        return steps or f"Level {finding.level}"
    if finding.stage == Stage.RELEASE:
        return f"Release {steps}"
    if steps:
        return f"{finding.stage}: {steps}"
    return finding.stage


def _place(nodes: Sequence[str]) -> str:
    """The module that the nodes share, or else the first of them."""
    shared_start = os.path.commonprefix(list(nodes))  # noqa: RUF071 - these are no paths
    module = shared_start.rpartition("/")[0]
    if len(nodes) > 1 and module.count("/") > 1:
        return f"{module} ({count(len(nodes), 'node')})"
    are_short = sum(map(len, nodes[:3])) < 40
    return some(nodes, 3 if are_short else 1)


def titled(finding: Finding) -> str:
    """The headline, marked if the finding is only a warning."""
    if finding.is_accepted:
        return f"Accepted: {headline(finding)}"
    if finding.severity == Severity.WARNING:
        return f"Warning: {headline(finding)}"
    return headline(finding)


def details(finding: Finding) -> list[str]:
    """The paragraphs below the headline."""
    if finding.kind == Kind.UNFUSED:  # its message is the headline
        return [finding.explanation or ""]
    message = finding.message
    if finding.sample:
        message += f" (on {finding.sample})"
    paragraphs = [message]
    if finding.setting:
        paragraphs.append(f"Setting {finding.setting} removes it.")
    if finding.source:
        paragraphs.append(f"From {finding.source}")
    if finding.trace and finding.severity == Severity.ERROR:
        paragraphs.append(" ".join(finding.trace))
    if finding.explanation:
        paragraphs.append(finding.explanation)
    return paragraphs


def unfixed(fix: Fix) -> str:
    """Say what a partial fix leaves. Empty for a fix that passes the command that wrote it."""
    return f"Not fixed: {'; '.join(fix.unfixed)}." if fix.unfixed else ""


def what_session_does(session: ReportedSession, nodes_on_cpu: Sequence[str] = ()) -> str:
    """How session options differ from the defaults."""
    changes = []
    if nodes_on_cpu:
        changes.append(f"leaves {some(nodes_on_cpu, 2)} to the CPU")
    if session.level != Level.ALL:
        changes.append(f"lowers the level to {session.level}")
    if session.disabled_optimizers:
        changes.append(f"disables {', '.join(session.disabled_optimizers)}")
    for key, value in session.config.items():
        changes.append(f"sets {key}={value}")
    return ", ".join(changes) or "default options"


def speed(fix: Fix, part: str) -> str:
    """How fast a fix's `model` or `session` runs beside the original. Empty unless both were measured well."""
    if "default" in fix.milliseconds:
        original_time = fix.milliseconds["default"]
        original = "the original's speed"
    else:  # the original does not run with default options
        original_time = fix.milliseconds.get("unoptimized", 0)
        original = "the original's unoptimized speed"
    fixed_time = fix.milliseconds.get(part, 0)
    if min(original_time, fixed_time) < _SHORTEST_TIMING:
        return ""
    return f"runs at {original_time / fixed_time:.0%} of {original}"


def fusions_kept(fix: Fix, part: str) -> str:
    """The fused operators of a fix's `model` or `session`, against those of default options where these run."""
    kept = Counter(fix.fusions.get(part, {}))
    default = Counter(fix.fusions.get("default", {}))
    lost = [f"{kept[operator]} of {default[operator]} {operator}" for operator in default - kept]
    if lost:
        gained = [f"{number} {operator}" for operator, number in (kept - default).items()]
        text = f"keeps {some(lost, 2)} fusions"
        if gained:
            text += f"; gains {some(gained, 2)}"
        return text
    if not kept:
        return ""
    fusions = count(kept.total(), "fusion")
    return f"keeps all {fusions}" if default else f"keeps {fusions}"
