"""Small float32 models that float16 harms, or only seems to. Each has a product before its middle, and one after."""

from pathlib import Path

import numpy as np
import onnx
from models import numbers, text, write
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.float16 import convert_float_to_float16

from ortcheck.graph.model import Model

CONSTANTS = {
    "two": 2,
    "eps": 1e-6,
    "tiny": 1e-12,
    "one": 1,
    "hundred": 100,
    "thousand": 1000,
    "small": 3e-5,
    "million": 1e6,
    "lowest": -3e38,
    "zero": 0,
}


def around(middle, *, functions="", opset=17):
    """`middle` makes `z` from `h`, whose values are of about 1."""
    scalars = "".join(f"float {name} = {{{value}}}, " for name, value in CONSTANTS.items() if name in middle)
    body = f"""g (float[N,8] x) => (float[N,4] y)
        <{scalars}float[8,8] w = {numbers(64, 0, 0.35)}, float[8,4] v = {numbers(32, 1, 0.35)}>
        {{ h = MatMul(x, w) {middle} y = MatMul(z, v) }}
        {functions}"""
    return text(body, opset, domains=', "local": 1' if functions else "")


def rms_norm(x, y, eps="eps"):
    return f"""{y}_square = Mul({x}, {x}) {y}_mean = ReduceMean<axes=[-1]>({y}_square) {y}_safe = Add({y}_mean, {eps})
        {y}_root = Sqrt({y}_safe) {y} = Div({x}, {y}_root)"""


LARGE = "large = Mul(h, thousand)"
OVERFLOW = around(f"{LARGE} {rms_norm('large', 'z')}")
IN_A_BRANCH = f"""{LARGE} always = Constant<value=bool {{1}}>()
    z = If(always) <then_branch = normed () => (float[N,8] a) {{ {rms_norm("large", "a")} }},
                    else_branch = plain () => (float[N,8] b) {{ b = Neg(h) }}>"""
IN_A_LOOP = f"""trips = Constant<value=int64 {{2}}>()
    yes = Constant<value=bool {{1}}>()
    z = Loop(trips, yes, h) <body = again (int64 i, bool go, float[N,8] state) => (bool on, float[N,8] a)
        {{ on = Identity(go) large = Mul(state, thousand) {rms_norm("large", "a")} }}>"""
FUNCTION = f"""<domain: "local", opset_import: ["": 17]>
    Norm (p) => (a) {{ e = Constant<value=float {{1e-6}}>() {rms_norm("p", "a", "e")} }}"""

HARMED = {
    "overflow": (OVERFLOW, "overflow", "z_square", "squares reach"),
    "underflow": (around(f"faint = Mul(h, small) {rms_norm('faint', 'z', 'tiny')}"), "underflow", "z_square", "under"),
    "cancellation": (
        around("raised = Add(h, thousand) centre = ReduceMean<axes=[-1]>(raised) z = Sub(raised, centre)"),
        "cancellation",
        "z",
        "float16 values of that size are 0.5 apart",
    ),
    "a large constant": (
        around(f"{LARGE} z = Div(large, million)"),
        "a clamped constant",
        "z",
        "million reaches 1e6",
    ),
    "a small constant": (
        around("r = Relu(h) safe = Add(r, tiny) z = Log(safe)"),
        "a clamped constant",
        "safe",
        "tiny is 1e-12",
    ),
    "coarse angles": (around(f"{LARGE} z = Cos(large)"), "rounding", "large", "float16 values of that size are"),
    "in a branch": (around(IN_A_BRANCH), "overflow", "a_square", "squares reach"),
    "in a loop": (around(IN_A_LOOP), "overflow", "a_square", "squares reach"),
    "between blocked operators": (
        around("r = Sigmoid(h) p = Mul(r, thousand) q = Mul(p, hundred) top = Max(q, one) z = Div(top, q)"),
        "overflow",
        "q",
        "products reach",
    ),
}
"""For each: the model, the trouble, a node that must be named, and a part of the explanation."""

UNHARMED = {
    "a norm that fits": around(rms_norm("h", "z")),
    "a mask": around(
        "off = Less(h, zero) m = Where(off, lowest, zero) s = Add(h, m) p = Max(s, lowest) z = Sigmoid(p)"
    ),
    "a forgiven overflow": around("e = Mul(h, hundred) grown = Exp(e) s = Sigmoid(h) t = Tanh(grown) z = Add(s, t)"),
    "noise": around("n = RandomNormalLike(h) z = Add(h, n)"),
}

X = {"x": np.random.default_rng(0).standard_normal((16, 8), np.float32)}


def error_in_numpy(original, converted, inputs=X):
    """As a share of the peak. numpy really computes in float16, and shares no code with ortcheck or ONNX Runtime."""
    with np.errstate(all="ignore"):
        (want,), (got,) = (ReferenceEvaluator(str(path)).run(None, inputs) for path in (original, converted))
    return np.nan_to_num(np.abs(got - want).max() / np.abs(want).max(), nan=np.inf)


def converted(source, name="half.onnx", **options):
    model = convert_float_to_float16(onnx.parser.parse_model(source), **{"keep_io_types": True, **options})
    return write(Model(model, Path()).in_order().proto, name)


def four_bit_layers(first="h0 = Tanh(x)", x_type="float", *, shares_scales=False):
    """Four layers that round their input to 8 bits, in steps that one large feature makes coarse."""
    layer = """l{0} = Mul(h{0}, loud) [layer{0}] m{0} =
        com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=64, accuracy_level=4>(l{0}, packed, scales{2})
        h{1} = Tanh(m{0})"""
    layers = " ".join(layer.format(i, i + 1, 0 if shares_scales else i) for i in range(4))
    source = f"g ({x_type}[3,64] x) => (float[3,64] h4) {{ {first} {layers} }}"
    model = onnx.parser.parse_model(text(source, domains=', "com.microsoft": 1'))
    packed = np.random.default_rng(0).integers(0, 256, (64, 1, 32), np.uint8)
    packed[:, 0, 0] = 0x88  # the large feature has a weight of 0
    weights = {"packed": packed, "loud": np.array([60] + [1.1] * 63, "f4")}
    for i in range(1 if shares_scales else 4):
        weights[f"scales{i}"] = np.full(64, 0.04 + i / 1000, "f4")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model
