"""Each rule finds and cures its example, on a release that has the fault."""

import pytest
from graphs import RULES
from models import TODAY, write

import ortcheck

RELEASES = {"bias_gelu_operand_order": "1.3.0", "wrong_kernel": "1.23.2"}
EDITS = {
    "bias_gelu_operand_order": "swapped the operands",
    "float32_left_in_float16": "cast the result of",
    "frozen_reshape": "made the Reshape",
    "layer_norm_exponent": "replaced the Pow",
    "scatter_nd_int32_indices": "cast the int32 indices",
    "shared_axis_name": "renamed the axis T of present to T_2",
    "wrong_kernel": "rewrote the AveragePool",
    "stale_shape_annotations": "relaxed 1 shape annotation that fixed axis N at 1",
}


@pytest.mark.parametrize("name", RULES)
def test_each_rule_explains_and_cures_its_example(runtime, name):
    rule = RULES[name]
    (result,) = ortcheck.check(write(rule.example), python=runtime(RELEASES.get(name, TODAY)), tool="none").results
    assert result.verdict == ("broken" if rule.stage == "model" else "fault")
    assert result.findings[0].explanation == rule.explanation
    edits = [edit for fix in result.fixes for edit in fix.edits]
    assert len(edits) == (1 if rule.rewrite else 0)
    assert all(edit.startswith(EDITS[name]) for edit in edits)
