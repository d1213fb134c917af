"""Models for tests, as ONNX text."""

from pathlib import Path

import numpy as np
import onnx

import ortcheck

SAMPLES = Path(__file__).parent.parent / "samples"
TODAY = "1.32.0"
"""A release that has the faults of `FAULTS` which name no other."""


def text(body, opset=17, *, domains=""):
    ir_version = 6 if opset <= 11 else 8 if opset <= 18 else 10
    return f'<ir_version: {ir_version}, opset_import: ["": {opset}{domains}]>\n{body}'


def write(source, name="model.onnx"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(source) if isinstance(source, str) else source, path)
    return path


def check_text(source, python, inputs=None, **options):
    """The result for a model in text, without the offline tool or a fix unless `options` ask for them."""
    if inputs:
        np.savez("in.npz", **inputs)
        options["inputs"] = "in.npz"
    options = {"tool": "none", "no_fix": True, **options}
    return ortcheck.check(write(source), python=python, **options).results[0]


def numbers(count, seed=0, scale=1.0):
    return "{" + ", ".join(f"{x:.5f}" for x in scale * np.random.default_rng(seed).standard_normal(count)) + "}"


def integers(count, low, high, seed=0):
    return "{" + ", ".join(map(str, np.random.default_rng(seed).integers(low, high, count))) + "}"


def norm(x, y, exponent="two", eps="eps"):
    """A LayerNorm written out. Its nodes and tensors are named after `y`."""
    return f"""
        [{y}_mean] {y}_mean = ReduceMean<axes=[-1]>({x})
        [{y}_sub] {y}_sub = Sub({x}, {y}_mean)
        [{y}_pow] {y}_pow = Pow({y}_sub, {exponent})
        [{y}_var] {y}_var = ReduceMean<axes=[-1]>({y}_pow)
        [{y}_eps] {y}_eps = Add({y}_var, {eps})
        [{y}_sqrt] {y}_sqrt = Sqrt({y}_eps)
        [{y}_div] {y}_div = Div({y}_sub, {y}_sqrt)
        [{y}_mul] {y}_mul = Mul({y}_div, gain)
        [{y}_add] {y} = Add({y}_mul, shift)
    """


NORM_CONSTANTS = f"""float two = {{2}}, float four = {{4}}, float ten = {{10}}, float eps = {{1e-5}},
    float[8] gain = {numbers(8, 1)}, float[8] shift = {numbers(8, 2)}"""
IGNORES_FIRST_FEATURE = "{" + ", ".join(["0"] * 8) + ", " + integers(248, -100, 100)[1:]
LOSSY_CONSTANTS = f"""int8[32,8] w = {IGNORES_FIRST_FEATURE}, float[8] ws = {numbers(8, 0, 0.01)},
    int8[8] wz = {{0,0,0,0,0,0,0,0}}, float zero = {{0}}"""
LOSSY = "wf = DequantizeLinear<axis=1>(w, ws, wz) m = MatMul(x, wf)"
"""A MatMul whose activations ONNX Runtime rounds to 8 bits by default."""

HEALTHY = text(f"g (float[N,4] x) => (float[N,3] y) <float[4,3] w = {numbers(12)}, float[3] b = {numbers(3)}>"
               "{ m = MatMul(x, w) a = Add(m, b) y = Relu(a) }")  # fmt: skip
WRONG_VALUES = text("g (float[8,4] x, float[8] v) => (float[4] y) { [T] t = Transpose(x) [M] y = MatMul(t, v) }")
WRONG_SHAPE = text("""g (float[4] a, float[4] b) => (float[P,Q] y) <float[1,1] one = {1}>
    { [D] r = Div(one, a) [M] y = Mul(r, b) }""")
LOAD_ERROR = text("""g (double[6] x) => (double[6] y) <double low = {-1}, double high = {1}>
    { [R] r = Relu(x) [C] y = Clip(r, low, high) }""")
CRASH = text(f"""g (float[2,4,8] x) => (float[2,4,8] y) <float[8] gain = {numbers(8)}>
    {{ [L] h = LayerNormalization(x, gain) [R] r = Relu(h) [A] y = Add(r, h) }}""")
ONE_BAD_NORM = text(f"""g (float[N,T,8] x) => (float[N,T,8] y) <{NORM_CONSTANTS}>
    {{ {norm("x", "a")} t = Tanh(a) {norm("t", "b", "ten")} u = Tanh(b) {norm("u", "y")} }}""")
EDGE_ONLY = text("""g (float[4] x) => (float[4] y) <float zero = {0}>
    { n = Neg(x) a = Add(n, zero) r = Reciprocal(a) y = Atan(r) }""")
NEEDS_TWO_NAMES = text("""g (bool single, float[3,4] x) => (float[?] y) <int64[1] first = {0}> {
    y = If(single) <
        then_branch = yes () => (float[?] a) { [I] axes = Identity(first) [S] a = Squeeze(x, axes) },
        else_branch = no () => (float[?] b) { b = ReduceMean<axes=[0], keepdims=0>(x) }> }""")


def attention(mask_type="int64"):
    """One layer of BERT, as the transformer optimizer knows it."""
    weights = ", ".join(
        f"float[8,8] w{part} = {numbers(64, seed, 0.4)}, float[8] b{part} = {numbers(8, seed + 9)}"
        for seed, part in enumerate("qkvo")
    )
    heads = "".join(
        f"{p}0 = MatMul(h, w{p}) {p}1 = Add({p}0, b{p}) {p}2 = Reshape({p}1, split) "
        f"{p} = Transpose<perm={perm}>({p}2)\n"
        for p, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return text(f"""g (float[B,S,8] x, {mask_type}[B,S] padding) => (float[B,S,8] y)
        <{NORM_CONSTANTS}, {weights}, int64[4] split = {{0,0,2,4}}, int64[3] merge = {{0,0,8}},
         int64[1] axis1 = {{1}}, int64[1] axis2 = {{2}}, float one = {{1}}, float far = {{-10000}}> {{
        h = LayerNormalization<epsilon=1e-5>(x, gain, shift)
        {heads}
        scores = MatMul(q, k) scaled = Div(scores, two)
        m1 = Unsqueeze(padding, axis1) m2 = Unsqueeze(m1, axis2) m3 = Cast<to=1>(m2) m4 = Sub(one, m3) m5 = Mul(m4, far)
        masked = Add(scaled, m5) weights = Softmax<axis=3>(masked)
        c = MatMul(weights, v) ct = Transpose<perm=[0,2,1,3]>(c) cr = Reshape(ct, merge)
        o = MatMul(cr, wo) ob = Add(o, bo) sum = Add(ob, h)
        y = LayerNormalization<epsilon=1e-5>(sum, gain, shift) }}""")
