"""`ortcheck view`, and the start-up of the command line."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import models
import onnx
import pytest
from outside import command
from test_html import chromium

import ortcheck
from ortcheck.report.view import serving


@pytest.fixture(scope="module")
def results(runtime, tmp_path_factory):
    model = models.write(models.ONE_BAD_NORM, tmp_path_factory.mktemp("view") / "model.onnx")
    ortcheck.check(model, python=runtime(models.TODAY), tool="none", samples=1, out=model.with_suffix(".ortcheck"))
    return model.with_suffix(".ortcheck")


def served_nodes(path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(Path(path)) as view, direct.open(f"{view.url}/data/model.onnx") as reply:
        assert view.url.startswith("http://127.0.0.1:")
        return onnx.load_from_string(reply.read()).graph.node


@pytest.mark.parametrize("part", [".", "report.json", "findings/1", "model.fixed.onnx", "../model.onnx"])
def test_the_faulty_nodes_are_marked_in_each_form(results, part):
    names = [node.name for node in served_nodes(results / part)]
    assert "ortcheck_faulty/b_pow" in names
    assert not any(name.startswith("ortcheck_faulty/a_") for name in names)
    assert any(name.startswith("ortcheck_fence") for name in names) == ("fixed" in part)


def test_the_optimized_form_marks_the_fused_node_and_the_file_stays(results):
    path = results / "findings/1/optimized.onnx"
    before = path.read_bytes()
    (node,) = served_nodes(path)
    assert (node.op_type, node.name.partition("/")[0]) == ("LayerNormalization", "ortcheck_faulty")
    assert path.read_bytes() == before


@contextlib.contextmanager
def viewing(path):
    words = [sys.executable, "-m", "ortcheck", "view", path]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


def test_netron_draws_the_finding(results):
    with chromium() as browser, viewing(results) as url:
        page = browser.new_page()
        page.route("**/*", lambda route: route.continue_() if route.request.url.startswith(url) else route.abort())
        page.clock.set_system_time("2020-01-01")  # Netron asks for an update once it is half a year old
        page.goto(url)
        page.locator(".graph-node", has_text="Pow").wait_for()
        page.wait_for_selector("body.default")
        page.keyboard.press("ControlOrMeta+f")
        page.get_by_text("ortcheck_faulty/b_pow").last.wait_for()
        assert page.locator(".graph-node").count() == 9


def test_the_page_reaches_no_other_server(results):
    reached, asked = [], []

    class Listener(BaseHTTPRequestHandler):
        def do_GET(self):
            reached.append(self.path)
            self.send_error(404)

        do_POST = do_GET

    attempts = """async (other) => {
        navigator.sendBeacon(other + "/beacon");
        await new Promise((done) => Object.assign(new Image(), {onerror: done, src: other + "/image"}));
        await fetch(other + "/fetch", {mode: "no-cors"}).catch(() => {});
    }"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Listener) as listener, chromium() as browser, viewing(results) as url:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        other = f"http://127.0.0.1:{listener.server_port}"

        def only_locally(route):
            asked.append(route.request.url)
            return route.continue_() if route.request.url.startswith((url, other)) else route.abort()

        page = browser.new_page()
        page.route("**/*", only_locally)
        page.clock.set_system_time("2020-01-01")
        page.goto(url)
        page.wait_for_selector("body.default")
        # Netron forbids `eval`, which `page.evaluate` needs.
        script = {"expression": f"({attempts})({other!r})", "awaitPromise": True}
        assert "exceptionDetails" not in page.context.new_cdp_session(page).send("Runtime.evaluate", script)
        assert reached == [] and all(address.startswith(url) for address in asked)

        page.goto(f"{other}/without-the-policy")
        page.evaluate(attempts, other)
        assert "/fetch" in reached
        listener.shutdown()


@pytest.mark.parametrize(("path", "cause"), [(".", "holds no finding"), ("missing.onnx", "does not exist")])
def test_nothing_to_view_is_one_line(path, cause):
    done = command("view", path)
    assert done.returncode == 2
    assert cause in done.stderr and done.stderr.count("\n") == 1


def test_help_fits_two_screens_and_imports_nothing_heavy():
    done = command("--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1", "COLUMNS": "80"})
    lines = done.stdout.splitlines()
    assert "ortcheck view" in done.stdout and len(lines) <= 48 and max(map(len, lines)) <= 80
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"onnx", "onnxruntime", "jinja2", "netron", "pygraphviz"}
