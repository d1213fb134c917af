"""The attention lowerings give what numpy and the current kernels give, including the caches."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto
from random_nodes import ATTENTION_FAMILIES, use_of

from ortcheck.rules.lowerings import NotCoveredError, lowering_of

SEEDS = 60


def run(model, use):
    model.graph.output.extend(ValueInfoProto(name=f"out{number}") for number in range(1, len(use.node.output)))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, use.feeds)


def is_known_wrong(use):
    """With a cache, the kernel lets a single causal query see all new keys. `onnx.reference` agrees with numpy."""
    return use.attribute("is_causal") and len(use.operands) > 4 and use.x.shape[-2] == 1 < use.operands[1].shape[-2]


@pytest.mark.parametrize("family", ATTENTION_FAMILIES)
def test_a_lowering_agrees_with_numpy_and_with_the_kernel(family):
    compared = 0
    for seed in range(SEEDS):
        use = ATTENTION_FAMILIES[family](np.random.default_rng(seed))
        try:
            lowered = run(use.lowered(), use)
        except NotCoveredError:
            continue
        np.testing.assert_allclose(lowered[0], lowering_of(use.node).independent_result(use), atol=1e-4)
        if is_known_wrong(use):
            continue
        for got, want in zip(lowered, run(use.alone(), use), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-4, err_msg=f"seed {seed}")
        compared += 1
    assert compared > 0.7 * SEEDS


def test_a_group_query_attention_that_was_lowered_on_a_prompt_serves_steps_and_padding():
    random = np.random.default_rng(0)

    def use(tokens, room, lengths):
        arrays = [random.standard_normal((2, tokens, 32), "f4"), None, None]
        arrays += [*random.standard_normal((2, 2, 1, room, 8), "f4"), np.int32(lengths) - 1]
        one = use_of("GroupQueryAttention", 17, [*arrays, np.array(max(lengths), "i4")], num_heads=2, kv_num_heads=1)
        one.node.domain = "com.microsoft"
        one.node.output.extend(["keys", "values"])
        return one

    for other in (use(1, 4, [5, 3]), use(4, 0, [4, 2])):
        model = use(3, 0, [3, 3]).lowered()
        for value in model.graph.input:
            value.type.tensor_type.ClearField("shape")
        got, want = run(model, other), run(other.alone(), other)
        tokens = min(other.operands[5]) + 1
        np.testing.assert_allclose(got[0][:, :tokens], want[0][:, :tokens], atol=1e-5)
        np.testing.assert_allclose(got[1:], want[1:], atol=1e-5)


def test_a_query_without_any_key_is_not_cross_checked_and_gives_zeros():
    x = np.ones((1, 2, 2, 4), "f4")
    use = use_of("Attention", 23, [x, x, x, np.ones((2, 2), bool)])
    hidden = replace(use, operands=[x, x, x, np.array([[True, True], [False, False]])])
    with pytest.raises(NotCoveredError):
        hidden.lowered()
    assert run(use.lowered(), hidden)[0][0, 0, :, 0].tolist() == [1, 0]
