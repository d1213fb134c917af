"""The inventory in a whole check, and `--require-fusion` as a gate."""

import json
from pathlib import Path

import numpy as np
import onnx
import outside
import pytest
from models import HEALTHY, TODAY, attention, check_text, norm, write
from refusal import refused
from spellings import CONV_NORM, GELU, UNUSUAL, model
from test_hostile_names import HOSTILE, MARK, is_plain
from test_html import opened

import ortcheck

X = {"x": np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)}
MISSED_GELU = model(UNUSUAL["Gelu"]["the gate halved first"])
QUICK = ["--tool", "none", "--samples", "1"]


def test_a_missed_site_is_told_of_and_passes(runtime):
    done = outside.command(write(MISSED_GELU), "--python", runtime(TODAY), *QUICK, "--out", "out")
    assert done.returncode == 0, done.stderr
    assert "Fused: Gelu 0 of 1" in done.stdout
    assert "1 Gelu not fused: halved is an operation" in done.stdout
    (result,) = json.loads(Path("out/report.json").read_text())["results"]
    (pattern,) = result["coverage"]["patterns"]
    assert (pattern["name"], pattern["sites"], pattern["fused"], result["findings"]) == ("Gelu", 1, 0, [])
    assert pattern["missed"][0]["nodes"] == ["z", "erf", "gate", "halved", "b"]


def test_a_required_site_is_an_error_and_the_written_model_passes_the_gate(runtime):
    (result,) = ortcheck.check(write(MISSED_GELU), python=runtime(TODAY), require_fusion="GELU", samples=1).results
    (finding,) = result.findings
    assert (result.verdict, finding.stage, finding.kind, finding.severity) == ("fault", "fusion", "unfused", "error")
    (fix,) = result.fixes
    assert fix.new_samples > 0
    assert set(fix.milliseconds) == {"default", "model"}
    fixed = Path("model.ortcheck", fix.model)
    want = outside.run(runtime(TODAY), "model.onnx", X, level="disable")
    assert outside.agree(want, outside.run(runtime(TODAY), fixed, X))

    Path("pyproject.toml").write_text('[tool.ortcheck]\nrequire-fusion = ["Gelu"]')
    gate = ["--python", runtime(TODAY), *QUICK, "--no-fix", "--out", "gate"]
    assert [outside.command(path, *gate).returncode for path in (fixed, "model.onnx")] == [0, 1]


def test_a_weight_stops_being_an_input_with_a_note(runtime):
    source = model(CONV_NORM, inputs=", float[8,8,1] w")
    result = check_text(source, runtime(TODAY), require_fusion=["ConvBatchNorm"], no_fix=False, samples=1)
    assert [value.name for value in onnx.load("model.ortcheck/model.fixed.onnx").graph.input] == ["x"]
    assert any("fewer inputs" in note for note in result.notes)


def test_with_no_exact_rewrite_no_model_is_written(runtime):
    source = model(GELU.replace("root_two", "rough_root"))
    result = check_text(source, runtime(TODAY), require_fusion=["Gelu"], no_fix=False, samples=1)
    assert (result.verdict, result.fixes) == ("fault", [])
    assert not list(Path().rglob("*.fixed.onnx"))


def test_a_wrong_result_and_a_missed_fusion_get_one_model_that_passes_the_same_command(runtime):
    missed = UNUSUAL["Gelu"]["divided by two"].replace("(a,", "(t,")
    source = model(f"{norm('a', 'h', 'eight')} t = Tanh(h) {missed}")
    result = check_text(source, runtime(TODAY), require_fusion=["Gelu"], no_fix=False, samples=2)
    assert {finding.stage for finding in result.findings} == {"session", "fusion"}
    (fix,) = result.fixes
    assert (len(fix.edits), fix.unfixed, fix.session) == (2, [], None)
    again = ortcheck.check(Path("model.ortcheck", fix.model), python=runtime(TODAY), require_fusion=["Gelu"], samples=2)
    assert again.exit_status == 0


def test_a_release_that_loses_a_fusion_fails_and_one_model_serves_both(runtime):
    path = write(model("biased = Add(a, shift) b = Gelu(biased)", 20))
    both = {"python": [runtime("1.20.1"), runtime(TODAY)], "require_fusion": ["BiasGelu"], "samples": 1, "tool": "none"}
    old, new = ortcheck.check(path, out="out", **both).results
    assert (old.verdict, new.verdict) == ("fault", "pass")
    assert sorted(old.fixes[0].proved_on) == ["1.20.1", TODAY]
    assert ortcheck.check(Path("out", old.fixes[0].model), **both).exit_status == 0


def test_the_offline_optimizer_has_its_own_count_of_attention():
    (result,) = ortcheck.check(write(attention()), tool="transformers", samples=1, no_fix=True).results
    (pattern,) = (pattern for pattern in result.coverage.patterns if pattern.name == "Attention")
    assert (pattern.sites, pattern.fused_by_tool) == (1, {"transformers": 1})


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        (model(GELU), "Geul", "did you mean 'Gelu'"),
        (model(GELU), "LayerNorm", "there is no LayerNorm to fuse; model.onnx contains Gelu"),
        (HEALTHY, "Gelu", "model.onnx contains no known pattern"),
    ],
)
def test_a_gate_that_could_never_fail_is_refused(source, name, words):
    assert words in refused(write(source), "--require-fusion", name)


def test_a_model_is_refused_whichever_others_are_in_the_run(runtime):
    paths = [write(HEALTHY, "plain.onnx"), write(model(GELU), "gelu.onnx")]
    report = ortcheck.check(paths, python=runtime(TODAY), require_fusion="Gelu", samples=1, tool="none")
    assert (report.exit_status, [refusal.model for refusal in report.errors]) == (2, ["plain.onnx"])
    assert [result.verdict for result in report.results] == ["pass"]


def test_names_in_reasons_and_in_the_profile_stay_text(runtime):
    hostile = onnx.parser.parse_model(MISSED_GELU)
    for node in hostile.graph.node:
        node.name = node.output[0] + HOSTILE
    path = write(hostile)
    for words in (["check", path, "--require-fusion", "Gelu", *QUICK], ["tune", path, "--samples", "1"]):
        done = outside.command(*words, "--python", runtime(TODAY), "--out", "out")
        assert not done.stderr
        assert is_plain(done.stdout)
        with opened() as page:
            assert MARK in page.inner_text("main")
            assert page.locator("img, script").count() == 0
