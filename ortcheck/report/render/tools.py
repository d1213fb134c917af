"""Sentences about what an offline tool did."""

from ortcheck.report.render import words
from ortcheck.results import Float16Run, Fusion, Origin, Result, Severity, ToolRun, Verdict

_NOT_FIRED = "not fired"
FUSION_STATES = {
    "right": "right",
    "wrong": "WRONG",
    "warning": "wrong on unusual inputs",
    "unknown": "not told apart",
    _NOT_FIRED: "fired nowhere",
}


def title(tool: ToolRun) -> str:
    """The heading of a tool's table, with the model type that it was given."""
    name = tool.title or tool.name
    if model_type := tool.arguments.get("model_type"):
        name += f" as {model_type}"
    return name if tool.is_on_whole_model else f"{name}, on one of each distinct site"


def outcome(tool: ToolRun, result: Result) -> str:
    """The answer for one tool, as `Offline transformer optimizer: right. Attention fused at 0 of 6 sites.`"""
    if tool.float16:
        return _in_float16(tool, tool.float16, result)
    where = "" if tool.is_on_whole_model else ", on one of each distinct site"
    text = f"{tool.title or tool.name}{where}: {_judgement(tool, result)}."
    for pattern in result.coverage.patterns:
        # A session hardly ever fuses attention, so that is what these tools are run for.
        if pattern.name == "Attention" and tool.counts_sites and tool.name in pattern.fused_by_tool:
            text += f" Attention fused at {pattern.fused_by_tool[tool.name]} of {words.count(pattern.sites, 'site')}."
    return text


def _in_float16(tool: ToolRun, run: Float16Run, result: Result) -> str:
    subject = "Converted to float16" if run.was_converted else "As it is in float16"
    text = f"{subject}, with every tensor rounded: "
    if run.error is None:
        is_warning = state(result, tool.name) == words.WARNING
        advice = " --tool float16 writes a fix." if is_warning else ""
        return f"{text}WRONG.{advice}"
    text += f"right to within {run.error:.2g} of the peak."
    if run.headroom:
        times = f"{run.headroom:.0f}" if run.headroom >= 10 else f"{run.headroom:.2g}"
        text += f" Headroom: {times} times, at {run.largest_tensor}."
    if not any(sample.origin is Origin.GIVEN for sample in result.coverage.samples):
        text += " Real --inputs are better evidence than these invented ones."
    return text


def _judgement(tool: ToolRun, result: Result) -> str:
    wrong = [fusion.name for fusion in tool.fusions if fusion.state == "wrong"]
    if wrong:
        return f"WRONG in {words.some(wrong, 3)}"
    wrong_on_edge_samples = [fusion.name for fusion in tool.fusions if fusion.state == "warning"]
    if wrong_on_edge_samples:
        return f"wrong on unusual inputs, in {words.some(wrong_on_edge_samples, 3)}"
    for finding in result.findings:
        if finding.stage == tool.name:  # though no step was blamed
            return words.does(finding)
    if not result.coverage.samples:
        return "not judged, as no sample ran"
    if result.verdict == Verdict.UNCHECKED:  # the doubt may be about this tool
        return "no error seen"
    if all(fusion.state == _NOT_FIRED for fusion in tool.fusions):
        return "right, but it found nothing to fuse" if tool.counts_sites else "right"
    return "right"


def state(result: Result, name: str) -> str | None:
    """Like the state of a level. None if the tool did not run, or nothing is known as no sample did."""
    if not any(tool.name == name for tool in result.tools):
        return None
    findings = [finding for finding in result.findings if finding.stage == name]
    for finding in findings:
        if finding.severity == Severity.ERROR:
            return finding.kind
    if findings:
        return words.WARNING
    if result.coverage.samples:
        return words.OK
    return None


def listed_fusions(tool: ToolRun) -> list[Fusion]:
    """The doubtful steps, the right ones, then the fusions that did not fire."""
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
    """For a table: at how many sites a step fired, where the tool tells."""
    return str(fusion.sites) if tool.counts_sites else "not told"


def step_lines(tool: ToolRun) -> list[str]:
    """The model type that the tool was given, a line for each step that fired, and one for the others."""
    lines = []
    if model_type := tool.arguments.get("model_type"):
        lines.append(f"Model type: {model_type}")
    not_fired = []
    for fusion in listed_fusions(tool):
        if fusion.state == _NOT_FIRED:
            not_fired.append(fusion.name)
        elif tool.counts_sites:
            lines.append(f"{fusion.name}: {words.count(fusion.sites, 'site')}, {FUSION_STATES[fusion.state]}")
        else:
            lines.append(f"{fusion.name}: {FUSION_STATES[fusion.state]}")
    if not_fired:
        lines.append(f"Fused nowhere: {', '.join(not_fired)}")
    return lines


def retyped(tool: ToolRun) -> list[str]:
    """A sentence for each input whose type the tool changes, which the caller of the model must know."""
    return [f"It turns input {name} into {dtype}." for name, dtype in tool.retyped_inputs.items()]
