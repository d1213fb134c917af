"""Text from a model stays text in every output, and never becomes a path."""

import ast
import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

import models
import onnx
import pytest
from markdown_it import MarkdownIt
from outside import command
from test_bug_report import repro
from test_html import opened
from test_view import served_nodes

MARK = "<img src=x onerror=alert(1)>"
HOSTILE = f"../../up/{MARK}</svg></pre>'''\"\"\"```|[a](b) {{{{7*7}}}} [red]\n# title\r\x1b[2J\u202e]]>&\\"
FILE = "m.onnx" if sys.platform == "win32" else f"{MARK}'\"`|\n\x1b[2J.onnx"


@pytest.fixture(scope="module")
def run(runtime, tmp_path_factory):
    """The folder of one check, with its terminal output as a file."""
    root = tmp_path_factory.mktemp("hostile") / "one" / "two"
    model = onnx.parser.parse_model(models.WRONG_VALUES)
    for value in (*model.graph.input, *model.graph.output):
        value.name += HOSTILE
    for node in model.graph.node:
        node.name += HOSTILE
        node.input[:], node.output[:] = ([name + HOSTILE for name in side] for side in (node.input, node.output))
    models.write(model, root / FILE)
    options = ["--tool", "none", "--samples", "1", "--out", "out", "--junit", "junit.xml", "--markdown", "summary.md"]
    done = command(FILE, "--python", runtime(models.TODAY), *options, cwd=root)
    assert done.returncode == 1, done.stderr
    (root / "terminal.txt").write_text(done.stdout)
    return root


def is_plain(text):
    return text.replace("\n", "").isprintable() and "\n# title" not in text


def test_terminal(run):
    text = (run / "terminal.txt").read_text()
    assert is_plain(text) and "\\x1b[2J" in text


def test_json(run):
    (result,) = json.loads((run / "out/report.json").read_text())["results"]
    assert result["findings"][0]["nodes"] == [f"T{HOSTILE}", f"M{HOSTILE}"]


def test_html(run):
    assert is_plain((run / "out/report.html").read_text())
    with opened(run / "out") as page:
        assert MARK in page.inner_text("h1") and MARK in page.locator(".box.faulty title").first.text_content()
        assert "{{7*7}}" in page.inner_text("h1")
        assert page.locator("img, script").count() == 0


@pytest.mark.parametrize("name", ["summary.md", "out/findings/1/issue.md"])
def test_markdown(run, name):
    text = (run / name).read_text()
    rendered = MarkdownIt("js-default", {"html": True}).render(text)
    assert is_plain(text) and "&lt;img" in rendered
    assert not re.search(r"<img|<a |</svg|<h1>title", rendered)


def test_junit(run):
    failure = ElementTree.parse(run / "junit.xml").find("*/*/failure")
    assert MARK in failure.get("message") and is_plain(failure.text)


def test_snippets(run):
    snippets = json.loads((run / "out/report.json").read_text())["results"][0]["fixes"][0]["snippets"]
    python = ast.parse(snippets.pop("Python"))
    assert FILE in [node.value for node in ast.walk(python) if isinstance(node, ast.Constant)]
    assert len(snippets) == 4
    for snippet in snippets.values():
        assert is_plain(snippet) and FILE in map(json.loads, re.findall(r'"(?:[^"\\\n]|\\.)*"', snippet))


def test_repro_script(run, runtime):
    assert is_plain((run / "out/findings/1/repro.py").read_text())
    assert "Not equal to tolerance" in repro(runtime(models.TODAY), run / "out/findings/1").stderr


def test_netron(run):
    assert f"ortcheck_faulty/M{HOSTILE}" in [node.name for node in served_nodes(run / "out")]


def test_no_name_becomes_a_path(run):
    written = [path for path in run.parent.parent.rglob("*") if path.is_file() and path.name != FILE]
    assert all(re.fullmatch(r"[\w./]+", path.relative_to(run).as_posix()) for path in written)
    with ZipFile(Path(run, "out/findings/1/inputs.npz")) as archive:
        assert [bool(re.fullmatch(r"\w+\.npy", name)) for name in archive.namelist()] == [True, True]
