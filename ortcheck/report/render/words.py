"""The wording that all report formats share: verdicts, findings and fixes."""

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

_TALLY_LABELS = {
    Verdict.FAULT: "with a fault",
    Verdict.BROKEN: "broken",
    REFUSED: "refused",
    Verdict.UNCHECKED: "unchecked",
    Verdict.PASS: "passed",
}
_SAMPLE_KINDS = {Origin.GIVEN: "given", Origin.ORDINARY: "generated", Origin.EDGE: "edge-case"}
DOES = {
    Kind.VALUES: "gives wrong values",
    Kind.SHAPE: "gives a wrong shape",
    Kind.DTYPE: "gives a wrong element type",
    Kind.PRECISION: "trades precision for speed",
    Kind.LOAD_ERROR: "causes a load failure",
    Kind.RUN_ERROR: "makes the model fail",
    Kind.CRASH: "crashes the process",
    Kind.HANG: "hangs the process",
}
"""The verb phrase that follows the culprit in a headline, for each kind of finding."""
_MODEL_DOES = {
    Kind.LOAD_ERROR: "does not load",
    Kind.RUN_ERROR: "fails",
    Kind.CRASH: "crashes the process",
    Kind.HANG: "hangs",
}
_SHORTEST_TIMING = 1  # milliseconds; a shorter run measures the call, not the model


def printable(text: str) -> str:
    """Return the text with control characters, such as newlines and terminal escape codes, spelled out."""
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def capitalized(text: str) -> str:
    """Make the first letter upper case. Unlike `str.capitalize`, this leaves the other letters unchanged."""
    return text[:1].upper() + text[1:]


def count(number: int, noun: str) -> str:
    """Format a number with its noun, as `1 node` or `2 nodes`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"


def number(value: float | None) -> str:
    """Format a measurement for a table, with three significant digits or as a whole number. None becomes `-`."""
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def some(names: Iterable[str], most: int) -> str:
    """Join the first `most` names and count the rest, as `a, b and 3 more`."""
    names = list(names)
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def edits(fix: Fix, most: int) -> str:
    """Join the first `most` edit descriptions of a fix, and add a clause that counts the rest."""
    text = ", ".join(fix.edits[:most])
    if len(fix.edits) > most:
        text += f", and made {count(len(fix.edits) - most, 'more edit')}"
    return text


def clauses(*texts: str) -> str:
    """Join the non-empty texts with semicolons."""
    return "; ".join(text for text in texts if text)


def rank(result: Result) -> int:
    """Return a sort key that puts the worst verdict first."""
    return VERDICTS.index(result.verdict)


def errors(result: Result) -> list[Finding]:
    """Return the findings that are errors, not warnings."""
    return [finding for finding in result.findings if finding.severity == Severity.ERROR]


def cause(result: Result) -> str:
    """Return the first error's headline, or else why the model is unchecked. Empty for a pass."""
    if found := errors(result):
        return headline(found[0])
    return result.reason or ""


def answer(result: Result) -> str:
    """State the verdict of a result as one sentence."""
    text = cause(result)
    if not text:
        return no_error(result, tested(result.coverage))
    if result.verdict == Verdict.UNCHECKED:  # other causes start with a name, whose case matters
        return capitalized(text)
    return text


def no_error(result: Result, samples: str) -> str:
    """State a pass as one sentence. `samples` describes the samples that were tested."""
    if result.findings:
        return f"No error on {samples}, with {count(len(result.findings), 'warning')}"
    return f"No error on {samples}"


def tally(report: Report) -> str:
    """Count the results by verdict, as `1 with a fault, 2 passed`."""
    counts = Counter[str](result.verdict for result in report.results)
    counts[REFUSED] = len(report.errors)
    return ", ".join(f"{counts[verdict]} {_TALLY_LABELS[verdict]}" for verdict in VERDICTS if counts[verdict])


def tested(coverage: Coverage) -> str:
    """Count the samples by origin, as `6 generated and 8 edge-case samples`."""
    counts = Counter(sample.origin for sample in coverage.samples)
    parts = [f"{counts[origin]} {_SAMPLE_KINDS[origin]}" for origin in Origin if counts[origin]]
    noun = "sample" if len(coverage.samples) == 1 else "samples"
    if len(parts) > 2:
        parts = [", ".join(parts[:-1]), parts[-1]]
    return f"{' and '.join(parts) or 'no'} {noun}"


def does(finding: Finding) -> str:
    """Return the verb phrase for a finding, such as "gives wrong values"."""
    return f"raises {finding.exception}" if finding.exception else DOES[finding.kind]


def headline(finding: Finding) -> str:
    """Summarize a finding in one line: its cause, its symptom and the nodes."""
    if finding.kind == Kind.UNFUSED:
        return finding.message
    where = f" at {_place(finding.nodes)}" if finding.nodes else ""
    if finding.title:
        return f"{finding.title}{where}"
    if finding.stage == Stage.REFERENCE:
        if failure := _MODEL_DOES.get(finding.kind):  # the first node that differs need not be the one that fails
            return f"The reference runs, but the model {failure}{where}"
        what_happens = "The model diverges from the reference"
        return f"{what_happens} at {finding.nodes[0]}" if finding.nodes else what_happens
    if finding.stage != Stage.MODEL:
        return f"{_culprit(finding)} {does(finding)}{where}"
    what_happens = f"The model {_MODEL_DOES.get(finding.kind, 'is wrong')}{where}"
    if finding.severity == Severity.WARNING and not finding.is_accepted:
        return f"{what_happens} for some inputs, even with optimization disabled"
    return f"{what_happens} with optimization disabled, so no optimizer is to blame"


def _culprit(finding: Finding) -> str:
    """Name the optimizer, provider, tool or release that causes a finding."""
    steps = " + ".join(finding.culprits)
    if finding.provider:
        provider = short_name(finding.provider)
        return f"{steps} on {provider}" if steps else provider
    if finding.stage == Stage.SESSION:
        return steps or f"Optimization level {finding.level}"
    if finding.stage == Stage.RELEASE:
        return f"Upgrading to onnxruntime {steps}"
    if finding.stage == Stage.FLOAT16:
        return f"In float16, {steps}" if steps else "float16"
    tool = f"offline tool {finding.stage}"
    return f"{steps} ({tool})" if steps else f"The {tool}"


def _place(nodes: Sequence[str]) -> str:
    """Name the location of a finding: the module that its nodes share, or else the first node."""
    shared_start = os.path.commonprefix(list(nodes))  # noqa: RUF071 - these are no paths
    module = shared_start.rpartition("/")[0]
    if len(nodes) > 1 and module.count("/") > 1:
        return f"{module} ({count(len(nodes), 'node')})"
    if len(nodes) <= 3 and sum(map(len, nodes)) < 40:
        return ", ".join(nodes)
    if len(nodes) == 1:
        return nodes[0]
    return f"{nodes[0]} and {count(len(nodes) - 1, 'other node')}"


def titled(finding: Finding) -> str:
    """Return a finding's headline, with a prefix if it is a warning or an accepted error."""
    if finding.is_accepted:
        return f"Accepted: {headline(finding)}"
    if finding.severity == Severity.WARNING:
        return f"Warning: {headline(finding)}"
    return headline(finding)


def symptom(finding: Finding) -> str:
    """Describe what was observed, and on which sample. For a missed fusion, give the reason instead."""
    if finding.kind == Kind.UNFUSED:  # its message is the headline
        return finding.explanation or ""
    if finding.sample:
        return f"{finding.message} (test input: {finding.sample})"
    return finding.message


def background(finding: Finding) -> list[str]:
    """Return the paragraphs that explain a finding's cause and what to do about it."""
    if finding.kind == Kind.UNFUSED:
        return []
    paragraphs = []
    if finding.setting:
        paragraphs.append(f"Setting {finding.setting} removes the problem.")
    if finding.source:
        paragraphs.append(f"Exported from {finding.source}")
    if finding.trace and finding.severity == Severity.ERROR:
        paragraphs.append(" ".join(finding.trace))
    if finding.explanation:
        paragraphs.append(finding.explanation)
    return paragraphs


def details(finding: Finding) -> list[str]:
    """Return all paragraphs below a finding's headline."""
    return [symptom(finding), *background(finding)]


def unfixed(fix: Fix) -> str:
    """List the problems that a partial fix leaves, as a sentence. Empty for a complete fix."""
    return f"Not fixed: {'; '.join(fix.unfixed)}." if fix.unfixed else ""


def what_session_does(session: ReportedSession, nodes_on_cpu: Sequence[str] = ()) -> str:
    """Describe how session options differ from the defaults."""
    changes = []
    if nodes_on_cpu:
        changes.append(f"runs {some(nodes_on_cpu, 2)} on the CPU")
    if session.level != Level.ALL:
        changes.append(f"lowers the optimization level to {session.level}")
    if session.disabled_optimizers:
        changes.append(f"disables {', '.join(session.disabled_optimizers)}")
    for key, value in session.config.items():
        changes.append(f"sets {key}={value}")
    if session.intra_op_threads:
        changes.append(f"uses {count(session.intra_op_threads, 'intra-op thread')}")
    if session.execution_mode == "parallel":
        changes.append("runs independent nodes in parallel")
    if session.inter_op_threads:
        changes.append(f"uses {count(session.inter_op_threads, 'inter-op thread')}")
    if not session.enable_mem_pattern:
        changes.append("disables the memory pattern")
    if not session.enable_cpu_mem_arena:
        changes.append("disables the memory arena")
    return ", ".join(changes) or "default options"


def speed(fix: Fix, part: str) -> str:
    """Compare the speed of a fix with the original. Empty if either was not timed or ran too briefly to time.

    `part` is `"model"` or `"session"`.
    """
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
    """Compare the fused operators of a fix with those of the original under default options.

    `part` is `"model"` or `"session"`.
    """
    kept = Counter(fix.fusions.get(part, {}))
    default = Counter(fix.fusions.get("default", {}))
    if default - kept:
        # A lost operator may only have been fused further, so both sides are given as plain counts.
        changed = [operator for operator in default | kept if default[operator] != kept[operator]]
        counts = [f"{kept[operator]} {operator} (was {default[operator]})" for operator in changed]
        return f"the optimized graph has {some(counts, 4)}"
    if not kept:
        return ""
    fusions = count(kept.total(), "fusion")
    return f"keeps all {fusions}" if default else f"keeps {fusions}"
