"""A call of `torch.onnx.export` works with the function's name changed, and the opset fits the runtime."""

import inspect
from pathlib import Path

import onnx
import pytest

from ortcheck import check

torch = pytest.importorskip("torch", reason="needs the torch extra")

from modules import Function  # noqa: E402

from ortcheck.torch import export  # noqa: E402

nn = torch.nn
Dim = torch.export.Dim
ROWS = torch.linspace(-1, 1, 8).reshape(2, 4)


def input_shapes():
    tensors = {value.name: value.type.tensor_type for value in onnx.load("m.onnx").graph.input}
    return {name: [dim.dim_param or dim.dim_value for dim in tensor.shape.dim] for name, tensor in tensors.items()}


def opset():
    return onnx.load("m.onnx").opset_import[0].version


@pytest.mark.parametrize("folds", [True, False])
def test_the_usual_keywords(folds):
    export(
        model=nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)),
        args=torch.randn(1, 2, 5),
        f="m.onnx",
        opset_version=13,
        export_params=True,
        do_constant_folding=folds,
        verbose=False,
        dynamo=False,
        training=torch.onnx.TrainingMode.EVAL,
    )
    assert opset() == 13
    assert ("BatchNormalization" in {node.op_type for node in onnx.load("m.onnx").graph.node}) != folds


def test_every_keyword_of_torch_is_taken_with_its_default():
    parameters = inspect.signature(torch.onnx.export).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    export(nn.ReLU(), torch.randn(2, 4), "m.onnx", **defaults | {"dynamo": False})
    assert input_shapes() == {"input": [2, 4]}


class Masked(nn.Module):
    def forward(self, x, mask=None, flip=False):
        return x.flip(1) if flip else x if mask is None else x * mask


class Keyed(nn.Module):
    def forward(self, batch):
        return batch["batch"].relu()


@pytest.mark.parametrize(
    ("module", "args", "inputs"),
    [
        (Masked(), (ROWS, {"mask": torch.ones(4), "flip": False}), ["x", "mask"]),
        (Keyed(), ({"batch": ROWS},), ["batch"]),
        (Keyed(), ({"batch": ROWS}, {}), ["batch"]),
    ],
    ids=["keywords", "an argument", "no keywords"],
)
def test_a_dict_at_the_end_of_the_arguments(module, args, inputs):
    export(module, args, "m.onnx")
    assert list(input_shapes()) == inputs


class Nested(nn.Module):
    def forward(self, x, rest, scale):
        return x.sum(1) + rest["a"].sum(1) * scale + rest["b"][0].sum()


@pytest.mark.parametrize(
    "shapes",
    [
        {"rest": {"a": ["batch", None], "b": None}, "x": {0: Dim("batch"), -1: Dim.DYNAMIC}},
        (("batch", Dim.AUTO), {"a": {0: "batch", 1: Dim.STATIC}}, None),
    ],
    ids=["by name", "by position"],
)
def test_dynamic_shapes_mirror_the_arguments(shapes):
    args = (torch.randn(2, 9), {"a": torch.randn(2, 3), "b": [torch.randn(4)]}, 2.0)
    export(Nested(), args, "m.onnx", input_names=["first"], dynamic_shapes=shapes)
    assert input_shapes() == {"first": ["batch", "first_1"], "rest_0": ["batch", 3], "rest_1": [4]}


def test_an_automatic_axis_stays_fixed_where_the_module_needs_that():
    export(nn.Linear(20, 2), torch.randn(2, 20), "m.onnx", dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    assert input_shapes() == {"input": ["input_0", 20]}


@pytest.mark.parametrize(
    ("dim", "sizes"), [(Dim("n", min=30, max=40), {30, 32, 40}), (8 * Dim("n", max=99), {24, 32, 56})], ids=str
)
def test_sizes_keep_to_the_range_of_a_dimension(dim, sizes):
    report = export(Function(torch.relu), torch.randn(32), "m.onnx", dynamic_shapes={"x": [dim]})
    assert {sample.shapes["x"][0] for sample in report.results[0].coverage.samples} == sizes


def test_an_old_runtime_gets_the_newest_opset_that_it_loads(runtime):
    report = export(nn.GELU(), torch.randn(2, 4), "m.onnx", python=[runtime("1.23.2"), runtime("1.14.1")])
    assert opset() == 18
    assert "Chose opset 18, as onnxruntime 1.14.1 loads no opset above 18." in report.results[0].notes


def test_an_opset_that_is_too_new_gets_the_advice_to_lower_it(runtime):
    with pytest.raises(RuntimeError, match="ask for opset 18 or lower"):
        export(nn.GELU(), torch.randn(2, 4), "m.onnx", opset=20, python=runtime("1.14.1"))
    assert not Path("m.onnx").exists()

    export(nn.GELU(), torch.randn(2, 4), "m.onnx")
    (result,) = check("m.onnx", python=runtime("1.14.1"), tool="none").results
    assert result.reason.endswith("; export the model at opset 18, the newest that this release loads.")


def test_a_kernel_that_the_target_lacks_gets_no_advice_to_upgrade(runtime, without_dynamo):
    with pytest.raises(RuntimeError, match=r"lacks a kernel.*another element type or opset") as raised:
        export(Function(torch.cos), torch.randn(2, 4).double(), "m.onnx", python=runtime("1.14.1"))
    assert "newer release" not in str(raised.value)
