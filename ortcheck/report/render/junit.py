"""The report as JUnit XML: a test case for each model and runtime."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ortcheck.report.render import words
from ortcheck.report.render.words import printable
from ortcheck.results import Report, Result, Verdict

# Unchecked is an error and not a skip, which CI would show as green.
_TAGS = {Verdict.FAULT: "failure", Verdict.BROKEN: "failure", Verdict.UNCHECKED: "error"}


def render(report: Report) -> str:
    """The text of the `--junit` file."""
    suite = Element("testsuite", name="ortcheck")
    for result in report.results:
        suite.append(_test_case(result))
    for refusal in report.errors:
        case = SubElement(suite, "testcase", classname=printable(refusal.model), name="read")
        SubElement(case, "error", type=words.REFUSED, message=printable(refusal.message))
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


def _test_case(result: Result) -> Element:
    name = printable(f"onnxruntime {result.runtime.version} {result.runtime.provider}")
    case = Element("testcase", classname=printable(result.model), name=name)
    lines = []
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
