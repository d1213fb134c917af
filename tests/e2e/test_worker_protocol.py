"""The Python worker and the Node worker, tested against docs/internals/worker-protocol.md."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from models import TODAY, numbers, text, write

from ortcheck.runtime import targets
from ortcheck.runtime.pool import trial_pool
from ortcheck.runtime.worker_values import read_values, write_values

pytestmark = pytest.mark.parametrize(("target", "is_node"), [("web", False), ("web", True)], indirect=["target"])
LOOKUP = text(f"""g (int64[N] ids) => (float[N,300] y) <float[2,300] table = {numbers(600)}>
    {{ rows = Gather(table, ids) same = Identity(rows) y = Neg(same) }}""")


@pytest.fixture
def pool(target, is_node, runtime):
    host = trial_pool(runtime(TODAY), 1)
    workers = targets.start(target, host, None).pool if is_node else host
    yield workers
    workers.close()
    host.close()


def ask(pool, model, *samples, **more):
    request = {
        "model": str(Path(model).absolute()),
        "samples": [write_values(str(Path(f"in{place}").absolute()), one) for place, one in enumerate(samples)],
        "level": "all",
        "disabled": [],
        "config": {},
        "mem_pattern": True,
        "arena": True,
        "threads": 1,
        "provider": ["CPUExecutionProvider", {}],
        "fresh": False,
        "feedback": {},
        "scratch": str(Path("trial").absolute()),
        "timeout": 60,
    }
    return pool.ask(request | more)


def test_the_greeting_names_the_release_the_levels_and_the_machine(pool):
    greeting = pool.greeting
    assert greeting["version"].startswith("1.") and greeting["machine"] and isinstance(greeting["features"], list)
    assert greeting["levels"] == ["disable", "basic", "extended", "layout", "all"]


def test_tensors_of_every_type_come_back_unchanged(pool):
    types = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float double string".split()
    sample = {
        f"x_{name}": np.arange(6).reshape(2, 3).astype({"float": "f4", "string": "U1"}.get(name, name))
        for name in types
    }
    sample |= {"x_int64": np.full((2, 3), 2**62 + 1), "x_float": np.zeros((0, 3), "f4")}
    inputs, outputs = (", ".join(f"{name}[?,3] {side}_{name}" for name in types) for side in "xy")
    body = " ".join(f"y_{name} = Identity(x_{name})" for name in types)
    load, run = ask(pool, write(text(f"g ({inputs}) => ({outputs}) {{ {body} }}")), {**sample, "unused": np.ones(1)})
    assert load["seconds"] > 0 and run["seconds"] > 0
    for name, got in read_values(run).items():
        want = sample.pop(f"x{name[1:]}")
        assert got.tolist() == want.tolist() and got.shape == want.shape and (got.dtype in (want.dtype, object))
    assert not sample


def test_a_failed_sample_does_not_stop_the_next_and_external_data_is_found(pool):
    model = onnx.parser.parse_model(LOOKUP)
    table = onnx.numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
    _, failed, passed = ask(pool, "model.onnx", {"ids": np.array([7])}, {"ids": np.array([1])})
    assert failed["failure"] == "error" and "out of data bounds" in failed["message"]
    np.testing.assert_array_equal(read_values(passed)["y"], -table[1:])


def test_the_log_shows_the_level_and_the_disabled_optimizers(pool):
    def log(**options):
        Path("trial.log").unlink(missing_ok=True)
        ask(pool, write(LOOKUP), log_level=1, **options)
        return Path("trial.log").read_text()

    assert "Level1_RuleBasedTransformer modified: 1" in log()
    assert "Level1_RuleBasedTransformer modified: 1" not in log(disabled=["EliminateDropout", "EliminateIdentity"])
    assert "Level1_RuleBasedTransformer" not in log(level="disable")


def test_the_worker_survives_a_bad_model_and_a_hang(pool):
    Path("bad.onnx").write_bytes(b"no model")
    (load,) = ask(pool, "bad.onnx", {"ids": np.array([1])})
    assert load["failure"] == "error"
    endless = text("""g (float[1] x) => (float[1] y) <bool yes = {1}> { y = Loop("", yes, x) <
        body = b (int64 i, bool c, float[1] h) => (bool on, float[1] r) { on = Identity(c) r = Neg(h) }> }""")
    last = ask(pool, write(endless), {"x": np.ones(1, "f4")}, timeout=1)[-1]
    assert (last["failure"], last["waited"]) == ("hang", 1)
    assert "values" in ask(pool, write(LOOKUP), {"ids": np.array([1])})[1]
