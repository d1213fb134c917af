"""Single nodes with random attributes and sizes, for each family that has a lowering."""

import numpy as np
from onnx import helper

from ortcheck.rules.lowerings import NodeWithInputs


def use_of(operator, opset, operands, **attributes):
    names = ["" if value is None else f"operand{i}" for i, value in enumerate(operands)]
    return NodeWithInputs(helper.make_node(operator, names, ["result"], **attributes), opset, operands)


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def data(random, *shape):
    return random.standard_normal(shape, np.float32)


def window(random):
    """A kernel, the attributes that go with it, and sizes with room for one window or more."""
    rank = pick(random, 1, 2, 2, 3)
    kernel, strides = (random.integers(1, 5, rank) for _ in range(2))
    dilations = random.integers(1, pick(random, 2, 4), rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
    if random.random() < 0.4:
        attributes["auto_pad"] = pick(random, "SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        before, after = (random.integers(0, kernel // 2 + 1).tolist() for _ in range(2))
        attributes["pads"] = before + pick(random, before, after)
    return kernel, attributes, dilations * (kernel - 1) + random.integers(1, 8, rank)


def conv(random):
    kernel, attributes, sizes = window(random)
    group = pick(random, 1, 2, 4)
    operands = [data(random, 2, 4, *sizes), data(random, 4, 4 // group, *kernel), data(random, 4)]
    return use_of("Conv", 17, operands[: pick(random, 2, 3)], group=group, **attributes)


def conv_transpose(random):
    kernel, attributes, sizes = window(random)
    group = pick(random, 1, 2, 4)
    if random.random() < 0.6:
        attributes["output_padding"] = random.integers(
            0, np.maximum(attributes["strides"], attributes["dilations"])
        ).tolist()
    if "pads" in attributes and random.random() < 0.3:
        whole = (sizes - 1) * attributes["strides"] + (kernel - 1) * attributes["dilations"] + 1
        attributes["output_shape"] = np.maximum(whole - random.integers(0, 4, len(kernel)), 1).tolist()
        del attributes["pads"]
    operands = [data(random, 2, 4, *sizes), data(random, 4, 4 // group, *kernel), data(random, 4)]
    return use_of("ConvTranspose", 17, operands[: pick(random, 2, 3)], group=group, **attributes)


def pool(random):
    _, attributes, sizes = window(random)
    operator = pick(random, "MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    own = {"AveragePool": {"count_include_pad": pick(random, 0, 1)}, "LpPool": {"p": pick(random, 1, 2, 3)}}
    attributes |= own.get(operator, {})
    return use_of(operator, 19, [data(random, 2, 2, *sizes)], ceil_mode=pick(random, 0, 1), **attributes)


def pad(random):
    x = data(random, *random.integers(1, 7, pick(random, 2, 3, 4)))
    axes = pick(random, None, np.array([-1, 0]))
    pads = random.integers(0, pick(random, 3, 10), 2 * (x.ndim if axes is None else 2))
    operands = [x, pads] if axes is None else [x, pads, None, axes]
    return use_of("Pad", 19, operands, mode=pick(random, "edge", "reflect", "wrap"))


def resize(random):
    x = data(random, 1, 2, *random.integers(2, 10, 2))
    mode = pick(random, "nearest", "linear", "cubic")
    coordinates = pick(
        random, "half_pixel", "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(random, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    elif random.random() < 0.3:
        attributes |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    elif mode == "cubic":
        attributes["exclude_outside"] = pick(random, 0, 1)
    scales = np.float32([1, 1, *(pick(random, 0.5, 0.75, 1.25, 2, 2.3, 3) for _ in range(2))])
    sizes = np.array([1, 2, *random.integers(1, 15, 2)])
    return use_of("Resize", 19, pick(random, [x, None, scales], [x, None, None, sizes]), **attributes)


def grid_sample(random):
    mode = pick(random, "nearest", "linear", "cubic")
    rank = 2 if mode == "cubic" else pick(random, 2, 3)
    x, grid = data(random, 2, 3, *random.integers(1, 7, rank)), data(random, 2, *random.integers(1, 6, rank), rank)
    padding = pick(random, "zeros", "border", "reflection")
    return use_of("GridSample", 20, [x, grid], mode=mode, padding_mode=padding, align_corners=pick(random, 0, 1))


def normalization(random):
    x = data(random, 2, 6, *random.integers(3, 7, pick(random, 1, 2))) + pick(random, 0, 0, 30, 1000)
    operator = pick(random, "Layer", "RMS", "Instance", "Group", "Batch") + "Normalization"
    attributes = {"epsilon": pick(random, 1e-5, 1e-2)}
    shape = (6,)
    if operator.startswith(("Layer", "RMS")):
        attributes["axis"] = pick(random, -1, 1, -2)
        shape = x.shape[attributes["axis"] :]
    elif operator.startswith("Group"):
        attributes["num_groups"] = pick(random, 1, 2, 3)
    count = {"RMSNormalization": 1, "BatchNormalization": 4}.get(operator, 2)
    weights = [0.5 + np.abs(data(random, *shape)) for _ in range(count)]
    return use_of(operator, 23 if operator.startswith("RMS") else 21, [x, *weights], **attributes)


FAMILIES = {family.__name__: family for family in (conv, conv_transpose, pool, pad, resize, grid_sample, normalization)}
