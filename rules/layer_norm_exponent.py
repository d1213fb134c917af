"""The LayerNorm and RMSNorm fusions take any Pow for a square, whatever its exponent. Written as products, the power
is left alone, and is faster than Pow's general kernel too.

    ReduceMean(Pow(x, 4))  ->  ReduceMean(Mul(s, s)), where s = Mul(x, x)
"""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto

from ortcheck.graph import tags, walk, weights
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.rules import Evidence, Site

EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[N,4] x) => (float[N,4] y)
<float power = {4}, float epsilon = {1e-5}, float[4] gain = {1, 2, 0.5, -1}, float[4] shift = {0, 1, -1, 0.5}>
{
    mean = ReduceMean<axes=[-1]>(x)
    centred = Sub(x, mean)
    raised = Pow(centred, power)
    moment = ReduceMean<axes=[-1]>(raised)
    guarded = Add(moment, epsilon)
    root = Sqrt(guarded)
    normal = Div(centred, root)
    scaled = Mul(normal, gain)
    y = Add(scaled, shift)
}
"""
_EXPONENTS = range(3, 9)  # each product rounds once more


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Each Pow that is averaged and has a small whole exponent above 2. The site's details are that exponent."""
    scopes = model.scopes
    averaged = {node.input[0] for node in walk.all_nodes(scopes.proto) if node.op_type == "ReduceMean"}
    for tag, uses in scopes.nodes("Pow"):
        if not any(use.output[0] in averaged for use in uses):
            continue
        exponent, *others = {_exponent(model, use) for use in uses}
        if not others and exponent is not None and exponent in _EXPONENTS:
            yield Site(frozenset([tag]), int(exponent))


def _exponent(model: Model, power: NodeProto) -> float | None:
    stored = model.scopes.constant(power.input[1])
    if stored is None or list(stored.dims) not in ([], [1]):
        return None
    return float(weights.array(stored, model.folder).item())


def rewrite(proto: ModelProto, site: Site) -> None:
    """Replace the Pow by products."""
    (tag,) = site.nodes
    exponents = [_multiply(proto, body, position, site.details) for body, position in tags.places(proto, tag)]
    for name in exponents:
        walk.drop_if_unread(proto, name)


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"replaced the Pow {site.label(model)}, whose exponent is {site.details}, by multiplications"


def _multiply(proto: ModelProto, body: walk.Body, position: int, power: int) -> str:
    """Turn one Pow into products. Returns the name of its exponent, which it no longer reads."""
    node = body.node[position]
    build = Builder(f"{node.output[0]}/power", walk.opset(proto))
    base, exponent = node.input[:2]

    def factors(count: int) -> tuple[str, str]:
        """Two tensors whose product is `base` to this power, by repeated squaring."""
        if count % 2:
            return build.add("Mul", *factors(count - 1)), base
        half = base if count == 2 else build.add("Mul", *factors(count // 2))
        return half, half

    node.op_type = "Mul"
    node.input[:] = factors(power)
    walk.insert(body, position, build.nodes)
    return str(exponent)
