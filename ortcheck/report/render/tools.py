"""Describe what an offline tool did to the model."""

from ortcheck.report.render import words
from ortcheck.results import Finding, Float16Run, Fusion, Origin, Result, Severity, Stage, ToolRun, Verdict

_NOT_FIRED = "not fired"
FUSION_STATES = {
    "right": "ok",
    "wrong": "wrong",
    "warning": "wrong on edge-case inputs",
    "unknown": "not isolated",
    _NOT_FIRED: "not applied",
}
_ON_BLOCKS = "one copy of each repeated block was tested"


def title(tool: ToolRun) -> str:
    """Return the heading of a tool's table, with the model type that the tool was given."""
    name = tool.title or tool.name
    if model_type := tool.arguments.get("model_type"):
        name += f" as {model_type}"
    return name if tool.is_on_whole_model else f"{name} ({_ON_BLOCKS})"


def outcome(tool: ToolRun, result: Result) -> str:
    """Summarize one offline tool's result, as `Offline transformer optimizer: OK. It fused 0 of 6 Attention.`"""
    if tool.float16:
        return _in_float16(tool.float16, result)
    where = "" if tool.is_on_whole_model else f" ({_ON_BLOCKS})"
    text = f"{tool.title or tool.name}: {_judgement(tool, result)}{where}."
    if not tool.is_named and _findings_of(tool.name, result) and not words.errors(result):
        text += " That matters only if you use this tool."
    for pattern in result.coverage.patterns:
        # A session hardly ever fuses attention, so that is what people run these tools for.
        if pattern.name == "Attention" and tool.counts_sites and tool.name in pattern.fused_by_tool:
            text += f" It fused {pattern.fused_by_tool[tool.name]} of {pattern.sites} Attention."
    return text


def _findings_of(stage: str, result: Result) -> list[Finding]:
    return [finding for finding in result.findings if finding.stage == stage]


def _in_float16(run: Float16Run, result: Result) -> str:
    """Summarize the run with simulated float16 rounding: its error, and how close it came to an overflow."""
    subject = "Converted to float16 and run" if run.was_converted else "Run"
    text = f"{subject} with simulated float16 rounding:"
    if run.error is None:
        severities = {finding.severity for finding in _findings_of(Stage.FLOAT16, result)}
        if severities == {Severity.WARNING}:
            return f"{text} see the warning above. --tool float16 writes a fix."
        return f"{text} WRONG."
    has_error = any(finding.severity == Severity.ERROR for finding in _findings_of(Stage.FLOAT16, result))
    state = "OK only with optimization disabled" if has_error else "OK"
    text += f" {state}, with a loss (RMS error / standard deviation) of {run.error:.2g} against float32."
    if run.headroom:
        times = f"{run.headroom:.0f}" if run.headroom >= 10 else f"{run.headroom:.2g}"
        text += f" The tensor '{run.largest_tensor}' has the largest values."
        text += f" They could grow {times} times before they overflow."
    if not any(sample.origin is Origin.GIVEN for sample in result.coverage.samples):
        text += " Overflow depends on the data, so check with real --inputs too."
    return text


def _judgement(tool: ToolRun, result: Result) -> str:
    """Say in a few words whether a tool's output is correct, and name its faulty steps if not."""
    findings = _findings_of(tool.name, result)
    wrong = [fusion.step for fusion in tool.fusions if fusion.state == "wrong"]
    if wrong and any(finding.severity == Severity.ERROR for finding in findings):
        return f"WRONG in its step {words.some(wrong, 3)}"
    if wrong:
        return f"its step {words.some(wrong, 3)} would break this model"
    wrong_on_edge_samples = [fusion.step for fusion in tool.fusions if fusion.state == "warning"]
    if wrong_on_edge_samples:
        return f"its step {words.some(wrong_on_edge_samples, 3)} is wrong on edge-case inputs"
    if findings:  # no single step was blamed
        return words.does(findings[0])
    if not result.coverage.samples:
        return "not checked, as no sample ran"
    if result.verdict == Verdict.UNCHECKED:  # this tool may be the reason
        return "no error seen"
    if tool.counts_sites and all(fusion.state == _NOT_FIRED for fusion in tool.fusions):
        return "OK, but it found nothing to fuse"
    return "OK"


def listed_fusions(tool: ToolRun) -> list[Fusion]:
    """Return a tool's steps in display order: faulty or unclear, then correct, then fusions that were not applied."""
    doubtful = []
    right = []
    not_fired = []
    for fusion in tool.fusions:
        if fusion.state == "right":
            right.append(fusion)
        elif fusion.state != _NOT_FIRED:
            doubtful.append(fusion)
        elif fusion.name != fusion.step:  # a clean-up step has no name of its own, and is not missed
            not_fired.append(fusion)
    return [*doubtful, *right, *not_fired]


def sites(tool: ToolRun, fusion: Fusion) -> str:
    """Return the table cell with the number of places that a step changed, if the tool reports it."""
    return str(fusion.sites) if tool.counts_sites else "not reported"


def step_lines(tool: ToolRun) -> list[str]:
    """Return the terminal lines for a tool's steps: one for each applied step, and one that lists the others."""
    lines = []
    if model_type := tool.arguments.get("model_type"):
        lines.append(f"Model type: {model_type}")
    not_fired = []
    for fusion in listed_fusions(tool):
        if fusion.state == _NOT_FIRED:
            not_fired.append(fusion.name)
        elif tool.counts_sites:
            name = fusion.name if fusion.name == fusion.step else f"{fusion.name} ({fusion.step})"
            lines.append(f"{name}: {words.count(fusion.sites, 'place')}, {FUSION_STATES[fusion.state]}")
        else:
            lines.append(f"{fusion.name}: {FUSION_STATES[fusion.state]}")
    if not_fired:
        lines.append(f"Not applied: {', '.join(not_fired)}")
    return lines


def retyped(tool: ToolRun) -> list[str]:
    """Return a sentence for each model input whose type the tool changes, as callers must adapt to that."""
    return [f"The tool changes the type of input {name} to {dtype}." for name, dtype in tool.retyped_inputs.items()]
