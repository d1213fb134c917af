"""Settings in `pyproject.toml`."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from models import HEALTHY, write

import ortcheck
from ortcheck.config import project
from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError

FORMAT_1 = Path(__file__).parents[2] / "formats/1"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_settings_of_the_project_the_model_and_the_caller(monkeypatch, tmp_path, encoding, newline):
    settings = """[tool.ortcheck]
        seed = 4
        ort = "1.17.3,latest"
        no-fix = true
        [tool.ortcheck.models."zoo/*.onnx"]
        seed = 5
        inputs = "data/in.npz"
        shape = { "input:0" = [1, 3] }
        """
    Path("pyproject.toml").write_text(settings, encoding, newline=newline)
    Path("zoo").mkdir()
    monkeypatch.chdir("zoo")
    stored = project.find()
    own, other = stored.settings(Path("m.onnx"), {}), stored.settings(Path("../m.onnx"), {"python": "python3"})
    assert (own.seed, own.ort, own.no_fix) == (5, ("1.17.3", "latest"), True)
    assert (own.inputs, own.shape) == ((tmp_path / "data/in.npz",), {"input:0": (1, 3)})
    assert (other.seed, other.ort, other.inputs) == (4, (), ())
    assert stored.settings(Path("m.onnx"), {"seed": 0}).seed == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sampels = 3", "did you mean 'samples'"),
        ("no_fix = true", "'no-fix'"),
        ("ort = 1.20", "as text"),
        ("seed = ", "TOML"),
    ],
)
def test_a_wrong_setting_is_refused(line, cause):
    Path("pyproject.toml").write_text(f"[tool.ortcheck]\n{line}\n")
    with pytest.raises(ValueError, match=cause):
        ortcheck.check(write(HEALTHY))


@pytest.mark.parametrize("value", ["[[1]]", "2020-01-01", "-inf", "{ none = { a = 1 } }", "[{ a = 1 }]"])
def test_a_wrong_type_is_refused_for_every_setting(value):
    for key in [*(setting.name.replace("_", "-") for setting in dataclasses.fields(Settings)), "models"]:
        Path("pyproject.toml").write_text(f"[tool.ortcheck]\n{key} = {value}\n")
        with pytest.raises(UsageError, match=r"pyproject\.toml: "):
            project.find()


def test_settings_of_format_1_mean_the_same():
    here = Path(shutil.copy(FORMAT_1 / "settings.toml", "pyproject.toml")).absolute().parent
    common = {"samples": 3, "seed": 7, "atol": 1e-4, "rtol": 1e-3, "provider": "cpu", "model_type": "bert"}
    common |= {"tool": ("transformers", "onnxsim"), "strict": True, "no_fix": True, "jobs": 3, "timeout": 30}
    assert project.find().settings(Path("other.onnx"), {}) == Settings(**common, ort=("1.23", "1.30..latest"))
    assert project.find().settings(Path("models/a.onnx"), {}) == Settings(
        **common,
        inputs=(here / "data/in.npz",),
        expected=(here / "data/out.npz",),
        shape={"input:0": (1, 128)},
        dim={"batch": (1, 8), "length": (16,)},
        python=("python3",),
        custom_ops=here / "ops.so",
        session=here / "session.json",
    )
