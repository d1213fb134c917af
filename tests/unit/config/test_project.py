"""Settings in `pyproject.toml`."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import HEALTHY, text, write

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
    stored = project.Projects()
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
            project.Projects()


def test_settings_of_format_1_mean_the_same():
    here = Path(shutil.copy(FORMAT_1 / "settings.toml", "pyproject.toml")).absolute().parent
    common = {"samples": 3, "seed": 7, "atol": 1e-4, "rtol": 1e-3, "provider": "cpu", "model_type": "bert"}
    common |= {"tool": ("transformers", "onnxsim"), "strict": True, "no_fix": True, "jobs": 3, "timeout": 30}
    assert project.Projects().settings(Path("other.onnx"), {}) == Settings(**common, ort=("1.23", "1.30..latest"))
    assert project.Projects().settings(Path("models/a.onnx"), {}) == Settings(
        **common,
        inputs=(here / "data/in.npz",),
        expected=(here / "data/out.npz",),
        shape={"input:0": (1, 128)},
        dim={"batch": (1, 8), "length": (16,)},
        python=("python3",),
        custom_ops=here / "ops.so",
        session=here / "session.json",
    )


GATE = '[tool.ortcheck]\nseed = 4\n[tool.ortcheck.models."zoo/*"]\ninputs = "in.npz"\nexpected = "out.npz"\n'


def test_a_model_gets_its_projects_settings_from_outside_too(tmp_path):
    Path("gate/zoo").mkdir(parents=True)
    Path("pyproject.toml").write_text("[tool.ortcheck]\nseed = 1\nstrict = true\n")
    Path("gate/pyproject.toml").write_text(GATE)
    Path("gate/zoo/pyproject.toml").write_text("[project]\nname = 'a package with no settings'\n")
    found = project.Projects().settings(Path("gate/zoo/m.onnx"), {})
    assert (found.seed, found.strict, found.expected) == (4, True, (tmp_path / "gate/out.npz",))


def test_a_project_that_is_named_from_outside_chooses_no_program():
    Path("download").mkdir()
    Path("download/pyproject.toml").write_text('[tool.ortcheck]\npython = "./theirs"\n')
    with pytest.raises(UsageError, match="sets python, which names code to run"):
        project.Projects().settings(Path("download/m.onnx"), {})
    assert project.Projects().settings(Path("download/m.onnx"), {"ort": "latest"}).python == ()


@pytest.mark.parametrize("inputs", ["in.npz", "other.npz"])
@pytest.mark.parametrize(("sign", "verdict"), [(1, "pass"), (-1, "broken")])
def test_inputs_on_the_command_line_do_not_drop_the_expected_outputs(inputs, sign, verdict):
    Path("pyproject.toml").write_text(GATE)
    x = np.float32([1, -2, 3])
    np.savez("in.npz", x=x)
    np.savez("other.npz", x=2 * x)
    np.savez("out.npz", y=-sign * x)
    model = write(text("g (float[N] x) => (float[N] y) { y = Neg(x) }"), "zoo/m.onnx")
    (result,) = ortcheck.check(model, inputs=inputs, tool="none", no_fix=True).results
    assert result.verdict == verdict
    assert {sample.name for sample in result.coverage.samples} == {inputs, "in.npz"}


def test_too_many_samples_are_refused():
    with pytest.raises(UsageError, match="at most 10,000"):
        ortcheck.check(write(HEALTHY), samples=1_000_000)


@pytest.mark.parametrize("common_inputs", ["", 'inputs = "in.npz"'])
def test_a_models_inputs_keep_the_common_expected_outputs(common_inputs):
    table = '[tool.ortcheck.models."*.onnx"]\ninputs = "in.npz"'
    Path("pyproject.toml").write_text(f'[tool.ortcheck]\nexpected = "out.npz"\n{common_inputs}\n{table}')
    assert [path.name for path in project.Projects().settings(Path("model.onnx"), {}).expected] == ["out.npz"]


@pytest.mark.parametrize(("pattern", "named"), [("prod/*.onnx", "v2"), ("v2/*", "prod"), ("prod/m.onnx", "v2")])
def test_a_pattern_applies_under_either_name_of_a_linked_folder(pattern, named):
    Path("v2").mkdir()
    Path("prod").symlink_to("v2")
    Path("pyproject.toml").write_text(f'[tool.ortcheck.models."{pattern}"]\nstrict = true')
    assert project.Projects().settings(Path(named, "m.onnx"), {}).strict
    assert not project.Projects().settings(Path("v3/m.onnx"), {}).strict
