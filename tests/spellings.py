"""Many ways to write each pattern. A body computes `b` from `a`."""

from models import norm, numbers, text

CONSTANTS = f"""float one = {{1}}, float two = {{2}}, float three = {{3}}, float half = {{0.5}}, float eps = {{1e-5}},
    float minus_half = {{-0.5}}, float eight = {{8}}, float root_two = {{1.4142135}}, float root_half = {{0.70710677}},
    float rough_root = {{1.414}}, float cubic = {{0.044715}}, float slope = {{0.7978846}}, float quick = {{1.702}},
    int64[1] last = {{-1}}, float[8] gain = {numbers(8, 1)}, float[8] shift = {numbers(8, 2)},
    float[1,1,8] shift3 = {numbers(8, 2)}, float[8,1] gain_c = {numbers(8, 3)}, float[8,1] shift_c = {numbers(8, 4)},
    float[8,8,1] w = {numbers(64, 5)}, float[8,8] dense = {numbers(64, 6)}, float[8] spread = {{1,2,3,4,5,6,7,8}}"""


def model(body, opset=17, *, shape="N,8,8", inputs="", outputs=""):
    """The body between two nodes that take no part in any fusion."""
    used = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    declarations = [part.strip() + "}" for part in CONSTANTS.rstrip("}").split("},")]
    constants = ", ".join(line for line in declarations if line.split()[1] in used)
    head = f"g (float[{shape}] x{inputs}) => (float[{shape}] y{outputs})"
    return text(f"{head} <{constants}> {{ a = Sin(x) {body} y = Neg(b) }}", opset)


MEAN = "ReduceMean<axes=[-1]>"
CENTRED = f"mean = {MEAN}(a) d = Sub(a, mean)"
VARIANCE = f"{CENTRED} square = Pow(d, two) var = {MEAN}(square)"
ROOT = "safe = Add(var, eps) root = Sqrt(safe)"
AFFINE = "scaled = Mul(unit, gain) b = Add(scaled, shift)"
POWER = f"square = Pow(a, two) var = {MEAN}(square)"
GATE = "z = Div(a, root_two) erf = Erf(z) gate = Add(erf, one)"
TANH_GATE = "term = Mul(cube, cubic) sum = Add(a, term) z = Mul(sum, slope) tanh = Tanh(z) gate = Add(tanh, one)"
LAYER_NORM = norm("a", "b")
GELU = f"{GATE} gated = Mul(a, gate) b = Mul(gated, half)"
CONV_NORM = "c = Conv(a, w) b = BatchNormalization(c, gain, shift, gain, spread)"


def gelu_of(source):
    return GELU.replace("(a,", f"({source},")


USUAL = {
    "LayerNorm": LAYER_NORM,
    "RMSNorm": f"{POWER} {ROOT} unit = Div(a, root) b = Mul(unit, gain)",
    "Gelu": GELU,
    "BiasGelu": f"biased = Add(a, shift) {gelu_of('biased')}",
    "ConvBatchNorm": CONV_NORM,
}

UNUSUAL = {
    "LayerNorm": {
        "reciprocal": f"{VARIANCE} {ROOT} inverse = Reciprocal(root) unit = Mul(d, inverse) {AFFINE}",
        "power of minus a half": f"""{VARIANCE} safe = Add(var, eps) inverse = Pow(safe, minus_half)
            unit = Mul(d, inverse) {AFFINE}""",
        "mean of squares less the square of the mean": f"""{CENTRED} square = Mul(a, a) power = {MEAN}(square)
            mean2 = Mul(mean, mean) var = Sub(power, mean2) {ROOT} unit = Div(d, root) {AFFINE}""",
        "as TensorFlow writes it": f"""{VARIANCE} {ROOT} inverse = Reciprocal(root) factor = Mul(inverse, gain)
            scaled = Mul(a, factor) offset = Mul(mean, factor) moved = Sub(shift, offset) b = Add(scaled, moved)""",
        "sums": f"""total = ReduceSum(a, last) mean = Div(total, eight) d = Sub(a, mean) square = Pow(d, two)
            squares = ReduceSum(square, last) var = Div(squares, eight) {ROOT} unit = Div(d, root) {AFFINE}""",
        "no scale and no bias": f"{VARIANCE} {ROOT} b = Div(d, root)",
        "channels first": f"""mean = ReduceMean<axes=[1]>(a) d = Sub(a, mean) square = Pow(d, two)
            var = ReduceMean<axes=[1]>(square) {ROOT} unit = Div(d, root)
            scaled = Mul(gain_c, unit) b = Add(scaled, shift_c)""",
    },
    "RMSNorm": {
        "a product for the square": f"""square = Mul(a, a) var = {MEAN}(square) {ROOT} unit = Div(a, root)
            b = Mul(unit, gain)""",
        "reciprocal": f"{POWER} {ROOT} inverse = Reciprocal(root) unit = Mul(a, inverse) b = Mul(gain, unit)",
        "no scale": f"{POWER} {ROOT} b = Div(a, root)",
    },
    "Gelu": {
        "the gate halved first": f"{GATE} halved = Mul(half, gate) b = Mul(a, halved)",
        "divided by two": f"{GATE} gated = Mul(a, gate) b = Div(gated, two)",
        "multiplied out": """z = Mul(a, root_half) erf = Erf(z) halved = Mul(a, half) part = Mul(halved, erf)
            b = Add(halved, part)""",
        "tanh with products for the cube": f"""square = Mul(a, a) cube = Mul(square, a) {TANH_GATE}
            gated = Mul(a, gate) b = Div(gated, two)""",
    },
    "BiasGelu": {
        "a bias of three axes": f"biased = Add(a, shift3) {gelu_of('biased')}",
        "a bias that is subtracted": f"biased = Sub(a, shift) {gelu_of('biased')}",
    },
    "ConvBatchNorm": {
        "its formula": """c = Conv(a, w) d = Sub(c, shift_c) unit = Div(d, gain_c) scaled = Mul(gain_c, unit)
            b = Add(shift_c, scaled)""",
    },
}
"""Those that ONNX Runtime 1.32 does not fuse, and that have an exact rewrite."""

EACH_UNUSUAL = {f"{name}, {how}": (name, body) for name, ways in UNUSUAL.items() for how, body in ways.items()}
