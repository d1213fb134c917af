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


def _cache(random, batch, heads, size):
    length = pick(random, 0, 1, 5)
    return [data(random, batch, heads, length, size) for _ in range(2)]


def _with_outputs(use, count, domain=""):
    use.node.domain = domain
    use.node.output.extend(f"present{number}" for number in range(1, count))
    return use


def _scale(random):
    return pick(random, {}, {"scale": 0.2})


def onnx_attention(random):
    batch, queries, keys, (heads, shared) = (
        pick(random, 1, 2),
        pick(random, 1, 3),
        pick(random, 1, 3, 4),
        pick(random, (2, 2), (4, 2)),
    )
    attributes = {"is_causal": pick(random, 0, 1), **_scale(random)}
    operands = [data(random, batch, heads, queries, 8), *(data(random, batch, shared, keys, 8) for _ in range(2))]
    if pick(random, True, False):
        operands = [x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in operands]
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
    past = pick(random, [], _cache(random, batch, shared, 8))
    bias = data(
        random, *pick(random, (), (batch, 1), (batch, heads)), queries, keys + (past[0].shape[2] if past else 0)
    )
    mask = pick(random, None, bias, bias > -1)
    if mask is None:
        attributes["softcap"] = pick(random, 0.0, 1.5)
    return _with_outputs(use_of("Attention", 23, [*operands, mask, *past], **attributes), 3 if past else 1)


def multi_head_attention(random):
    batch, queries, is_causal = pick(random, 1, 2), pick(random, 1, 3), pick(random, 0, 1)
    is_projecting = pick(random, True, False)
    past = pick(random, [], _cache(random, batch, 2, 8))
    keys = queries if is_causal or is_projecting or past else pick(random, 1, 4)
    total = keys + (past[0].shape[2] if past else 0)
    masks = [(random.random((batch, *rows, total)) < 0.8).astype("i4") for rows in ([], [queries])]
    mask = pick(random, None, random.integers(1, total + 1, batch, "i4"), *masks)
    bias, score_bias = data(random, 48), pick(random, None, data(random, batch, 2, queries, total))
    attributes = {"num_heads": 2, "unidirectional": is_causal, **_scale(random)}
    if is_projecting:
        operands = [data(random, batch, queries, 16), data(random, 16, 48) / 4, bias, mask]
        operands += [np.stack(past)] if past else [None, score_bias]
        return _with_outputs(use_of("Attention", 17, operands, **attributes), 2 if past else 1, "com.microsoft")
    shape = pick(random, (batch, keys, 16), (batch, keys, 16) if past else (batch, 2, keys, 8))
    operands = [data(random, batch, queries, 16), data(random, *shape), data(random, *shape), pick(random, None, bias)]
    use = use_of("MultiHeadAttention", 17, [*operands, mask, score_bias, *past], **attributes)
    return _with_outputs(use, 3 if past else 1, "com.microsoft")


def _tables(random, pairs):
    angles = data(random, 12, pairs)
    return [np.cos(angles), np.sin(angles)]


def group_query_attention(random):
    batch, queries, room = pick(random, (2, 3, 0), (2, 1, 5), (1, 3, 4), (2, 3, 8), (1, 1, 0))
    cached = np.zeros(batch, "i4") if room in (0, 8) else random.integers(1, room + 1, batch, "i4")
    if 0 < room < 8:
        cached[0] = room
    operands = [data(random, batch, queries, heads * 32) for heads in (4, 2, 2)]
    if pick(random, True, False):
        operands = [np.concatenate(operands, axis=2), None, None]
    operands += [data(random, batch, 2, room, 32), data(random, batch, 2, room, 32), cached + queries - 1]
    operands.append(np.array(cached.max() + queries, "i4"))
    attributes = {"num_heads": 4, "kv_num_heads": 2, "softcap": pick(random, 0.0, 1.5), **_scale(random)}
    if pick(random, True, False):
        operands += _tables(random, pick(random, 8, 16))
        attributes |= {"do_rotary": 1, "rotary_interleaved": pick(random, 0, 1)}
    return _with_outputs(use_of("GroupQueryAttention", 17, operands, **attributes), 3, "com.microsoft")


def rotary_embedding(random):
    batch, tokens, pairs = pick(random, 1, 2), pick(random, 1, 3), pick(random, 2, 4)
    x = data(random, *pick(random, (batch, tokens, 16), (batch, 2, tokens, 8)))
    positions, tables = random.integers(0, 12, (batch, tokens)), _tables(random, pairs)
    attributes = {"interleaved": pick(random, 0, 1), "num_heads": 2, "rotary_embedding_dim": 2 * pairs % 8}
    if pick(random, True, False):
        operands = [x, pick(random, positions, np.array([4])), *tables]
        return _with_outputs(use_of("RotaryEmbedding", 17, operands, **attributes), 1, "com.microsoft")
    operands = pick(random, [*tables, positions], [table[positions] for table in tables])
    return use_of("RotaryEmbedding", 23, [x, *operands], **attributes)


ATTENTION_FAMILIES = {
    family.__name__: family
    for family in (onnx_attention, multi_head_attention, group_query_attention, rotary_embedding)
}
