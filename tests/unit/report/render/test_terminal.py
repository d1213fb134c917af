"""What users read, from results that are built by hand."""

from dataclasses import replace
from pathlib import Path

import pytest
from models import TODAY

from ortcheck.report.render import html, markdown, terminal
from ortcheck.results import (
    Coverage,
    Finding,
    Fix,
    Fusion,
    Kind,
    Level,
    Origin,
    Report,
    Result,
    RuntimeInfo,
    SampleInfo,
    Severity,
    Stage,
    ToolRun,
    Verdict,
)

TITLE = "Offline transformer optimizer"
FINDING = Finding(
    Stage.SESSION, Severity.ERROR, Kind.VALUES, Level.EXTENDED, ["GeluFusion"], ["act"], message="y is off"
)


def samples(*shapes, origin=Origin.ORDINARY):
    return [SampleInfo("sample", origin, of_inputs) for of_inputs in shapes]


def passed(**changes):
    coverage = Coverage(samples({"x": [1, 8]}, {"x": [3, 8]}), ["Level1_RuleBasedTransformer"], {"Gelu": 2, "Gemm": 5})
    levels = {Level.BASIC: "ok", Level.EXTENDED: "ok"}
    result = Result("m.onnx", "", RuntimeInfo(TODAY), Verdict.PASS, levels=levels, coverage=coverage)
    return replace(result, **changes)


def tool(*states):
    fusions = [Fusion(f"Step{n}", f"fuse_{n}", 2, state) for n, state in enumerate(states)]
    return ToolRun("transformers", {"model_type": "bert"}, fusions, {}, is_named=False, title=TITLE)


def screen(*results):
    return [line.text for line in terminal.lines(Report(list(results)), Path("out"))]


def test_a_pass_says_what_it_holds_for():
    assert screen(passed(tools=[tool("right")])) == [
        "PASS  m.onnx",
        "  No error on the samples tried.",
        "",
        f"Tested on onnxruntime {TODAY} (CPU) with 2 generated samples:",
        "  Input sizes: x [1..3,8]",
        "  Optimization levels: basic ok, extended ok",
        "  Fused into: 5 Gemm, 2 Gelu",
        "  Offline transformer optimizer: OK.",
        "Details: out/report.html",
    ]


def test_a_fault_leads_with_its_cause_and_what_to_ship():
    fusions = {"default": {"Gelu": 2}, "model": {"BiasGelu": 2}}
    milliseconds = {"default": 9.7, "model": 10}
    fix = Fix(model="fixed.onnx", edits=["a fence"], new_samples=4, fusions=fusions, milliseconds=milliseconds)
    result = passed(verdict=Verdict.FAULT, findings=[FINDING], fixes=[fix])
    assert screen(result)[:8] == [
        "FAULT  m.onnx",
        "",
        "GeluFusion gives wrong values at act",
        "  y is off",
        "",
        "Fix: ship this (verified on 4 new samples):",
        "  out/fixed.onnx",
        "    a fence; runs at 97% of the original's speed",
    ]
    assert "has 0 Gelu (was 2), 2 BiasGelu (was 0)" in html.render(Report([result]))


@pytest.mark.parametrize(
    ("milliseconds", "told"),
    [
        ({"unoptimized": 3, "model": 2}, "; runs at 150% of the original's unoptimized speed"),
        ({"default": 0.05, "model": 0.1}, ""),
        ({"default": 0.5, "model": 2}, ""),
        ({"default": 5}, ""),
        ({"model": 5}, ""),
    ],
)
def test_speed_is_told_only_where_it_was_measured_well(milliseconds, told):
    fix = Fix(model="fixed.onnx", edits=["a fence"], milliseconds=milliseconds)
    assert f"    a fence{told}" in screen(passed(verdict=Verdict.FAULT, findings=[FINDING], fixes=[fix]))


@pytest.mark.parametrize(
    ("states", "changes", "told"),
    [
        (["right", "wrong"], {"findings": [replace(FINDING, stage=Stage("transformers"))]}, "WRONG in its step fuse_1"),
        (["right", "wrong"], {}, "its step fuse_1 would break this model"),
        (["warning"], {}, "its step fuse_0 is wrong on edge-case inputs"),
        (["not fired"], {}, "OK, but it found nothing to fuse"),
        (["unknown"], {"findings": [replace(FINDING, stage=Stage("transformers"))]}, "gives wrong values"),
        (["right"], {"coverage": Coverage()}, "not checked, as no sample ran"),
        (["right"], {"verdict": Verdict.UNCHECKED}, "no error seen"),
    ],
)
def test_a_tool_is_called_right_only_if_it_was_seen_to_be(states, changes, told):
    assert f"  {TITLE}: {told}." in screen(passed(tools=[tool(*states)], **changes))


def test_a_title_falls_back_to_the_name_and_stays_out_of_the_json():
    assert "  transformers: OK." in screen(passed(tools=[replace(tool("right"), title="")]))
    assert "title" not in Report([passed(tools=[tool("right")])]).to_json()


@pytest.mark.parametrize(
    ("tried", "told"),
    [
        (samples({"x": [2]}, origin=Origin.GIVEN) + samples({"x": [0]}, origin=Origin.EDGE), "x [2]"),
        (
            samples({"k": [1], "a": [1], "b": [1], "s": []}, {"k": [1], "a": [4], "b": [4], "s": []}),
            "a, b [1..4]; k [1]",
        ),
        (samples({"x": [2]}, {"x": [2, 3]}), "x [2] or [2,3]"),
        (samples({f"past{n}": [1, 4] for n in range(50)}), "past0 and 49 more inputs [1,4]"),
        (samples({f"x{n}": [n] for n in range(50)}), "x0 [0]; x1 [1]; x2 [2]; 47 other inputs"),
    ],
)
def test_the_range_of_sizes(tried, told):
    assert f"  Input sizes: {told}" in screen(passed(coverage=Coverage(tried)))


@pytest.mark.parametrize("runtimes", [1, 2])
def test_a_level_that_ran_no_sample_is_not_ok_in_any_form(runtimes):
    levels = {Level.BASIC: "ok", Level.ALL: Kind.LOAD_ERROR}
    results = [passed(verdict=Verdict.FAULT, findings=[FINDING], levels=levels, coverage=Coverage())] * runtimes
    for text in ("\n".join(screen(*results)), markdown.render(Report(results)), html.render(Report(results))):
        assert "FAILS" in text
        assert "basic" not in text


def test_an_unchecked_result_does_not_read_as_a_pass():
    lines = screen(passed(verdict=Verdict.UNCHECKED, reason="every sample gives NaN."))
    assert lines[:2] == ["UNCHECKED  m.onnx", "  Every sample gives NaN."]
    assert "  Optimization levels: no error seen" in lines


def test_of_many_models_each_has_its_first_cause():
    faulty = passed(model="bad.onnx", verdict=Verdict.FAULT, findings=[FINDING, FINDING])
    assert screen(passed(), faulty)[:4] == [
        "PASS       m.onnx",
        "FAULT      bad.onnx",
        "           GeluFusion gives wrong values at act (and 1 more error)",
        "1 with a fault, 1 passed",
    ]


def crowd(number, findings):
    finding = Finding("session", "error", "run-error", "all", ["Fusion"], ["node"], message="word " * 200)
    runtime, notes = RuntimeInfo(TODAY), ["note " * 100] * findings
    return [
        Result(
            f"{i}.onnx", "", runtime, "fault", levels={"all": "run-error"}, findings=[finding] * findings, notes=notes
        )
        for i in range(number)
    ]


@pytest.mark.parametrize(("results", "findings"), [(1, 1), (1, 40), (60, 2)])
def test_the_terminal_fits_one_screen_and_the_page_has_the_rest(results, findings):
    report = Report(crowd(results, findings))
    lines = [line.text for line in terminal.lines(report, Path("out"))]
    assert len(lines) <= 28 and max(map(len, lines)) <= 80
    assert lines[0].startswith("FAULT") and lines[-1].endswith("report.html")
    assert f"{results - 1}.onnx" in html.render(report)


def test_a_crowded_screen_leaves_paragraphs_out_and_cuts_none():
    long = replace(FINDING, message="word " * 90 + "end", explanation="because " * 60 + "end")
    lines = screen(passed(verdict=Verdict.FAULT, findings=[long] * 3))
    assert len(lines) <= 28 and not any(line.endswith("...") for line in lines)
    assert sum(line.endswith("end") for line in lines) == 2 and "And 2 more findings; --json shows all." in lines


def test_a_pass_never_shows_wrong():
    accepted = replace(FINDING, severity=Severity.WARNING, is_accepted=True)
    lines = screen(passed(findings=[accepted], levels={Level.ALL: Kind.VALUES}, tools=[tool("wrong")]))
    assert not any("WRONG" in line for line in lines)
