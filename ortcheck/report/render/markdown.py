"""Render the report as Markdown, for a pull request."""

import re
from collections.abc import Iterator

from ortcheck.report.render import choices, machines, states, tools, words
from ortcheck.results import Report, Result, ToolRun


def code(text: str) -> str:
    """Wrap text in a code span, so that nothing in it becomes markup, a link or a mention."""
    text = words.printable(text)
    if "`" not in text:
        return f"`{text or ' '}`"
    fence = _fence(text, shortest=1)
    return f"{fence} {text} {fence}"


def block(text: str, language: str = "text") -> str:
    """Wrap text in a code block that the text itself cannot close."""
    fence = _fence(text, shortest=3)
    lines = text.rstrip("\n").split("\n")
    body = "\n".join(map(words.printable, lines))
    return f"{fence}{language}\n{body}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    """Return a run of backticks that is longer than any in the text."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_run + 1)


def render(report: Report) -> str:
    """Return the text of the `--markdown` file: a table of verdicts, then the findings and fixes of each result."""
    parts = [f"## ortcheck: {words.tally(report)}", _verdict_table(report)]
    if compared := choices.table(report.results):
        parts.append(_table(compared[0], [[code(model), *cells] for model, *cells in compared[1:]]))
    for note in report.notes:
        parts.append(block(words.printable(note)))
    for refusal in report.errors:
        parts.append(block(words.printable(refusal.message)))
    for result in report.results:
        if result.findings or result.reason or result.targets or any(tool.is_named for tool in result.tools):
            parts.extend(_result(result))
    return "\n\n".join(parts) + "\n"


def _verdict_table(report: Report) -> str:
    columns = states.columns(report.results)
    rows = []
    for result in report.results:
        cells = states.cells(result, columns, missing="")
        rows.append([code(result.model), code(result.runtime.version), f"**{result.verdict}**", *cells])
    no_states = [""] * len(columns)
    for refusal in report.errors:
        rows.append([code(refusal.model), "", f"**{words.REFUSED}**", *no_states])
    return _table(["Model", "ONNX Runtime", "Verdict", *columns], rows)


def _tool_table(tool: ToolRun) -> str:
    rows = []
    for fusion in tools.listed_fusions(tool):
        rows.append([code(fusion.name), tools.sites(tool, fusion), tools.FUSION_STATES[fusion.state]])
    return _table([code(tools.title(tool)), "Places changed", "Result"], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---"] * len(header)
    lines = []
    for row in (header, rule, *rows):
        cells = [cell.replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _result(result: Result) -> Iterator[str]:
    yield f"### {code(result.model)} on {code(result.runtime.version)}"
    if result.reason:
        yield block(words.printable(result.reason))
    for finding in result.findings:
        lines = [words.titled(finding), *words.details(finding)]
        yield block("\n  ".join(map(words.printable, lines)))
    if result.targets:
        yield block(
            "\n".join([f"This machine: {machines.host(result.runtime)}", *map(machines.outcome, result.targets)])
        )
    for tool in result.tools:
        if tool.float16:
            yield block(words.printable(tools.outcome(tool, result)))
        else:
            yield _tool_table(tool)
        for sentence in tools.retyped(tool):
            yield block(words.printable(sentence))
    for fix in result.fixes:
        if fix.unfixed:
            yield f"A partial fix. {code(words.unfixed(fix))}"
        if fix.model:
            yield f"Fixed model: {code(fix.model)} ({code(words.edits(fix, 3))})"
        if fix.recipe:
            yield block(fix.recipe)
        if fix.session and fix.session_file:
            change = words.what_session_does(fix.session, fix.nodes_on_cpu)
            yield f"Session options: {code(fix.session_file)} ({code(change)})"
            for language, snippet in fix.snippets.items():
                yield f"<details><summary>{language}</summary>\n\n{block(snippet, language.lower())}\n\n</details>"
