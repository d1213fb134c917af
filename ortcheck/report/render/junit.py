"""The report as JUnit XML: a test case for each model and runtime."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ortcheck.report.render import words
from ortcheck.report.render.words import printable
from ortcheck.results import Report


def render(report: Report) -> str:
    suite = Element("testsuite", name="ortcheck")
    for result in report.results:
        name = printable(f"onnxruntime {result.runtime.version} {result.runtime.provider}")
        case = SubElement(suite, "testcase", classname=printable(result.model), name=name)
        lines = (line for finding in result.findings for line in (words.titled(finding), *words.details(finding)))
        text = "\n".join(map(printable, [*lines, *result.notes]))
        # Unchecked is an error and not a skip, which CI would show as green.
        if tag := {"fault": "failure", "broken": "failure", "unchecked": "error"}.get(result.verdict):
            SubElement(case, tag, type=result.verdict, message=printable(words.cause(result))).text = text
        elif text:
            SubElement(case, "system-out").text = text
    for refusal in report.errors:
        case = SubElement(suite, "testcase", classname=printable(refusal.model), name="read")
        SubElement(case, "error", type="refused", message=printable(refusal.message))
    counts = {"tests": len(suite), "failures": len(suite.findall("*/failure")), "errors": len(suite.findall("*/error"))}
    root = Element("testsuites", {name: str(number) for name, number in counts.items()})
    suite.attrib |= {**root.attrib, "skipped": "0"}
    if report.notes:
        SubElement(suite, "system-out").text = "\n".join(map(printable, report.notes))
    root.append(suite)
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"
