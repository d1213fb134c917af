"""Bad usage that is refused before any model runs."""

from pathlib import Path

import pytest
from models import HEALTHY, write
from refusal import refused

DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--dim", "N"], "NAME=8"),
        (["--shape", "x:two"], "NAME:1x3x224x224"),
        (["--tool", "onnxsin"], "did you mean 'onnxsim'?"),
        (["--ort", "2023"], "1.17.3,1.23,latest"),
        (["--samples", "0"], "at least 1"),
        (["--timeout", "nan"], "give a number"),
        (["--expected", "model.onnx"], "add --inputs"),
        (["--junit", "model.onnx"], "one of the inputs"),
        (["--sample", "3"], "--samples"),
        (["--session", "model.onnx"], "not valid JSON"),
    ],
)
def test_bad_options(words, cause):
    assert cause in refused(write(HEALTHY), *words)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('tool = "x"', "tool must be a table"),
        ("[[tool]]", "tool must be a table"),
        ("tool.ortcheck = 3", "must be a table"),
        pytest.param(f"other = {DEEP}", "nested too deeply", id="deep list"),
        pytest.param(f"[tool.ortcheck.seed{'.a' * 2000}]", "seed cannot be", id="deep table"),
        pytest.param(f"tool.ortcheck.atol = 0x{'f' * 5000}", "atol cannot be", id="huge number"),
        ('tool.ortcheck.inputs = "a\\u0000"', "null character"),
        ('tool.ortcheck.models."a\\u0000/b".seed = 1', "null character"),
        ('tool.ortcheck.inputs = "~no-such-user/in.npz"', "does not exist"),
    ],
)
def test_a_project_file_that_cannot_be_used(content, cause):
    Path("pyproject.toml").write_text(content)
    assert cause in refused(write(HEALTHY))


def test_a_misspelt_command():
    assert "did you mean 'tune'?" in refused("tun", "model.onnx")
