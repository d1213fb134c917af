"""Each lowering gives what PyTorch gives, or numpy where PyTorch has no such form."""

import contextlib
import math
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from random_nodes import FAMILIES, data, use_of

from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, lowering_of

torch = pytest.importorskip("torch", reason="needs the extra torch")
F = torch.nn.functional

SEEDS = 120


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def window_pads(use):
    """Before and after, for each axis. SAME is as TensorFlow defines it."""
    rank, auto_pad = use.x.ndim - 2, use.attribute("auto_pad", "")
    if not auto_pad.startswith("SAME"):
        pads = use.attribute("pads", [0] * 2 * rank)
        return list(zip(pads[:rank], pads[rank:], strict=True))
    found = []
    for size, k, s, d in zip(
        use.x.shape[2:], *map(use.attribute, ("kernel_shape", "strides", "dilations")), strict=True
    ):
        total = max((math.ceil(size / s) - 1) * s + (k - 1) * d + 1 - size, 0)
        found.append((total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1])
    return found


def conv(use, x, weight, bias=None):
    padded = F.pad(x, [amount for pair in reversed(window_pads(use)) for amount in pair])
    function = getattr(F, f"conv{x.ndim - 2}d")
    return function(
        padded, weight, bias, use.attribute("strides"), 0, use.attribute("dilations"), use.attribute("group")
    )


def conv_transpose(use, x, weight, bias=None):
    strides, extra = use.attribute("strides"), use.attribute("output_padding", 0)
    function = getattr(F, f"conv_transpose{x.ndim - 2}d")
    whole = function(x, weight, bias, strides, 0, extra, use.attribute("group"), use.attribute("dilations"))
    wanted, pads = use.attribute("output_shape"), window_pads(use)
    if use.attribute("auto_pad", "").startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    if wanted:
        totals = [size - kept for size, kept in zip(whole.shape[2:], wanted, strict=True)]
        pads = [(n // 2, n - n // 2)[:: 1 if use.attribute("auto_pad") == "SAME_UPPER" else -1] for n in totals]
    return F.pad(whole, [-amount for pair in reversed(pads) for amount in pair])


def pool(use, x):
    before, after = zip(*window_pads(use), strict=True)
    if before != after or use.attribute("auto_pad") or use.node.op_type == "LpPool":
        return None
    shared = use.attribute("kernel_shape"), use.attribute("strides"), before
    ceil_mode, dilations = bool(use.attribute("ceil_mode")), use.attribute("dilations")
    if use.node.op_type == "MaxPool":
        return getattr(F, f"max_pool{x.ndim - 2}d")(x, *shared, dilations, ceil_mode)
    counts_pads = bool(use.attribute("count_include_pad"))
    return getattr(F, f"avg_pool{x.ndim - 2}d")(x, *shared, ceil_mode, counts_pads) if max(dilations) == 1 else None


def pad(use, x, pads, *_):
    """PyTorch pads only the last axes, and not far."""


def resize(use, x, _, scales, sizes=None):
    mode, coordinates = use.attribute("mode"), use.attribute("coordinate_transformation_mode")
    target = {"scale_factor": scales[2:].tolist()} if sizes is None else {"size": sizes[2:].tolist()}
    if mode == "nearest":
        is_torchs = (coordinates, use.attribute("nearest_mode")) == ("asymmetric", "floor") and sizes is not None
        return F.interpolate(x, **target) if is_torchs else None
    antialias, corners = bool(use.attribute("antialias")), coordinates == "align_corners"
    if coordinates not in ("half_pixel", "align_corners") or antialias != bool(use.attribute("exclude_outside")):
        return None
    if antialias and (scales[3] * x.shape[3] if sizes is None else sizes[3]) < 2:
        return None  # PyTorch differs there from both ONNX Runtime and onnx.reference
    if (antialias and corners) or (sizes is None and not corners and min(abs(scales[2:] - 1.25)) == 0):
        return None  # PyTorch has ways of its own there, and where a scale keeps the size
    return F.interpolate(x, mode=f"bi{mode}", align_corners=corners, antialias=antialias, **target)


def grid_sample(use, x, grid):
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(use.attribute("mode"), "nearest")
    return F.grid_sample(x, grid, mode, use.attribute("padding_mode"), bool(use.attribute("align_corners")))


def normalization(use, x, scale, bias=None, *stored):
    x, scale, bias, *stored = (None if value is None else value.double() for value in (x, scale, bias, *stored))
    eps = use.attribute("epsilon")
    forms = {
        "LayerNormalization": lambda: F.layer_norm(x, scale.shape, scale, bias, eps),
        "RMSNormalization": lambda: F.rms_norm(x, scale.shape, scale, eps),
        "InstanceNormalization": lambda: F.instance_norm(x, weight=scale, bias=bias, eps=eps),
        "GroupNormalization": lambda: F.group_norm(x, use.attribute("num_groups"), scale, bias, eps),
        "BatchNormalization": lambda: F.batch_norm(x, *stored, scale, bias, eps=eps),
    }
    return forms[use.node.op_type]()


def in_torch(family, use):
    result = globals()[family](use, *(None if value is None else torch.from_numpy(value) for value in use.operands))
    return None if result is None else result.numpy()


def assert_close(use, got, want, seed):
    """A coordinate that is halfway may be rounded either way."""
    assert got.shape == want.shape, (seed, use.node)
    is_off = np.abs(got - want) > 1e-3 * np.abs(want).max()
    if is_off.any() and use.attribute("mode") == "nearest":
        lower, higher = (run(replace(use, nudge=nudge).lowered(), use.feeds) for nudge in (-1e-3, 1e-3))
        is_off &= lower == higher
    assert not is_off.any(), (seed, use.node, list(map(np.shape, use.operands)))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lowering_and_its_independent_result_agree_with_pytorch(family):
    by_torch = by_numpy = 0
    for seed in range(SEEDS):
        use = FAMILIES[family](np.random.default_rng(seed))
        with contextlib.suppress(NotCoveredError):
            got = run(use.lowered(), use.feeds)
            if not got.size:
                continue
            if (want := in_torch(family, use)) is not None:
                assert_close(use, got, want, seed)
                by_torch += 1
            if (independent := lowering_of(use.node).independent_result(use)) is not None:
                assert_close(use, got, independent, seed)
                by_numpy += 1
    assert max(by_torch, by_numpy) > SEEDS / 2 and (by_torch > 20 or family == "pad")


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "normalization"])
def test_a_lowering_that_was_written_for_one_size_is_right_at_another(family):
    compared = 0
    for seed in range(SEEDS // 3):
        random = np.random.default_rng(seed)
        use = FAMILIES[family](random)
        larger = data(random, *use.x.shape[:2], *(size + random.integers(1, 4) for size in use.x.shape[2:]))
        other = replace(use, operands=[larger, *use.operands[1:]])
        with contextlib.suppress(NotCoveredError):
            np.testing.assert_array_equal(run(use.lowered(), other.feeds), run(other.lowered(), other.feeds))
            compared += 1
    assert compared > SEEDS / 6


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("axes", [[-1], [0, 2], None])
def test_log_sum_exp_agrees_with_pytorch_on_huge_and_infinite_values(opset, keepdims, axes):
    x = 300 * data(np.random.default_rng(0), 2, 3, 4)
    x[:, 0], x[0, 1, 0] = -np.inf, np.inf
    operands, attributes = [x], {"keepdims": keepdims}
    if axes and opset >= 18:
        operands.append(np.array(axes))
    elif axes:
        attributes["axes"] = axes
    use = use_of("ReduceLogSumExp", opset, operands, **attributes)
    want = torch.logsumexp(torch.from_numpy(x), axes or [0, 1, 2], bool(keepdims))
    np.testing.assert_allclose(run(use.lowered(), use.feeds), want.numpy(), rtol=1e-6)


@pytest.mark.parametrize(
    ("operator", "attributes", "operands"),
    [
        ("Pad", {}, [np.array([0, 0, 1, 1, 0, 0, 1, 1])]),
        ("Resize", {"coordinate_transformation_mode": "tf_crop_and_resize"}, [None, np.float32([1, 1, 2, 2])]),
        ("GridSample", {"mode": "lanczos"}, [np.zeros((1, 2, 2, 2), "f4")]),
        ("BatchNormalization", {"training_mode": 1}, [np.ones(1, "f4")] * 4),
        ("Conv", {"auto_pad": "VALID", "pads": [1] * 4}, [np.ones((1, 1, 2, 2), "f4")]),
    ],
)
def test_a_lowering_refuses_a_mode_that_it_lacks(operator, attributes, operands):
    names = ["x", *("" if value is None else f"in{place}" for place, value in enumerate(operands))]
    use = NodeWithInputs(
        helper.make_node(operator, names, ["y"], **attributes), 18, [np.ones((1, 1, 4, 4), "f4"), *operands]
    )
    with pytest.raises(NotCoveredError):
        use.lowered()
