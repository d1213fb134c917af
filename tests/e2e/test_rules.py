"""Each rule finds and fixes its example, on a release that has the fault."""

import numpy as np
import onnx
import outside
import pytest
from graphs import RULES
from models import TODAY, text, write

import ortcheck

RELEASES = {"bias_gelu_operand_order": "1.3.0", "wrong_kernel": "1.23.2", "label_encoder_string_tensor": "1.25.1"}
EDITS = {
    "accuracy_level": "removed the accuracy_level of",
    "bias_gelu_operand_order": "swapped the operands",
    "float32_left_in_float16": "cast the result of",
    "frozen_reshape": "made the Reshape",
    "initializer_stored_twice": "dropped the second copy",
    "label_encoder_string_tensor": "stored the strings",
    "stacked_weight_zero_points": "gave the zero points",
    "layer_norm_exponent": "replaced the Pow",
    "scatter_nd_int32_indices": "cast the int32 indices",
    "shared_axis_name": "renamed the axis 'T' of the tensor present to 'T_2'",
    "unused_opset_imports": "removed the unused opset imports ai.onnx.ml",
    "wrong_kernel": "rewrote the AveragePool",
    "stale_shape_annotations": "relaxed 1 shape annotation that fixed axis N at 1",
}


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.example])
def test_each_rule_explains_and_repairs_its_example(runtime, name):
    rule = RULES[name]
    (result,) = ortcheck.check(write(rule.example), python=runtime(RELEASES.get(name, TODAY)), tool="none").results
    assert result.verdict == ("broken" if rule.stage == "model" else "fault")
    assert result.findings[0].explanation == rule.explanation
    edits = [edit for fix in result.fixes for edit in fix.edits]
    assert len(edits) == (1 if rule.rewrite else 0)
    assert all(edit.startswith(EDITS[name]) for edit in edits)


def test_a_shape_in_the_external_data_is_stored_in_the_graph(runtime):
    model = onnx.parser.parse_model(text("g (float[N,6] x) => (float[N,2,3] y) { y = Reshape(x, target) }"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1, 2, 3]), "target"))
    onnx.save(model, "model.onnx", save_as_external_data=True, size_threshold=0)
    (result,) = ortcheck.check("model.onnx", python=runtime(TODAY), tool="none", out="out").results
    assert (result.verdict, result.findings[0].explanation) == (
        "broken",
        RULES["argument_in_external_data"].explanation,
    )
    (y,) = outside.run(runtime(TODAY), "out/model.fixed.onnx", {"x": np.ones((4, 6), "f4")})
    assert y.shape == (4, 2, 3)


def test_two_different_initializers_of_one_name_get_no_fix(runtime):
    source = RULES["initializer_stored_twice"].example.replace("{2, 3}>", "{4, 5}>")
    (result,) = ortcheck.check(write(source), python=runtime(TODAY), tool="none").results
    assert (result.verdict, result.fixes) == ("broken", [])
