"""Render the report as JUnit XML, with one test case for each model and runtime."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ortcheck.report.render import words
from ortcheck.report.render.words import printable
from ortcheck.results import Report, Result, Verdict

# Unchecked is an error and not a skip, which CI would show as green.
_TAGS = {Verdict.FAULT: "failure", Verdict.BROKEN: "failure", Verdict.UNCHECKED: "error"}


def render(report: Report) -> str:
    """Return the text of the `--junit` file."""
    suite = Element("testsuite", name="ortcheck")
    for result in report.results:
        suite.append(_test_case(result))
    for refusal in report.errors:
        case = SubElement(suite, "testcase", classname=printable(refusal.model), name="read")
        SubElement(case, "error", type=words.REFUSED, message=printable(refusal.message)).text = printable(
            refusal.message
        )
    _number_twins(suite)
    counts = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("*/failure"))),
        "errors": str(len(suite.findall("*/error"))),
    }
    suite.attrib.update(counts, skipped="0")
    if report.notes:
        SubElement(suite, "system-out").text = "\n".join(map(printable, report.notes))
    root = Element("testsuites", counts)
    root.append(suite)
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _number_twins(suite: Element) -> None:
    """Append a number to duplicate test case names, as viewers show only one case of each name.

    Duplicates arise when two interpreters have the same release of ONNX Runtime.
    """
    seen: Counter[tuple[str, str]] = Counter()
    for case in suite:
        key = case.attrib["classname"], case.attrib["name"]
        seen[key] += 1
        if seen[key] > 1:
            case.attrib["name"] += f" #{seen[key]}"


def _test_case(result: Result) -> Element:
    name = printable(f"onnxruntime {result.runtime.version} {result.runtime.provider}")
    case = Element("testcase", classname=printable(result.model), name=name)
    lines = [result.reason] if result.reason else []  # many viewers show the body alone
    for finding in result.findings:
        lines.append(words.titled(finding))
        lines.extend(words.details(finding))
    lines.extend(result.notes)
    text = "\n".join(map(printable, lines))
    if tag := _TAGS.get(result.verdict):
        problem = SubElement(case, tag, type=result.verdict, message=printable(words.cause(result)))
        problem.text = text
    elif text:
        SubElement(case, "system-out").text = text
    return case
