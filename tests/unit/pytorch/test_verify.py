"""The report of an export names no temporary file."""

import pytest

from ortcheck.results import Finding, Kind, Level, Result, RuntimeInfo, Severity, Stage, Verdict

pytest.importorskip("torch", reason="needs the torch extra")

from ortcheck.torch.verify import renamed


def test_renaming_reaches_nested_text_and_keeps_enums():
    finding = Finding(Stage.MODEL, Severity.ERROR, Kind.VALUES, Level.DISABLE, sample="000.npz")
    result = Result("model", "", RuntimeInfo("1.23.2"), Verdict.BROKEN, findings=[finding])

    result = renamed(result, {"000.npz": "batch=2", "model": "m.onnx"})

    assert result.model == "m.onnx"
    assert result.findings[0].sample == "batch=2"
    assert result.verdict is Verdict.BROKEN
    assert result.findings[0].stage is Stage.MODEL
