"""The report as Markdown, for a pull request."""

import re
from collections.abc import Iterator

from ortcheck.report.render import words
from ortcheck.results import Level, Report, Result


def code(text: str) -> str:
    """A code span, in which nothing is markup, a link or a mention."""
    text = words.printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text or ' '}`"


def block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    lines = "\n".join(map(words.printable, text.rstrip("\n").split("\n")))
    return f"{fence}{language}\n{lines}\n{fence}"


def render(report: Report) -> str:
    levels = [level for level in Level if any(level in result.levels for result in report.results)]
    rows = [["Model", "ONNX Runtime", "Verdict", *levels], ["---"] * (3 + len(levels))]
    for result in report.results:
        states = [words.STATES.get(result.levels.get(level, ""), "") for level in levels]
        rows.append([code(result.model), code(result.runtime.version), f"**{result.verdict}**", *states])
    rows += [[code(refusal.model), "", "**refused**", *[""] * len(levels)] for refusal in report.errors]
    parts = [f"## ortcheck: {words.tally(report)}", _table(rows)]
    parts += [block(words.printable(text)) for text in (*report.notes, *(error.message for error in report.errors))]
    told = (r for r in report.results if r.findings or r.reason or any(tool.is_named for tool in r.tools))
    parts += [part for result in told for part in _result(result)]
    return "\n\n".join(parts) + "\n"


def _table(rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def _result(result: Result) -> Iterator[str]:
    yield f"### {code(result.model)} on {code(result.runtime.version)}"
    if result.reason:
        yield block(words.printable(result.reason))
    for finding in result.findings:
        yield block("\n  ".join(map(words.printable, [words.titled(finding), *words.details(finding)])))
    for tool in result.tools:
        rows = [[code(f.name), str(f.sites), words.FUSION_STATES[f.state]] for f in words.listed_fusions(tool)]
        yield _table([[code(words.tool_title(tool)), "Sites", "Result"], ["---"] * 3, *rows])
        yield from (block(words.printable(line)) for line in words.retyped(tool))
    for fix in result.fixes:
        if fix.model:
            yield f"Fixed model: {code(fix.model)} ({code(words.some(fix.edits, 3))})"
        if fix.recipe:
            yield block(fix.recipe)
        if fix.session and fix.session_file:
            yield f"Session options: {code(fix.session_file)} ({code(words.what_session_does(fix.session))})"
            for language, snippet in fix.snippets.items():
                yield f"<details><summary>{language}</summary>\n\n{block(snippet, language.lower())}\n\n</details>"
