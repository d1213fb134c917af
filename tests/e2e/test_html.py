"""report.html, as a browser shows it."""

import contextlib
import json
import shutil
from pathlib import Path

import models
import numpy as np
import pairs
import pytest
from models import TODAY, write
from playwright.sync_api import sync_playwright

import ortcheck

INT32_INDICES = models.text("""g (float[4] x, float[2] new) => (float[4] y) <int32[2,1] at = {0, 2}>
    { [S] y = ScatterND(x, at, new) }""")
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_OFFLINE)


@contextlib.contextmanager
def opened(folder="out"):
    """The page at phone width. It must load nothing else, log nothing, and not scroll sideways."""
    address, seen = Path(folder, "report.html").absolute().as_uri(), []
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 700})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: seen.append(what))
        page.on("request", lambda request: request.url == address or seen.append(request.url))
        page.goto(address)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        for link in page.locator("a[href^='./']").all():
            assert Path(folder, link.get_attribute("href")).is_file()
    assert seen == []


def operators(page, title):
    return page.locator("figure", has_text=title).locator(".op").all_text_contents()


def test_a_pass_shows_what_was_tested_in_light_and_dark():
    report = ortcheck.check(write(models.HEALTHY), tool="none", samples=2, out="out")
    assert report.files == ["report.html"]
    with opened() as page:
        assert page.inner_text("h1").startswith("No error on 2 generated")
        assert page.locator("circle.fine").count() and not page.locator("circle.off").count()
        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background) != light


def test_a_value_fault_is_drawn_before_after_and_fixed(runtime):
    report = ortcheck.check(write(models.ONE_BAD_NORM), python=runtime(TODAY), tool="none", samples=1, out="out")
    assert json.loads(Path("out/report.json").read_text()) == report.to_dict()
    assert "drawings" not in report.to_json() and "profiles" not in report.to_json()
    with opened() as page:
        assert "LayerNormFusion" in page.inner_text("h1")
        assert "model.fixed.onnx" in page.inner_text("header") and "session.json" in page.inner_text("header")
        assert "Pow" in operators(page, "Before the optimizer")
        assert operators(page, "After the optimizer") == ["LayerNormalization"]
        assert "Pow" in operators(page, "After the fix") and page.locator(".box.fence").count()
        assert page.locator(".box.wrong").text_content().endswith(",8]")
        assert (page.locator("circle.off").count(), page.locator("circle.fine").count()) == (1, 2)


def test_a_crash_on_one_of_two_runtimes(runtime):
    source = models.text("""g (float[3,0] x, float[0] b) => (float[3,0] y)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}>
        { a = Add(x, b) q = Div(a, root) r = Erf(q) t = Add(r, one) u = Mul(a, t) y = Mul(u, half) }""")
    ortcheck.check(write(source), python=[runtime("1.27.0"), runtime(TODAY)], tool="none", no_fix=True, out="out")
    with opened() as page:
        _, old, new = page.locator(".matrix tr").all_inner_texts()
        assert "1.27.0" in old and "CRASHES" in old
        assert TODAY in new and "pass" in new
        assert operators(page, "After the optimizer") == ["BiasGelu"]


def test_a_broken_export_is_drawn_with_its_repair():
    ortcheck.check(write(INT32_INDICES), tool="none", out="out")
    with opened() as page:
        assert page.inner_text(".verdict") == "BROKEN"
        assert operators(page, "As exported") == ["ScatterND"]
        assert operators(page, "After the fix") == ["Cast", "ScatterND"]


def test_two_files_are_drawn_side_by_side():
    pairs.check_pair(pairs.renamed(pairs.with_weights(pairs.blocks(1), w_up0=lambda w: -w)), pairs.blocks(1))
    with opened() as page:
        assert page.locator("figure", has_text="In the reference").locator(".original .name").all_text_contents() == [
            "up0"
        ]
        assert page.locator("figure", has_text="In your file").locator(".faulty .name").all_text_contents() == ["UP0"]


def test_the_page_of_a_large_model_stays_small():
    layers = " ".join(f"m{i} = MatMul(x{i}, w) a{i} = Add(m{i}, b) x{i + 1} = Tanh(a{i})" for i in range(700))
    weights = f"float[4,4] w = {models.numbers(16)}, float[4] b = {models.numbers(4)}"
    write(models.text(f"g (float[2,4] x0) => (float[2,4] x700) <{weights}> {{ {layers} }}"))
    (result,) = ortcheck.check("model.onnx", tool="none", samples=1, out="out").results
    assert result.profiles[0].regions == 700
    assert Path("out/report.html").stat().st_size < 60_000


def test_the_table_has_a_red_cell_for_a_check_that_is_no_level():
    inputs = {"x": np.float32([1, 2])}
    source = models.text("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    ortcheck.check(write(source), inputs=inputs, expected={"y": inputs["x"]}, out="out")
    with opened() as page:
        headings, cells = (page.locator(f".matrix {tag}").all_text_contents() for tag in ("th", "td"))
        row = dict(zip(headings, cells, strict=True))
        assert (row["all"], row["model"], row["expected"]) == ("ok", "ok", "WRONG")
